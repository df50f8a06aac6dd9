//! Memory and FLOP/s over time, for drawing.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use marey_format::Trace;
use marey_format::internal::{RankTime, Table};
use marey_graph::{Error, Selection};
use rustc_hash::FxHashMap;

use super::flops::calls;
use super::groups::per_second;
use super::view::View;

/// One recording's, by step and in order of time.
#[derive(Default)]
pub struct Series {
    /// Bytes in tensors: on the first device that has any, else on the host.
    pub memory: BTreeMap<i64, Vec<(RankTime, i64)>>,
    /// Each counted operator's rate, while it or its kernels ran.
    pub flops: BTreeMap<i64, Vec<(Range<RankTime>, f64)>>,
}

pub fn series(trace: &Trace, process: usize, steps: &BTreeSet<i64>) -> Result<Series, Error> {
    let (recording, selection, mut series) = (trace.read(process)?, Selection::default(), Series::default());
    let (view, tables) = (View::new(&recording, &selection), &recording.tables);
    let chosen = |step: Option<i64>| view.step(step).filter(|step| steps.contains(step));

    let device = tables.allocations.device.iter().flatten().min();
    let allocations = tables.allocations.rows().filter(|row| row.device == device);
    let marks = tables
        .steps
        .rows()
        .map(|row| (row.step, row.start_ns + row.duration_ns.unwrap_or_default(), row.memory_allocated_bytes));
    for (step, time, bytes) in allocations.map(|row| (row.step, row.start_ns, row.allocated_bytes)).chain(marks) {
        if let Some((step, bytes)) = chosen(step).zip(bytes) {
            series.memory.entry(step).or_default().push((time, bytes));
        }
    }
    series.memory.values_mut().for_each(|levels| levels.sort_by_key(|level| level.0));

    let (tree, mut counted) = (view.tree(), FxHashMap::default());
    for call in calls(&view) {
        let rate = call.flops.zip(call.total).and_then(|(flops, total)| per_second(flops, total));
        let (node, on_host) = (&tree.nodes[call.node], !view.has_device_work());
        let known = chosen(tables.spans.step.get(node.row)).zip(rate);
        counted.extend(known.map(|(step, rate)| (call.node, (step, rate, on_host.then(|| node.time.clone())))));
    }
    for (work, origin) in view.work.iter().zip(&tree.origins) {
        let call = origin.owner.and_then(|owner| tree.outwards(owner).find(|node| counted.contains_key(node)));
        if let Some((.., time)) = call.and_then(|node| counted.get_mut(&node)) {
            *time = Some(time.as_ref().map_or(work.time.start, |time| time.start)..work.time.end);
        }
    }
    for (step, rate, time) in counted.into_values() {
        series.flops.entry(step).or_default().extend(time.map(|time| (time, rate)));
    }
    series.flops.values_mut().for_each(|rates| rates.sort_by_key(|(time, _)| (time.start, time.end)));
    Ok(series)
}
