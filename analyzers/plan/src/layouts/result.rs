//! The answer.

use marey_format::internal::Nanos;
use serde::Serialize;

use super::candidate::Candidate;
use super::cost::Breakdown;
use super::settings::Settings;

#[derive(Debug, Serialize)]
pub struct Layouts {
    /// Those that fit, fastest first, and then the others likewise.
    pub layouts: Vec<Layout>,
    /// Degrees that are impossible, with the reason.
    pub ruled_out: Vec<String>,
    pub world_size: i64,
    pub nodes: i64,
    pub global_batch: i64,
    pub blocks: usize,
    /// Those that are trained.
    pub parameters: i64,
    pub gpu: Option<String>,
    /// What tensors and the gaps between them may fill of one device.
    pub capacity_bytes: Option<i64>,
    pub assumptions: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Layout {
    pub name: String,
    #[serde(flatten)]
    pub candidate: Candidate,
    pub sharded: bool,
    /// `None` with no pipeline.
    pub schedule: Option<&'static str>,
    pub predicted_step_ns: Nanos,
    pub low_step_ns: Nanos,
    pub high_step_ns: Nanos,
    #[serde(flatten)]
    pub breakdown: Breakdown,
    pub mfu: Option<f64>,
    pub peak_memory_bytes: i64,
    pub memory: MemoryParts,
    pub fits: bool,
    /// Why it is not the first. `None` for the first.
    pub reason: Option<String>,
    #[serde(flatten)]
    pub settings: Settings,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct MemoryParts {
    pub parameters_bytes: i64,
    pub gradients_bytes: i64,
    pub optimizer_state_bytes: i64,
    pub activations_bytes: i64,
}

impl MemoryParts {
    pub(super) fn parts(&self) -> [(&'static str, i64); 4] {
        [
            ("parameters", self.parameters_bytes),
            ("gradients", self.gradients_bytes),
            ("optimizer state", self.optimizer_state_bytes),
            ("activations", self.activations_bytes),
        ]
    }
}
