//! The execution flow of one step: a tree for each stage, whose children are in the order in which the host asked for
//! them.

use marey_graph::TimeKind;
use serde::Serialize;

use super::units::{LeafIndex, Ticks};

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct Lane {
    pub stage: Option<usize>,
    /// The stage's most blamed rank in this step, whose order and times these are.
    pub rank: i32,
    pub nodes: Vec<FlowNode>,
}

#[derive(Default, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS), ts(optional_fields))]
pub(crate) struct FlowNode {
    pub label: String,
    /// Set if the node has no children.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, ts(as = "Option<String>"))]
    pub kind: Option<TimeKind>,
    /// Set if the node's children are so many rounds of one block.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeats: Option<usize>,
    pub leaves: Leaves,
    /// The node's time without waiting.
    pub time: Ticks,
    /// The time of its work beyond that in the median row, which may be negative.
    pub excess: Ticks,
    /// How long the other ranks waited for this one in the node's collectives, on average.
    pub kept: Ticks,
    /// How many collectives the node holds.
    pub calls: usize,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub children: Vec<FlowNode>,
    /// A bit for each operator that the node holds, to tell modules apart whose names differ only in a number.
    #[serde(skip)]
    pub operators: u128,
    /// The node is or holds a module, an annotation or a pass.
    #[serde(skip)]
    pub has_scope: bool,
}

/// The operations in a node, without `end`.
#[derive(Clone, Copy, Default, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct Leaves {
    pub start: LeafIndex,
    pub end: LeafIndex,
}
