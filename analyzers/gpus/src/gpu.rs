//! One GPU's ratings.

use serde::{Deserialize, Serialize};

/// A row of the table of GPUs. Rates of arithmetic are dense, with no sparsity.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub name: String,
    pub memory_gib: f64,
    pub bandwidth_gb_per_second: f64,
    pub fp32_tflops: f64,
    pub tf32_tflops: Option<f64>,
    pub fp16_tflops: Option<f64>,
    pub fp8_tflops: Option<f64>,
    /// To the other GPUs of a node, each way. Only the built-in rows have it.
    #[serde(skip)]
    pub link_gb_per_second: Option<f64>,
    /// The file and line of a user's own row.
    #[serde(default, skip_serializing)]
    pub origin: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    Fp32,
    Tf32,
    /// BF16 too, which is rated the same.
    Fp16,
    Fp8,
}

impl Precision {
    pub fn element_bytes(self) -> f64 {
        match self {
            Self::Fp32 | Self::Tf32 => 4.0,
            Self::Fp16 => 2.0,
            Self::Fp8 => 1.0,
        }
    }
}

impl Gpu {
    /// A precision that the GPU lacks runs in the next wider one.
    pub fn peak_flops_per_ns(&self, precision: Precision) -> f64 {
        let tflops = match precision {
            Precision::Fp32 => None,
            Precision::Tf32 => self.tf32_tflops,
            Precision::Fp16 => self.fp16_tflops,
            Precision::Fp8 => self.fp8_tflops.or(self.fp16_tflops),
        };
        tflops.unwrap_or(self.fp32_tflops) * 1e3
    }

    pub fn memory_bytes(&self) -> f64 {
        self.memory_gib * f64::from(1 << 30)
    }
}
