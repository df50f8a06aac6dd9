//! What a user asks about sharing GPUs.

use serde::Deserialize;

use crate::base::{Bytes, Rate};

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ColocateRequest {
    /// The traces are those of these jobs alone, and then those of the shared runs.
    pub solo: Vec<String>,
    pub shared: Vec<SharedRun>,
    pub pairs: Vec<PairRow>,
    /// The jobs to assign. With none, all are.
    pub jobs: Vec<JobRow>,
    pub nodes: Option<i64>,
    pub gpus_per_node: Option<i64>,
    pub memory_bytes: Option<Bytes>,
    pub bandwidth_bytes_per_second: Option<Rate>,
    pub max_slowdown: Option<f64>,
    pub warnings: Vec<String>,
}

/// A trace of `job` while it ran beside `partner`.
#[derive(Debug, Deserialize)]
#[serde(from = "(String, String)")]
pub struct SharedRun {
    pub job: String,
    pub partner: String,
}

impl From<(String, String)> for SharedRun {
    fn from((job, partner): (String, String)) -> Self {
        Self { job, partner }
    }
}

/// A row of the table of measured pairs.
#[derive(Debug, Deserialize)]
pub struct PairRow {
    pub job: String,
    pub partner: String,
    pub speed: Option<f64>,
    pub fits: Option<bool>,
    pub origin: String,
}

/// A row of the table of jobs.
#[derive(Debug, Deserialize)]
pub struct JobRow {
    pub job: String,
    pub gpus: Option<i64>,
    pub memory_bytes: Option<Bytes>,
    /// How many times as long the job's step is when it spans nodes.
    pub network_slowdown: Option<f64>,
    pub origin: String,
}
