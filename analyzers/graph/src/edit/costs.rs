//! The uses of a rank's time that an edit can scale or remove.

use std::ops::{AddAssign, Index, IndexMut};

use marey_format::internal::{NameId, Nanos, words};
use serde::{Deserialize, Serialize};

/// A use of the host's time, or of the device's. Waiting is not one: it is what a replay finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Cost {
    /// The CPU runs operators and the code between them.
    Cpu,
    DataLoading,
    Gc,
    /// The thread is asleep or stuck, and not for a collective or the device.
    Stall,
    /// The thread is ready to run, and has no CPU.
    RunQueue,
    /// Kernels and copies that communicate nothing.
    Device,
}

impl Cost {
    pub const ON_HOST: [Self; 5] = [Self::Cpu, Self::DataLoading, Self::Gc, Self::Stall, Self::RunQueue];
    pub const ALL: [Self; 6] = [Self::Cpu, Self::DataLoading, Self::Gc, Self::Stall, Self::RunQueue, Self::Device];
}

/// A value for each [`Cost`]: a time, or a factor on one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Costs<T = Nanos>([T; Cost::ALL.len()]);

impl Costs {
    pub fn total(&self) -> Nanos {
        self.0.into_iter().sum()
    }
}

impl Costs<f64> {
    pub(crate) const UNCHANGED: Self = Self([1.0; Cost::ALL.len()]);

    pub(crate) fn changes_host(&self) -> bool {
        Cost::ON_HOST.into_iter().any(|cost| self[cost] != 1.0)
    }
}

impl<T> Index<Cost> for Costs<T> {
    type Output = T;
    fn index(&self, cost: Cost) -> &T {
        &self.0[cost as usize]
    }
}

impl<T> IndexMut<Cost> for Costs<T> {
    fn index_mut(&mut self, cost: Cost) -> &mut T {
        &mut self.0[cost as usize]
    }
}

impl AddAssign for Costs {
    fn add_assign(&mut self, other: Self) {
        for cost in Cost::ALL {
            self[cost] += other[cost];
        }
    }
}

/// A break from training. Time that lies in several breaks belongs to the one that is listed first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Break {
    Recompilation,
    Compilation,
    Checkpoint,
    Evaluation,
}

impl Break {
    pub const ALL: [Self; 4] = [Self::Recompilation, Self::Compilation, Self::Checkpoint, Self::Evaluation];

    /// The `kind` of its spans.
    pub fn word(self) -> &'static str {
        match self {
            Self::Recompilation => "recompilation",
            Self::Compilation => "compilation",
            Self::Checkpoint => "checkpoint",
            Self::Evaluation => "evaluation",
        }
    }

    pub(crate) fn from_span_kind(kind: NameId) -> Option<Self> {
        match kind {
            words::RECOMPILATION => Some(Self::Recompilation),
            words::COMPILATION => Some(Self::Compilation),
            words::CHECKPOINT => Some(Self::Checkpoint),
            words::EVALUATION => Some(Self::Evaluation),
            _ => None,
        }
    }
}
