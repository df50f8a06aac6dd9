//! Memory and FLOP/s over time, for drawing.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use marey_format::Trace;
use marey_format::internal::{RankTime, Table};
use marey_graph::{Error, Selection, SpanIndex, counted_operators};
use rustc_hash::FxHashMap;

use super::input::{Input, operator_time, uses_a_gpu};
use super::summing::Throughput;

/// The series of one recording, by step number and in order of time.
pub struct Series {
    pub memory: BTreeMap<i64, Vec<MemoryLevel>>,
    pub flops: BTreeMap<i64, Vec<FlopRate>>,
}

/// The bytes in tensors: on the first device that has any, else on the host.
pub struct MemoryLevel {
    pub time: RankTime,
    pub bytes: i64,
}

/// The rate of one counted operator, while it or its kernels ran.
pub struct FlopRate {
    pub time: Range<RankTime>,
    pub per_second: f64,
}

/// Reads these steps of one of [`Trace::processes`].
pub fn series(trace: &Trace, process: usize, steps: &BTreeSet<i64>) -> Result<Series, Error> {
    let recording = trace.read(process)?;
    let selection = Selection::default();
    let input = Input::new(&recording, &selection);
    let mut series = Series { memory: memory_levels(&input, steps), flops: flop_rates(&input, steps) };
    for levels in series.memory.values_mut() {
        levels.sort_by_key(|level| level.time);
    }
    for rates in series.flops.values_mut() {
        rates.sort_by_key(|rate| (rate.time.start, rate.time.end));
    }
    Ok(series)
}

/// The number of a row's step, if that is one of `steps`.
fn chosen(input: &Input, steps: &BTreeSet<i64>, recorded: Option<i64>) -> Option<i64> {
    input.step_number(recorded).filter(|step| steps.contains(step))
}

fn memory_levels(input: &Input, steps: &BTreeSet<i64>) -> BTreeMap<i64, Vec<MemoryLevel>> {
    let mut levels = BTreeMap::<i64, Vec<MemoryLevel>>::new();
    let mut add = |step: Option<i64>, time: RankTime, bytes: Option<i64>| {
        if let (Some(step), Some(bytes)) = (chosen(input, steps, step), bytes) {
            levels.entry(step).or_default().push(MemoryLevel { time, bytes });
        }
    };
    let device = input.tables.allocations.device.iter().flatten().min();
    for row in input.tables.allocations.rows().filter(|row| row.device == device) {
        add(row.step, row.start_ns, row.allocated_bytes);
    }
    for row in input.tables.steps.rows() {
        add(row.step, row.start_ns + row.duration_ns.unwrap_or_default(), row.memory_allocated_bytes);
    }
    levels
}

fn flop_rates(input: &Input, steps: &BTreeSet<i64>) -> BTreeMap<i64, Vec<FlopRate>> {
    struct Rated {
        step: i64,
        per_second: f64,
        /// On a device this is `None` until one of the operator's kernels is found.
        time: Option<Range<RankTime>>,
    }
    let tree = input.tree();
    let mut rated = FxHashMap::<SpanIndex, Rated>::default();
    let uses_a_gpu = uses_a_gpu(input);
    for operator in counted_operators(input.tables, tree) {
        let span = &tree[operator.span];
        let Some(step) = chosen(input, steps, input.tables.spans.step.get(span.row)) else { continue };
        let (Some(flops), Some(time)) = (operator.flops, operator_time(span, uses_a_gpu)) else { continue };
        let Some(per_second) = (Throughput { amount: flops, time }).per_second() else { continue };
        let time = if input.has_kernels() { None } else { Some(span.time.clone()) };
        rated.insert(operator.span, Rated { step, per_second, time });
    }
    for (index, kernel) in input.kernels.iter_enumerated() {
        let Some(owner) = tree.origins[index].owner else { continue };
        let operator = tree.outwards(owner).find(|span| rated.contains_key(span));
        if let Some(operator) = operator.and_then(|span| rated.get_mut(&span)) {
            operator.time.get_or_insert(kernel.time.clone()).end = kernel.time.end;
        }
    }
    let mut rates = BTreeMap::<i64, Vec<FlopRate>>::new();
    for Rated { step, per_second, time } in rated.into_values() {
        if let Some(time) = time {
            rates.entry(step).or_default().push(FlopRate { time, per_second });
        }
    }
    rates
}
