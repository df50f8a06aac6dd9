//! One thing that `watch` says. The fields are the keys of its JSON.

use marey_format::internal::{Nanos, Warnings};
use marey_graph::{RankNumber, StepNumber};
use serde::Serialize;

use crate::hang::Outcome;
use crate::history::OnsetCause;

#[derive(Serialize)]
pub struct Event {
    /// `attempt`, `change`, `straggler`, `hang`, `leak`, `out_of_memory`, `recovered`, `progress` or `ended`.
    pub kind: &'static str,
    pub attempt: usize,
    /// The last step that finished, or the first of a change.
    pub step: Option<StepNumber>,
    #[serde(flatten)]
    pub warnings: Warnings,
    #[serde(flatten)]
    pub(super) details: Option<Details>,
    pub text: String,
}

/// The further keys of some kinds of event.
#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Details {
    Change { before_step_ns: Nanos, after_step_ns: Nanos, cause: OnsetCause, ranks: Vec<RankNumber> },
    Straggler { ranks: Vec<RankNumber>, hosts: Vec<String>, cause: &'static str, gain_ns: Nanos },
    Hang { verdict: Outcome, culprits: Vec<i32> },
    Leak { ranks: Vec<i32>, bytes_per_step: f64, runs_out_at_step: Option<i64> },
    OutOfMemory { ranks: Vec<i32> },
    Progress { step_ns: Option<Nanos> },
}
