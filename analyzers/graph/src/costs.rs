//! What a host thread's time goes to, and edits of it.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Index, IndexMut};

use marey_format::internal::Nanos;
use serde::{Deserialize, Serialize};

/// A use of the training thread's time. Waiting for a communication is not one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cost {
    /// Operators and the code between them.
    Work,
    Loading,
    Gc,
    /// Asleep, and not for a communication.
    Stall,
    /// Ready to run, with no CPU.
    RunQueue,
}

impl Cost {
    pub const ALL: [Self; 5] = [Self::Work, Self::Loading, Self::Gc, Self::Stall, Self::RunQueue];
}

/// A value for each [`Cost`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Costs<T = Nanos>([T; Cost::ALL.len()]);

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
        Cost::ALL.into_iter().for_each(|cost| self[cost] += other[cost]);
    }
}

impl Costs {
    pub fn total(&self) -> Nanos {
        self.0.into_iter().sum()
    }
}

/// Factors on one recording's costs, by step number.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Edit(BTreeMap<i64, Costs<f64>>);

impl Edit {
    pub fn scale(&mut self, step: i64, cost: Cost, factor: f64) {
        self.0.entry(step).or_insert(Costs([1.0; Cost::ALL.len()]))[cost] = factor.max(0.0);
    }

    pub(crate) fn apply(&self, step: i64, costs: &Costs) -> Nanos {
        let Some(factors) = self.0.get(&step) else { return costs.total() };
        Cost::ALL.into_iter().map(|cost| Nanos((costs[cost].0 as f64 * factors[cost]).round() as i64)).sum()
    }
}

/// What to change before a replay.
#[derive(Clone, Debug, Default)]
pub struct Edits {
    /// By index into [`crate::Job::parts`].
    pub parts: BTreeMap<usize, Edit>,
    /// Each transfer takes the median of those with its operation and size.
    pub median_transfers: bool,
}
