//! What each node of a CUDA graph was captured from.
//!
//! CUPTI numbers a graph's nodes in the order of capture, so the work of one replay, sorted by node, lines up with
//! the launching calls of the capture. Where the two differ in length or kind, the nodes stay unnamed.

use std::collections::VecDeque;

use marey_format::internal::{RankTime, words};
use rustc_hash::FxHashMap;

use super::launches::Launch;
use crate::cupti::{DeviceRecord, Role};
use crate::record::GraphPhase;

const REMEMBERED_REPLAYS: usize = 65_536;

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

    #[inline]
    pub(super) fn note_call(&mut self, launch: &Launch) {
        if let (Role::Launch | Role::Memory, Some(graph)) = (launch.role, self.capturing(launch)) {
            graph.calls.push(*launch);
        }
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
