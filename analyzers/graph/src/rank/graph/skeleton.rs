//! A process's graph under one edit, reduced to the moments that other ranks can see.

use marey_format::internal::{Nanos, RankTime};
use serde::{Deserialize, Serialize};
use typed_index_collections::{TiVec, ti_vec};

use super::editor::Editor;
use super::hooks::{PlacedHook, place_hooks};
use super::rank_graph::{CallNodes, Lane, NodeIndex, RankGraph, StepNodes};
use crate::base::{CallIndex, HookIndex, ProcessIndex, StepIndex, index_types};
use crate::edit::{Edits, ProcessEdit};
use crate::rank::reading::Reading;

/// A node that depends on more of the kept nodes than this is kept too.
const MOST_ANCHORS: usize = 3;

index_types! {
    pub(crate) struct SkeletonNode;
}

/// The nodes of collectives, the ends of steps and the nodes where many paths meet, with the longest delays between
/// them.
///
/// It is valid for one edit only, since another edit promotes paths that came second.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Skeleton {
    /// When each node happened in the recording.
    pub(crate) times: TiVec<SkeletonNode, RankTime>,
    /// What each node is in the whole graph.
    pub(crate) origins: TiVec<SkeletonNode, NodeIndex>,
    pub(crate) delays: Vec<Delay>,
    pub(crate) calls: TiVec<CallIndex, CallNodes<SkeletonNode>>,
    pub(crate) steps: TiVec<StepIndex, StepNodes<SkeletonNode>>,
    /// `None` for a hook that has no place.
    pub(crate) hooks: TiVec<HookIndex, Option<HookNode>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Delay {
    pub from: SkeletonNode,
    pub to: SkeletonNode,
    pub length: Nanos,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct HookNode {
    pub node: SkeletonNode,
    /// The time between the node and the hook.
    pub offset: Nanos,
}

impl Skeleton {
    pub fn node_count(&self) -> usize {
        self.times.len()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Keep {
    NeededNodes,
    /// This gives the whole graph in a skeleton's form, to check the reduction against.
    AllNodes,
}

pub(crate) fn reduce(
    graph: &RankGraph,
    reading: &Reading,
    edits: &Edits,
    process: ProcessIndex,
    keep: Keep,
) -> Skeleton {
    let no_edit = ProcessEdit::default();
    let edit = edits.processes.get(&process).unwrap_or(&no_edit);
    let mut editor = Editor::new(graph, reading, edits, process, edit);
    let placed_hooks = place_hooks(graph, reading, &edit.hooks);
    let reduced = Reduced::new(graph, &nodes_to_keep(graph, &placed_hooks, keep), &mut editor);

    let mut calls = TiVec::with_capacity(graph.calls.len());
    for call in &graph.calls {
        let [start, ready, end] = [call.start, call.ready, call.end].map(|node| reduced.kept(node));
        calls.push(CallNodes { start, ready, end });
    }
    let mut steps = TiVec::with_capacity(graph.steps.len());
    for step in &graph.steps {
        steps.push(StepNodes { opening: step.opening.map(|node| reduced.kept(node)), end: reduced.kept(step.end) });
    }
    let mut hooks = TiVec::with_capacity(placed_hooks.len());
    for placed in placed_hooks {
        hooks.push(placed.map(|PlacedHook { node, offset }| HookNode {
            node: reduced.kept(node),
            offset: offset.map_or(Nanos(0), |offset| editor.host_length(offset.step, offset.time)),
        }));
    }
    let Reduced { mut origins, mut delays, .. } = reduced;
    origins.shrink_to_fit();
    delays.shrink_to_fit();
    let times = origins.iter().map(|&node| graph.times[node]).collect();
    Skeleton { times, origins, delays, calls, steps, hooks }
}

fn nodes_to_keep(
    graph: &RankGraph,
    hooks: &TiVec<HookIndex, Option<PlacedHook>>,
    keep: Keep,
) -> TiVec<NodeIndex, bool> {
    let calls = graph.calls.iter().flat_map(|call| [call.start, call.ready, call.end]);
    let steps = graph.steps.iter().flat_map(|step| step.opening.into_iter().chain([step.end]));
    let hooks = hooks.iter().flatten().map(|hook| hook.node);
    let mut must_keep: TiVec<NodeIndex, _> = ti_vec![keep == Keep::AllNodes; graph.times.len()];
    for node in calls.chain(steps).chain(hooks) {
        must_keep[node] = true;
    }
    must_keep
}

struct Reduced {
    origins: TiVec<SkeletonNode, NodeIndex>,
    delays: Vec<Delay>,
    anchors: Anchors,
}

/// A kept node that some node depends on, and the longest delay from there.
#[derive(Clone, Copy)]
struct Anchor {
    node: SkeletonNode,
    delay: Nanos,
}

/// The anchors of each node so far. A kept node is its own only anchor.
struct Anchors {
    of_nodes: TiVec<NodeIndex, AnchorList>,
    /// The lists, one after another. A node that only follows another shares that one's list.
    lists: Vec<Anchor>,
}

#[derive(Clone, Copy)]
struct AnchorList {
    first: u32,
    count: u32,
    /// To be added to each of the list's delays.
    later_by: Nanos,
}

impl Reduced {
    /// Passes over the nodes in order. Each takes over the anchors of the nodes before it, or is kept.
    fn new(graph: &RankGraph, must_keep: &TiVec<NodeIndex, bool>, editor: &mut Editor) -> Self {
        let mut origins = TiVec::new();
        let mut delays = Vec::new();
        let mut anchors = Anchors::with_capacity(graph.times.len());
        let mut edges = &graph.edges[..];
        let mut reached = Vec::new();
        for (node, &must_keep) in must_keep.iter_enumerated() {
            let count = edges.iter().take_while(|edge| edge.to == node).count();
            let inward;
            (inward, edges) = edges.split_at(count);
            // Most nodes only follow another one.
            if let [edge] = inward
                && !must_keep
                && !matches!(edge.lane, Lane::Synchronisation(_))
                && let Some(length) = editor.length(edge)
            {
                anchors.add_follower(edge.from, length);
                continue;
            }
            let mut most_anchors = MOST_ANCHORS;
            for edge in inward {
                // A host that has waited for the device is kept. Else it would pass several anchors on to each kernel
                // that it launches, and all of those would be kept.
                if matches!(edge.lane, Lane::Synchronisation(_)) {
                    most_anchors = 1;
                }
                if let Some(length) = editor.length(edge) {
                    anchors.pass_on(edge.from, length, &mut reached);
                }
            }
            if must_keep || reached.is_empty() || reached.len() > most_anchors {
                let to = origins.push_and_get_key(node);
                delays.extend(reached.drain(..).map(|anchor| Delay { from: anchor.node, to, length: anchor.delay }));
                reached.push(Anchor { node: to, delay: Nanos(0) });
            }
            anchors.add(&reached);
            reached.clear();
        }
        Self { origins, delays, anchors }
    }

    /// What a node that had to be kept is in the skeleton.
    fn kept(&self, node: NodeIndex) -> SkeletonNode {
        self.anchors.lists[self.anchors.of_nodes[node].first as usize].node
    }
}

impl Anchors {
    fn with_capacity(nodes: usize) -> Self {
        Self { of_nodes: TiVec::with_capacity(nodes), lists: Vec::with_capacity(nodes) }
    }

    #[inline]
    fn add(&mut self, reached: &[Anchor]) {
        let list = AnchorList { first: self.lists.len() as u32, count: reached.len() as u32, later_by: Nanos(0) };
        self.of_nodes.push(list);
        // The lists are too short for a call of `memcpy`.
        for &anchor in reached {
            self.lists.push(anchor);
        }
    }

    /// For a node that comes `length` after `from`, and depends on nothing else.
    #[inline]
    fn add_follower(&mut self, from: NodeIndex, length: Nanos) {
        let list = self.of_nodes[from];
        self.of_nodes.push(AnchorList { later_by: list.later_by + length, ..list });
    }

    /// Adds the anchors of `from` to those of a node that is `length` later.
    #[inline]
    fn pass_on(&self, from: NodeIndex, length: Nanos, reached: &mut Vec<Anchor>) {
        let list = self.of_nodes[from];
        let length = list.later_by + length;
        for &Anchor { node, delay } in &self.lists[list.first as usize..][..list.count as usize] {
            // A step's end may have hundreds of anchors. One that is listed twice only costs an edge.
            match reached.iter_mut().rev().take(8).find(|known| known.node == node) {
                Some(known) => known.delay = known.delay.max(delay + length),
                None => reached.push(Anchor { node, delay: delay + length }),
            }
        }
    }
}
