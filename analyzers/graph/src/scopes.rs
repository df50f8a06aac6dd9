//! The annotations of the threads that train, and their backward passes.

use std::ops::Range;

use marey_format::internal::{NameId, Names, RankTime, words};

/// With no name, a backward pass: from an autograd node to the last one before an operator runs outside any.
#[derive(Debug)]
pub(crate) struct Scope {
    pub time: Range<RankTime>,
    pub name: Option<NameId>,
    pub is_in_module: bool,
}

#[derive(Default)]
pub(crate) struct ScopeFinder {
    /// In the order of their starts.
    pub scopes: Vec<Scope>,
    backward: Option<usize>,
    /// By name: whether such an operator is an autograd node, or such an annotation only repeats another row.
    is_special: Vec<Option<bool>>,
}

impl ScopeFinder {
    /// Takes the spans in order that are in no computing operator, and compute nothing themselves.
    pub(crate) fn span(&mut self, names: &Names, kind: NameId, name: NameId, time: Range<RankTime>, in_module: bool) {
        self.is_special.resize(names.count(), None);
        let is_special = *self.is_special[name.index()].get_or_insert_with(|| match (kind, &names[name]) {
            (words::OPERATOR, text) => is_autograd_node(text),
            (_, text) => ["ProfilerStep#", "nccl:", "gloo:"].iter().any(|start| text.starts_with(start)),
        });
        match (kind, is_special, self.backward) {
            (words::OPERATOR, true, Some(pass)) => {
                self.scopes[pass].time.end = self.scopes[pass].time.end.max(time.end);
            }
            (words::OPERATOR, true, None) => {
                self.backward = Some(self.scopes.len());
                self.scopes.push(Scope { time, name: None, is_in_module: false });
            }
            (words::ANNOTATION, false, _) => {
                self.scopes.push(Scope { time, name: Some(name), is_in_module: in_module })
            }
            _ => {}
        }
    }

    /// Only for the thread that marks steps, since whatever autograd's own runs is part of the pass.
    pub(crate) fn computing_operator(&mut self, start: RankTime) {
        self.backward.take_if(|&mut pass| self.scopes[pass].time.end <= start);
    }
}

/// Older profiles have nothing around a node, and its own name has to tell.
fn is_autograd_node(name: &str) -> bool {
    name.contains("autograd::") || name.trim_end_matches(|c: char| c.is_ascii_digit()).ends_with("Backward")
}
