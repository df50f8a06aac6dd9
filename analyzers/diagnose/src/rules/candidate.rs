//! What a rule about the whole job is, and what it proposes.

use marey_format::internal::Nanos;
use marey_graph::{Edits, Error};

use super::context::Context;

pub(crate) struct JobRule {
    /// The `kind` of its bottleneck in the JSON.
    pub kind: &'static str,
    /// What to try, in whole sentences.
    pub advice: &'static str,
    /// Gives `None` if the rule does not apply. It need not judge whether the gain is worth reporting.
    pub detect: fn(&Context) -> Result<Option<Candidate>, Error>,
}

/// Something that may slow the whole job.
pub(crate) struct Candidate {
    pub remedy: Remedy,
    pub claim: Claim,
}

/// How a candidate is priced.
pub(crate) enum Remedy {
    /// The replay of these edits shows the job without it.
    Edits(Box<Edits>),
    /// No edit can stand for the remedy, so the rule gives the gain in the mean step.
    Gain(Nanos),
}

/// Words the claim, given the share of a step that the remedy gains.
pub(crate) type Claim = Box<dyn Fn(f64) -> String>;

impl Candidate {
    /// `claim` says what is wrong and what the edits assume, as in `the job waits for its input; with data always
    /// ready`. The verdict goes on with `, the step would go from 90 to 50 ms`.
    pub(super) fn new(edits: Edits, claim: impl Into<String>) -> Self {
        let claim = claim.into();
        Self { remedy: Remedy::Edits(Box::new(edits)), claim: Box::new(move |_| claim.clone()) }
    }
}
