//! The answer.

use marey_format::internal::Nanos;
use serde::Serialize;

use crate::base::{Config, Notes};
use crate::model::MeasuredLink;

#[derive(Debug, Serialize)]
pub struct Predictions {
    /// The last prediction again, which is the only one unless there was a sweep.
    #[serde(flatten)]
    pub last: Prediction,
    pub predictions: Vec<Prediction>,
    pub links: Vec<MeasuredLink>,
    pub assumptions: Vec<String>,
    pub warnings: Vec<String>,
}

impl Predictions {
    pub(super) fn new(predictions: Vec<Prediction>, links: Vec<MeasuredLink>, notes: Notes) -> Self {
        let last = predictions.last().cloned().unwrap_or_default();
        Self { last, predictions, links, assumptions: notes.assumptions, warnings: notes.warnings }
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Prediction {
    #[serde(flatten)]
    pub config: Config,
    pub predicted_step_ns: Nanos,
    pub low_step_ns: Nanos,
    pub high_step_ns: Nanos,
    /// These three add up to the step.
    pub compute_ns: Nanos,
    pub exposed_communication_ns: Nanos,
    pub idle_ns: Nanos,
    pub samples_per_second: Option<f64>,
    /// On the fullest device.
    pub peak_memory_bytes: Option<i64>,
    pub device_memory_bytes: Option<i64>,
    pub fits: Option<bool>,
    pub is_host_bound: bool,
    /// The run that the prediction starts from. A table has no such run.
    pub recorded: Option<Config>,
    pub measured_step_ns: Option<Nanos>,
}
