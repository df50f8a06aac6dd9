//! One way to lay a job out.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::measure::Schedule;

/// Ranks are numbered by tensor first, then by data, then by pipeline, as Megatron and torchtitan number them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Degrees {
    pub data: i64,
    pub tensor: i64,
    pub pipeline: i64,
    pub sharding: Sharding,
    /// How many of the data-parallel ranks share one copy of what is sharded.
    pub shards: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sharding {
    None,
    /// ZeRO-1: each rank updates a share of the parameters.
    Optimizer,
    /// FSDP, or ZeRO-3: a block's parameters are gathered for each pass through it.
    Parameters,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Candidate {
    #[serde(flatten)]
    pub degrees: Degrees,
    /// The passes of one copy of the model in a step. With no pipeline, their gradients are accumulated.
    pub microbatches: i64,
    pub microbatch_size: i64,
    /// The stages that each rank of the pipeline holds. More than one are interleaved.
    pub chunks: i64,
    /// A block keeps only its input, and is computed again for its backward pass.
    pub checkpointing: bool,
    /// What tensor parallelism leaves whole is divided along the sequence.
    pub sequence_parallel: bool,
    /// The loss is computed on the split logits, which are otherwise gathered.
    pub loss_parallel: bool,
}

impl Candidate {
    pub(super) fn schedule(&self) -> Schedule {
        match self.chunks {
            1 => Schedule::OneForwardOneBackward,
            chunks => Schedule::Interleaved { chunks: chunks as usize },
        }
    }

    /// The blocks of each stage. The first stages take those that are left over, since the last has the loss too.
    pub(super) fn stage_blocks(&self, blocks: usize) -> Vec<Range<usize>> {
        let stages = (self.degrees.pipeline * self.chunks) as usize;
        let first_of = |stage: usize| stage * (blocks / stages) + stage.min(blocks % stages);
        (0..stages).map(|stage| first_of(stage)..first_of(stage + 1)).collect()
    }
}

impl Degrees {
    /// Such as `data 16 (FSDP), tensor 2`.
    pub(super) fn in_words(&self) -> String {
        let mut parts = Vec::new();
        if self.data > 1 {
            let sharding = self.sharding_in_words().map(|words| format!(" ({words})")).unwrap_or_default();
            parts.push(format!("data {}{sharding}", self.data));
        }
        for (name, degree) in [("tensor", self.tensor), ("pipeline", self.pipeline)] {
            if degree > 1 {
                parts.push(format!("{name} {degree}"));
            }
        }
        if parts.is_empty() { "one device".to_owned() } else { parts.join(", ") }
    }

    pub(super) fn sharding_in_words(&self) -> Option<String> {
        match self.sharding {
            Sharding::None => None,
            Sharding::Optimizer => Some("ZeRO-1".to_owned()),
            Sharding::Parameters if self.shards == self.data => Some("FSDP".to_owned()),
            Sharding::Parameters => Some(format!("HSDP {}", self.shards)),
        }
    }
}
