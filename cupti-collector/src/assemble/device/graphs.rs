//! What each node of a CUDA graph was captured from.
//!
//! CUPTI numbers a graph's nodes in the order of capture, so the work of one replay, sorted by node, lines up with
//! the launching calls of the capture. Where the two differ in length or kind, the nodes stay unnamed.

use std::collections::VecDeque;

use marey_format::internal::{Nanos, RankTime, words};
use rustc_hash::{FxHashMap, FxHashSet};

use super::launches::Launch;
use crate::events::device::{CallRole, DeviceRecord};
use crate::events::host::GraphPhase;

const REMEMBERED_REPLAYS: usize = 65_536;
const REMEMBERED_NODES: usize = 1 << 20;
/// Device work may seem to begin this long before its launch, as CUPTI's clocks differ.
const CLOCK_ERROR: Nanos = Nanos::from_millis(1);

#[derive(Default)]
pub(crate) struct Graphs {
    graphs: FxHashMap<u64, Graph>,
    /// Both in the order of time.
    replays: VecDeque<Replay>,
    captures: Vec<Capture>,
}

struct Replay {
    graph: u64,
    thread: i64,
    time: RankTime,
}

#[derive(Clone, Copy)]
struct Capture {
    graph: u64,
    start: RankTime,
    end: Option<RankTime>,
}

#[derive(Default)]
pub(crate) struct Graph {
    /// The launches, copies and memsets that were called during its capture.
    calls: Vec<Launch>,
    /// `None` until a whole replay has been seen.
    nodes: Option<FxHashMap<i64, Launch>>,
    destroyed: Option<RankTime>,
}

impl Graphs {
    pub(crate) fn note(&mut self, graph: u64, phase: GraphPhase, thread: i64, time: RankTime) {
        match phase {
            GraphPhase::CaptureBegan => {
                self.graphs.insert(graph, Graph::default());
                self.captures.push(Capture { graph, start: time, end: None });
            }
            GraphPhase::UntracedCaptureBegan => {}
            GraphPhase::CaptureEnding => {
                if let Some(capture) = self.captures.last_mut().filter(|capture| capture.graph == graph) {
                    capture.end = Some(time);
                }
            }
            GraphPhase::Replaying => {
                if self.replays.len() == REMEMBERED_REPLAYS {
                    self.replays.pop_front();
                }
                self.replays.push_back(Replay { graph, thread, time });
            }
            GraphPhase::Destroyed => {
                if let Some(graph) = self.graphs.get_mut(&graph) {
                    graph.destroyed = Some(time);
                }
            }
        }
    }

    /// A graph's last replays may be reported well after it is gone, so it is kept for a while.
    pub(crate) fn forget_destroyed(&mut self, before: RankTime) {
        self.graphs.retain(|_, graph| graph.destroyed.is_none_or(|destroyed| destroyed >= before));
        self.captures.retain(|capture| self.graphs.contains_key(&capture.graph));
    }

    #[inline]
    fn capturing(&mut self, launch: &Launch) -> Option<&mut Graph> {
        let latest = self.captures.partition_point(|capture| capture.start <= launch.time).checked_sub(1);
        let capture = self.captures[latest?];
        if capture.end.is_some_and(|end| end <= launch.time) {
            return None;
        }
        self.graphs.get_mut(&capture.graph)
    }

    /// True if the call was made during a capture.
    #[inline]
    pub(crate) fn note_call(&mut self, launch: &Launch) -> bool {
        let Some(graph) = self.capturing(launch) else { return false };
        if matches!(launch.role, CallRole::Launch | CallRole::Memory) {
            graph.calls.push(*launch);
        }
        true
    }

    /// A call whose work ran at once, on a stream outside the capture, is no node.
    #[inline]
    pub(crate) fn note_ran(&mut self, launch: &Launch) {
        if let Some(graph) = self.capturing(launch) {
            graph.calls.retain(|call| call.correlation != launch.correlation);
        }
    }

    /// When the replay behind a graph launch was asked for, and its graph, if the capture was seen.
    pub(crate) fn replayed_by(&mut self, launch: &Launch) -> Option<(RankTime, &mut Graph)> {
        let before = self.replays.partition_point(|replay| replay.time <= launch.time);
        let &Replay { graph, time, .. } =
            self.replays.range(..before).rfind(|replay| replay.thread == launch.thread)?;
        Some((time, self.graphs.get_mut(&graph)?))
    }
}

/// Checks the correlation ids of replays, which CUPTI before 13.1 Update 1 gets wrong once tracing has been restarted.
#[derive(Default)]
pub(crate) struct CorrelationCheck {
    /// The nodes that each launch has already run.
    seen: FxHashSet<(i64, Option<i64>)>,
}

impl CorrelationCheck {
    /// Whether this work, sorted by node, can all have come from this call.
    pub(crate) fn is_plausible(&self, work: &[DeviceRecord], launch: &Launch) -> bool {
        let began_before =
            |record: &DeviceRecord| record.row.start_ns.is_some_and(|start| start + CLOCK_ERROR < launch.time);
        let ran_already = |record: &DeviceRecord| self.seen.contains(&(launch.correlation, record.row.graph_node));
        let has_node_twice = work.windows(2).any(|pair| pair[0].row.graph_node == pair[1].row.graph_node);
        launch.role == CallRole::GraphLaunch
            && !has_node_twice
            && !work.iter().any(|record| began_before(record) || ran_already(record))
    }

    pub(crate) fn note_written(&mut self, work: &[DeviceRecord], launch: &Launch) {
        if self.seen.len() > REMEMBERED_NODES {
            self.seen.clear();
        }
        self.seen.extend(work.iter().map(|record| (launch.correlation, record.row.graph_node)));
    }
}

impl Graph {
    pub(crate) fn is_learnt(&self) -> bool {
        self.nodes.is_some()
    }

    /// Tries to learn the nodes from the work of one replay, sorted by node.
    pub(crate) fn learn(&mut self, work: &[DeviceRecord]) {
        self.calls.sort_by_key(|call| call.correlation);
        self.calls.dedup_by_key(|call| call.correlation);
        // The driver may run a copy or a memset as a kernel of its own, but never the reverse.
        let agrees = |(record, call): (&DeviceRecord, &Launch)| {
            call.role == CallRole::Memory || record.row.kind == words::KERNEL
        };
        if work.len() == self.calls.len() && work.iter().zip(&self.calls).all(agrees) {
            self.nodes =
                Some(work.iter().filter_map(|record| record.row.graph_node).zip(self.calls.drain(..)).collect());
        }
    }

    pub(crate) fn give_up(&mut self) {
        self.nodes = Some(FxHashMap::default());
        self.calls = Vec::new();
    }

    #[inline]
    pub(crate) fn captured_from(&self, node: Option<i64>) -> Option<Launch> {
        self.nodes.as_ref()?.get(&node?).copied()
    }
}
