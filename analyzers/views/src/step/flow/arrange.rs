//! Groups a node's children until there are few enough to read: repeated blocks first, then trifles, then the rest.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::repeats::find_repeats;
use crate::data::{FlowNode, Leaves, Ticks};

const MOST_CHILDREN: usize = 24;
/// A trifle takes less than this part of the time of all its siblings.
const TRIFLES_IN_WHOLE: Ticks = 50;

pub(super) fn arrange(nodes: Vec<FlowNode>) -> Vec<FlowNode> {
    limit_width(gather_trifles(fold_repeats(nodes)))
}

pub(super) fn parent(label: String, children: Vec<FlowNode>) -> FlowNode {
    let start = children.first().map(|first| first.leaves.start).unwrap_or_default();
    let mut node = FlowNode { label, leaves: Leaves { start, end: start }, ..FlowNode::default() };
    for child in &children {
        absorb(&mut node, child);
    }
    node.children = children;
    node
}

/// Adds the figures of the node that follows.
pub(super) fn absorb(node: &mut FlowNode, next: &FlowNode) {
    node.leaves.end = next.leaves.end;
    node.time += next.time;
    node.excess += next.excess;
    node.kept += next.kept;
    node.calls += next.calls;
    node.operators |= next.operators;
    node.has_scope |= next.has_scope;
}

fn fold_repeats(nodes: Vec<FlowNode>) -> Vec<FlowNode> {
    let signatures: Vec<u64> = nodes.iter().map(signature).collect();
    let mut rest = nodes.into_iter();
    let mut taken_count = 0;
    let mut folded = Vec::new();
    for repeat in find_repeats(&signatures) {
        folded.extend(rest.by_ref().take(repeat.start - taken_count));
        let mut rounds = Vec::new();
        for _ in 0..repeat.count {
            rounds.push(block(arrange(rest.by_ref().take(repeat.period).collect())));
        }
        let is_numbered = rounds[0].label != rounds[1].label;
        let label = if is_numbered { without_numbers(&rounds[0].label) } else { rounds[0].label.clone() };
        folded.push(FlowNode { repeats: Some(repeat.count), ..parent(label, limit_width(rounds)) });
        taken_count = repeat.end();
    }
    folded.extend(rest);
    folded
}

/// Nodes with the same signature are rounds of one thing.
fn signature(node: &FlowNode) -> u64 {
    let is_leaf = node.kind.is_some();
    let label = if is_leaf { node.label.clone() } else { without_numbers(&node.label) };
    FxBuildHasher.hash_one((label, node.operators))
}

/// Views, casts and other short operators in a row would crowd out the model.
fn gather_trifles(nodes: Vec<FlowNode>) -> Vec<FlowNode> {
    let least_time = nodes.iter().map(|node| node.time).sum::<Ticks>() / TRIFLES_IN_WHOLE;
    let is_trifle = |node: &FlowNode| node.time < least_time && node.calls == 0 && !node.has_scope;
    let sizes: Vec<usize> = nodes.chunk_by(|a, b| is_trifle(a) && is_trifle(b)).map(<[FlowNode]>::len).collect();
    if sizes.len() == 1 {
        return nodes;
    }
    into_blocks(nodes, sizes)
}

fn limit_width(nodes: Vec<FlowNode>) -> Vec<FlowNode> {
    if nodes.len() <= MOST_CHILDREN {
        return nodes;
    }
    let size = nodes.len().div_ceil(MOST_CHILDREN / 2);
    let sizes = nodes.chunks(size).map(<[FlowNode]>::len).collect();
    into_blocks(nodes, sizes)
}

/// Makes one node of each run of neighbours. The sizes of the runs add up to the number of nodes.
fn into_blocks(nodes: Vec<FlowNode>, sizes: Vec<usize>) -> Vec<FlowNode> {
    let mut rest = nodes.into_iter();
    sizes.into_iter().map(|size| block(limit_width(rest.by_ref().take(size).collect()))).collect()
}

/// One node for neighbours that the program gives no name. They go by the two that take longest.
fn block(mut nodes: Vec<FlowNode>) -> FlowNode {
    if nodes.len() == 1 {
        return nodes.remove(0);
    }
    let mut totals = BTreeMap::<&str, Ticks>::new();
    for node in &nodes {
        // A node that is itself a block goes by its first name.
        let name = node.label.split([',', '…']).next().unwrap_or_default();
        *totals.entry(name).or_default() += node.time;
    }
    let mut names: Vec<&str> = totals.keys().copied().collect();
    names.sort_by_key(|name| Reverse(totals[name]));
    let label = match names[..] {
        [first, second, _, ..] => format!("{first}, {second}…"),
        _ => names.join(", "),
    };
    parent(label, nodes)
}

/// `layers.3` is one of the `layers`, and `Block_3` a `Block`.
fn without_numbers(label: &str) -> String {
    label.split(' ').map(word_without_number).collect::<Vec<_>>().join(" ")
}

fn word_without_number(word: &str) -> String {
    let name = word.trim_end_matches([',', '…']);
    let punctuation = &word[name.len()..];
    let mut stem = name.trim_end_matches(|character: char| character.is_ascii_digit());
    if stem.len() < name.len() {
        stem = stem.strip_suffix(['.', '_', '#']).unwrap_or(stem);
    }
    if stem.is_empty() { format!("#{punctuation}") } else { format!("{stem}{punctuation}") }
}
