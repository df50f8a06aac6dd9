//! A rank's graph under one edit, reduced to the moments that other ranks can see.

use marey_format::internal::{Nanos, RankTime};
use serde::{Deserialize, Serialize};

use crate::calls::Call;
use crate::costs::Edit;
use crate::rank_graph::{CallNodes, Lane, RankGraph, StepNodes};

/// Communication points, host waits, step ends and the points where they branch, with the delays between them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Skeleton {
    /// As recorded.
    pub(crate) times: Vec<RankTime>,
    pub(crate) delays: Vec<Delay>,
    pub(crate) calls: Vec<Call>,
    pub(crate) call_nodes: Vec<CallNodes>,
    pub(crate) step_nodes: Vec<StepNodes>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Delay {
    pub from: usize,
    pub to: usize,
    pub lane: Lane,
    pub length: Nanos,
}

impl Skeleton {
    /// In the order of their launches.
    pub fn calls(&self) -> &[Call] {
        &self.calls
    }
}

impl RankGraph {
    /// Drops every node that merely passes one lane's time on.
    pub(crate) fn reduce(&self, edit: &Edit) -> Skeleton {
        let mut inward = vec![(0_usize, Lane::Order); self.times.len()];
        let mut outward = inward.clone();
        for edge in &self.edges {
            inward[edge.to] = (inward[edge.to].0 + 1, edge.lane);
            outward[edge.from] = (outward[edge.from].0 + 1, edge.lane);
        }
        let mut kept: Vec<_> =
            inward.iter().zip(&outward).map(|(inward, outward)| inward.0 != 1 || inward != outward).collect();
        let calls = self.call_nodes.iter().flat_map(|call| [call.start, call.ready, call.end]);
        let steps = self.step_nodes.iter().map(|step| step.end);
        calls.chain(steps).for_each(|node| kept[node] = true);
        self.keep(&kept, edit)
    }

    /// The whole graph in a skeleton's form, to test `reduce` against.
    #[cfg(feature = "sketch")]
    pub(crate) fn unreduced(&self, edit: &Edit) -> Skeleton {
        self.keep(&vec![true; self.times.len()], edit)
    }

    /// A node that is not kept has exactly one edge leading to it.
    fn keep(&self, kept: &[bool], edit: &Edit) -> Skeleton {
        let mut times = Vec::new();
        // For each node, the nearest kept node at or before it, and the delay from there.
        let mut anchors = vec![(0, Nanos(0)); kept.len()];
        for node in (0..kept.len()).filter(|&node| kept[node]) {
            anchors[node].0 = times.len();
            times.push(self.times[node]);
        }
        let mut delays = Vec::new();
        for edge in &self.edges {
            let (from, before) = anchors[edge.from];
            let length = before + edge.fixed + edit.apply(edge.step, &edge.costs);
            match kept[edge.to] {
                true => delays.push(Delay { from, to: anchors[edge.to].0, lane: edge.lane, length }),
                false => anchors[edge.to] = (from, length),
            }
        }
        let renumber = |node: usize| anchors[node].0;
        let call = |nodes: &CallNodes| CallNodes {
            start: renumber(nodes.start),
            ready: renumber(nodes.ready),
            end: renumber(nodes.end),
        };
        let step = |nodes: &StepNodes| StepNodes { opening: nodes.opening.map(renumber), end: renumber(nodes.end) };
        Skeleton {
            times,
            delays,
            calls: self.calls.clone(),
            call_nodes: self.call_nodes.iter().map(call).collect(),
            step_nodes: self.step_nodes.iter().map(step).collect(),
        }
    }
}
