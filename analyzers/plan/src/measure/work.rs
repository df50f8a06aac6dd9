//! A time, divided by how it would change with the size of the work or on another GPU.

use std::ops::{AddAssign, Mul};

use crate::base::Time;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Work {
    pub weight_products: Time,
    pub other_products: Time,
    pub streaming: Time,
    /// Python's time between a CPU's operators.
    pub interpreter: Time,
    /// The host's time in a GPU job, which runs beside all the above.
    pub launching: Time,
}

/// The device's kinds come first, in the order in which factors on them are given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum WorkKind {
    /// Linear layers and convolutions.
    WeightProducts,
    /// Attention, and other products of two activations.
    OtherProducts,
    Streaming,
    Interpreter,
    Launching,
}

impl Work {
    /// The time of the device that computes.
    pub(crate) fn total(self) -> Time {
        self.weight_products + self.other_products + self.streaming + self.interpreter
    }

    /// With a factor on each of the device's three kinds.
    pub(crate) fn scaled(self, [weight_products, other_products, streaming]: [f64; 3]) -> Self {
        Self {
            weight_products: self.weight_products * weight_products,
            other_products: self.other_products * other_products,
            streaming: self.streaming * streaming,
            ..self
        }
    }

    pub(super) fn part(&mut self, kind: WorkKind) -> &mut Time {
        match kind {
            WorkKind::WeightProducts => &mut self.weight_products,
            WorkKind::OtherProducts => &mut self.other_products,
            WorkKind::Streaming => &mut self.streaming,
            WorkKind::Interpreter => &mut self.interpreter,
            WorkKind::Launching => &mut self.launching,
        }
    }
}

impl Mul<f64> for Work {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self { interpreter: self.interpreter * factor, launching: self.launching * factor, ..self.scaled([factor; 3]) }
    }
}

impl AddAssign for Work {
    fn add_assign(&mut self, other: Self) {
        self.weight_products += other.weight_products;
        self.other_products += other.other_products;
        self.streaming += other.streaming;
        self.interpreter += other.interpreter;
        self.launching += other.launching;
    }
}
