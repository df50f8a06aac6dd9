//! What the name of a kernel says about its arithmetic.

use crate::gpu::Precision;

/// Parts of the names of kernels that do arithmetic, in lower case.
const ARITHMETIC: [&str; 12] =
    ["gemm", "nvjet", "cijk_", "conv", "wgrad", "dgrad", "fprop", "flash", "fmha", "sdpa", "triton_tem", "xmma"];
/// Parts of those names that give the precision. The first row that fits decides.
const PRECISIONS: [(Precision, &[&str]); 5] = [
    (Precision::Fp8, &["e4m3", "e5m2", "fp8", "nvjet_q"]),
    (Precision::Tf32, &["tf32"]),
    (
        Precision::Fp16,
        &["f16", "fp16", "h884", "h1688", "hgemm", "half", "bfloat", "flash", "sdpa", "nvjet", "_bbs", "_hhs"],
    ),
    (Precision::Tf32, &["s1688", "tensorop"]),
    (Precision::Fp32, &["sgemm", "scudnn", "f32f32_f32f32", "engine<float"]),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KernelName {
    /// It is a matrix product, a convolution or attention.
    pub is_arithmetic: bool,
    pub precision: Option<Precision>,
}

impl KernelName {
    pub fn read(name: &str) -> Self {
        // A conversion is no convolution.
        let name = name.to_ascii_lowercase().replace("convert", "");
        let has_any = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        // Inductor names its pointwise kernels and reductions after the operators around them.
        let is_fused_streaming = name.starts_with("triton_p") || name.starts_with("triton_red");
        if !has_any(&ARITHMETIC) || is_fused_streaming {
            return Self { is_arithmetic: false, precision: None };
        }
        let precision = PRECISIONS.iter().find(|(_, parts)| has_any(parts)).map(|&(precision, _)| precision);
        Self { is_arithmetic: true, precision }
    }
}

impl Precision {
    /// The precision of a tensor's type, as PyTorch's profiler names it. A `float` may run in either of two.
    pub fn from_dtype(dtype: &str) -> Option<Self> {
        match dtype.to_ascii_lowercase().as_str() {
            "half" | "bfloat16" => Some(Self::Fp16),
            name if name.contains("float8") => Some(Self::Fp8),
            _ => None,
        }
    }
}
