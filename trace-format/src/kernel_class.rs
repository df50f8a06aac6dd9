//! Which kernels communicate. They wait inside for other ranks, so their length says nothing of their own device.
//!
//! The recorder, the importers and the analyzers all ask here, so that they agree.

use crate::pattern::matches;

/// Patterns separated by commas, for kernels that this table does not know.
const VARIABLE: &str = "MAREY_COMMUNICATION_KERNELS";

/// Parts of names, in lower case.
const KNOWN: &[&str] = &[
    "nccl",
    "rccl",
    "msccl",
    "nvshmem",
    // PyTorch's symmetric memory
    "symmetric_memory::",
    "multimem_all_",
    "multimem_one_shot_",
    "one_shot_all_reduce",
    "two_shot_all_reduce",
    // DeepEP
    "deep_ep::",
    // The all-reduces of vLLM, SGLang, TensorRT-LLM and FlashInfer
    "cross_device_reduce",
    "quickreduce::",
    "shotallreducekernel",
    "allreduce_fusion_kernel",
    // Transformer Engine
    "userbuffers_",
];

/// It is slow enough that callers ask once for each name.
pub fn is_communication_kernel(name: &str) -> bool {
    let lower = name.to_ascii_lowercase();
    let is_listed = |list: String| list.split(',').map(str::trim).any(|pattern| matches(pattern, name));
    KNOWN.iter().any(|part| lower.contains(part)) || std::env::var(VARIABLE).is_ok_and(is_listed)
}
