//! Finds the call and the span that each kernel came from, and adds the kernels' time to the spans around them.

use std::cell::LazyCell;

use marey_format::internal::{Nanos, RankTime, Spans, Table, Tables, words};
use rustc_hash::FxHashMap;
use typed_index_collections::{TiSlice, TiVec};

use super::nesting::CorrelatedCall;
use super::tree::{Origin, SpanIndex, SpanTree};
use crate::base::length;
use crate::rank::device::{FinishedIndex, FinishedKernel, KernelKind};

/// An id that this many calls share, such as zero, identifies none of them.
const MOST_SHARING: usize = 64;

pub(super) fn find_origins(
    tree: &mut SpanTree,
    tables: &Tables,
    kernels: &TiSlice<FinishedIndex, FinishedKernel>,
    mut calls: Vec<CorrelatedCall>,
) {
    calls.sort_unstable();
    calls.dedup();
    let origins = match_kernels(tree, tables, kernels, &calls);
    for (kernel, &origin) in kernels.iter().zip(&origins) {
        add_device_time(tree, origin, length(&kernel.time));
    }
    tree.origins = origins;
}

fn match_kernels(
    tree: &SpanTree,
    tables: &Tables,
    kernels: &TiSlice<FinishedIndex, FinishedKernel>,
    calls: &[CorrelatedCall],
) -> TiVec<FinishedIndex, Origin> {
    let mut span_of_row = vec![SpanIndex::FIRST; tables.spans.len()];
    for (index, node) in tree.nodes.iter_enumerated() {
        span_of_row[node.row] = index;
    }
    let by_external_id = LazyCell::new(|| spans_by_external_id(tree, &tables.spans));

    let mut origins = TiVec::with_capacity(kernels.len());
    for kernel in kernels {
        let correlation =
            if kernel.kind == KernelKind::Merged { None } else { tables.kernels.correlation.get(kernel.row) };
        let call = correlation.and_then(|id| launching_call(calls, id, kernel.time.start));
        let launch = call.map(|call| span_of_row[call.row]);
        let owner = match (launch, tables.kernels.external_id.get(kernel.row)) {
            (Some(launch), _) => tree[launch].parent,
            // Some profilers miss the driver's launches and still name the operator. Others repeat the correlation.
            (None, Some(id)) if id != 0 && Some(id) != correlation => by_external_id.get(&id).copied(),
            (None, _) => None,
        };
        origins.push(Origin { launch, owner });
    }
    origins
}

fn launching_call(calls: &[CorrelatedCall], correlation: i64, kernel_start: RankTime) -> Option<&CorrelatedCall> {
    let later = &calls[calls.partition_point(|call| call.correlation < correlation)..];
    match &later[..later.partition_point(|call| call.correlation == correlation)] {
        // A device's clock may be behind the host's, so a lone call counts whenever it was.
        [only] => Some(only),
        several if several.len() < MOST_SHARING => several.iter().rfind(|call| call.start <= kernel_start),
        _ => None,
    }
}

fn spans_by_external_id(tree: &SpanTree, spans: &Spans) -> FxHashMap<i64, SpanIndex> {
    let mut by_id = FxHashMap::default();
    for (index, node) in tree.nodes.iter_enumerated() {
        if spans.kind.get(node.row) != words::API
            && let Some(id) = spans.external_id.get(node.row)
        {
            by_id.insert(id, index);
        }
    }
    by_id
}

fn add_device_time(tree: &mut SpanTree, Origin { launch, owner }: Origin, time: Nanos) {
    for span in [launch, owner].into_iter().flatten() {
        tree.nodes[span].self_device_time += time;
    }
    let mut next = launch.or(owner);
    while let Some(span) = next {
        let node = &mut tree.nodes[span];
        node.device_time += time;
        node.kernel_count += 1;
        next = node.parent;
    }
}
