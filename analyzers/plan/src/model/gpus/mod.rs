//! How long a piece of work would take on another GPU.

mod tasks;

use serde::Deserialize;

pub use marey_gpus::{Gpu, Precision, built_in_gpus};
pub(crate) use marey_gpus::{check_gpus, find_gpu};
pub(crate) use tasks::{crosses_the_bus, task_factors};

/// The share of its rated bandwidth that a GPU reaches.
const REACHED_BANDWIDTH: f64 = 0.81;
/// Arithmetic that is slower than this share of the peak is waiting for something that a faster GPU does not shorten.
const LEAST_EFFICIENCY: f64 = 0.1;
/// No kernel is shorter, on any GPU.
const SHORTEST_NS: f64 = 2e3;

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum GpuWork {
    Arithmetic {
        precision: Precision,
        flops: Option<f64>,
        bytes: Option<f64>,
    },
    /// Element-wise work, reductions and copies on the device.
    Streaming,
    /// A run of kernels of which nothing is known.
    Mixed(Mix),
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Mix {
    pub precision: Precision,
    pub arithmetic_share: f64,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Scaling {
    /// Power and memory keep a GPU from its peak, so that sustained arithmetic follows
    /// `peak ^ (1 - exponent) * bandwidth ^ exponent`. `benches/across_gpus.py` fits it.
    pub exponent: f64,
}

impl Default for Scaling {
    fn default() -> Self {
        Self { exponent: 0.44 }
    }
}

impl Scaling {
    /// The time on `to` of work that took `length_ns` on `from`.
    pub fn length_ns(self, work: GpuWork, length_ns: f64, from: &Gpu, to: &Gpu) -> f64 {
        let by_memory = from.bandwidth_gb_per_second / to.bandwidth_gb_per_second;
        let by_math = |precision| {
            (from.peak_flops_per_ns(precision) / to.peak_flops_per_ns(precision)).powf(1.0 - self.exponent)
                * by_memory.powf(self.exponent)
        };
        let floor = length_ns.min(SHORTEST_NS);
        match work {
            GpuWork::Streaming => floor + (length_ns - floor) * by_memory,
            GpuWork::Mixed(Mix { precision, arithmetic_share: share }) => {
                length_ns * (share * by_math(precision) + (1.0 - share) * by_memory)
            }
            GpuWork::Arithmetic { precision, flops, bytes } => {
                // A gigabyte a second is a byte a nanosecond.
                let moving = bytes
                    .map_or(0.0, |bytes| bytes / (REACHED_BANDWIDTH * from.bandwidth_gb_per_second))
                    .min(length_ns);
                let rest = (length_ns * length_ns - moving * moving).sqrt();
                let at_peak = |gpu: &Gpu| flops.map(|flops| flops / gpu.peak_flops_per_ns(precision));
                let computing = at_peak(from).map_or(rest - floor, |least| least / LEAST_EFFICIENCY).clamp(0.0, rest);
                let scaled = (rest - computing + computing * by_math(precision)).hypot(moving * by_memory);
                let least =
                    at_peak(to).zip(at_peak(from)).map_or(0.0, |(there, here)| there * (length_ns / here).min(1.0));
                scaled.max(least).max(floor)
            }
        }
    }
}
