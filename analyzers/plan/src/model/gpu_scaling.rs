//! How long a kernel would take on another GPU, by the two GPUs' ratings.

use marey_gpus::{Gpu, Precision};

use crate::base::{Bytes, Time};

/// The share of its rated bandwidth that a GPU reaches.
pub(crate) const REACHED_BANDWIDTH: f64 = 0.81;
/// Arithmetic that is slower than this share of the peak is waiting for something that a faster GPU does not shorten.
const LEAST_EFFICIENCY: f64 = 0.1;
/// No kernel is shorter, on any GPU.
const SHORTEST: Time = Time(2e3);
/// See [`GpuChange::exponent`].
const FITTED_EXPONENT: f64 = 0.44;

/// From the GPU that was recorded to the one that is asked about.
#[derive(Clone, Copy)]
pub(crate) struct GpuChange<'a> {
    pub from: &'a Gpu,
    pub to: &'a Gpu,
    /// Power and memory keep a GPU from its peak, so that sustained arithmetic follows
    /// `peak ^ (1 - exponent) * bandwidth ^ exponent`.
    pub exponent: f64,
}

/// What limits a kernel.
#[derive(Clone, Copy, Debug)]
pub(crate) enum KernelKind {
    /// A matrix product, a convolution or attention, with what is known of its size.
    Arithmetic { precision: Precision, flops: Option<f64>, bytes: Option<Bytes> },
    /// Element-wise work, reductions and copies on the device.
    Streaming,
    /// A run of kernels of which nothing is known.
    Mixed { precision: Precision, arithmetic_share: f64 },
}

impl<'a> GpuChange<'a> {
    pub(crate) fn new(from: &'a Gpu, to: &'a Gpu) -> Self {
        Self { from, to, exponent: FITTED_EXPONENT }
    }

    /// The new length of a kernel that was recorded with this one.
    pub(crate) fn length(self, kind: KernelKind, recorded: Time) -> Time {
        let floor = recorded.min(SHORTEST);
        match kind {
            KernelKind::Streaming => floor + (recorded - floor) * self.memory_factor(),
            KernelKind::Mixed { precision, arithmetic_share: share } => {
                recorded * (share * self.arithmetic_factor(precision) + (1.0 - share) * self.memory_factor())
            }
            KernelKind::Arithmetic { precision, flops, bytes } => {
                self.arithmetic_length(precision, flops, bytes, recorded).max(floor)
            }
        }
    }

    /// Moving data overlaps with the rest of a kernel, so the two add as the sides of a right triangle do. The rest is
    /// computing, which scales, and waiting, which does not.
    fn arithmetic_length(self, precision: Precision, flops: Option<f64>, bytes: Option<Bytes>, recorded: Time) -> Time {
        // A gigabyte a second is a byte a nanosecond.
        let bytes_per_ns = REACHED_BANDWIDTH * self.from.bandwidth_gb_per_second;
        let moving = bytes.map_or(Time::ZERO, |bytes| Time(bytes.0 / bytes_per_ns)).min(recorded);
        let rest = Time((recorded.0 * recorded.0 - moving.0 * moving.0).sqrt());

        let mut computing = rest - recorded.min(SHORTEST);
        let mut least = Time::ZERO;
        if let Some(flops) = flops {
            let at_old_peak = Time(flops / self.from.peak_flops_per_ns(precision));
            let at_new_peak = Time(flops / self.to.peak_flops_per_ns(precision));
            computing = at_old_peak / LEAST_EFFICIENCY;
            // No GPU beats its peak, unless the recorded one seemed to.
            least = at_new_peak * (recorded / at_old_peak).min(1.0);
        }
        let computing = computing.max(Time::ZERO).min(rest);
        let new_rest = rest - computing + computing * self.arithmetic_factor(precision);
        let new_moving = moving * self.memory_factor();
        Time(new_rest.0.hypot(new_moving.0)).max(least)
    }

    fn memory_factor(self) -> f64 {
        self.from.bandwidth_gb_per_second / self.to.bandwidth_gb_per_second
    }

    fn arithmetic_factor(self, precision: Precision) -> f64 {
        let by_peak = self.from.peak_flops_per_ns(precision) / self.to.peak_flops_per_ns(precision);
        by_peak.powf(1.0 - self.exponent) * self.memory_factor().powf(self.exponent)
    }
}
