//! The execution flow: a tree for each stage, whose children are in the order in which the host asked for them.

mod outline;
mod repeats;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Range;

use marey_graph::BarKind;
use rustc_hash::FxBuildHasher;
use serde::Serialize;

use crate::scene::Scene;
use crate::step::bands::Bands;
use crate::step::items::{Item, Itemizer};
use crate::step::{Ruler, Ticks};
use crate::tables::shortened;
use outline::Place;
use repeats::repeats;

/// More children than this are grouped.
const WIDEST: usize = 24;

#[derive(Serialize)]
pub(crate) struct Lane {
    stage: Option<usize>,
    /// The stage's most blamed rank in this step, whose order and times these are.
    rank: i32,
    nodes: Vec<Node>,
}

#[derive(Default, Serialize)]
struct Node {
    label: String,
    /// Set if it has no children.
    #[serde(skip_serializing_if = "Option::is_none")]
    kind: Option<BarKind>,
    /// Set if its children are so many rounds of one block.
    #[serde(skip_serializing_if = "Option::is_none")]
    repeats: Option<usize>,
    /// What [`crate::step::bands::Band::leaf`] counts.
    leaves: Range<usize>,
    /// Without waiting.
    time: Ticks,
    /// Its work's time beyond that in the median row, which may be negative.
    excess: Ticks,
    /// How long the others waited for this rank in its communications, on average.
    kept: Ticks,
    calls: usize,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    children: Vec<Node>,
    /// A bit for each operator that it holds, to tell modules apart whose names differ only in a number.
    #[serde(skip)]
    operators: u128,
    /// It is or holds a module, an annotation or a pass.
    #[serde(skip)]
    has_scope: bool,
}

/// Also tells each band its leaf.
pub(crate) fn lanes<'a>(
    scene: &'a Scene<'a>,
    step: usize,
    itemizer: &Itemizer<'a>,
    bands: &mut Bands<'a>,
    ruler: Ruler,
) -> Vec<Lane> {
    let (mut lanes, mut leaves) = (Vec::new(), 0..);
    for stage in scene.members(step).chunk_by(|a, b| a.stage == b.stage) {
        let Some(member) = stage.iter().min_by_key(|member| Reverse(member.waiting.blame)) else { continue };
        let mut items = itemizer.items(member);
        items.sort_by_key(|item| item.asked_at);
        let places = outline::places(&items, &scene.job.scopes(member.part, member.step));
        let leaf = |(item, number): (&Item<'a>, usize)| {
            let band = &mut bands.bands[bands.indices[&item.key]];
            band.leaf.get_or_insert(number);
            Node::leaf(scene, item, number, band.usual, ruler)
        };
        let nodes: Vec<_> = items.iter().zip(&mut leaves).map(leaf).collect();
        let nodes = grow(&places, 0, &mut nodes.into_iter());
        lanes.push(Lane { stage: scene.has_stages().then_some(member.stage), rank: member.rank, nodes });
    }
    lanes
}

/// Takes one leaf for each of the places, which agree above this depth.
fn grow(places: &[Vec<Place>], depth: usize, leaves: &mut dyn Iterator<Item = Node>) -> Vec<Node> {
    let mut nodes = Vec::<Node>::new();
    for run in places.chunk_by(|a, b| a.get(depth).is_some() && a.get(depth) == b.get(depth)) {
        if let Some(&(name, _)) = run[0].get(depth) {
            let scope = match <[Node; 1]>::try_from(grow(run, depth + 1, leaves)) {
                Ok([only]) if only.has_scope && only.repeats.is_none() && depth > 0 => {
                    Node { label: format!("{} › {}", shortened(name), only.label), ..only }
                }
                Ok([only]) => Node::over(shortened(name).to_owned(), vec![only]),
                Err(children) => Node::over(shortened(name).to_owned(), children),
            };
            nodes.push(Node { has_scope: true, ..scope });
        } else if let Some(leaf) = leaves.next() {
            // An operator's kernels are one node.
            match nodes.last_mut().filter(|last| (&last.label, last.kind, last.calls) == (&leaf.label, leaf.kind, 0)) {
                Some(last) => last.absorb(&leaf),
                None => nodes.push(leaf),
            }
        }
    }
    arrange(nodes)
}

fn arrange(nodes: Vec<Node>) -> Vec<Node> {
    narrow(gather_trifles(fold(nodes)))
}

fn fold(nodes: Vec<Node>) -> Vec<Node> {
    let found = repeats(&nodes.iter().map(Node::signature).collect::<Vec<_>>());
    let (mut rest, mut folded, mut taken) = (nodes.into_iter(), Vec::new(), 0);
    for repeat in found {
        folded.extend(rest.by_ref().take(repeat.start - taken));
        let round = |_| Node::block(arrange(rest.by_ref().take(repeat.period).collect()));
        let rounds: Vec<_> = (0..repeat.count).map(round).collect();
        let is_numbered = rounds[0].label != rounds[1].label;
        let label = if is_numbered { without_numbers(&rounds[0].label) } else { rounds[0].label.clone() };
        folded.push(Node { repeats: Some(repeat.count), ..Node::over(label, narrow(rounds)) });
        taken = repeat.start + repeat.period * repeat.count;
    }
    folded.extend(rest);
    folded
}

/// Views, casts and other short operators in a row would crowd out the model.
fn gather_trifles(nodes: Vec<Node>) -> Vec<Node> {
    let least = nodes.iter().map(|node| node.time).sum::<Ticks>() / 50;
    let is_trifle = |node: &Node| node.time < least && node.calls == 0 && !node.has_scope;
    let lengths: Vec<_> = nodes.chunk_by(|a, b| is_trifle(a) && is_trifle(b)).map(<[_]>::len).collect();
    if lengths.len() == 1 {
        return nodes;
    }
    let mut rest = nodes.into_iter();
    lengths.into_iter().map(|length| Node::block(narrow(rest.by_ref().take(length).collect()))).collect()
}

fn narrow(nodes: Vec<Node>) -> Vec<Node> {
    if nodes.len() <= WIDEST {
        return nodes;
    }
    let (size, mut rest) = (nodes.len().div_ceil(WIDEST / 2), nodes.into_iter().peekable());
    let group = || rest.peek().is_some().then(|| Node::block(narrow(rest.by_ref().take(size).collect())));
    std::iter::from_fn(group).collect()
}

/// `layers.3` is one of the `layers`, and `Block_3` a `Block`.
fn without_numbers(label: &str) -> String {
    let bare = |word: &str| {
        let name = word.trim_end_matches([',', '…']);
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let stem = if stem.len() < name.len() { stem.strip_suffix(['.', '_', '#']).unwrap_or(stem) } else { stem };
        format!("{}{}", if stem.is_empty() { "#" } else { stem }, &word[name.len()..])
    };
    label.split(' ').map(bare).collect::<Vec<_>>().join(" ")
}

impl Node {
    fn leaf(scene: &Scene, item: &Item, number: usize, usual: Ticks, ruler: Ruler) -> Self {
        let (kind, time) = (item.key.kind, ruler.ticks(item.length()));
        let mut leaf = Self { kind: Some(kind), leaves: number..number + 1, time, ..Self::default() };
        leaf.label = if item.key.label.is_empty() { "no operator" } else { shortened(item.key.label) }.to_owned();
        if let Some((index, own)) = item.call {
            let members = &scene.communications[index].members;
            if members.len() > 1 && members[members.len() - 1].rank == own.rank {
                let waits = members.iter().map(|member| member.transfer_start - member.start).sum();
                leaf.kept = ruler.ticks(waits) / (members.len() - 1) as i64;
            }
            (leaf.calls, leaf.time) = (1, ruler.ticks(own.end - own.transfer_start));
        } else {
            leaf.excess = time - usual;
        }
        if kind == BarKind::Compute && item.module.is_some() {
            leaf.operators = 1 << (FxBuildHasher.hash_one(item.key.label) % 127);
        }
        leaf
    }

    fn over(label: String, children: Vec<Self>) -> Self {
        let start = children.first().map_or(0, |first| first.leaves.start);
        let mut node = Self { label, leaves: start..start, ..Self::default() };
        children.iter().for_each(|child| node.absorb(child));
        Self { children, ..node }
    }

    /// Neighbours that the program gives no name go by the two that take longest.
    fn block(nodes: Vec<Self>) -> Self {
        let nodes = match <[Self; 1]>::try_from(nodes) {
            Ok([only]) => return only,
            Err(nodes) => nodes,
        };
        let mut totals = BTreeMap::<&str, Ticks>::new();
        for node in &nodes {
            *totals.entry(node.label.split([',', '…']).next().unwrap_or_default()).or_default() += node.time;
        }
        let mut names: Vec<_> = totals.into_iter().collect();
        names.sort_by_key(|&(_, time)| Reverse(time));
        let longest: Vec<_> = names.iter().take(2).map(|&(name, _)| name).collect();
        Self::over(longest.join(", ") + if names.len() > 2 { "…" } else { "" }, nodes)
    }

    fn absorb(&mut self, next: &Self) {
        self.leaves.end = next.leaves.end;
        self.time += next.time;
        self.excess += next.excess;
        self.kept += next.kept;
        self.calls += next.calls;
        self.operators |= next.operators;
        self.has_scope |= next.has_scope;
    }

    fn signature(&self) -> u64 {
        let label = if self.kind.is_some() { self.label.clone() } else { without_numbers(&self.label) };
        FxBuildHasher.hash_one((label, self.operators))
    }
}
