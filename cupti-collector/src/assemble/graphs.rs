//! What each node of a CUDA graph was captured from.
//!
//! CUPTI numbers a graph's nodes in the order of capture, so the work of one replay, sorted by node, lines up with
//! the launching calls of the capture. Where the two differ in length or kind, the nodes stay unnamed.

use std::collections::VecDeque;

use marey_format::internal::{Nanos, RankTime, words};
use rustc_hash::{FxHashMap, FxHashSet};

use super::launches::Launch;
use crate::cupti::{DeviceRecord, Role};
use crate::record::GraphPhase;

const REMEMBERED_REPLAYS: usize = 65_536;
const REMEMBERED_NODES: usize = 1 << 20;
/// Device work may seem to begin this long before its launch, as CUPTI's clocks differ.
const CLOCK_ERROR: Nanos = Nanos::from_millis(1);

#[derive(Default)]
pub(super) struct Graphs {
    graphs: FxHashMap<u64, Graph>,
    /// When, on which thread, and which graph.
    replays: VecDeque<(RankTime, i64, u64)>,
    /// When each capture began and, if it has, ended; in order.
    captures: Vec<(RankTime, Option<RankTime>, u64)>,
}

#[derive(Default)]
pub(super) struct Graph {
    calls: Vec<Launch>,
    /// `None` until a whole replay has been seen.
    nodes: Option<FxHashMap<i64, Launch>>,
    destroyed: Option<RankTime>,
}

impl Graphs {
    pub(super) fn note(&mut self, graph: u64, phase: GraphPhase, thread: i64, time: RankTime) {
        match phase {
            GraphPhase::CaptureBegan => {
                self.graphs.insert(graph, Graph::default());
                self.captures.push((time, None, graph));
            }
            GraphPhase::CaptureEnding => {
                self.captures.last_mut().into_iter().for_each(|capture| capture.1 = Some(time))
            }
            GraphPhase::Replaying => {
                if self.replays.len() == REMEMBERED_REPLAYS {
                    self.replays.pop_front();
                }
                self.replays.push_back((time, thread, graph));
            }
            GraphPhase::Destroyed => {
                self.graphs.get_mut(&graph).into_iter().for_each(|graph| graph.destroyed = Some(time))
            }
        }
    }

    /// Its last replays may be reported well after a graph is gone.
    pub(super) fn forget_destroyed(&mut self, before: RankTime) {
        self.graphs.retain(|_, graph| graph.destroyed.is_none_or(|destroyed| destroyed >= before));
        self.captures.retain(|capture| self.graphs.contains_key(&capture.2));
    }

    #[inline]
    fn capturing(&mut self, launch: &Launch) -> Option<&mut Graph> {
        let latest = self.captures.partition_point(|capture| capture.0 <= launch.time).checked_sub(1);
        let (_, end, graph) = self.captures[latest?];
        self.graphs.get_mut(&graph).filter(|_| end.is_none_or(|end| launch.time < end))
    }

    /// True if the call was made during a capture.
    #[inline]
    pub(super) fn note_call(&mut self, launch: &Launch) -> bool {
        let Some(graph) = self.capturing(launch) else { return false };
        if matches!(launch.role, Role::Launch | Role::Memory) {
            graph.calls.push(*launch);
        }
        true
    }

    /// A call whose work ran at once, on a stream outside the capture, is no node.
    #[inline]
    pub(super) fn note_ran(&mut self, launch: &Launch) {
        if let Some(graph) = self.capturing(launch) {
            graph.calls.retain(|call| call.correlation != launch.correlation);
        }
    }

    /// When the replay behind a graph launch was asked for, and its graph, if the capture was seen.
    pub(super) fn replayed_by(&mut self, launch: &Launch) -> Option<(RankTime, &mut Graph)> {
        let before = self.replays.partition_point(|replay| replay.0 <= launch.time);
        let &(time, _, graph) = self.replays.range(..before).rfind(|replay| replay.1 == launch.thread)?;
        Some((time, self.graphs.get_mut(&graph)?))
    }
}

/// Checks the correlation ids of replays, which CUPTI before 13.1 Update 1 gets wrong once tracing has been restarted.
#[derive(Default)]
pub(super) struct CorrelationCheck {
    /// The nodes that each launch has already run.
    seen: FxHashSet<(i64, Option<i64>)>,
}

impl CorrelationCheck {
    /// Whether this work, sorted by node, can all have come from this call.
    pub(super) fn is_plausible(&self, work: &[DeviceRecord], launch: &Launch) -> bool {
        let began_before = |record: &DeviceRecord| record.row.start_ns.is_some_and(|it| it + CLOCK_ERROR < launch.time);
        let ran_already = |record: &DeviceRecord| self.seen.contains(&(launch.correlation, record.row.graph_node));
        let has_node_twice = work.windows(2).any(|pair| pair[0].row.graph_node == pair[1].row.graph_node);
        launch.role == Role::GraphLaunch
            && !has_node_twice
            && !work.iter().any(|record| began_before(record) || ran_already(record))
    }

    pub(super) fn note_written(&mut self, work: &[DeviceRecord], launch: &Launch) {
        if self.seen.len() > REMEMBERED_NODES {
            self.seen.clear();
        }
        self.seen.extend(work.iter().map(|record| (launch.correlation, record.row.graph_node)));
    }
}

impl Graph {
    pub(super) fn is_learnt(&self) -> bool {
        self.nodes.is_some()
    }

    /// Tries to learn the nodes from the work of one replay, sorted by node.
    pub(super) fn learn(&mut self, work: &[DeviceRecord]) {
        self.calls.sort_by_key(|call| call.correlation);
        self.calls.dedup_by_key(|call| call.correlation);
        // The driver may run a copy or a memset as a kernel of its own, but never the reverse.
        let agrees =
            |(record, call): (&DeviceRecord, &Launch)| call.role == Role::Memory || record.row.kind == words::KERNEL;
        if work.len() == self.calls.len() && work.iter().zip(&self.calls).all(agrees) {
            self.nodes =
                Some(work.iter().filter_map(|record| record.row.graph_node).zip(self.calls.drain(..)).collect());
        }
    }

    pub(super) fn give_up(&mut self) {
        (self.nodes, self.calls) = (Some(FxHashMap::default()), Vec::new());
    }

    #[inline]
    pub(super) fn captured_from(&self, node: Option<i64>) -> Option<Launch> {
        self.nodes.as_ref()?.get(&node?).copied()
    }
}
