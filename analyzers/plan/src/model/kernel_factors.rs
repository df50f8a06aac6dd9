//! What limits each of a recording's kernels, and so how its length would change on another GPU.

use marey_gpus::{Gpu, KernelName, Precision, find_gpu};
use marey_graph::{KernelIndex, KernelInfo, TimeKind};
use rustc_hash::FxHashMap;
use typed_index_collections::TiVec;

use super::gpu_scaling::{GpuChange, KernelKind};
use crate::base::{Bytes, Error, Time, refuse};
use crate::measure::{Product, WorkKind, Worker, is_own_work};

/// For a recording with no named kernel to go by.
const USUAL_MIX: KernelKind = KernelKind::Mixed { precision: Precision::Fp16, arithmetic_share: 0.6 };

pub(crate) struct MovedKernels {
    pub factors: TiVec<KernelIndex, f64>,
    /// The share of the computing time whose factor is only that of a usual mix.
    pub unnamed_share: f64,
}

pub(crate) fn move_kernels(worker: &Worker, from: &Gpu, to: &Gpu) -> MovedKernels {
    let change = GpuChange::new(from, to);
    let factor = |kind, length: Time| if length > Time::ZERO { change.length(kind, length) / length } else { 1.0 };
    let kernels = classify(worker);

    let products = kernels_of_products(worker, &kernels);
    let own_factor = |kernel: &Classified| match kernel.product {
        Some(position) => {
            let kind = product_kind(&worker.operators.products[position], products[position], from);
            factor(kind, products[position].length)
        }
        None => kernel.kind().map_or(1.0, |kind| factor(kind, kernel.length())),
    };
    let mut factors: TiVec<KernelIndex, f64> = kernels.iter().map(own_factor).collect();

    // A `light` recording's full steps show what its merged kernels are made of.
    let computing = || kernels.iter().filter(|kernel| kernel.info.kind == TimeKind::Compute);
    let named = || computing().filter(|kernel| kernel.info.operator.is_some() && !kernel.info.is_merged);
    let merged = || kernels.iter().filter(|kernel| kernel.info.is_merged);
    let named_time: Time = named().map(Classified::length).sum();
    let mut unnamed_share = 0.0;
    let merged_factor = if named_time > Time::ZERO {
        named().map(|kernel| kernel.length() * factors[kernel.info.index]).sum::<Time>() / named_time
    } else {
        let computing_time: Time = computing().map(Classified::length).sum();
        unnamed_share = merged().map(Classified::length).sum::<Time>() / computing_time.max(Time::NANOSECOND);
        factor(USUAL_MIX, Time::NANOSECOND)
    };
    for kernel in merged() {
        factors[kernel.info.index] = merged_factor;
    }
    MovedKernels { factors, unnamed_share }
}

/// For each of the device's kinds of [`crate::measure::Work`], the factor on its time.
pub(crate) fn work_factors(worker: &Worker, from: &Gpu, to: &Gpu) -> [f64; 3] {
    let factors = move_kernels(worker, from, to).factors;
    let mut recorded = [Time::NANOSECOND; 3];
    let mut moved = recorded;
    for kernel in classify(worker).iter().filter(|kernel| is_own_work(&kernel.info) && !kernel.info.is_merged) {
        let kind = kernel.product.map_or(WorkKind::Streaming, |position| worker.operators.products[position].kind);
        recorded[kind as usize] += kernel.length();
        moved[kind as usize] += kernel.length() * factors[kernel.info.index];
    }
    std::array::from_fn(|kind| moved[kind] / recorded[kind])
}

/// That of the product with the most operations.
pub(crate) fn main_precision(worker: &Worker, gpu: &Gpu) -> Precision {
    let products = &worker.operators.products;
    let kernels = kernels_of_products(worker, &classify(worker));
    let launched = products.iter().zip(kernels).filter(|(_, kernels)| kernels.length > Time::ZERO);
    let largest = launched.max_by(|(a, _), (b, _)| a.flops.unwrap_or(0.0).total_cmp(&b.flops.unwrap_or(0.0)));
    largest.map_or(Precision::Fp32, |(product, kernels)| precision_of(product, kernels, gpu))
}

/// The table's row for the GPU that a worker ran on. `stated` is what the user says that it was.
pub(crate) fn recorded_gpu(worker: &Worker, stated: Option<&str>, table: &[Gpu]) -> Result<Gpu, Error> {
    let rank = worker.rank;
    let Some(name) = stated.or(worker.gpu_name()).filter(|name| !name.is_empty()) else {
        refuse!("the trace does not name the GPU of rank {rank}; give --recorded-gpu")
    };
    find_gpu(name, worker.device_memory().map(Bytes::whole), table).map_err(|error| {
        Error::from(error).with_context(&format!("rank {rank} ran on an unknown GPU, which --recorded-gpu can name"))
    })
}

/// Whether a kernel is a copy to or from the host or another GPU.
pub(crate) fn crosses_the_bus(kernel: &KernelInfo) -> bool {
    kernel.kind == TimeKind::Memory && ["HtoD", "DtoH", "PtoP", "Host"].iter().any(|part| kernel.name.contains(part))
}

struct Classified<'a> {
    info: KernelInfo<'a>,
    by_name: KernelName,
    /// The position of the product that launched it.
    product: Option<usize>,
}

impl Classified<'_> {
    fn length(&self) -> Time {
        self.info.busy.into()
    }

    /// For a kernel outside all products. `None` if it has no kind of its own, or if the GPU does not decide its
    /// length.
    fn kind(&self) -> Option<KernelKind> {
        if self.info.is_merged || self.info.kind == TimeKind::Transfer || crosses_the_bus(&self.info) {
            return None;
        }
        if self.info.kind == TimeKind::Compute && self.by_name.is_arithmetic {
            let precision = self.by_name.precision.unwrap_or(Precision::Fp32);
            return Some(KernelKind::Arithmetic { precision, flops: None, bytes: None });
        }
        Some(KernelKind::Streaming)
    }
}

fn classify(worker: &Worker) -> Vec<Classified<'_>> {
    let mut names = FxHashMap::default();
    let mut kernels = Vec::new();
    for info in worker.detail.kernels() {
        let by_name = *names.entry(info.name).or_insert_with(|| KernelName::read(info.name));
        let is_one_computation = info.kind == TimeKind::Compute && !info.is_merged;
        let product = if is_one_computation { worker.operators.product_at(info.asked_at) } else { None };
        kernels.push(Classified { info, by_name, product });
    }
    kernels
}

/// The kernels of one product together.
#[derive(Clone, Copy, Default)]
struct ProductKernels {
    length: Time,
    precision: Option<Precision>,
}

/// An operator's kernels share its arithmetic.
fn kernels_of_products(worker: &Worker, kernels: &[Classified]) -> Vec<ProductKernels> {
    let mut products = vec![ProductKernels::default(); worker.operators.products.len()];
    for kernel in kernels {
        if let Some(position) = kernel.product {
            products[position].length += kernel.length();
            products[position].precision = products[position].precision.or(kernel.by_name.precision);
        }
    }
    products
}

fn product_kind(product: &Product, kernels: ProductKernels, gpu: &Gpu) -> KernelKind {
    let precision = precision_of(product, kernels, gpu);
    let bytes = product.elements_moved.map(|elements| Bytes(precision.element_bytes()) * elements);
    KernelKind::Arithmetic { precision, flops: product.flops, bytes }
}

/// The inputs' precision, else that in the kernels' names, else the highest in which the GPU could be so fast.
fn precision_of(product: &Product, kernels: ProductKernels, gpu: &Gpu) -> Precision {
    let by_type = product.dtype.as_deref().and_then(Precision::from_dtype);
    let could_reach = |&precision: &Precision| {
        product.flops.is_none_or(|flops| flops <= gpu.peak_flops_per_ns(precision) * kernels.length.0)
    };
    let by_speed = [Precision::Fp32, Precision::Tf32].into_iter().find(could_reach).unwrap_or(Precision::Fp16);
    by_type.or(kernels.precision).unwrap_or(by_speed)
}
