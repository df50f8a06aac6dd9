//! The annotations of the threads that train, and their backward passes.

use std::ops::Range;

use marey_format::internal::{NameId, Names, RankTime, words};

use crate::base::PerName;

/// An annotation or a backward pass.
///
/// A backward pass lasts from an autograd node to the last node before an operator runs outside any.
#[derive(Debug)]
pub(crate) struct ScopeSpan {
    pub time: Range<RankTime>,
    /// `None` for a backward pass.
    pub annotation: Option<NameId>,
    pub is_in_module: bool,
}

/// Is shown the spans of the training threads in order.
pub(super) struct ScopeFinder<'a> {
    /// In the order of their starts.
    pub scopes: Vec<ScopeSpan>,
    /// The position in `scopes` of the backward pass that is under way.
    backward: Option<usize>,
    autograd_nodes: PerName<'a, bool>,
    redundant_annotations: PerName<'a, bool>,
    optimizer_names: PerName<'a, bool>,
}

impl<'a> ScopeFinder<'a> {
    pub(super) fn new(names: &'a Names) -> Self {
        Self {
            scopes: Vec::new(),
            backward: None,
            autograd_nodes: PerName::new(names),
            redundant_annotations: PerName::new(names),
            optimizer_names: PerName::new(names),
        }
    }

    /// Notes a span that is in no computing operator, and computes nothing itself.
    pub(super) fn note_span(&mut self, kind: NameId, name: NameId, time: Range<RankTime>, is_in_module: bool) {
        if kind == words::OPERATOR && self.autograd_nodes.get_or_compute(name, is_autograd_node) {
            self.extend_backward_pass(time);
        } else if self.is_annotation(kind, name) {
            self.scopes.push(ScopeSpan { time, annotation: Some(name), is_in_module });
        }
    }

    fn is_annotation(&mut self, kind: NameId, name: NameId) -> bool {
        match kind {
            words::ANNOTATION => !self.redundant_annotations.get_or_compute(name, repeats_another_row),
            // Profiles from before 2022 have the optimizer's annotations among the operators.
            words::OPERATOR => self.optimizer_names.get_or_compute(name, |name| name.starts_with("Optimizer.")),
            _ => false,
        }
    }

    /// Notes a computing operator of the main thread. Whatever autograd's own thread runs is part of the pass.
    pub(super) fn note_computing_operator(&mut self, start: RankTime) {
        if self.backward.is_some_and(|pass| self.scopes[pass].time.end <= start) {
            self.backward = None;
        }
    }

    fn extend_backward_pass(&mut self, node: Range<RankTime>) {
        if let Some(pass) = self.backward {
            let time = &mut self.scopes[pass].time;
            time.end = time.end.max(node.end);
        } else {
            self.backward = Some(self.scopes.len());
            self.scopes.push(ScopeSpan { time: node, annotation: None, is_in_module: false });
        }
    }
}

/// Whether an operator of this name is a node of the backward pass. Older profiles have no span around a node, so the
/// node's own name has to tell.
pub fn is_autograd_node(name: &str) -> bool {
    name.contains("autograd::") || name.trim_end_matches(|c: char| c.is_ascii_digit()).ends_with("Backward")
}

/// Whether an annotation of this name only repeats a step or a collective.
fn repeats_another_row(name: &str) -> bool {
    ["ProfilerStep#", "nccl:", "gloo:"].iter().any(|start| name.starts_with(start))
}
