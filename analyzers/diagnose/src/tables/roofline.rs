//! How soon a GPU could be done with some operators, by its ratings for arithmetic and for memory.

use marey_format::internal::Nanos;
use marey_gpus::{Gpu, Precision};
use marey_graph::CountedOperator;

/// Sums over calls. It is empty if none had all that is needed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Roofline {
    flops: f64,
    bytes: f64,
    taken_ns: f64,
    computing_ns: f64,
    moving_ns: f64,
    /// For each call, the longer of those two.
    least_ns: f64,
}

impl Roofline {
    pub(crate) fn of(operator: &CountedOperator, taken: Nanos, precision: Precision, gpu: &Gpu) -> Option<Self> {
        let flops = operator.flops?;
        let bytes = operator.elements_moved()? * precision.element_bytes();
        let computing_ns = flops / gpu.peak_flops_per_ns(precision);
        // A gigabyte a second is a byte a nanosecond.
        let moving_ns = bytes / gpu.bandwidth_gb_per_second;
        let least_ns = computing_ns.max(moving_ns);
        Some(Self { flops, bytes, taken_ns: taken.0 as f64, computing_ns, moving_ns, least_ns })
    }

    pub(crate) fn merge(&mut self, other: Self) {
        self.flops += other.flops;
        self.bytes += other.bytes;
        self.taken_ns += other.taken_ns;
        self.computing_ns += other.computing_ns;
        self.moving_ns += other.moving_ns;
        self.least_ns += other.least_ns;
    }

    /// The share of what the roof allows that was reached.
    pub(crate) fn reached(self) -> Option<f64> {
        quotient(self.least_ns, self.taken_ns)
    }

    /// Which part of the roof is above these calls.
    pub(crate) fn bound(self) -> Option<&'static str> {
        (self.least_ns > 0.0).then_some(if self.computing_ns >= self.moving_ns { "compute" } else { "memory" })
    }

    pub(crate) fn flops_per_byte(self) -> Option<f64> {
        quotient(self.flops, self.bytes)
    }

    pub(crate) fn peak_flops_per_second(self) -> Option<f64> {
        quotient(self.flops * 1e9, self.computing_ns)
    }

    pub(crate) fn peak_bytes_per_second(self) -> Option<f64> {
        quotient(self.bytes * 1e9, self.moving_ns)
    }
}

fn quotient(amount: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| amount / whole)
}
