//! What `marey analyze` answers. The fields are the keys of its JSON.

use marey_format::internal::Nanos;
use marey_graph::{RankNumber, StepNumber, TimeKind, ratio};
use serde::Serialize;

use crate::commands::critical_path::KindShare;
use crate::history::{Onset, StepTime, WallTime};
use crate::memory::Alarms;
use crate::model::{Bottleneck, Card, Efficiency, Stragglers, Together, Topic};
use crate::verdict::{Diagnosis, NOTHING_TO_CHANGE, change_card};

const SHOWN_CHANGES: usize = 3;

#[derive(Debug, Default, Serialize)]
pub struct Analysis {
    #[serde(flatten)]
    pub stragglers: Stragglers,
    /// Lasting changes in the step time, in order.
    pub changes: Vec<Onset>,
    /// `None` if the trace marks no steps.
    pub wall_time: Option<WallTime>,
    pub measured_step_ns: Nanos,
    /// How much longer a full step took than a light one. `None` unless the trace has a run of each.
    pub recording_cost_ns: Option<Nanos>,
    pub warm_up_steps: Vec<StepNumber>,
    /// The critical path of an average steady step, the largest kind first.
    pub path: Vec<KindShare>,
    /// The largest gain first.
    pub bottlenecks: Vec<Bottleneck>,
    pub together: Option<Together>,
    pub efficiency: Efficiency,
    pub memory: Alarms,
    /// The ranks at each place of the pipelines, if there are any.
    #[serde(skip)]
    pub stages: Vec<Vec<RankNumber>>,
    /// All the selected steps, in order.
    #[serde(skip)]
    pub steps: Vec<StepTime>,
    /// How many steps the path is the average of.
    #[serde(skip)]
    pub(super) steps_on_path: usize,
    #[serde(skip)]
    pub(super) path_with_operators: Vec<KindShare>,
    #[serde(skip)]
    pub(super) has_light_steps: bool,
    #[serde(skip)]
    pub(super) has_operators: bool,
    #[serde(skip)]
    pub(super) has_lost_work: bool,
    #[serde(skip)]
    pub(super) has_kernels: bool,
    /// Of every cause that a rule saw in any block, whether or not its fix gains much.
    #[serde(skip)]
    pub(super) sizes: Vec<(&'static str, Nanos)>,
    /// Over the steps after warm-up.
    #[serde(skip)]
    pub(super) mean_step: Nanos,
    #[serde(skip)]
    pub(super) shows_all: bool,
}

impl Analysis {
    pub(super) fn without_steps(stragglers: Stragglers, memory: Alarms) -> Self {
        Self { stragglers, memory, ..Self::default() }
    }

    /// Trouble with memory, what to change, the latest changes and the verdict, in the order in which they are shown.
    pub fn cards(&self) -> Vec<Card> {
        let path = &self.path_with_operators;
        let whole = path.iter().map(|part| part.duration_ns).sum();
        let overhead = path.iter().find(|part| part.kind != TimeKind::Compute);
        let diagnosis = Diagnosis {
            largest_overhead: overhead.map(|part| (part.kind, ratio(part.duration_ns, whole))),
            stragglers: &self.stragglers,
            bottlenecks: &self.bottlenecks,
            together: self.together.as_ref(),
            mean_step: self.mean_step,
            mfu: self.efficiency.mfu,
            has_operators: self.has_operators,
            has_lost_work: self.has_lost_work,
        };
        let mut cards = diagnosis.cards(self.shows_all);
        let before_verdict = cards.iter().position(|card| card.topic == Topic::Verdict).unwrap_or(cards.len());
        let changes = self.changes[self.unshown_changes()..].iter().map(|change| change_card(&change.text));
        cards.splice(before_verdict..before_verdict, changes);
        let alarms = self.memory.cards();
        if !alarms.is_empty() {
            cards.retain(|card| card.lead != NOTHING_TO_CHANGE);
        }
        cards.splice(..0, alarms);
        cards
    }

    /// How much there is of a bottleneck's cause.
    pub(crate) fn size_of(&self, kind: &str) -> Nanos {
        self.sizes.iter().filter(|(seen, _)| *seen == kind).map(|&(_, size)| size).max().unwrap_or_default()
    }

    /// Whether every rule that could judge the other run could judge this one.
    pub(crate) fn shows_as_much_as(&self, other: &Self) -> bool {
        !self.has_lost_work
            && self.has_operators >= other.has_operators
            && self.has_kernels == other.has_kernels
            && self.stragglers.ranks.len() >= other.stragglers.ranks.len()
    }

    /// How many of the first changes have no card.
    pub(super) fn unshown_changes(&self) -> usize {
        if self.shows_all { 0 } else { self.changes.len().saturating_sub(SHOWN_CHANGES) }
    }
}
