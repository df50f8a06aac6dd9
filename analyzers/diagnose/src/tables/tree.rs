//! How a recording's host spans nest, and which of them launched each piece of device work.

use std::cmp::Reverse;
use std::ops::Range;

use marey_format::internal::{Nanos, RankTime, Spans, Table, words};
use rustc_hash::FxHashMap;

use super::cover::{Stretch, common, length, stretch};
use super::view::{Class, View};

/// Far deeper than operators nest. It bounds every walk outwards.
const DEEPEST: usize = 256;
/// An id that this many calls share, such as zero, identifies none of them.
const MOST_SHARING: usize = 64;

pub(super) const AUTOGRAD_NODE: &str = "autograd::engine::evaluate_function";

#[derive(Default)]
pub(super) struct Node {
    pub row: usize,
    pub time: Stretch,
    thread: Option<i64>,
    /// The moment that decides what it is inside.
    anchor: RankTime,
    /// The span around it, or for the autograd thread's outermost the annotation that was open on the main thread.
    pub parent: Option<usize>,
    /// The nodes inside it on its own thread.
    pub inside: Range<usize>,
    pub self_time: Nanos,
    pub self_device_time: Nanos,
    pub device_time: Nanos,
    pub kernel_count: i64,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Origin {
    /// The API call.
    pub launch: Option<usize>,
    /// The innermost span around it.
    pub owner: Option<usize>,
}

pub(super) struct Tree {
    /// By thread, and each before those inside it.
    pub nodes: Vec<Node>,
    /// For each of [`View::work`].
    pub origins: Vec<Origin>,
}

impl Tree {
    pub(super) fn new(view: &View) -> Self {
        let spans = &view.tables.spans;
        let (mut nodes, calls) = unordered_nodes(spans);
        // With whole microseconds, a span and the one inside it may have the same times. Ids are given on entry.
        nodes.sort_by_key(|node| {
            let end = if spans.kind.get(node.row) == words::API { node.anchor } else { node.time.end };
            (
                node.thread,
                node.anchor,
                Reverse(end),
                spans.kind.get(node.row) == words::API,
                spans.external_id.get(node.row),
            )
        });
        let mut tree = Self { nodes, origins: Vec::new() };
        tree.nest(spans);
        tree.adopt_backward_passes(view);
        tree.find_origins(view, calls);
        tree
    }

    /// The node, and those around it.
    pub(super) fn outwards(&self, node: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(node), |&node| self.nodes[node].parent)
    }

    pub(super) fn innermost_at(&self, thread: Option<i64>, moment: RankTime) -> Option<usize> {
        let last = self.nodes.partition_point(|node| (node.thread, node.anchor) <= (thread, moment)).checked_sub(1)?;
        let on_thread = self.outwards(last).take_while(|&node| self.nodes[node].thread == thread);
        { on_thread }.find(|&node| moment < self.nodes[node].time.end)
    }

    fn nest(&mut self, spans: &Spans) {
        // With each open node, the end of its last child.
        let mut open = Vec::<(usize, RankTime)>::new();
        for index in 0..self.nodes.len() {
            let (time, Node { thread, anchor, row, .. }) = (self.nodes[index].time.clone(), &self.nodes[index]);
            let (thread, anchor, is_call) = (*thread, *anchor, spans.kind.get(*row) == words::API);
            let is_over = |outer: &Node| {
                outer.thread != thread || outer.time.end < anchor || (outer.time.end == anchor && time.end > anchor)
            };
            while let Some((closed, _)) = open.pop_if(|last| is_over(&self.nodes[last.0])) {
                self.nodes[closed].inside.end = index;
            }
            if let Some((parent, edge)) = open.last_mut() {
                let outer = &mut self.nodes[*parent];
                outer.self_time = outer.self_time - length(&common(&time, &(*edge..outer.time.end)));
                *edge = time.end.max(*edge);
            }
            let node = &mut self.nodes[index];
            (node.parent, node.inside) = (open.last().map(|last| last.0), index + 1..index + 1);
            if !is_call && open.len() < DEEPEST {
                open.push((index, time.start));
            }
        }
        for (closed, _) in open {
            self.nodes[closed].inside.end = self.nodes.len();
        }
    }

    /// `backward()` sleeps while another thread does its work, which so belongs to the annotations around the call.
    fn adopt_backward_passes(&mut self, view: &View) {
        let (spans, main) = (&view.tables.spans, view.main_thread());
        for index in 0..self.nodes.len() {
            let node = &self.nodes[index];
            if node.parent.is_none()
                && node.thread != main
                && view.tables.names[spans.name.get(node.row)].starts_with(AUTOGRAD_NODE)
            {
                let is_annotation = |&outer: &usize| spans.kind.get(self.nodes[outer].row) == words::ANNOTATION;
                let caller = self.innermost_at(main, node.anchor).and_then(|at| self.outwards(at).find(is_annotation));
                self.nodes[index].parent = caller;
            }
        }
    }

    fn find_origins(&mut self, view: &View, mut calls: Vec<(i64, RankTime, usize)>) {
        let (spans, kernels) = (&view.tables.spans, &view.tables.kernels);
        let mut node_of_row = vec![0; spans.len()];
        self.nodes.iter().enumerate().for_each(|(index, node)| node_of_row[node.row] = index);
        calls.sort_unstable();
        calls.dedup();
        let mut operators: Option<FxHashMap<i64, usize>> = None;
        for work in &view.work {
            let correlation = kernels.correlation.get(work.row).filter(|_| work.class != Class::Merged);
            let launch = correlation.and_then(|id| {
                let rest = &calls[calls.partition_point(|call| call.0 < id)..];
                // A device's clock may be behind the host's, so a lone call counts whenever it was.
                match &rest[..rest.partition_point(|call| call.0 == id)] {
                    [only] => Some(only),
                    several if several.len() < MOST_SHARING => several.iter().rfind(|call| call.1 <= work.time.start),
                    _ => None,
                }
            });
            let launch = launch.map(|call| node_of_row[call.2]);
            // Some profilers miss the driver's launches and still name the operator. Others repeat the correlation.
            let named = kernels.external_id.get(work.row).filter(|&id| id != 0 && Some(id) != correlation);
            let owner = match launch {
                Some(launch) => self.nodes[launch].parent,
                None => named.and_then(|id| operators.get_or_insert_with(|| self.by_id(spans)).get(&id).copied()),
            };
            let time = length(&work.time);
            for node in launch.into_iter().chain(owner) {
                self.nodes[node].self_device_time += time;
            }
            let mut next = launch.or(owner);
            while let Some(node) = next.map(|node| &mut self.nodes[node]) {
                node.device_time += time;
                node.kernel_count += 1;
                next = node.parent;
            }
            self.origins.push(Origin { launch, owner });
        }
    }

    fn by_id(&self, spans: &Spans) -> FxHashMap<i64, usize> {
        let operators = self.nodes.iter().enumerate().filter(|(_, node)| spans.kind.get(node.row) != words::API);
        operators.filter_map(|(index, node)| Some((spans.external_id.get(node.row)?, index))).collect()
    }
}

/// Also each API call's correlation id, with the start and the row of the outermost call that it is part of.
fn unordered_nodes(spans: &Spans) -> (Vec<Node>, Vec<(i64, RankTime, usize)>) {
    let node = |row: usize| {
        let time = stretch(spans.start_ns.get(row), spans.duration_ns.get(row))?;
        let (thread, anchor, self_time) = (spans.thread.get(row), time.start, length(&time));
        Some(Node { row, time, thread, anchor, self_time, ..Node::default() })
    };
    // Python frames are timed apart from operators, and do not nest cleanly with them.
    let nests = |&row: &usize| !matches!(spans.kind.get(row), words::PYTHON | words::OVERHEAD | words::OTHER);
    let (mut api, mut nodes): (Vec<_>, Vec<_>) =
        (0..spans.len()).filter(nests).filter_map(node).partition(|node| spans.kind.get(node.row) == words::API);
    api.sort_by_key(|call| (call.thread, call.time.start, Reverse(call.time.end)));
    let (first_call, mut calls) = (nodes.len(), Vec::new());
    for mut call in api {
        let correlation = spans.correlation.get(call.row);
        // The runtime's call and the driver's inside it are one call.
        let holds = |outer: &Node| {
            outer.thread == call.thread && call.time.end <= outer.time.end && call.time.start < outer.time.end
        };
        if !nodes[first_call..].last().is_some_and(holds) {
            // The middle stays inside its operator even if CUPTI's clock is a little off.
            call.anchor = call.time.start + Nanos(call.self_time.0 / 2);
            nodes.push(call);
        }
        calls.extend(correlation.zip(nodes.last()).map(|(id, outer)| (id, outer.time.start, outer.row)));
    }
    (nodes, calls)
}
