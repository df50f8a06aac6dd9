//! What a rank's time goes to, and edits of it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{AddAssign, Index, IndexMut};
use std::sync::Arc;

use marey_format::internal::{Nanos, RankTime, matches};
use serde::{Deserialize, Serialize};

use crate::hooks::Hook;
use crate::nesting::Break;
use crate::transfer_edits::{AddedTransfer, Price};

/// A use of the host's time, or of the device's. Waiting is not one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Cost {
    /// Operators and the code between them.
    Work,
    Loading,
    Gc,
    /// Asleep or stuck, and not for a communication or the device.
    Stall,
    /// Ready to run, with no CPU.
    RunQueue,
    /// Kernels and copies that communicate nothing.
    Device,
}

impl Cost {
    pub const ON_HOST: [Self; 5] = [Self::Work, Self::Loading, Self::Gc, Self::Stall, Self::RunQueue];
    pub const ALL: [Self; 6] = [Self::Work, Self::Loading, Self::Gc, Self::Stall, Self::RunQueue, Self::Device];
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

const UNCHANGED: Costs<f64> = Costs([1.0; Cost::ALL.len()]);

/// Changes to one recording.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Edit {
    /// By step number.
    factors: BTreeMap<i64, Costs<f64>>,
    /// Each kernel of this name takes this long, before any factor.
    pub kernel_lengths: BTreeMap<Arc<str>, Nanos>,
    /// By step number, a further factor for each of its [`crate::StepProfile::phases`].
    pub phase_factors: BTreeMap<i64, Vec<f64>>,
    /// By step number and device.
    pub device_factors: BTreeMap<(i64, i32), f64>,
    /// For each of [`crate::Part::tasks`], or empty.
    pub task_factors: Vec<f64>,
    /// In order, each a factor on the host's work from that moment until the next.
    pub host_factors: Vec<(RankTime, f64)>,
    /// Where [`Edits::added`] joins this recording.
    pub hooks: Vec<Hook>,
}

impl Edit {
    pub fn scale(&mut self, step: i64, cost: Cost, factor: f64) {
        self.factors.entry(step).or_insert(UNCHANGED)[cost] *= factor.max(0.0);
    }

    pub(crate) fn host_factor_at(&self, time: RankTime) -> f64 {
        let begun = &self.host_factors[..self.host_factors.partition_point(|&(from, _)| from <= time)];
        begun.last().map_or(1.0, |&(_, factor)| factor)
    }
}

/// What to change before a replay.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Edits {
    /// By index into [`crate::Job::parts`].
    pub parts: BTreeMap<usize, Edit>,
    /// Costs that no rank has any more.
    pub removed: Vec<Cost>,
    /// Breaks that no rank takes any more. All that runs or is launched inside them goes too.
    pub removed_breaks: Vec<Break>,
    /// Factors on the kernels, transfers and spans whose names fit these patterns. A span includes the host's time inside
    /// it and the kernels launched from it.
    pub scales: Vec<(String, f64)>,
    /// The host no longer asks to wait for the device.
    pub without_synchronisation: bool,
    /// Each transfer takes the median of those of its kind and size.
    pub median_transfers: bool,
    /// A factor on every transfer that was matched.
    pub transfer_factor: Option<f64>,
    /// The longest that some transfers may take, by index into [`crate::Job::communications`].
    pub transfer_limits: BTreeMap<usize, Nanos>,
    /// By that index, what communications cost on another link or among other ranks.
    #[serde(skip)]
    pub prices: BTreeMap<usize, Price>,
    /// By that index, those that take no time and wait for nobody.
    pub dropped: BTreeSet<usize>,
    /// In the order in which they take their links.
    #[serde(skip)]
    pub added: Vec<AddedTransfer>,
}

impl Edits {
    pub(crate) fn changes(&self, part: usize) -> bool {
        self.parts.contains_key(&part)
            || !self.removed.is_empty()
            || self.aims_at_spans()
            || self.without_synchronisation
    }

    pub(crate) fn aims_at_spans(&self) -> bool {
        !self.scales.is_empty() || !self.removed_breaks.is_empty()
    }

    /// All that bears on one part's skeleton.
    pub(crate) fn of_part(&self, part: usize) -> Self {
        Self {
            parts: self.parts.get(&part).map(|edit| (part, edit.clone())).into_iter().collect(),
            removed: self.removed.clone(),
            removed_breaks: self.removed_breaks.clone(),
            scales: self.scales.clone(),
            without_synchronisation: self.without_synchronisation,
            ..Self::default()
        }
    }

    pub(crate) fn factors(&self, part: usize, step: Option<i64>) -> Costs<f64> {
        let own = self.parts.get(&part).and_then(|edit| edit.factors.get(&step?));
        let mut factors = own.copied().unwrap_or(UNCHANGED);
        self.removed.iter().for_each(|&cost| factors[cost] = 0.0);
        factors
    }

    /// A pattern that fits several of the names counts once.
    pub(crate) fn scale_of<'a>(&self, names: impl IntoIterator<Item = &'a str, IntoIter: Clone>) -> f64 {
        let names = names.into_iter();
        let fitting = self.scales.iter().filter(|(pattern, _)| names.clone().any(|name| matches(pattern, name)));
        fitting.map(|&(_, factor)| factor).product()
    }
}

impl Costs<f64> {
    pub(crate) fn changes_host(&self) -> bool {
        Cost::ON_HOST.into_iter().any(|cost| self[cost] != 1.0)
    }
}

pub(crate) fn scaled(length: Nanos, factor: f64) -> Nanos {
    // `round` is a call into libm.
    let exact = length.0 as f64 * factor;
    if factor == 1.0 { length } else { Nanos((exact + 0.5_f64.copysign(exact)) as i64) }
}
