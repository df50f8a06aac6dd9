//! The execution flow of one step: a tree for each stage, whose children are in the order in which the host asked for
//! them.

use marey_graph::TimeKind;
use serde::Serialize;

use super::units::{BandIndex, LeafIndex, TextIndex, Ticks};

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
    /// The time of the node's work and transfers, without waiting.
    pub time: Ticks,
    /// In a job on GPUs, the host's time until the node's last launch, from the launch before its first.
    pub host: Ticks,
    /// The time of its work beyond that in the median row, which may be negative.
    pub excess: Ticks,
    /// How long the other ranks waited for this one in the node's collectives, on average.
    pub kept: Ticks,
    /// How many collectives the node holds.
    pub calls: usize,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub children: Vec<FlowNode>,
    /// The node is neighbours put together, and no part of the program.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_group: bool,
    /// A bit for each operator that the node holds, to tell modules apart whose names differ only in a number.
    #[serde(skip)]
    pub operators: u128,
    /// The node is or holds a module, an annotation or a pass.
    #[serde(skip)]
    pub has_scope: bool,
    /// For a node that the program gives no name, the label of what takes most time in it.
    #[serde(skip)]
    pub main_part: Option<String>,
}

impl FlowNode {
    /// How much the node matters. A GPU and its host work side by side.
    pub(crate) fn weight(&self) -> Ticks {
        self.time.max(self.host)
    }
}

/// What an operation of the flow is in the Marey graph.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(untagged)]
pub(crate) enum Leaf {
    Band(BandIndex),
    /// A stretch in which the host of a GPU launches nothing.
    Host {
        rank: i32,
        name: TextIndex,
        start: Ticks,
        length: Ticks,
    },
}

/// The operations in a node, without `end`.
#[derive(Clone, Copy, Default, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct Leaves {
    pub start: LeafIndex,
    pub end: LeafIndex,
}

impl Leaf {
    /// `None` for a band, which starts at another time in each row.
    pub(crate) fn start(&self) -> Option<Ticks> {
        match *self {
            Self::Band(_) => None,
            Self::Host { start, .. } => Some(start),
        }
    }
}
