//! What the samples of a process's devices say about their clocks.

use marey_format::internal::{Table, Tables};
use serde::{Deserialize, Serialize};

use crate::base::median;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Throttling {
    pub readings: usize,
    /// The readings in which the clock was lowered for power, heat or a fault.
    pub throttled: usize,
    /// The bits of [`Self::REASONS`] that are set in any reading.
    pub reasons: i64,
    /// The median over the readings.
    pub clock_mhz: Option<i32>,
    /// The median over the readings.
    pub temperature_celsius: Option<i32>,
}

impl Throttling {
    /// NVML's bits, each with its meaning. The other bits only say that a device is idle or has been set to a clock.
    pub const REASONS: [(i64, &str); 4] =
        [(0x04, "its power cap"), (0x08, "a hardware slowdown"), (0x60, "heat"), (0x80, "its power brake")];

    pub(crate) fn read(tables: &Tables) -> Self {
        let samples = &tables.device_samples;
        let mask = Self::REASONS.iter().fold(0, |mask, (bits, _)| mask | bits);
        let mut throttled = 0;
        let mut reasons = 0;
        for bits in samples.throttle_reasons.iter().flatten() {
            throttled += usize::from(bits & mask != 0);
            reasons |= bits & mask;
        }
        Self {
            readings: samples.len(),
            throttled,
            reasons,
            clock_mhz: median(samples.sm_clock_mhz.iter().flatten()),
            temperature_celsius: median(samples.temperature_celsius.iter().flatten()),
        }
    }
}
