//! What each step of a recording spent its time on. Peers, causes and edits are found from this.

use std::collections::BTreeMap;
use std::sync::Arc;

use marey_format::internal::{Names, Nanos, Table, Tables};
use serde::{Deserialize, Serialize};

use crate::costs::Costs;
use crate::device::{DeviceWork, WorkKind};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StepProfile {
    pub number: i64,
    pub has_operators: bool,
    /// By a compilation, a checkpoint or an evaluation.
    pub is_interrupted: bool,
    pub costs: Costs,
    /// The model's work, on the device if there is one, divided at each launch of a communication.
    pub phases: Vec<Nanos>,
    /// Time that the host waited for communications and for the device.
    pub blocked: Nanos,
    /// Run-queue time that the process's own communication threads cannot have caused.
    pub foreign_queue: Nanos,
    /// The longest stall, with the span around it or an empty name.
    pub longest_stall: Option<(Nanos, Arc<str>)>,
    /// The outermost computing operators.
    pub operators: Vec<(Arc<str>, OperatorTotal)>,
    /// Device work, by the operator that launched it or else by its own name.
    pub kernels: Vec<(Arc<str>, OperatorTotal)>,
    /// Empty unless the recording has several.
    pub devices: Vec<DeviceProfile>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceProfile {
    pub device: i32,
    /// By their own names, with the blocks of their grids as their size.
    pub kernels: BTreeMap<Arc<str>, OperatorTotal>,
}

impl DeviceProfile {
    /// For each step. The threads that feed several devices run at once, so their operators are no guide to sizes.
    pub(crate) fn of(work: &DeviceWork, names: &Names, steps: usize) -> Vec<Vec<Self>> {
        let mut by_step = vec![BTreeMap::<i32, BTreeMap<_, OperatorTotal>>::new(); steps];
        if work.streams.iter().any(|stream| stream.device != work.streams[0].device) {
            for kernel in work.works.iter().filter(|kernel| kernel.kind == WorkKind::Compute) {
                let Some(step) = kernel.step else { continue };
                let kernels = by_step[step].entry(work.streams[kernel.stream].device).or_default();
                *kernels.entry(names.share(kernel.name)).or_default() +=
                    OperatorTotal { time: kernel.busy, calls: 1, input_elements: kernel.size };
            }
        }
        let own = |(device, kernels)| Self { device, kernels };
        by_step.into_iter().map(|devices| devices.into_iter().map(own).collect()).collect()
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct OperatorTotal {
    pub time: Nanos,
    pub calls: i64,
    pub input_elements: i64,
}

impl std::ops::AddAssign for OperatorTotal {
    fn add_assign(&mut self, other: Self) {
        self.time += other.time;
        self.calls = self.calls.saturating_add(other.calls);
        self.input_elements = self.input_elements.saturating_add(other.input_elements);
    }
}

/// What the readings of a recording's devices say.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Throttling {
    pub readings: usize,
    /// Those in which the clock was lowered for power, heat or a fault, and NVML's reasons in any of them.
    pub throttled: usize,
    pub reasons: i64,
    /// Medians.
    pub clock_mhz: Option<i32>,
    pub temperature_celsius: Option<i32>,
}

impl Throttling {
    /// NVML's bits. The others only say that a device is idle or has been set to a clock.
    pub const REASONS: [(i64, &str); 4] =
        [(0x04, "its power cap"), (0x08, "a hardware slowdown"), (0x60, "heat"), (0x80, "its power brake")];

    pub(crate) fn of(tables: &Tables) -> Self {
        let (samples, mask) = (&tables.device_samples, Self::REASONS.iter().fold(0, |mask, (bits, _)| mask | bits));
        let reasons = samples.throttle_reasons.iter().flatten().map(|reasons| reasons & mask);
        let reasons: Vec<_> = reasons.filter(|&reasons| reasons != 0).collect();
        Self {
            readings: samples.len(),
            throttled: reasons.len(),
            reasons: reasons.into_iter().fold(0, |all, reasons| all | reasons),
            clock_mhz: crate::median(samples.sm_clock_mhz.iter().flatten()),
            temperature_celsius: crate::median(samples.temperature_celsius.iter().flatten()),
        }
    }
}
