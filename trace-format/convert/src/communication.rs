//! The many spellings of communications and element types, in the format's own words.

use marey_format::internal::{NameId, words};

/// Such as `all_gather` for `c10d::_allgather_base_`, `nccl:all_gather` or `ncclDevKernel_AllGather_RING_LL`.
pub(crate) fn operation(name: &str) -> NameId {
    // A name that holds another comes before it. NCCL's `SendRecv` kernel carries any mix of messages.
    const SPELLINGS: &[(&str, NameId)] = &[
        ("barrier", words::BARRIER),
        ("reducescatter", words::REDUCE_SCATTER),
        ("allreduce", words::ALL_REDUCE),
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
    let letters = name.split('(').next().unwrap_or(name).to_ascii_lowercase().replace(['_', '-'], "");
    SPELLINGS.iter().find(|(spelling, _)| letters.contains(spelling)).map_or(words::UNKNOWN, |&(_, op)| op)
}

pub(crate) fn is_nccl_kernel(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    name.contains("nccl") || name.contains("rccl")
}

/// False for the many CUDA and HIP calls that only ask or order.
pub(crate) fn may_launch(api_call: &str) -> bool {
    const IDLE: &[&str] = &["Event", "Get", "Attribute", "Capturing", "Occupancy", "Synchronize", "Query", "Error"];
    !IDLE.iter().any(|word| api_call.contains(word))
}

/// PyTorch's name and the size in bytes, of a type as C++ or `ScalarType` spells it.
pub(crate) fn element_type(name: &str) -> Option<(&'static str, i64)> {
    Some(match name.trim_start_matches("c10::").to_ascii_lowercase().as_str() {
        "float" | "float32" => ("float32", 4),
        "double" | "float64" => ("float64", 8),
        "half" | "float16" => ("float16", 2),
        "bfloat16" => ("bfloat16", 2),
        "long" | "long int" | "long long" | "int64" => ("int64", 8),
        "int" | "int32" => ("int32", 4),
        "short" | "short int" | "int16" => ("int16", 2),
        "char" | "signed char" | "int8" => ("int8", 1),
        "byte" | "unsigned char" | "uint8" => ("uint8", 1),
        "bool" => ("bool", 1),
        "float8_e4m3fn" => ("float8_e4m3fn", 1),
        "float8_e5m2" => ("float8_e5m2", 1),
        "complexfloat" | "complex<float>" => ("complex64", 8),
        "complexdouble" | "complex<double>" => ("complex128", 16),
        _ => return None,
    })
}
