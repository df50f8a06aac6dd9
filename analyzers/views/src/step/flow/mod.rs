//! The execution flow: a tree for each stage, whose children are in the order in which the host asked for them.
//!
//! It is made from one rank's items, and knows no times but theirs and their bands' usual lengths.

mod arrange;
mod outline;
mod repeats;

use std::cmp::Reverse;
use std::hash::BuildHasher;

use marey_graph::{Error, JobStepIndex, TimeKind, length, query};
use rustc_hash::FxBuildHasher;

use super::bands::Bands;
use super::items::{Item, Itemizer};
use super::scale::Ruler;
use crate::data::{FlowNode, Lane, LeafIndex, Leaves, Ticks, shortened};
use crate::scene::Scene;
use arrange::{absorb, arrange, parent};
use outline::Place;

/// This also tells each band its leaf.
pub(super) fn lanes<'a>(
    scene: &'a Scene<'a>,
    step: JobStepIndex,
    itemizer: &Itemizer<'a>,
    bands: &mut Bands<'a>,
    ruler: Ruler,
) -> Result<Vec<Lane>, Error> {
    let mut lanes = Vec::new();
    let mut next_leaf = LeafIndex::FIRST;
    for stage in scene.members(step).chunk_by(|a, b| a.stage == b.stage) {
        let Some(member) = stage.iter().min_by_key(|member| Reverse(member.waiting.blame)) else { continue };
        let mut items = itemizer.items(member)?;
        items.sort_by_key(|item| item.asked_at);
        let mut leaves = Vec::new();
        for item in &items {
            let band = &mut bands.bands[bands.indices[&item.key]];
            band.leaf.get_or_insert(next_leaf);
            leaves.push(leaf(item, next_leaf, band.usual, ruler));
            next_leaf = next_leaf.next();
        }
        let scopes = query::load_timeline(scene.job, member.process)?.scopes(member.step);
        let nodes = grow(&outline::places(&items, &scopes), 0, &mut leaves.into_iter());
        lanes.push(Lane { stage: scene.has_stages().then_some(member.stage), rank: member.rank.0, nodes });
    }
    Ok(lanes)
}

fn leaf(item: &Item, index: LeafIndex, usual: Ticks, ruler: Ruler) -> FlowNode {
    let label = if item.key.label.is_empty() { "no operator" } else { shortened(item.key.label) };
    let leaves = Leaves { start: index, end: index.next() };
    let mut leaf = FlowNode { label: label.to_owned(), kind: Some(item.key.kind), leaves, ..FlowNode::default() };
    if let Some(call) = item.call {
        leaf.calls = 1;
        leaf.time = ruler.ticks(call.own.end - call.own.transfer_start);
        let members = &call.collective.members;
        if members.len() > 1 && call.collective.last_to_arrive() == call.own.rank {
            let waits = members.iter().map(|member| member.transfer_start - member.start).sum();
            leaf.kept = ruler.ticks(waits) / (members.len() - 1) as i64;
        }
    } else {
        leaf.time = ruler.ticks(length(&item.time));
        leaf.excess = leaf.time - usual;
    }
    if item.key.kind == TimeKind::Compute && item.module.is_some() {
        leaf.operators = 1 << (FxBuildHasher.hash_one(item.key.label) % 127);
    }
    leaf
}

/// Makes the nodes at one depth. It takes one leaf for each of the paths, which all agree above that depth.
fn grow(paths: &[Vec<Place>], depth: usize, leaves: &mut dyn Iterator<Item = FlowNode>) -> Vec<FlowNode> {
    let mut nodes = Vec::<FlowNode>::new();
    for alike in paths.chunk_by(|a, b| a.get(depth).is_some() && a.get(depth) == b.get(depth)) {
        if let Some(place) = alike[0].get(depth) {
            nodes.push(scope(place.name, grow(alike, depth + 1, leaves), depth));
        } else if let Some(leaf) = leaves.next() {
            match nodes.last_mut() {
                // An operator's kernels are one node.
                Some(last) if last.label == leaf.label && last.kind == leaf.kind && last.calls == 0 => {
                    absorb(last, &leaf)
                }
                _ => nodes.push(leaf),
            }
        }
    }
    arrange(nodes)
}

/// A scope that holds nothing but another scope is one node with it, as in `model › encoder`.
fn scope(name: &str, mut children: Vec<FlowNode>, depth: usize) -> FlowNode {
    let name = shortened(name);
    if depth > 0 && matches!(&children[..], [only] if only.has_scope && only.repeats.is_none()) {
        let only = children.remove(0);
        return FlowNode { label: format!("{name} › {}", only.label), ..only };
    }
    FlowNode { has_scope: true, ..parent(name.to_owned(), children) }
}
