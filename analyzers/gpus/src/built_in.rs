//! The GPUs that marey knows without being told.

use crate::gpu::Gpu;

/// The name, GiB, GB/s of memory and of the link to a node's other GPUs, and TFLOP/s in FP32, TF32, FP16 and FP8, or zero. A model's commonest form comes first.
#[rustfmt::skip]
const BUILT_IN: [(&str, f64, f64, f64, [f64; 4]); 21] = [
    ("B200",           179.0, 7700.0, 900.0, [75.0,  1100.0, 2250.0, 4500.0]),
    ("H200",           140.0, 4800.0, 450.0, [66.9,  494.7,  989.4,  1978.9]),
    ("H100 SXM",       80.0,  3350.0, 450.0, [66.9,  494.7,  989.4,  1978.9]),
    ("H100 PCIe",      80.0,  2000.0, 64.0,  [51.2,  378.0,  756.0,  1513.0]),
    ("H100 NVL",       94.0,  3900.0, 64.0,  [60.0,  417.5,  835.5,  1670.5]),
    ("A100 SXM 80GB",  80.0,  2039.0, 300.0, [19.5,  156.0,  312.0,  0.0]),
    ("A100 PCIe 80GB", 80.0,  1935.0, 32.0,  [19.5,  156.0,  312.0,  0.0]),
    ("A100 SXM 40GB",  40.0,  1555.0, 300.0, [19.5,  156.0,  312.0,  0.0]),
    ("A100 PCIe 40GB", 40.0,  1555.0, 32.0,  [19.5,  156.0,  312.0,  0.0]),
    ("L40S",           45.0,  864.0,  32.0,  [91.6,  183.0,  362.0,  733.0]),
    ("L40",            45.0,  864.0,  32.0,  [90.5,  90.5,   181.0,  362.0]),
    ("L4",             22.5,  300.0,  32.0,  [30.3,  60.0,   121.0,  242.0]),
    ("A10",            22.5,  600.0,  32.0,  [31.2,  62.5,   125.0,  0.0]),
    ("RTX 4090",       24.0,  1008.0, 32.0,  [82.6,  82.6,   165.2,  330.3]),
    ("V100 SXM 32GB",  32.0,  900.0,  150.0, [15.7,  0.0,    125.0,  0.0]),
    ("V100 SXM 16GB",  16.0,  900.0,  150.0, [15.7,  0.0,    125.0,  0.0]),
    ("V100 PCIe 32GB", 32.0,  900.0,  16.0,  [14.0,  0.0,    112.0,  0.0]),
    ("T4",             15.0,  320.0,  16.0,  [8.1,   0.0,    65.0,   0.0]),
    ("P100 PCIe",      16.0,  732.0,  16.0,  [9.3,   0.0,    18.7,   0.0]),
    ("P4",             8.0,   192.0,  16.0,  [5.5,   0.0,    0.0,    0.0]),
    ("MI300X",         192.0, 5300.0, 448.0, [163.4, 653.7,  1307.4, 2614.9]),
];

pub fn built_in_gpus() -> Vec<Gpu> {
    let rated = |tflops: f64| (tflops > 0.0).then_some(tflops);
    let mut gpus = Vec::new();
    for (name, memory_gib, bandwidth_gb_per_second, link, [fp32, tf32, fp16, fp8]) in BUILT_IN {
        gpus.push(Gpu {
            name: name.to_owned(),
            memory_gib,
            bandwidth_gb_per_second,
            fp32_tflops: fp32,
            tf32_tflops: rated(tf32),
            fp16_tflops: rated(fp16),
            fp8_tflops: rated(fp8),
            link_gb_per_second: Some(link),
            origin: None,
        });
    }
    gpus
}
