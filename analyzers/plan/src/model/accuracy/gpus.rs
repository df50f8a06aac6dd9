//! How well [`GpuChange`] carries a workload's time from one GPU to another.
//!
//! The measurements are NeuSight's (sitar-lab/NeuSight, MIT): FP32 transformers from end to end, and single kernels.
//! Each workload is written out as its kernels here, and its time on the source GPU is shared among them as that GPU's
//! own kernel measurements suggest. The exponent is fitted again for each target, without it.

use std::collections::BTreeMap;

use marey_gpus::{Gpu, Precision};
use serde::Deserialize;

use super::data::{data_path, read_rows};
use crate::base::{Bytes, Time, mean, median};
use crate::model::gpu_scaling::{GpuChange, KernelKind};

const TARGET: f64 = 0.15;
/// The factor to each side within which a prediction on another GPU says that the truth lies.
const INTERVAL: f64 = 1.4;

#[test]
#[ignore = "a benchmark"]
fn workloads_on_another_gpu() {
    let devices = read_devices();
    println!("exponent from all GPUs: {:.2}", fit_exponent(&devices, None));
    println!("target                 exponent  pairs  mean error");
    let mut all_ratios = Vec::new();
    let mut data_sheet_ratios = Vec::new();
    for target in devices.iter().filter(|device| !device.workloads.is_empty()) {
        let exponent = fit_exponent(&devices, Some(&target.gpu));
        let mut ratios = Vec::new();
        for source in devices.iter().filter(|source| source.gpu != target.gpu) {
            let change = GpuChange { from: &source.gpu, to: &target.gpu, exponent };
            for (workload, &recorded) in &source.workloads {
                let Some(&real) = target.workloads.get(workload) else { continue };
                ratios.push(moved_workload(workload, recorded, source, change) / real);
                data_sheet_ratios.push(recorded * data_sheet_factor(change) / real);
            }
        }
        println!("{:24} {exponent:6.2} {:6} {:10.1}%", target.gpu.name, ratios.len(), 100.0 * mean_error(&ratios));
        all_ratios.extend(ratios);
    }
    let error = mean_error(&all_ratios);
    let by_data_sheet = mean_error(&data_sheet_ratios);
    let held = all_ratios.iter().filter(|ratio| ratio.ln().abs() <= INTERVAL.ln()).count();
    let pairs = all_ratios.len();
    println!("all {pairs} pairs: {:.1}%, against {:.1}% by the data sheet", 100.0 * error, 100.0 * by_data_sheet);
    println!("within the interval: {:.0}%", 100.0 * held as f64 / pairs as f64);
    assert!(error <= TARGET, "the target is {:.0}%", 100.0 * TARGET);
}

fn mean_error(ratios: &[f64]) -> f64 {
    mean(ratios.iter().map(|ratio| (ratio - 1.0).abs()))
}

fn data_sheet_factor(GpuChange { from, to, .. }: GpuChange) -> f64 {
    (from.fp32_tflops / to.fp32_tflops * from.bandwidth_gb_per_second / to.bandwidth_gb_per_second).sqrt()
}

/// The exponent that best carries the total time of the products that two GPUs both ran.
fn fit_exponent(devices: &[Device], without: Option<&Gpu>) -> f64 {
    let exponents: Vec<_> = (10..35).map(|fiftieths| f64::from(fiftieths) / 50.0).collect();
    let mut squared_misses = vec![0.0; exponents.len()];
    let used = || devices.iter().filter(|device| Some(&device.gpu) != without);
    for source in used() {
        for target in used().filter(|target| target.gpu != source.gpu) {
            let shared: Vec<_> =
                source.products.keys().filter(|product| target.products.contains_key(product)).collect();
            if shared.len() < 20 {
                continue;
            }
            let sample = || shared.iter().copied().step_by((shared.len() / 150).max(1));
            let real: Time = sample().map(|product| target.products[product]).sum();
            for (&exponent, squared_miss) in exponents.iter().zip(&mut squared_misses) {
                let change = GpuChange { from: &source.gpu, to: &target.gpu, exponent };
                let moved: Time = sample().map(|product| change.length(product.kind(), source.products[product])).sum();
                *squared_miss += (moved / real).ln().powi(2);
            }
        }
    }
    let best = (0..exponents.len()).min_by(|&a, &b| squared_misses[a].total_cmp(&squared_misses[b]));
    exponents[best.unwrap()]
}

fn moved_workload(workload: &str, recorded: Time, source: &Device, change: GpuChange) -> Time {
    let kernels = kernels(workload, source);
    let scale = recorded / kernels.iter().map(|kernel| kernel.length * kernel.count).sum::<Time>();
    kernels.iter().map(|kernel| change.length(kernel.kind, kernel.length * scale) * kernel.count).sum()
}

struct Kernel {
    count: f64,
    kind: KernelKind,
    length: Time,
}

/// For a workload such as `gpt2_large-train-1024-4`, with rough lengths on this device.
fn kernels(workload: &str, device: &Device) -> Vec<Kernel> {
    let [name, mode, length, batch] = workload.split('-').collect::<Vec<_>>()[..] else { panic!("{workload}") };
    let Transformer { width, heads, layers, vocabulary, .. } = *MODELS.iter().find(|model| model.name == name).unwrap();
    let length: u64 = length.parse().unwrap();
    let batch: u64 = batch.parse().unwrap();
    let tokens = batch * length;
    let passes = if mode == "train" { 3 } else { 1 };

    let bandwidth = device.gpu.bandwidth_gb_per_second;
    let sustained = device.sustained_flops_per_ns();
    let product = |count: u64, batch, rows, columns, inner| {
        let product = Product { batch, rows, columns, inner };
        let length = Time((product.flops() / sustained).hypot(product.bytes().0 / bandwidth));
        Kernel { count: (count * passes) as f64, kind: product.kind(), length }
    };
    let streaming = |count: u64, bytes: u64| Kernel {
        count: (count * passes) as f64,
        kind: KernelKind::Streaming,
        length: Time(bytes as f64 / (0.81 * bandwidth)),
    };
    let mut kernels = vec![
        product(4 * layers, 1, tokens, width, width),
        product(layers, 1, tokens, 4 * width, width),
        product(layers, 1, tokens, width, 4 * width),
        product(layers, batch * heads, length, length, width / heads),
        product(layers, batch * heads, length, width / heads, length),
        // Scaling, masking and softmax; the activation; norms, sums and transposes.
        streaming(3 * layers, 8 * batch * heads * length * length),
        streaming(layers, 32 * tokens * width),
        streaming(9 * layers, 8 * tokens * width),
    ];
    if vocabulary > 0 {
        kernels.push(product(1, 1, tokens, vocabulary, width));
    }
    kernels
}

struct Transformer {
    name: &'static str,
    width: u64,
    heads: u64,
    layers: u64,
    /// Of a language model's head.
    vocabulary: u64,
}

const MODELS: [Transformer; 6] = [
    Transformer { name: "bert_large", width: 1024, heads: 16, layers: 24, vocabulary: 0 },
    Transformer { name: "gpt2_large", width: 1280, heads: 20, layers: 36, vocabulary: 50257 },
    Transformer { name: "gpt3_xl", width: 3072, heads: 24, layers: 24, vocabulary: 50257 },
    Transformer { name: "gpt3_27", width: 2560, heads: 32, layers: 32, vocabulary: 50257 },
    Transformer { name: "opt_13", width: 2048, heads: 32, layers: 24, vocabulary: 50272 },
    Transformer { name: "switchxl4", width: 1024, heads: 32, layers: 24, vocabulary: 0 },
];

/// A batched matrix product in FP32.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Product {
    batch: u64,
    rows: u64,
    columns: u64,
    inner: u64,
}

impl Product {
    fn flops(self) -> f64 {
        (2 * self.batch * self.rows * self.columns * self.inner) as f64
    }

    fn bytes(self) -> Bytes {
        Bytes::from(4 * self.batch * (self.rows * self.inner + self.inner * self.columns + self.rows * self.columns))
    }

    fn kind(self) -> KernelKind {
        KernelKind::Arithmetic { precision: Precision::Fp32, flops: Some(self.flops()), bytes: Some(self.bytes()) }
    }
}

/// A GPU, with all that was measured on it.
struct Device {
    gpu: Gpu,
    products: BTreeMap<Product, Time>,
    workloads: BTreeMap<String, Time>,
}

impl Device {
    fn sustained_flops_per_ns(&self) -> f64 {
        let large =
            self.products.iter().filter(|(product, _)| product.rows.min(product.columns).min(product.inner) >= 1024);
        let rates: Vec<_> = large.map(|(product, length)| product.flops() / length.0).collect();
        if rates.is_empty() { 0.8 * self.gpu.peak_flops_per_ns(Precision::Fp32) } else { median(rates) }
    }
}

#[derive(Deserialize)]
struct DataSheet {
    #[serde(rename = "Mem_Bw")]
    gb_per_second: f64,
    #[serde(rename = "SingleFLOPs")]
    gflops: f64,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ProductRow {
    device: String,
    latency: f64,
    b: u64,
    m: u64,
    n: u64,
    k: u64,
}

#[derive(Deserialize)]
struct WorkloadRow {
    device: String,
    workload: String,
    e2e_latency: f64,
}

/// The files' times are milliseconds.
fn read_devices() -> Vec<Device> {
    let sheets = std::fs::read(data_path("gpus/devices.json")).unwrap();
    let mut devices = BTreeMap::new();
    for (name, sheet) in serde_json::from_slice::<BTreeMap<String, DataSheet>>(&sheets).unwrap() {
        let gpu = Gpu {
            name: name.clone(),
            memory_gib: 1.0,
            bandwidth_gb_per_second: sheet.gb_per_second,
            fp32_tflops: sheet.gflops / 1e3,
            tf32_tflops: None,
            fp16_tflops: None,
            fp8_tflops: None,
            link_gb_per_second: None,
            origin: None,
        };
        devices.insert(name, Device { gpu, products: BTreeMap::new(), workloads: BTreeMap::new() });
    }
    for file in ["gpus/kernels_linear.csv.gz", "gpus/kernels_bmm.csv.gz"] {
        for row in read_rows::<ProductRow>(&data_path(file)) {
            if let Some(device) = devices.get_mut(&row.device.replace(' ', "_")) {
                let product = Product { batch: row.b, rows: row.m, columns: row.n, inner: row.k };
                device.products.insert(product, Time(row.latency * 1e6));
            }
        }
    }
    for row in read_rows::<WorkloadRow>(&data_path("gpus/e2e.csv")) {
        // A name with more parts is that of a fused workload, or of one on several GPUs.
        let parts: Vec<_> = row.workload.split('-').collect();
        if parts.len() == 4 && MODELS.iter().any(|model| model.name == parts[0]) {
            devices.get_mut(&row.device).unwrap().workloads.insert(row.workload, Time(row.e2e_latency * 1e6));
        }
    }
    devices.into_values().collect()
}
