//! Changes to a whole job.

use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::{Nanos, matches};
use serde::{Deserialize, Serialize};

use super::costs::{Break, Cost, Costs};
use super::process_edit::ProcessEdit;
use crate::base::{CollectiveIndex, HookIndex, ProcessIndex, StepNumber};

/// What to change before a replay. The default changes nothing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Edits {
    pub processes: BTreeMap<ProcessIndex, ProcessEdit>,
    /// Costs that no rank has any more.
    pub removed: Vec<Cost>,
    /// Breaks that no rank takes any more. All that runs or is launched inside them goes too.
    pub removed_breaks: Vec<Break>,
    /// Patterns, each with a factor on the kernels, transfers and spans whose names fit it. A span includes the host's
    /// time inside it and the kernels launched from it.
    pub scales: Vec<(String, f64)>,
    /// The host no longer asks to wait for the device.
    pub without_synchronisation: bool,
    /// Each transfer takes the median time of those of its kind and size.
    pub median_transfers: bool,
    /// A factor on the transfer of every collective that was matched.
    pub transfer_factor: Option<f64>,
    /// The longest that the transfers of some collectives may take.
    pub transfer_limits: BTreeMap<CollectiveIndex, Nanos>,
    /// What some collectives cost on another link or among other ranks.
    #[serde(skip)]
    pub prices: BTreeMap<CollectiveIndex, Price>,
    /// Collectives that take no time and wait for nobody.
    pub dropped: BTreeSet<CollectiveIndex>,
    /// Collectives that the job never made, in the order in which they take their links.
    #[serde(skip)]
    pub added: Vec<AddedTransfer>,
}

/// How long a transfer takes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Price {
    pub latency: Nanos,
    /// The time for which the transfer has its link to itself. The transfers of one group take turns at that.
    pub wire: Nanos,
}

impl Price {
    pub fn total(self) -> Nanos {
        self.latency + self.wire
    }
}

#[derive(Clone, Debug)]
pub struct AddedTransfer {
    pub members: Vec<AddedMember>,
    pub price: Price,
}

/// Where an added transfer joins one process. The hooks are those of that process's edit.
#[derive(Clone, Copy, Debug)]
pub struct AddedMember {
    pub process: ProcessIndex,
    /// The transfer waits for this.
    pub follows: HookIndex,
    /// This waits for the transfer.
    pub precedes: HookIndex,
}

impl Edits {
    /// The edits in which no rank has these costs.
    pub fn without(costs: impl Into<Vec<Cost>>) -> Self {
        Self { removed: costs.into(), ..Self::default() }
    }

    /// The edit of one process, which starts out empty.
    pub fn process(&mut self, process: ProcessIndex) -> &mut ProcessEdit {
        self.processes.entry(process).or_default()
    }

    /// Adds the edits of another fix. Time that both shorten is saved only once. Collectives that the job never made,
    /// and `host_factors`, belong to planning and are not carried over.
    pub fn add_fix(&mut self, other: &Self) {
        for (&process, edit) in &other.processes {
            self.process(process).add_fix(edit);
        }
        self.removed.extend(&other.removed);
        self.removed_breaks.extend(&other.removed_breaks);
        self.scales.extend_from_slice(&other.scales);
        self.without_synchronisation |= other.without_synchronisation;
        self.median_transfers |= other.median_transfers;
        self.transfer_factor = self.transfer_factor.into_iter().chain(other.transfer_factor).reduce(f64::min);
        for (&collective, &limit) in &other.transfer_limits {
            let own = self.transfer_limits.entry(collective).or_insert(limit);
            *own = limit.min(*own);
        }
        self.prices.extend(&other.prices);
        self.dropped.extend(&other.dropped);
    }

    /// Whether this process needs another skeleton than its recorded one.
    pub fn changes(&self, process: ProcessIndex) -> bool {
        self.processes.contains_key(&process)
            || !self.removed.is_empty()
            || self.depends_on_enclosing_spans()
            || self.without_synchronisation
    }

    /// Whether the factor on some time depends on the names or kinds of the spans around it.
    pub(crate) fn depends_on_enclosing_spans(&self) -> bool {
        !self.scales.is_empty() || !self.removed_breaks.is_empty()
    }

    /// A copy of all that bears on one process's skeleton.
    pub(crate) fn for_process(&self, process: ProcessIndex) -> Self {
        let mut processes = BTreeMap::new();
        if let Some(edit) = self.processes.get(&process) {
            processes.insert(process, edit.clone());
        }
        Self {
            processes,
            removed: self.removed.clone(),
            removed_breaks: self.removed_breaks.clone(),
            scales: self.scales.clone(),
            without_synchronisation: self.without_synchronisation,
            ..Self::default()
        }
    }

    /// The factor on each cost of a process, in one step or outside all steps.
    pub(crate) fn cost_factors(&self, process: ProcessIndex, step: Option<StepNumber>) -> Costs<f64> {
        let given = self.processes.get(&process).and_then(|edit| edit.cost_factors.get(&step?));
        let mut factors = given.copied().unwrap_or(Costs::UNCHANGED);
        for &cost in &self.removed {
            factors[cost] = 0.0;
        }
        factors
    }

    pub(crate) fn removes_break(&self, kind: Option<Break>) -> bool {
        kind.is_some_and(|kind| self.removed_breaks.contains(&kind))
    }

    /// The factor on something that has all these names. A pattern that fits several of them counts once.
    pub(crate) fn factor_for_names<'a>(&self, names: impl Iterator<Item = &'a str> + Clone) -> f64 {
        let mut product = 1.0;
        for (pattern, factor) in &self.scales {
            if names.clone().any(|name| matches(pattern, name)) {
                product *= factor;
            }
        }
        product
    }
}
