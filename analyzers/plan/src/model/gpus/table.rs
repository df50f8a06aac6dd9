//! GPUs, as their makers rate them.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::Precision;
use crate::{Error, refuse};

/// Rates are dense, with no sparsity.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub name: String,
    pub memory_gib: f64,
    pub bandwidth_gb_per_second: f64,
    pub fp32_tflops: f64,
    pub tf32_tflops: Option<f64>,
    pub fp16_tflops: Option<f64>,
    pub fp8_tflops: Option<f64>,
    #[serde(default, skip_serializing)]
    pub origin: Option<String>,
}

/// The name, GiB, GB/s, and TFLOP/s in FP32, TF32, FP16 and FP8, or zero. A model's commonest form comes first.
#[rustfmt::skip]
const BUILT_IN: [(&str, f64, f64, [f64; 4]); 21] = [
    ("B200",           179.0, 7700.0, [75.0,  1100.0, 2250.0, 4500.0]),
    ("H200",           140.0, 4800.0, [66.9,  494.7,  989.4,  1978.9]),
    ("H100 SXM",       80.0,  3350.0, [66.9,  494.7,  989.4,  1978.9]),
    ("H100 PCIe",      80.0,  2000.0, [51.2,  378.0,  756.0,  1513.0]),
    ("H100 NVL",       94.0,  3900.0, [60.0,  417.5,  835.5,  1670.5]),
    ("A100 SXM 80GB",  80.0,  2039.0, [19.5,  156.0,  312.0,  0.0]),
    ("A100 PCIe 80GB", 80.0,  1935.0, [19.5,  156.0,  312.0,  0.0]),
    ("A100 SXM 40GB",  40.0,  1555.0, [19.5,  156.0,  312.0,  0.0]),
    ("A100 PCIe 40GB", 40.0,  1555.0, [19.5,  156.0,  312.0,  0.0]),
    ("L40S",           45.0,  864.0,  [91.6,  183.0,  362.0,  733.0]),
    ("L40",            45.0,  864.0,  [90.5,  90.5,   181.0,  362.0]),
    ("L4",             22.5,  300.0,  [30.3,  60.0,   121.0,  242.0]),
    ("A10",            22.5,  600.0,  [31.2,  62.5,   125.0,  0.0]),
    ("RTX 4090",       24.0,  1008.0, [82.6,  82.6,   165.2,  330.3]),
    ("V100 SXM 32GB",  32.0,  900.0,  [15.7,  0.0,    125.0,  0.0]),
    ("V100 SXM 16GB",  16.0,  900.0,  [15.7,  0.0,    125.0,  0.0]),
    ("V100 PCIe 32GB", 32.0,  900.0,  [14.0,  0.0,    112.0,  0.0]),
    ("T4",             15.0,  320.0,  [8.1,   0.0,    65.0,   0.0]),
    ("P100 PCIe",      16.0,  732.0,  [9.3,   0.0,    18.7,   0.0]),
    ("P4",             8.0,   192.0,  [5.5,   0.0,    0.0,    0.0]),
    ("MI300X",         192.0, 5300.0, [163.4, 653.7,  1307.4, 2614.9]),
];

pub fn built_in_gpus() -> Vec<Gpu> {
    let gpu = |&(name, memory_gib, bandwidth_gb_per_second, rates): &(&str, f64, f64, [f64; 4])| {
        let [_, tf32_tflops, fp16_tflops, fp8_tflops] = rates.map(|rate| Some(rate).filter(|&rate| rate > 0.0));
        let (name, fp32_tflops) = (name.to_owned(), rates[0]);
        Gpu {
            name,
            memory_gib,
            bandwidth_gb_per_second,
            fp32_tflops,
            tf32_tflops,
            fp16_tflops,
            fp8_tflops,
            origin: None,
        }
    };
    BUILT_IN.iter().map(gpu).collect()
}

impl Gpu {
    /// In operations a nanosecond. A precision that it lacks runs in the next wider one.
    pub(crate) fn peak(&self, precision: Precision) -> f64 {
        let rate = match precision {
            Precision::Fp32 => None,
            Precision::Tf32 => self.tf32_tflops,
            Precision::Fp16 => self.fp16_tflops,
            Precision::Fp8 => self.fp8_tflops.or(self.fp16_tflops),
        };
        rate.unwrap_or(self.fp32_tflops) * 1e3
    }

    pub(crate) fn memory_bytes(&self) -> f64 {
        self.memory_gib * f64::from(1 << 30)
    }

    fn check(&self) -> Result<(), Error> {
        let rates = [self.tf32_tflops, self.fp16_tflops, self.fp8_tflops].into_iter().flatten();
        if rates
            .chain([self.memory_gib, self.bandwidth_gb_per_second, self.fp32_tflops])
            .any(|it| !(1e-3..=1e7).contains(&it))
        {
            refuse!(
                "{}: the figures of {} must be from 0.001 to 10,000,000; leave a precision that it lacks empty",
                self.origin.as_deref().unwrap_or("the table of GPUs"),
                self.name
            );
        }
        Ok(())
    }
}

/// Checks a user's own table.
pub(crate) fn check_gpus(gpus: &[Gpu]) -> Result<(), Error> {
    let mut names = BTreeSet::new();
    for gpu in gpus {
        gpu.check()?;
        if !names.insert(words(&gpu.name)) {
            let origin = gpu.origin.as_deref().unwrap_or("the table of GPUs");
            refuse!("{origin}: {} is listed twice; give each form a name of its own", gpu.name);
        }
    }
    Ok(())
}

/// `NVIDIA A100-SXM4-40GB` is `a100`, `sxm` and `40gb`.
fn words(name: &str) -> Vec<String> {
    let lower = (name.to_lowercase().replace(" gb", "gb") + " ").replace("40g ", "40gb ").replace("16g ", "16gb ");
    let words = lower
        .split(|c: char| !c.is_alphanumeric())
        .filter(|word| !["", "nvidia", "tesla", "geforce", "amd", "instinct"].contains(word));
    words
        .map(|word| {
            if word.starts_with("sxm") {
                "sxm"
            } else {
                word.strip_prefix("rtx").filter(|it| !it.is_empty()).unwrap_or(word)
            }
            .to_owned()
        })
        .collect()
}

/// The user's own GPUs come before the built-in ones.
pub(crate) fn find_gpu(name: &str, memory_bytes: Option<i64>, own: &[Gpu]) -> Result<Gpu, Error> {
    let (asked, all) = (words(name), [own, &built_in_gpus()].concat());
    let fit = |gpu: &Gpu| {
        let known = words(&gpu.name);
        let model = known.iter().find(|word| word.contains(|c: char| c.is_ascii_digit())).or(known.first())?;
        let has_that_memory = memory_bytes.is_some_and(|bytes| (bytes as f64 / gpu.memory_bytes() - 1.0).abs() < 0.1);
        asked
            .contains(model)
            .then(|| (known == asked, has_that_memory, known.iter().filter(|word| asked.contains(word)).count()))
    };
    match all.iter().rev().filter_map(|gpu| Some((fit(gpu)?, gpu))).max_by_key(|(fit, _)| *fit) {
        Some((_, gpu)) => {
            // A name may be that of a form with less memory than any row's, or of a slice of one.
            let stated = asked.iter().find_map(|word| word.strip_suffix("gb")?.parse::<f64>().ok());
            let smaller = stated.filter(|&gib| memory_bytes.is_none() && (1.0..0.9 * gpu.memory_gib).contains(&gib));
            Ok(Gpu { memory_gib: smaller.unwrap_or(gpu.memory_gib), ..gpu.clone() })
        }
        None => refuse!(
            "the GPU {name:?} is not in the table; describe it in a file for --gpu-table. The table has {}",
            all.iter().map(|gpu| gpu.name.as_str()).collect::<Vec<_>>().join(", ")
        ),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_driver_s_name_finds_its_row() {
        for (name, gib, row) in [
            ("NVIDIA H100 80GB HBM3", Some(79), "H100 SXM"),
            ("NVIDIA H100 PCIe", Some(79), "H100 PCIe"),
            ("h100", None, "H100 SXM"),
            ("NVIDIA A100-PG509-200", Some(39), "A100 SXM 40GB"),
            ("NVIDIA A100 80GB PCIe", None, "A100 PCIe 80GB"),
            ("Tesla V100-SXM2-16GB", None, "V100 SXM 16GB"),
            ("A100-40G", None, "A100 SXM 40GB"),
            ("rtx4090", None, "RTX 4090"),
            ("NVIDIA L40S", None, "L40S"),
        ] {
            assert_eq!(super::find_gpu(name, gib.map(|gib: i64| gib << 30), &[]).unwrap().name, row);
        }
        assert_eq!(super::find_gpu("Tesla P100-PCIE-12GB", None, &[]).unwrap().memory_gib, 12.0);
        assert!(super::find_gpu("NVIDIA A10G", None, &[]).is_err());
    }
}
