//! The graph of one process: a node is a moment, and an edge is a least delay on one lane.
//!
//! Operators are not nodes. An edge on the host holds the costs of all that lie between two moments.

use std::ops::Range;

use marey_format::internal::{Nanos, RankTime};
use serde::{Deserialize, Serialize};
use typed_index_collections::TiVec;

use crate::base::{CallIndex, HostWaitIndex, KernelIndex, StepIndex, index_types, partition_near_end};

index_types! {
    pub(crate) struct NodeIndex;
}

/// Nodes are in order of time, and every edge leads to a later node. A node that no edge leads to keeps its time.
#[derive(Debug, Default)]
pub(crate) struct RankGraph {
    /// When each node happened in the recording.
    pub times: TiVec<NodeIndex, RankTime>,
    /// In the order of the nodes that they lead to.
    pub edges: Vec<Edge>,
    pub calls: TiVec<CallIndex, CallNodes<NodeIndex>>,
    pub steps: TiVec<StepIndex, StepNodes<NodeIndex>>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Edge {
    pub from: NodeIndex,
    pub to: NodeIndex,
    pub lane: Lane,
    /// Its length with no edit.
    pub length: Nanos,
}

/// Where an edge's time is spent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    /// On the threads that train, which take turns and so are one lane.
    Host { step: StepIndex, is_only_cpu: bool },
    /// Another thread picks up a collective.
    Worker,
    /// From this kernel's launch to its start.
    Launch(KernelIndex),
    /// From the start of a recording to the device's first kernel, which was queued behind kernels that are not in it.
    Backlog(KernelIndex),
    /// From another kernel's end to this one's start.
    Gap(KernelIndex),
    /// This kernel runs.
    Run(KernelIndex),
    /// From a kernel's end to a host that asked to wait for it.
    Synchronisation(HostWaitIndex),
    /// The host gets on, after a wait that was too short or too coarsely recorded to have an end of its own.
    Resumption,
    /// Nowhere: the edge only orders two moments.
    Order,
}

/// The nodes of a collective's call, in a graph or in a skeleton.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct CallNodes<Node> {
    pub start: Node,
    /// From here on this rank's time counts as transfer. It is the start, or for a message on the host its `wait()`.
    pub ready: Node,
    pub end: Node,
}

/// The nodes of a step, in a graph or in a skeleton.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct StepNodes<Node> {
    /// Its start, if it is the first step of a window.
    pub opening: Option<Node>,
    pub end: Node,
}

impl RankGraph {
    /// The recorded time between an edge's nodes.
    pub(crate) fn time_of(&self, edge: &Edge) -> Range<RankTime> {
        self.times[edge.from]..self.times[edge.to]
    }

    /// The edge that decided a node's recorded time. `earlier_edges` begin as all edges, and shrink as a walk goes
    /// back.
    pub(crate) fn deciding_edge<'a>(&self, node: NodeIndex, earlier_edges: &mut &'a [Edge]) -> Option<&'a Edge> {
        *earlier_edges = &earlier_edges[..partition_near_end(earlier_edges, |edge| edge.to <= node)];
        let inward = &earlier_edges[partition_near_end(earlier_edges, |edge| edge.to < node)..];
        inward.iter().max_by_key(|edge| (self.times[edge.from] + edge.length, edge.from))
    }

    /// The node that opens each window, in order.
    pub(super) fn openings(&self) -> Vec<NodeIndex> {
        self.steps.iter().filter_map(|step| step.opening).collect()
    }

    pub(super) fn add_edge(&mut self, from: NodeIndex, to: NodeIndex, lane: Lane, length: Nanos) {
        debug_assert!(from < to, "{lane:?} leads back from {from:?} to {to:?}");
        self.edges.push(Edge { from, to, lane, length });
    }

    /// Adds an edge that is as long as the recorded time between its nodes.
    pub(super) fn add_recorded_delay(&mut self, from: NodeIndex, to: NodeIndex, lane: Lane) {
        self.add_edge(from, to, lane, self.times[to] - self.times[from]);
    }

    pub(super) fn add_order(&mut self, from: NodeIndex, to: NodeIndex) {
        self.add_edge(from, to, Lane::Order, Nanos(0));
    }
}
