//! Changes to one process.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use marey_format::internal::{Nanos, RankTime};
use serde::{Deserialize, Serialize};
use typed_index_collections::TiVec;

use super::costs::{Cost, Costs};
use super::shortening::Shortening;
use crate::base::{HookIndex, HostWaitIndex, KernelIndex, StepNumber};

/// Changes to one process. Where several factors fit the same time, they multiply.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ProcessEdit {
    /// A factor on each cost in a step, which [`Self::scale`] sets.
    pub(super) cost_factors: BTreeMap<StepNumber, Costs<f64>>,
    /// A factor on each of a step's [`crate::StepProfile::phases`].
    pub phase_factors: BTreeMap<StepNumber, Vec<f64>>,
    /// A factor on the kernels of one step on one device.
    pub device_factors: BTreeMap<(StepNumber, i32), f64>,
    /// A factor on each of the process's kernels. Those past the end keep their lengths.
    pub kernel_factors: TiVec<KernelIndex, f64>,
    /// The calls, among [`crate::ProcessDetail::synchronisations`], that no longer wait for the device.
    pub skipped_waits: BTreeSet<HostWaitIndex>,
    /// Every kernel of this name takes this long, before any factor.
    pub kernel_lengths: BTreeMap<Arc<str>, Nanos>,
    /// Moments in order, each with a factor on the host's own work from then until the next.
    pub host_factors: Vec<(RankTime, f64)>,
    /// What [`Self::shorten_host`] sets.
    pub(crate) shortened: Vec<Shortening>,
    /// Where [`crate::Edits::added`] joins this process.
    pub hooks: TiVec<HookIndex, Hook>,
}

/// A place in a process to which an edit can tie a collective that the job never made.
///
/// It is a moment of the host's, and stands for the model's work on one side of that moment. That work is on the device
/// if there is one.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Hook {
    /// The end of all the work that was asked for until then.
    After(RankTime),
    /// The start of the work that is asked for from then on.
    Before(RankTime),
}

impl ProcessEdit {
    /// Multiplies one cost in one step.
    pub fn scale(&mut self, step: StepNumber, cost: Cost, factor: f64) {
        self.cost_factors.entry(step).or_insert(Costs::UNCHANGED)[cost] *= factor.max(0.0);
    }

    /// Multiplies the length of one of [`crate::ProcessDetail::kernels`].
    pub fn scale_kernel(&mut self, kernel: KernelIndex, factor: f64) {
        if self.kernel_factors.len() <= kernel.get() {
            self.kernel_factors.resize(kernel.get() + 1, 1.0);
        }
        self.kernel_factors[kernel] *= factor.max(0.0);
    }

    /// Multiplies all that the host does during `time`, apart from waiting.
    pub fn shorten_host(&mut self, time: Range<RankTime>, factor: f64) {
        if !time.is_empty() {
            self.shortened.push(Shortening { time, factor: factor.max(0.0) });
        }
    }

    /// See [`crate::Edits::add_fix`].
    pub(super) fn add_fix(&mut self, other: &Self) {
        for (&step, factors) in &other.cost_factors {
            for cost in Cost::ALL {
                self.scale(step, cost, factors[cost]);
            }
        }
        for (&step, factors) in &other.phase_factors {
            let own = self.phase_factors.entry(step).or_insert_with(|| vec![1.0; factors.len()]);
            own.iter_mut().zip(factors).for_each(|(own, factor)| *own *= factor);
        }
        for (&place, factor) in &other.device_factors {
            *self.device_factors.entry(place).or_insert(1.0) *= factor;
        }
        self.kernel_factors.resize(self.kernel_factors.len().max(other.kernel_factors.len()), 1.0);
        for (own, &factor) in self.kernel_factors.iter_mut().zip(&other.kernel_factors) {
            *own = own.min(factor);
        }
        self.skipped_waits.extend(&other.skipped_waits);
        self.kernel_lengths.extend(other.kernel_lengths.clone());
        self.shortened.extend_from_slice(&other.shortened);
    }

    /// Apart from its factors on costs.
    pub(crate) fn may_change_kernels(&self) -> bool {
        !self.phase_factors.is_empty()
            || !self.device_factors.is_empty()
            || !self.kernel_factors.is_empty()
            || !self.kernel_lengths.is_empty()
    }

    pub(crate) fn host_factor_at(&self, time: RankTime) -> f64 {
        let begun = self.host_factors.partition_point(|&(from, _)| from <= time);
        self.host_factors[..begun].last().map_or(1.0, |&(_, factor)| factor)
    }
}
