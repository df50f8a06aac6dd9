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
    node.host += next.host;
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
        folded.push(fold_rounds(rounds));
        taken_count = repeat.end();
    }
    folded.extend(rest);
    folded
}

/// One node for the rounds of a repeat. Rounds that the program does not name are numbered, and so are groups of them.
fn fold_rounds(mut rounds: Vec<FlowNode>) -> FlowNode {
    let count = rounds.len();
    let is_named = rounds[0].main_part.is_none() && rounds[0].label != rounds[1].label;
    let label = if is_named { without_numbers(&rounds[0].label) } else { rounds[0].label.clone() };
    let main_part = rounds[0].main_part.clone();
    for (round, number) in rounds.iter_mut().zip(1..).filter(|(round, _)| round.main_part.is_some()) {
        round.label = format!("repeat {number}");
    }
    if count > MOST_CHILDREN {
        let size = count.div_ceil(MOST_CHILDREN / 2);
        let mut rest = rounds.into_iter();
        rounds = Vec::new();
        for first in (0..count).step_by(size) {
            let mut group: Vec<_> = rest.by_ref().take(size).collect();
            let label = match &group[..] {
                [head, .., tail] if is_named => format!("{} to {}", head.label, tail.label),
                _ => format!("repeats {} to {}", first + 1, first + group.len()),
            };
            rounds.push(if group.len() == 1 {
                group.remove(0)
            } else {
                FlowNode { is_group: true, ..parent(label, limit_width(group)) }
            });
        }
    }
    FlowNode { repeats: Some(count), is_group: main_part.is_some(), main_part, ..parent(label, rounds) }
}

/// Nodes with the same signature are rounds of one thing.
fn signature(node: &FlowNode) -> u64 {
    let is_leaf = node.kind.is_some();
    let label = if is_leaf { node.label.clone() } else { without_numbers(&node.label) };
    FxBuildHasher.hash_one((label, node.operators))
}

/// Views, casts and other short operators in a row would crowd out the model.
fn gather_trifles(nodes: Vec<FlowNode>) -> Vec<FlowNode> {
    let least_time = nodes.iter().map(FlowNode::weight).sum::<Ticks>() / TRIFLES_IN_WHOLE;
    let is_trifle = |node: &FlowNode| node.weight() < least_time && node.calls == 0 && !node.has_scope;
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

/// One node for neighbours that the program gives no name. Its label lists the two that take longest, in brackets so
/// that it does not pass for one operation.
fn block(mut nodes: Vec<FlowNode>) -> FlowNode {
    if nodes.len() == 1 {
        return nodes.remove(0);
    }
    let mut totals = BTreeMap::<&str, Ticks>::new();
    for node in &nodes {
        *totals.entry(node.main_part.as_ref().unwrap_or(&node.label)).or_default() += node.weight();
    }
    let mut names: Vec<&str> = totals.keys().copied().collect();
    names.sort_by_key(|name| Reverse(totals[name]));
    let main_part = Some(names[0].to_owned());
    let is_whole_list = names.len() == nodes.len() && names.len() <= 2 && nodes.iter().all(|node| !node.is_group);
    let label = format!("[{}{}]", names[..names.len().min(2)].join(", "), if is_whole_list { "" } else { ", …" });
    FlowNode { main_part, is_group: true, ..parent(label, nodes) }
}

/// `layers.3` is one of the `layers`, and `Block_3` a `Block`.
fn without_numbers(label: &str) -> String {
    label.split(' ').map(word_without_number).collect::<Vec<_>>().join(" ")
}

fn word_without_number(word: &str) -> String {
    let name = word.trim_end_matches([',', ']']);
    let punctuation = &word[name.len()..];
    let mut stem = name.trim_end_matches(|character: char| character.is_ascii_digit());
    if stem.len() < name.len() {
        stem = stem.strip_suffix(['.', '_', '#']).unwrap_or(stem);
    }
    if stem.is_empty() { format!("#{punctuation}") } else { format!("{stem}{punctuation}") }
}
