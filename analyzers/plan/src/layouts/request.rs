//! What a user asks.

use marey_format::internal::Nanos;
use marey_gpus::Gpu;
use serde::Deserialize;

use super::candidate::Sharding;
use crate::base::{Bytes, Error, MOST_RANKS, MOST_SAMPLES, Rate, check_count, refuse};

pub(super) const MOST_BLOCKS: i64 = 1024;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct LayoutsRequest {
    pub world_size: i64,
    pub nodes: Option<i64>,
    pub global_batch: Option<i64>,
    /// How many blocks the whole model has, if the recorded one had fewer.
    pub blocks: Option<i64>,
    pub gpu: Option<String>,
    /// What tensors may fill of one device.
    pub memory_bytes: Option<Bytes>,
    /// Of the outermost link.
    pub bandwidth_bytes_per_second: Option<Rate>,
    pub latency_ns: Option<Nanos>,
    /// Between the GPUs of a node.
    pub gpu_bandwidth_bytes_per_second: Option<Rate>,
    pub only: Restrictions,
    /// Besides the built-in ones.
    pub gpus: Vec<Gpu>,
    pub recorded_batch_size: Option<i64>,
    pub recorded_gpu: Option<String>,
    pub warnings: Vec<String>,
}

/// What is `None` is searched, or on where it can be.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Restrictions {
    pub tensor: Option<i64>,
    pub pipeline: Option<i64>,
    pub sharding: Option<Sharding>,
    pub microbatch_size: Option<i64>,
    pub chunks: Option<i64>,
    pub checkpointing: Option<bool>,
    pub sequence_parallel: Option<bool>,
    pub loss_parallel: Option<bool>,
}

impl LayoutsRequest {
    pub(super) fn check(&self) -> Result<(), Error> {
        for (name, count, most) in [
            ("world size", Some(self.world_size), MOST_RANKS),
            ("node count", self.nodes, self.world_size),
            ("global batch", self.global_batch, MOST_SAMPLES),
            ("recorded batch size", self.recorded_batch_size, MOST_SAMPLES),
            ("block count", self.blocks, MOST_BLOCKS),
            ("tensor degree", self.only.tensor, self.world_size),
            ("pipeline degree", self.only.pipeline, self.world_size),
            ("microbatch size", self.only.microbatch_size, MOST_SAMPLES),
            ("chunk count", self.only.chunks, MOST_BLOCKS),
        ] {
            if let Some(count) = count {
                check_count(name, count, most)?;
            }
        }
        if let Some(nodes) = self.nodes
            && self.world_size % nodes != 0
        {
            refuse!("{} ranks cannot be shared evenly among {nodes} nodes", self.world_size);
        }
        Ok(())
    }
}
