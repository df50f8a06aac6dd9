//! What a user asks of some traces.

use marey_gpus::Gpu;
use serde::Deserialize;

use crate::base::Config;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PredictRequest {
    pub configs: Vec<Config>,
    /// Besides the built-in ones.
    pub gpus: Vec<Gpu>,
    /// For traces that do not say: one for each, or none.
    pub recorded_batch_sizes: Vec<i64>,
    pub recorded_gpu: Option<String>,
    pub warnings: Vec<String>,
}
