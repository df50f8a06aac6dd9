//! A layout in the words of torchtitan and of Megatron-LM.

use serde::Serialize;

use super::candidate::{Candidate, Sharding};
use super::workload::Workload;

#[derive(Clone, Debug, Serialize)]
pub struct Settings {
    /// Lines of Python for a recipe of torchtitan 0.4.
    pub torchtitan: Vec<String>,
    /// Arguments for Megatron-LM's training scripts.
    pub megatron: Vec<String>,
}

impl Settings {
    pub(super) fn new(candidate: &Candidate, workload: &Workload) -> Self {
        Self { torchtitan: torchtitan(candidate, workload), megatron: megatron(candidate, workload) }
    }
}

fn torchtitan(candidate: &Candidate, workload: &Workload) -> Vec<String> {
    let degrees = &candidate.degrees;
    let mut lines = Vec::new();
    let mut set = |name: &str, value: &dyn std::fmt::Display| lines.push(format!("config.{name} = {value}"));
    set("parallelism.data_parallel_replicate_degree", &(degrees.data / degrees.shards));
    set("parallelism.data_parallel_shard_degree", &degrees.shards);
    // torchtitan has no ZeRO-1. FSDP that keeps its parameters gathered comes nearest.
    if degrees.sharding == Sharding::Optimizer {
        set("parallelism.fsdp_reshard_after_forward", &r#""never""#);
    }
    set("parallelism.tensor_parallel_degree", &degrees.tensor);
    if degrees.tensor > 1 && !candidate.sequence_parallel {
        set("parallelism.enable_sequence_parallel", &"False");
    }
    set("parallelism.pipeline_parallel_degree", &degrees.pipeline);
    if degrees.pipeline > 1 {
        set("parallelism.num_pp_microbatches", &candidate.microbatches);
        set("parallelism.pipeline_parallel_first_stage_less_layers", &0);
        set("parallelism.pipeline_parallel_last_stage_less_layers", &0);
        let schedule = if candidate.chunks > 1 { r#""Interleaved1F1B""# } else { r#""1F1B""# };
        set("parallelism.pipeline_parallel_schedule", &schedule);
    }
    if candidate.chunks > 1 {
        let in_a_chunk = workload.block_count as i64 / (degrees.pipeline * candidate.chunks);
        set("parallelism.pipeline_parallel_layers_per_stage", &in_a_chunk);
    }
    if let Some(length) = workload.facts.sequence_length {
        let tokens = |samples: i64| (samples as u64).saturating_mul(length);
        set("training.num_tokens_per_microbatch_per_dp_rank", &tokens(candidate.microbatch_size));
        set("training.num_tokens_per_train_step", &tokens(workload.global_batch));
    }
    set("activation_remat", &if candidate.checkpointing { "FullActivationRematConfig()" } else { "None" });
    lines
}

fn megatron(candidate: &Candidate, workload: &Workload) -> Vec<String> {
    let degrees = &candidate.degrees;
    let mut words = vec![
        format!("--tensor-model-parallel-size={}", degrees.tensor),
        format!("--pipeline-model-parallel-size={}", degrees.pipeline),
        format!("--micro-batch-size={}", candidate.microbatch_size),
        format!("--global-batch-size={}", workload.global_batch),
    ];
    if candidate.chunks > 1 {
        words.push(format!("--num-virtual-stages-per-pipeline-rank={}", candidate.chunks));
    }
    if !workload.block_count.is_multiple_of(degrees.pipeline as usize) {
        let stages = candidate.stage_blocks(workload.block_count);
        let stages: Vec<_> = stages.iter().map(|blocks| format!("t*{}", blocks.len())).collect();
        words.push(format!("--pipeline-model-parallel-layout=E{}L", stages.join("|")));
    }
    if degrees.shards > 1 && degrees.shards < degrees.data {
        words.push(format!("--num-distributed-optimizer-instances={}", degrees.data / degrees.shards));
    }
    let shards_parameters = degrees.sharding == Sharding::Parameters;
    for (is_wanted, flags) in [
        (candidate.sequence_parallel, "--sequence-parallel"),
        (degrees.data > 1, "--overlap-grad-reduce"),
        (degrees.sharding != Sharding::None, "--use-distributed-optimizer"),
        (shards_parameters, "--use-megatron-fsdp --data-parallel-sharding-strategy=optim_grads_params"),
        (candidate.checkpointing, "--recompute-granularity=full --recompute-method=uniform --recompute-num-layers=1"),
    ] {
        if is_wanted {
            words.extend(flags.split(' ').map(str::to_owned));
        }
    }
    words
}
