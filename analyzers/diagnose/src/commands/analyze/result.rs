//! What `marey analyze` answers. The fields are the keys of its JSON.

use marey_format::internal::Nanos;
use marey_graph::{RankNumber, StepNumber};
use serde::Serialize;

use crate::commands::critical_path::KindShare;
use crate::history::{Onset, StepTime, WallTime};
use crate::model::{Bottleneck, Card, Stragglers};
use crate::verdict::{bottleneck_cards, change_card, verdict_cards};

const SHOWN_CHANGES: usize = 3;

#[derive(Debug, Serialize)]
pub struct Analysis {
    #[serde(flatten)]
    pub stragglers: Stragglers,
    /// Lasting changes in the step time, in order.
    pub changes: Vec<Onset>,
    /// `None` if the trace marks no steps.
    pub wall_time: Option<WallTime>,
    pub measured_step_ns: Nanos,
    pub warm_up_steps: Vec<StepNumber>,
    /// The critical path of an average steady step, the largest kind first.
    pub path: Vec<KindShare>,
    /// Empty where there is a straggler, which comes first and distorts the rest.
    pub bottlenecks: Vec<Bottleneck>,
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
    pub(super) is_mostly_light: bool,
}

impl Analysis {
    /// The latest changes, the verdict and the bottlenecks, in the order in which they are shown.
    pub fn cards(&self) -> Vec<Card> {
        let mut cards: Vec<_> =
            self.changes[self.unshown_changes()..].iter().map(|change| change_card(&change.text)).collect();
        cards.extend(verdict_cards(&self.stragglers));
        cards.extend(bottleneck_cards(&self.bottlenecks));
        cards
    }

    /// How many of the first changes have no card.
    pub(super) fn unshown_changes(&self) -> usize {
        self.changes.len().saturating_sub(SHOWN_CHANGES)
    }
}
