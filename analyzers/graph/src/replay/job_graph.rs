//! Moments and least delays on the job's clock, and the walk that gives each moment its earliest time.

use marey_format::internal::Nanos;
use typed_index_collections::{TiVec, ti_vec};

use crate::base::{CallIndex, CollectiveIndex, JobTime, ProcessIndex, index_types};

index_types! {
    pub(crate) struct JobNode;
    pub(crate) struct EdgeIndex;
}

#[derive(Default)]
pub(super) struct JobGraph {
    /// A node that no edge leads to keeps this time.
    pub times: TiVec<JobNode, JobTime>,
    pub edges: Vec<JobEdge>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct JobEdge {
    pub from: JobNode,
    pub to: JobNode,
    pub length: Nanos,
    /// The process whose time it is.
    pub process: ProcessIndex,
    /// Set if the edge is a transfer.
    pub transfer: Option<TransferOf>,
}

/// The call of an edge's process that a transfer belongs to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TransferOf {
    pub call: CallIndex,
    pub collective: CollectiveIndex,
}

/// Why each node got its time. This is much larger than the times, so a job keeps it only for its baseline.
#[derive(Debug)]
pub(crate) struct Decisions {
    /// In the order of the nodes that they lead to.
    edges: TiVec<EdgeIndex, JobEdge>,
    deciding_edges: TiVec<JobNode, Option<EdgeIndex>>,
    /// The nodes, each after all that it depends on.
    pub order: Vec<JobNode>,
    /// How many edges were ignored because they closed a cycle. Only a damaged or mismatched trace has one.
    pub broken_cycles: usize,
}

impl Decisions {
    pub(crate) fn deciding_edge(&self, node: JobNode) -> Option<&JobEdge> {
        self.deciding_edges[node].map(|edge| &self.edges[edge])
    }

    pub(crate) fn edges_into(&self, node: JobNode) -> impl Iterator<Item = &JobEdge> {
        let first = self.edges.partition_point(|edge| edge.to < node);
        self.edges[first..].iter().take_while(move |edge| edge.to == node)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Visit {
    NotYet,
    UnderWay,
    Done,
}

impl JobGraph {
    pub(super) fn add_node(&mut self, time: JobTime) -> JobNode {
        self.times.push_and_get_key(time)
    }

    /// Adds an edge that is no transfer.
    pub(super) fn add_delay(&mut self, from: JobNode, to: JobNode, length: Nanos, process: ProcessIndex) {
        self.edges.push(JobEdge { from, to, length, process, transfer: None });
    }

    /// Gives each node the earliest time that its edges allow.
    ///
    /// This is a depth-first walk against the edges, with a stack of its own because a lane is as deep as the run is
    /// long.
    pub(super) fn propagate(self) -> (TiVec<JobNode, JobTime>, Decisions) {
        let Self { mut times, mut edges } = self;
        edges.sort_by_key(|edge| edge.to);
        let edges = TiVec::<EdgeIndex, _>::from(edges);
        // For each node, the first of its edges that has not been followed.
        let mut next_edges: TiVec<JobNode, _> = ti_vec![edges.next_key(); times.len()];
        for (index, edge) in edges.iter_enumerated().rev() {
            next_edges[edge.to] = index;
        }
        let mut visits: TiVec<JobNode, _> = ti_vec![Visit::NotYet; times.len()];
        let mut deciding_edges: TiVec<JobNode, Option<EdgeIndex>> = ti_vec![None; times.len()];
        let mut order = Vec::with_capacity(times.len());
        let mut broken_cycles = 0;
        let mut stack = Vec::new();
        for root in times.keys() {
            if visits[root] == Visit::NotYet {
                stack.push(root);
            }
            while let Some(&node) = stack.last() {
                visits[node] = Visit::UnderWay;
                let index = next_edges[node];
                let Some(edge) = edges.get(index).filter(|edge| edge.to == node) else {
                    visits[node] = Visit::Done;
                    order.push(node);
                    stack.pop();
                    continue;
                };
                match visits[edge.from] {
                    Visit::NotYet => {
                        stack.push(edge.from);
                        continue;
                    }
                    Visit::UnderWay => broken_cycles += 1,
                    Visit::Done => {
                        let time = times[edge.from] + edge.length;
                        if deciding_edges[node].is_none() || time > times[node] {
                            times[node] = time;
                            deciding_edges[node] = Some(index);
                        }
                    }
                }
                next_edges[node] = index.next();
            }
        }
        (times, Decisions { edges, deciding_edges, order, broken_cycles })
    }
}
