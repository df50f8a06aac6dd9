//! What a rule about the whole job is, and what it proposes.

use marey_format::internal::Nanos;
use marey_graph::{Edits, Error};

use super::context::Context;
use crate::look::{Steps, Survey};
use crate::model::Place;

pub(crate) struct JobRule {
    /// The `kind` of its bottleneck in the JSON.
    pub kind: &'static str,
    /// The kinds of broader rules that would claim the same time. They come later in the list, and are priced for what
    /// is left after this one's fix.
    pub takes_from: &'static [&'static str],
    /// Gives `None` if the rule does not apply. It need not judge whether the gain is worth reporting.
    pub detect: fn(&Context) -> Result<Option<Candidate>, Error>,
}

/// What to try. It must fit what the trace shows, and never be what the job does already.
#[derive(Clone, Copy)]
pub(crate) struct Advice {
    /// In whole sentences. It says so if the fix changes numerics or takes memory.
    pub text: &'static str,
    /// A line or two of code, or nothing.
    pub example: &'static str,
}

/// What a gain rests on where the work must stay, and only runs faster.
#[derive(Clone, Copy)]
pub(crate) struct Assumption {
    /// Such as `pinned copies are 1.3 to 2 times as fast`.
    pub text: &'static str,
    /// The share of the gain that is left at the low end.
    pub sure_share: f64,
}

/// Something that may slow the whole job.
pub(crate) struct Candidate {
    pub remedy: Remedy,
    /// What the job would be like without the recording, where that differs from the trace for this cause.
    pub unrecorded: Option<Edits>,
    /// It could be seen only in these steps, so its share of them is taken to hold for all.
    pub seen_in: Steps,
    pub statement: Statement,
}

/// How a candidate is priced.
pub(crate) enum Remedy {
    /// The replay of these edits shows the job without it.
    Edits(Box<Edits>),
    /// No edit can stand for the remedy, so the rule gives the gain in the mean step.
    Gain(Nanos),
}

/// All that is said of a candidate, apart from its gain.
#[derive(Clone)]
pub(crate) struct Statement {
    pub claim: String,
    pub evidence: Vec<String>,
    pub advice: Advice,
    pub assumption: Option<Assumption>,
    pub places: Vec<Place>,
    /// What the cause itself takes in a step, however much of that is hidden. `None` if only the gain measures it.
    pub time: Option<Nanos>,
}

impl Candidate {
    /// `claim` says what is wrong and what the edits assume, as in `the job waits for its input; with data always
    /// ready`. The verdict goes on with `, the average step would go from 90 to 50 ms`.
    pub(super) fn new(edits: Edits, claim: impl Into<String>, advice: Advice) -> Self {
        let statement = Statement {
            claim: claim.into(),
            evidence: Vec::new(),
            advice,
            assumption: None,
            places: Vec::new(),
            time: None,
        };
        Self { remedy: Remedy::Edits(Box::new(edits)), unrecorded: None, seen_in: Steps::All, statement }
    }

    /// With the edits and the places that a survey found.
    pub(super) fn from_survey(survey: Survey, claim: impl Into<String>, advice: Advice) -> Self {
        let mut candidate = Self { seen_in: survey.steps, ..Self::new(survey.edits, claim, advice) };
        candidate.statement.time = Some(survey.time);
        candidate.at(survey.places)
    }

    pub(super) fn at(mut self, places: Vec<Place>) -> Self {
        self.statement.places = places;
        self
    }

    pub(super) fn with_evidence(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        self.statement.evidence.extend(lines);
        self
    }

    /// For a cause on the host that costs only as much as the GPU idles meanwhile. Events do not show that.
    pub(super) fn priced_by_idle_gpu(mut self, context: &Context) -> Self {
        if context.job.steady_steps().any(|step| step.is_between_events) {
            self.seen_in = Steps::WithOperators;
        }
        self
    }

    pub(super) fn assuming(mut self, assumption: Assumption) -> Self {
        self.statement.assumption = Some(assumption);
        self
    }
}
