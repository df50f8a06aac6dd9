//! What each step of a recording spent its time on. Peers, causes and edits are found from this.

use std::sync::Arc;

use marey_format::internal::{Nanos, Table, Tables};
use serde::{Deserialize, Serialize};

use crate::costs::Costs;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StepProfile {
    pub number: i64,
    pub has_operators: bool,
    pub costs: Costs,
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
#[derive(Clone, Copy, Debug, Default)]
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
