//! Finds the nodes to which an edit's hooks are tied.

use std::ops::Range;

use marey_format::internal::RankTime;
use typed_index_collections::TiVec;

use super::rank_graph::{Edge, Lane, NodeIndex, RankGraph};
use crate::base::{HookIndex, StepIndex};
use crate::edit::Hook;
use crate::rank::reading::Reading;

pub(super) struct PlacedHook {
    pub node: NodeIndex,
    /// Set if the hook is inside an edge of the host's.
    pub offset: Option<HostOffset>,
}

/// The host's time between a hook and its node.
pub(super) struct HostOffset {
    pub step: StepIndex,
    pub time: Range<RankTime>,
}

/// An edge that is the model's work.
struct ModelEdge<'a> {
    asked_at: RankTime,
    edge: &'a Edge,
}

/// A hook has no place if there is no work on its side.
pub(super) fn place_hooks(
    graph: &RankGraph,
    reading: &Reading,
    hooks: &TiVec<HookIndex, Hook>,
) -> TiVec<HookIndex, Option<PlacedHook>> {
    if hooks.is_empty() {
        return TiVec::new();
    }
    let work = model_edges(graph, reading);
    hooks.iter().map(|&hook| place_hook(graph, &work, hook)).collect()
}

/// The edges of the kernels, or of the host where there are none, in the order in which they were asked for.
fn model_edges<'a>(graph: &'a RankGraph, reading: &Reading) -> Vec<ModelEdge<'a>> {
    let kernels = &reading.device.kernels;
    let mut work = Vec::new();
    for edge in &graph.edges {
        let asked_at = match edge.lane {
            Lane::Host { .. } if kernels.is_empty() => graph.times[edge.from],
            Lane::Run(kernel) if !kernels[kernel].is_background => kernels[kernel].asked_at(),
            _ => continue,
        };
        work.push(ModelEdge { asked_at, edge });
    }
    work.sort_by_key(|work| work.asked_at);
    work
}

fn place_hook(graph: &RankGraph, work: &[ModelEdge], hook: Hook) -> Option<PlacedHook> {
    let (Hook::After(time) | Hook::Before(time)) = hook;
    let (earlier, later) = work.split_at(work.partition_point(|work| work.asked_at <= time));
    let edge = earlier.last()?.edge;
    let Lane::Host { step, .. } = edge.lane else {
        let node = match hook {
            Hook::After(_) => edge.to,
            Hook::Before(_) => later.first()?.edge.from,
        };
        return Some(PlacedHook { node, offset: None });
    };
    let Range { start, end } = graph.time_of(edge);
    Some(match hook {
        Hook::After(_) => PlacedHook { node: edge.from, offset: Some(HostOffset { step, time: start..time.min(end) }) },
        Hook::Before(_) => PlacedHook { node: edge.to, offset: Some(HostOffset { step, time: time.min(end)..end }) },
    })
}
