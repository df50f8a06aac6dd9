//! What kind of work each of a recording's kernels is.

use marey_diagnose::Arithmetic;
use marey_graph::{BarKind, Part, Task};
use rustc_hash::FxHashMap;

use super::{Gpu, GpuWork, Mix, Precision, Scaling};
use crate::measure::operators::Operators;

/// Parts of kernels' names, in lower case.
const ARITHMETIC: [&str; 12] =
    ["gemm", "nvjet", "cijk_", "conv", "wgrad", "dgrad", "fprop", "flash", "fmha", "sdpa", "triton_tem", "xmma"];
const PRECISIONS: [(Precision, &[&str]); 4] = [
    (Precision::Fp8, &["e4m3", "e5m2", "fp8", "nvjet_q"]),
    (Precision::Tf32, &["tf32"]),
    (
        Precision::Fp16,
        &["f16", "fp16", "h884", "h1688", "hgemm", "half", "bfloat", "flash", "sdpa", "nvjet", "_bbs", "_hhs"],
    ),
    (Precision::Tf32, &["s1688", "tensorop"]),
];
/// For a recording with no named kernel to go by.
const USUAL_MIX: Mix = Mix { precision: Precision::Fp16, arithmetic_share: 0.6 };

/// A factor for each of the part's tasks, and the share of their time that was in kernels with no name.
pub(crate) fn task_factors(part: &Part, operators: &Operators, from: &Gpu, to: &Gpu) -> (Vec<f64>, f64) {
    let mut by_name = FxHashMap::default();
    let tasks: Vec<_> =
        part.tasks().map(|task| (*by_name.entry(task.name).or_insert_with(|| by_its_name(task.name)), task)).collect();
    let product_of = |task: &Task| {
        operators.products.index_at(task.asked_at).filter(|_| task.kind == BarKind::Compute && !task.is_merged)
    };
    // An operator's kernels share its arithmetic.
    let mut products = vec![(0.0, None); operators.arithmetic.len()];
    for ((_, precision), task) in &tasks {
        if let Some((length, known)) = product_of(task).map(|index| &mut products[index]) {
            (*length, *known) = (*length + task.busy.0 as f64, known.or(*precision));
        }
    }
    let work_of = |&((is_arithmetic, precision), ref task): &((bool, Option<Precision>), Task)| {
        let own = task.busy.0 as f64;
        match (task.kind, product_of(task)) {
            (_, Some(index)) => Some((product(&operators.arithmetic[index], products[index], from), products[index].0)),
            (BarKind::Compute, None) if task.is_merged => None,
            (BarKind::Compute, None) if is_arithmetic => Some((
                GpuWork::Arithmetic { precision: precision.unwrap_or(Precision::Fp32), flops: None, bytes: None },
                own,
            )),
            (BarKind::Transfer, None) => None,
            // The bus decides how long a copy to or from the host takes.
            (BarKind::Memory, None) if crosses_the_bus(task.name) => None,
            _ => Some((GpuWork::Streaming, own)),
        }
    };
    let factor = |work, length: f64| {
        if length > 0.0 { Scaling::default().length_ns(work, length, from, to) / length } else { 1.0 }
    };
    let known: Vec<_> = tasks.iter().map(|task| work_of(task).map(|(work, length)| factor(work, length))).collect();
    let time_of = |wanted: &dyn Fn(&Task, Option<f64>) -> Option<f64>| {
        tasks
            .iter()
            .zip(&known)
            .filter_map(|((_, task), &it)| Some(task.busy.0 as f64 * wanted(task, it)?))
            .sum::<f64>()
    };
    let is_named = |task: &Task| task.kind == BarKind::Compute && task.operator.is_some();
    let (named, merged) = (
        time_of(&|task, it| it.filter(|_| is_named(task)).map(|_| 1.0)),
        time_of(&|task, _| task.is_merged.then_some(1.0)),
    );
    // A `light` recording's full steps show what its merged kernels are made of.
    let of_merged = if named > 0.0 {
        time_of(&|task, it| it.filter(|_| is_named(task))) / named
    } else {
        factor(GpuWork::Mixed(USUAL_MIX), 1.0)
    };
    let factors =
        tasks.iter().zip(&known).map(|((_, task), it)| it.unwrap_or(if task.is_merged { of_merged } else { 1.0 }));
    (
        factors.collect(),
        if named > 0.0 {
            0.0
        } else {
            merged / time_of(&|task, _| (task.kind == BarKind::Compute).then_some(1.0)).max(1.0)
        },
    )
}

pub(crate) fn crosses_the_bus(copy: &str) -> bool {
    ["HtoD", "DtoH", "PtoP", "Host"].iter().any(|it| copy.contains(it))
}

fn by_its_name(name: &str) -> (bool, Option<Precision>) {
    let name = name.to_ascii_lowercase().replace("convert", "");
    let has_any = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
    let is_arithmetic = has_any(&ARITHMETIC) && !name.starts_with("triton_p") && !name.starts_with("triton_red");
    (is_arithmetic, PRECISIONS.iter().find(|(_, parts)| is_arithmetic && has_any(parts)).map(|it| it.0))
}

fn product(arithmetic: &Arithmetic, (length_ns, named): (f64, Option<Precision>), gpu: &Gpu) -> GpuWork {
    let &Arithmetic { flops, elements, ref dtype } = arithmetic;
    let by_type = match dtype.as_deref().map(str::to_ascii_lowercase).as_deref() {
        Some("half" | "bfloat16") => Some(Precision::Fp16),
        Some(name) if name.contains("float8") => Some(Precision::Fp8),
        _ => None,
    };
    let could_reach =
        |&precision: &Precision| flops.is_none_or(|flops| flops <= gpu.peak_flops_per_ns(precision) * length_ns);
    let by_rate = [Precision::Fp32, Precision::Tf32].into_iter().find(could_reach).unwrap_or(Precision::Fp16);
    let precision = by_type.or(named).unwrap_or(by_rate);
    let width = match precision {
        Precision::Fp32 | Precision::Tf32 => 4.0,
        Precision::Fp16 => 2.0,
        Precision::Fp8 => 1.0,
    };
    GpuWork::Arithmetic { precision, flops, bytes: elements.map(|count| count * width) }
}
