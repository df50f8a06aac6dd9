//! What a user asks of the placer.

use marey_format::internal::Nanos;
use marey_gpus::Gpu;
use serde::{Deserialize, Serialize};

use crate::base::{Bytes, Rate};

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PlaceRequest {
    pub devices: Vec<DeviceSpec>,
    pub objective: Objective,
    pub microbatches: Option<i64>,
    /// Besides the built-in ones.
    pub gpus: Vec<Gpu>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Objective {
    #[default]
    Throughput,
    Latency,
}

/// A device as the user describes it.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct DeviceSpec {
    /// `cpu`, `gpu`, a GPU's name, or none for one like the recorded one.
    pub device: Option<String>,
    /// Relative to the device that was measured.
    pub speed: Option<f64>,
    pub memory_bytes: Option<Bytes>,
    pub bandwidth_bytes_per_second: Option<Rate>,
    pub latency_ns: Option<Nanos>,
    pub origin: Option<String>,
}
