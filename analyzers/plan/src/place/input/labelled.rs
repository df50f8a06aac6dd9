//! A problem, with the names by which the user knows its parts.

use super::layers::Model;
use crate::base::Notes;
use crate::place::problem::{GroupId, NodeId, Problem};

pub(super) const MOST_NODES: usize = 20_000;

pub(crate) struct LabelledProblem {
    pub problem: Problem,
    /// In the order in which they run. With a `model`, one for each of its layers.
    pub labels: Vec<Label>,
    /// `None` for a graph of costs.
    pub model: Option<Model>,
    pub notes: Notes,
}

/// A layer of a model, or a node of a graph of costs.
pub(crate) struct Label {
    pub id: String,
    pub group: GroupId,
    pub nodes: Vec<NodeId>,
    /// Whether an even split counts it.
    pub is_counted: bool,
}
