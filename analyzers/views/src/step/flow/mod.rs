//! The execution flow: a tree for each stage, whose children are in the order in which the host asked for them.
//!
//! It is made from one rank's items, and knows no times but theirs and their bands' usual lengths.

mod arrange;
mod host_work;
mod outline;
mod repeats;

use std::cmp::Reverse;
use std::hash::BuildHasher;

use marey_format::internal::Nanos;
use marey_graph::{CollectiveIndex, Error, JobStepIndex, JobTime, RankNumber, TiVec, TimeKind, length, query};
use marey_text::{keep_start, readable};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::bands::Bands;
use super::items::{Item, Itemizer};
use super::scale::{Ruler, Texts};
use crate::data::{FlowNode, Lane, Leaf, LeafIndex, Leaves, Ticks};
use crate::scene::{Member, Scene, StepWaits};
use arrange::{absorb, arrange, parent};
use host_work::{HostWork, excess_share, host_work};
use outline::Place;

const LONGEST_LABEL: usize = 120;

/// The waiting in each collective that ended with each rank's arrival, summed over the other ranks.
type Kept = FxHashMap<(CollectiveIndex, RankNumber), Nanos>;

pub(super) struct Builder<'v, 'a> {
    pub scene: &'a Scene<'a>,
    pub itemizer: &'v Itemizer<'a>,
    pub bands: &'v Bands<'a>,
    pub ruler: Ruler,
}

impl<'a> Builder<'_, 'a> {
    /// The lanes, and the operations in all of them.
    pub(super) fn lanes(
        &self,
        step: JobStepIndex,
        waits: &StepWaits,
        texts: &mut Texts<'a>,
    ) -> Result<(Vec<Lane>, Vec<Leaf>), Error> {
        let mut kept = Kept::default();
        for wait in waits.all() {
            *kept.entry((wait.collective, wait.late_rank)).or_default() += length(&wait.time);
        }
        let mut lanes = Vec::new();
        let mut leaves = TiVec::new();
        for stage in self.scene.members(step).chunk_by(|a, b| a.stage == b.stage) {
            if let Some(member) = stage.iter().min_by_key(|member| Reverse(member.waiting.blame)) {
                lanes.push(self.lane(member, stage, &kept, &mut leaves, texts)?);
            }
        }
        Ok((lanes, leaves.into()))
    }

    fn lane(
        &self,
        member: &Member,
        stage: &[Member],
        kept: &Kept,
        leaves: &mut TiVec<LeafIndex, Leaf>,
        texts: &mut Texts<'a>,
    ) -> Result<Lane, Error> {
        let Self { scene, ruler, .. } = *self;
        let mut items = self.itemizer.items(member)?;
        items.sort_by_key(|item| item.asked_at);
        let HostWork { stretches, between_launches } = host_work(scene, member, &items)?;
        items.extend(stretches);
        items.sort_by_key(|item| item.asked_at);

        let mut nodes = Vec::new();
        let last_launch = items.iter().rposition(|item| !item.is_of_host());
        let mut previous = JobTime(i64::MIN);
        for (position, item) in items.iter().enumerate() {
            let mut node = self.node(item, leaves.next_key(), kept);
            // What follows the last launch goes to its node.
            let until = if Some(position) == last_launch { JobTime(i64::MAX) } else { item.asked_at };
            if item.is_of_host() {
                node.excess = (node.host as f64 * excess_share(scene, member, stage, item.key.kind)) as Ticks;
            } else {
                node.host = ruler.ticks(between_launches.length_in(&(previous..until)));
                previous = until;
            }
            nodes.push(node);
            leaves.push(if item.is_of_host() {
                let start = ruler.at(item.time.start);
                let length = ruler.at(item.time.end) - start;
                Leaf::Host { rank: member.rank.0, name: texts.index(item.name), start, length }
            } else {
                Leaf::Band(self.bands.indices[&item.key])
            });
        }
        let scopes = query::load_timeline(scene.job, member.process)?.scopes(member.step);
        let nodes = grow(&outline::places(&items, &scopes), 0, &mut nodes.into_iter());
        Ok(Lane { stage: scene.has_stages().then_some(member.stage), rank: member.rank.0, nodes })
    }

    fn node(&self, item: &Item<'a>, index: LeafIndex, kept: &Kept) -> FlowNode {
        let ruler = self.ruler;
        let label = if item.key.label.is_empty() { "no operator".to_owned() } else { as_label(item.key.label) };
        let leaves = Leaves { start: index, end: index.next() };
        let mut node = FlowNode { label, kind: Some(item.key.kind), leaves, ..FlowNode::default() };
        if let Some(call) = item.call {
            node.calls = 1;
            node.time = ruler.ticks(call.own.end - call.own.transfer_start);
            if let Some(&waits) = kept.get(&(call.collective.index, call.own.rank)) {
                node.kept = ruler.ticks(waits) / (call.collective.members.len() as i64 - 1).max(1);
            }
        } else if item.is_of_host() {
            node.host = ruler.ticks(length(&item.time));
        } else {
            node.time = ruler.ticks(length(&item.time));
            node.excess = node.time - self.bands.bands[self.bands.indices[&item.key]].usual;
        }
        if item.key.kind == TimeKind::Compute && item.module.is_some() {
            node.operators = 1 << (FxBuildHasher.hash_one(item.key.label) % 127);
        }
        node
    }
}

fn as_label(name: &str) -> String {
    keep_start(&readable(name), LONGEST_LABEL)
}

/// Makes the nodes at one depth. It takes one leaf for each of the paths, which all agree above that depth.
fn grow(paths: &[Vec<Place>], depth: usize, leaves: &mut dyn Iterator<Item = FlowNode>) -> Vec<FlowNode> {
    let mut nodes = Vec::<FlowNode>::new();
    for alike in paths.chunk_by(|a, b| a.get(depth).is_some() && a.get(depth) == b.get(depth)) {
        if let Some(place) = alike[0].get(depth) {
            nodes.push(scope(place.name, grow(alike, depth + 1, leaves), depth));
        } else if let Some(leaf) = leaves.next() {
            match nodes.last_mut() {
                // An operator's kernels and copies are one node.
                Some(last) if last.label == leaf.label && last.kind.is_some() && last.calls + leaf.calls == 0 => {
                    last.kind = if leaf.weight() > last.weight() { leaf.kind } else { last.kind };
                    absorb(last, &leaf);
                }
                _ => nodes.push(leaf),
            }
        }
    }
    arrange(nodes)
}

/// A scope that holds nothing but another scope is one node with it, as in `model › encoder`.
fn scope(name: &str, mut children: Vec<FlowNode>, depth: usize) -> FlowNode {
    let name = as_label(name);
    if depth > 0 && matches!(&children[..], [only] if only.has_scope && only.repeats.is_none()) {
        let only = children.remove(0);
        return FlowNode { label: format!("{name} › {}", only.label), ..only };
    }
    FlowNode { has_scope: true, ..parent(name, children) }
}
