//! Which kernels communicate. They wait inside for other ranks, so their length says nothing of their own device.
//!
//! The recorder, the importers and the analyzers all ask here, so that they agree.

use crate::base::pattern::matches;
use crate::tables::names::{NameId, words};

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
    // DeepEP, and the same kernels inside DeepSeek
    "deep_ep::",
    "dpsk::ep::",
    // The all-reduces of vLLM, SGLang, TensorRT-LLM and FlashInfer
    "cross_device_reduce",
    "quickreduce::",
    "shotallreducekernel",
    "allreduce_fusion_kernel",
    // Transformer Engine
    "userbuffers_",
];

/// Parts of the names of kernels that only compute, though they hold one of the above.
const LOCAL: &[&str] = &[
    // DeepEP counts the tokens for each expert.
    "get_dispatch_layout",
    // Inductor names a fused kernel after the operators around it too.
    "triton_poi_fused",
    "triton_per_fused",
    "triton_red_fused",
    "triton_tem_fused",
];

/// It is slow enough that callers ask once for each name.
pub fn is_communication_kernel(name: &str) -> bool {
    let lower = name.to_ascii_lowercase();
    let holds_any = |parts: &[&str]| parts.iter().any(|part| lower.contains(part));
    let is_listed = |list: String| list.split(',').map(str::trim).any(|pattern| matches(pattern, name));
    (holds_any(KNOWN) && !holds_any(LOCAL)) || std::env::var(VARIABLE).is_ok_and(is_listed)
}

/// Whether the host spins on memory that this kernel writes, and so waits for it in no call that a profiler sees.
/// DeepEP does that to learn how many tokens will come.
pub fn is_polled_by_host(name: &str) -> bool {
    name.contains("notify_dispatch")
}

/// Such as `all_gather` for `c10d::_allgather_base_`, `nccl:all_gather` or `ncclDevKernel_AllGather_RING_LL`.
pub fn operation_named(name: &str) -> NameId {
    // A name that holds another comes before it. NCCL's `SendRecv` kernel carries any mix of messages.
    const SPELLINGS: &[(&str, NameId)] = &[
        ("barrier", words::BARRIER),
        ("reducescatter", words::REDUCE_SCATTER),
        ("allreduce", words::ALL_REDUCE),
        ("crossdevicereduce", words::ALL_REDUCE),
        ("quickreduce", words::ALL_REDUCE),
        ("allgather", words::ALL_GATHER),
        ("alltoall", words::ALL_TO_ALL),
        ("broadcast", words::BROADCAST),
        ("bcast", words::BROADCAST),
        ("sendrecv", words::UNKNOWN),
        ("send", words::SEND),
        ("recv", words::RECV),
        ("gather", words::GATHER),
        ("scatter", words::SCATTER),
        ("reduce", words::REDUCE),
    ];
    // The parameters' types say nothing of the operation.
    let name = name.replace("(anonymous namespace)", "");
    let letters = name.split('(').next().unwrap_or_default().to_ascii_lowercase().replace(['_', '-'], "");
    SPELLINGS.iter().find(|(spelling, _)| letters.contains(spelling)).map_or(words::UNKNOWN, |&(_, op)| op)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_that_wait_for_peers_communicate_and_their_neighbours_compute() {
        let communicating = [
            ("ncclDevKernel_AllGather_RING_LL(ncclDevComm*, unsigned long, ncclWork*)", words::ALL_GATHER),
            ("void dpsk::ep::internode::combine<false, 8>(int4*, float*)", words::UNKNOWN),
            ("void deep_ep::intranode::notify_dispatch<8>(int const*)", words::UNKNOWN),
            ("void vllm::cross_device_reduce_1stage<__half, 2>(vllm::RankData*)", words::ALL_REDUCE),
            ("void (anonymous namespace)::two_shot_all_reduce_kernel<float>(float**)", words::ALL_REDUCE),
        ];
        for (name, op) in communicating {
            assert!(is_communication_kernel(name), "{name}");
            assert_eq!(operation_named(name), op, "{name}");
        }
        for name in [
            "void dpsk::ep::cuda::get_dispatch_layout<256, 32, 8>(long const*)",
            "void cutlass::device_kernel<dpsk::grouped_gemm::cuda::fp8_ptp128c::GemmKernel>()",
            "triton_poi_fused_add_one_shot_all_reduce_3",
        ] {
            assert!(!is_communication_kernel(name), "{name}");
        }
    }
}
