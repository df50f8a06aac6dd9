//! The memory of a candidate's fullest rank.

use super::stages::Stages;
use crate::base::Bytes;
use crate::layouts::candidate::{Degrees, Sharding};

/// FSDP holds the unit that runs and the one that is fetched, and a gradient that is being scattered.
const GATHERED_UNITS: f64 = 3.0;
/// Activations come and go, and leave gaps that the allocator cannot use. Weights stay in place and leave none. These are
/// shares of the activations, and they add up.
const GAPS: f64 = 0.05;
/// A tensor that NCCL reads or writes cannot be reused until its stream has caught up.
const GAPS_OF_TENSOR_PARALLELISM: f64 = 0.1;
/// A pipeline frees each microbatch's activations among those of others, and has buffers for messages.
const GAPS_OF_A_PIPELINE: f64 = 0.2;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Memory {
    pub parameters: Bytes,
    pub gradients: Bytes,
    pub optimizer_state: Bytes,
    pub activations: Bytes,
}

impl Memory {
    pub(crate) fn total(&self) -> Bytes {
        self.parameters + self.gradients + self.optimizer_state + self.activations
    }
}

pub(crate) fn peak_memory(stages: &Stages) -> Memory {
    let ranks = (0..stages.ranks()).map(|rank| memory_of(stages, rank));
    ranks.max_by(|a, b| a.total().total_cmp(&b.total())).unwrap_or_default()
}

fn memory_of(stages: &Stages, rank: usize) -> Memory {
    let degrees = &stages.candidate.degrees;
    let shards = degrees.shards as f64;
    let weights = stages.weights_on(rank);
    let mut memory = Memory {
        parameters: weights.bytes,
        gradients: weights.gradient_bytes,
        optimizer_state: weights.optimizer_bytes / shards,
        activations: activations(stages, rank),
    };
    if degrees.sharding == Sharding::Parameters {
        let largest = stages.units_on(rank).map(|unit| unit.weights.bytes).fold(Bytes::ZERO, Bytes::max);
        memory.parameters = weights.bytes / shards + (largest * GATHERED_UNITS).min(weights.bytes);
        memory.gradients = weights.gradient_bytes / shards;
    }
    memory
}

fn activations(stages: &Stages, rank: usize) -> Bytes {
    let candidate = stages.candidate;
    let in_flight = candidate.schedule().in_flight(rank, stages.ranks(), candidate.microbatches as usize);
    let in_one_round: Bytes = stages.units_on(rank).map(|unit| unit.kept).sum();
    let mut kept = in_one_round * (in_flight as f64 / candidate.chunks as f64);
    // The last stage runs each backward pass at once, so it holds one microbatch however many its rank does.
    if rank + 1 == stages.ranks()
        && let Some(after) = stages.units_on(rank).next_back()
    {
        kept -= after.kept * (in_flight as f64 / candidate.chunks as f64 - 1.0);
    }
    let working = stages.units_on(rank).map(|unit| unit.working).fold(Bytes::ZERO, Bytes::max);
    (kept + working) * (1.0 + share_of_gaps(&candidate.degrees))
}

fn share_of_gaps(degrees: &Degrees) -> f64 {
    let mut share = GAPS;
    if degrees.tensor > 1 {
        share += GAPS_OF_TENSOR_PARALLELISM;
    }
    if degrees.pipeline > 1 {
        share += GAPS_OF_A_PIPELINE;
    }
    share
}
