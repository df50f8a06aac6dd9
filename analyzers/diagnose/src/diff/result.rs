//! What `marey diff` answers. The fields are the keys of its JSON.

use marey_format::internal::{Nanos, Warnings};
use serde::Serialize;

use crate::model::Place;

#[derive(Debug, Serialize)]
pub struct Diff {
    pub verdict: Trend,
    /// Why the verdict or the gate is inconclusive.
    pub reason: Option<String>,
    /// The median steady step, or the mean of several runs' medians.
    pub before_step_ns: Nanos,
    pub after_step_ns: Nanos,
    pub before_steps: usize,
    pub after_steps: usize,
    pub before_runs: usize,
    pub after_runs: usize,
    pub change_percent: f64,
    /// The ends of the 90% interval, given enough steps.
    pub low_percent: Option<f64>,
    pub high_percent: Option<f64>,
    /// The mean of all steps after warm-up, with whatever interrupted them, and its change as above.
    pub before_mean_step_ns: Nanos,
    pub after_mean_step_ns: Nanos,
    pub mean_change_percent: f64,
    pub mean_low_percent: Option<f64>,
    pub mean_high_percent: Option<f64>,
    pub fail_over_percent: Option<f64>,
    pub gate: Option<Gate>,
    pub gate_reason: Option<String>,
    pub causes: Vec<TurnedCause>,
    pub kinds: Vec<Change>,
    pub annotations: Vec<Change>,
    pub operators: Vec<Change>,
    pub kernels: Vec<Change>,
    pub collectives: Vec<Change>,
    pub setup: Vec<Difference>,
    #[serde(flatten)]
    pub warnings: Warnings,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Trend {
    Slower,
    Faster,
    WithinNoise,
    Inconclusive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Gate {
    Passed,
    Failed,
    Inconclusive,
}

/// A straggler's cause or a bottleneck that only one side has.
#[derive(Debug, Serialize)]
pub struct TurnedCause {
    pub kind: &'static str,
    pub turn: Turn,
    /// What `analyze` predicts for its fix, in the run that has it.
    pub gain_ns: Nanos,
    #[serde(rename = "where")]
    pub places: Vec<Place>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Turn {
    Gone,
    New,
}

/// The change in one thing that steps spend time on. Times and calls are means per step after warm-up.
#[derive(Debug, Serialize)]
pub struct Change {
    pub name: String,
    pub before_ns: Nanos,
    pub after_ns: Nanos,
    pub change_ns: Nanos,
    pub low_ns: Option<Nanos>,
    pub high_ns: Option<Nanos>,
    /// `None` if there are too few steps to tell, or rows are missing.
    pub significant: Option<bool>,
    pub before_calls: Option<f64>,
    pub after_calls: Option<f64>,
    /// Set if one rank changed far more than any other.
    pub rank: Option<i32>,
}

/// A fact about where or how the runs were made, in which the sides differ.
#[derive(Debug, Serialize)]
pub struct Difference {
    pub name: String,
    /// The fact's values over all runs and ranks. Empty if the runs do not say.
    pub before: Vec<String>,
    pub after: Vec<String>,
    pub prevents_comparison: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum DiffError {
    #[error("{run}: {source}")]
    Unreadable { run: String, source: marey_graph::Error },
    #[error("the threshold is {0}; it must be a percentage of at least 0, such as 5")]
    Threshold(f64),
}
