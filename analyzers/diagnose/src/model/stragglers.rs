//! The verdict on whether some ranks hold the others up.

use marey_format::internal::{Nanos, Warnings};
use marey_graph::RankNumber;
use serde::Serialize;

use super::finding::Finding;

#[derive(Debug, Default, Serialize)]
pub struct Stragglers {
    pub verdict: Verdict,
    pub reason: String,
    /// The mean step over what it would be with all costs spread evenly.
    pub slowdown: Option<f64>,
    /// The largest gain first.
    pub findings: Vec<Finding>,
    pub ranks: Vec<RankWaiting>,
    /// The ranks with which most waiting begins, the most blamed first. A pipeline has none: all its stages are late.
    pub late_ranks: Vec<RankNumber>,
    pub collectives: Vec<CollectiveKind>,
    #[serde(flatten)]
    pub warnings: Warnings,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Stragglers,
    Healthy,
    #[default]
    Inconclusive,
}

/// Waiting and blame are means per steady step.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct RankWaiting {
    pub rank: RankNumber,
    pub wait_ns: Nanos,
    pub blame_ns: Nanos,
    pub clock_offset_ns: Option<Nanos>,
    pub clock_error_ns: Option<Nanos>,
}

/// The steady collectives of one operation, size and group.
#[derive(Debug, Serialize)]
pub struct CollectiveKind {
    pub op: String,
    pub group_name: Option<String>,
    pub group_size: usize,
    pub bytes: Option<i64>,
    pub count: usize,
    /// The median.
    pub transfer_ns: Nanos,
    /// The mean over the members.
    pub wait_ns: Nanos,
    pub algorithm_bytes_per_second: Option<f64>,
    pub bus_bytes_per_second: Option<f64>,
}
