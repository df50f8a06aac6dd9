//! What a placement is to make short.

use crate::measure::Schedule;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Goal {
    /// The busiest device's load, which is the period of an endless pipeline.
    Load,
    /// A step of 1F1B. Groups stay in their order, and each device takes one run of them.
    Pipeline { microbatches: usize },
    /// One step, in which each device runs its nodes in their order.
    Latency,
}

impl Goal {
    pub(crate) fn is_pipeline(self) -> bool {
        matches!(self, Self::Pipeline { .. })
    }

    pub(crate) fn microbatches(self) -> usize {
        match self {
            Self::Pipeline { microbatches } => microbatches,
            Self::Load | Self::Latency => 1,
        }
    }

    /// The microbatches whose activations a stage holds at once. `depth` counts from the last stage, which has 1.
    pub(crate) fn in_flight(self, depth: usize) -> f64 {
        Schedule::OneForwardOneBackward.in_flight(0, depth, self.microbatches()) as f64
    }
}
