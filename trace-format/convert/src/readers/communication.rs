//! The many spellings of communications and element types, in the format's own words.

pub(crate) use marey_format::internal::operation_named as operation;
use marey_format::internal::{NameId, is_communication_kernel};

/// The operation that a kernel seems to carry, if it communicates.
pub(crate) fn carried_by(kernel: &str) -> Option<NameId> {
    is_communication_kernel(kernel).then(|| operation(kernel))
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
