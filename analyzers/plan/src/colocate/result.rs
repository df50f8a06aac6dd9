//! The answer. Every speed is a share of the job's speed when it is alone.

use serde::Serialize;

#[derive(Debug, Default, Serialize)]
pub struct Colocation {
    pub jobs: Vec<JobSummary>,
    /// Every ordered pair, by job and then by partner.
    pub pairs: Vec<Pair>,
    /// The pair most worth measuring.
    pub next_pair: Option<[String; 2]>,
    pub assignment: Vec<AssignedJob>,
    pub waiting: Vec<String>,
    /// In GPUs' worth of work: with the assignment, and if the jobs took turns.
    pub total_speed: Option<f64>,
    pub unshared_speed: Option<f64>,
    pub gain: Option<f64>,
    pub assumptions: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct JobSummary {
    pub job: String,
    pub gpus: i64,
    pub busy_share: Option<f64>,
    pub memory_bytes: Option<i64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Pair {
    pub job: String,
    pub partner: String,
    pub speed: f64,
    pub low: f64,
    pub high: f64,
    pub source: Source,
    /// Whether the two fit in a GPU's memory, if that is known.
    pub fits: Option<bool>,
}

impl Pair {
    pub(super) fn may_fit(&self) -> bool {
        self.fits != Some(false)
    }
}

/// Where a pair's speed comes from.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Measured,
    /// From other pairs.
    Learned,
    /// From solo traces.
    Estimate,
}

#[derive(Debug, Serialize)]
pub struct AssignedJob {
    pub job: String,
    pub speed: f64,
    pub partners: Vec<String>,
    pub nodes: Vec<OnNode>,
}

/// A job's GPUs on one node.
#[derive(Debug, Serialize)]
pub struct OnNode {
    pub node: usize,
    pub gpus: Vec<usize>,
    pub environment: String,
}
