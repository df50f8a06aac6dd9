//! Works out from their times which span is inside which.

use std::cmp::Reverse;

use marey_format::internal::{Nanos, RankTime, Spans, Table, Tables, words};
use typed_index_collections::TiVec;

use super::tree::{AUTOGRAD_NODE, SpanIndex, SpanNode, SpanTree};
use crate::base::{intersection, length};
use crate::rank::extent::extent;

/// Far deeper than operators nest. It bounds every walk outwards.
const DEEPEST: usize = 256;

/// An API call that has a correlation id.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct CorrelatedCall {
    pub correlation: i64,
    /// These two are of the outermost call that it is part of.
    pub start: RankTime,
    pub row: usize,
}

/// The tree, with no kernels yet.
pub(super) fn nest_spans(tables: &Tables, main_thread: Option<i64>) -> (SpanTree, Vec<CorrelatedCall>) {
    let spans = &tables.spans;
    let (api_calls, mut nodes) = finished_spans(spans).partition(|node| is_api_call(spans, node));
    let calls = add_outermost_calls(&mut nodes, api_calls, spans);
    nodes.sort_by_key(|node| {
        let is_call = is_api_call(spans, node);
        let end = if is_call { node.anchor } else { node.time.end };
        // With whole microseconds, a span and the one inside it may have the same times. Ids are given on entry.
        (node.thread, node.anchor, Reverse(end), is_call, spans.external_id.get(node.row))
    });
    let mut tree = SpanTree { nodes: nodes.into(), origins: TiVec::new() };
    link_parents(&mut tree.nodes, spans);
    adopt_backward_passes(&mut tree, tables, main_thread);
    (tree, calls)
}

fn is_api_call(spans: &Spans, node: &SpanNode) -> bool {
    spans.kind.get(node.row) == words::API
}

fn finished_spans(spans: &Spans) -> impl Iterator<Item = SpanNode> {
    (0..spans.len()).filter_map(|row| {
        // Python frames are timed apart from operators, and do not nest cleanly with them.
        if matches!(spans.kind.get(row), words::PYTHON | words::OVERHEAD | words::OTHER) {
            return None;
        }
        let time = extent(spans.start_ns.get(row), spans.duration_ns.get(row))?;
        let thread = spans.thread.get(row);
        Some(SpanNode { row, thread, anchor: time.start, self_time: length(&time), time, ..SpanNode::default() })
    })
}

/// The runtime's call and the driver's inside it are one call, so only the outer one becomes a node.
fn add_outermost_calls(nodes: &mut Vec<SpanNode>, mut api_calls: Vec<SpanNode>, spans: &Spans) -> Vec<CorrelatedCall> {
    api_calls.sort_by_key(|call| (call.thread, call.time.start, Reverse(call.time.end)));
    let first_call = nodes.len();
    let mut correlated = Vec::new();
    for mut call in api_calls {
        let correlation = spans.correlation.get(call.row);
        let holds_it = |outer: &SpanNode| {
            outer.thread == call.thread && call.time.end <= outer.time.end && call.time.start < outer.time.end
        };
        if !nodes[first_call..].last().is_some_and(holds_it) {
            // The middle stays inside its operator even if CUPTI's clock is a little off.
            call.anchor = call.time.start + Nanos(call.self_time.0 / 2);
            nodes.push(call);
        }
        if let (Some(correlation), Some(outer)) = (correlation, nodes.last()) {
            correlated.push(CorrelatedCall { correlation, start: outer.time.start, row: outer.row });
        }
    }
    correlated
}

struct OpenSpan {
    span: SpanIndex,
    /// Its children cover the time until here, which so is not taken off its own time twice.
    children_end: RankTime,
}

fn link_parents(nodes: &mut TiVec<SpanIndex, SpanNode>, spans: &Spans) {
    let mut open = Vec::<OpenSpan>::new();
    for index in nodes.keys() {
        while let Some(closed) = open.pop_if(|last| is_over_before(&nodes[last.span], &nodes[index])) {
            nodes[closed.span].inside.end = index;
        }
        let time = nodes[index].time.clone();
        if let Some(parent) = open.last_mut() {
            let outer = &mut nodes[parent.span];
            outer.self_time = outer.self_time - length(&intersection(&time, &(parent.children_end..outer.time.end)));
            parent.children_end = parent.children_end.max(time.end);
        }
        let node = &mut nodes[index];
        node.parent = open.last().map(|parent| parent.span);
        node.inside = index.next()..index.next();
        if !is_api_call(spans, node) && open.len() < DEEPEST {
            open.push(OpenSpan { span: index, children_end: time.start });
        }
    }
    for still_open in open {
        nodes[still_open.span].inside.end = nodes.next_key();
    }
}

/// A span of no length is still inside one that ends at the same moment.
fn is_over_before(outer: &SpanNode, next: &SpanNode) -> bool {
    outer.thread != next.thread
        || outer.time.end < next.anchor
        || (outer.time.end == next.anchor && next.time.end > next.anchor)
}

/// `backward()` sleeps while another thread does its work, which so belongs to the annotations around the call.
fn adopt_backward_passes(tree: &mut SpanTree, tables: &Tables, main_thread: Option<i64>) {
    let spans = &tables.spans;
    for index in tree.nodes.keys() {
        let node = &tree[index];
        if node.parent.is_none()
            && node.thread != main_thread
            && tables.names[spans.name.get(node.row)].starts_with(AUTOGRAD_NODE)
            && let Some(on_main_thread) = tree.innermost_at(main_thread, node.anchor)
        {
            let is_annotation = |&span: &SpanIndex| spans.kind.get(tree[span].row) == words::ANNOTATION;
            let caller = tree.outwards(on_main_thread).find(is_annotation);
            tree.nodes[index].parent = caller;
        }
    }
}
