//! What `marey summary` answers. The fields are the keys of its JSON.

use marey_format::internal::{Nanos, Warnings};
use serde::Serialize;

use crate::tables::TimeSplit;

#[derive(Debug, Serialize)]
pub struct Summary {
    pub ranks: Vec<RankSummary>,
    #[serde(flatten)]
    pub warnings: Warnings,
}

#[derive(Debug, Default, Serialize)]
pub struct RankSummary {
    pub rank: i32,
    pub host: Option<String>,
    pub steps: usize,
    /// The median step as this rank alone saw it, with the kernels that its devices finish after the marks. The first
    /// step of each recording is left out, unless there is no other.
    pub median_step_ns: Option<Nanos>,
    pub collective_count: usize,
    pub kernel_count: i64,
    pub kernel_ns: Nanos,
    pub gpu_busy_ns: Nanos,
    pub compute_ns: Nanos,
    pub comm_ns: Nanos,
    pub overlap_ns: Nanos,
    /// Summed over the rank's devices. `None` without device work.
    pub time_split: Option<TimeSplit>,
}
