//! The spans around each moment of a host, as a tree in which equal chains of spans are one node.

use marey_format::internal::{NameId, words};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

/// A break from training. Time that lies in several belongs to the one that is listed first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Break {
    Recompilation,
    Compilation,
    Checkpoint,
    Evaluation,
}

impl Break {
    pub(crate) fn of_span(kind: NameId) -> Option<Self> {
        match kind {
            words::RECOMPILATION => Some(Self::Recompilation),
            words::COMPILATION => Some(Self::Compilation),
            words::CHECKPOINT => Some(Self::Checkpoint),
            words::EVALUATION => Some(Self::Evaluation),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ContextId(u32);

impl ContextId {
    /// Outside every span.
    pub(crate) const ROOT: Self = Self(0);
}

/// A span, inside the spans of its parent.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Context {
    pub parent: ContextId,
    pub kind: NameId,
    pub name: NameId,
    /// The innermost module, or empty.
    pub module: NameId,
    pub in_break: Option<Break>,
}

#[derive(Debug)]
pub(crate) struct Nesting {
    contexts: Vec<Context>,
    /// By parent, kind, name and module.
    known: FxHashMap<(ContextId, [NameId; 3]), ContextId>,
}

impl Nesting {
    pub(crate) fn new() -> Self {
        let (parent, empty) = (ContextId::ROOT, words::EMPTY);
        let root = Context { parent, kind: empty, name: empty, module: empty, in_break: None };
        Self { contexts: vec![root], known: FxHashMap::default() }
    }

    pub(crate) fn enter(&mut self, parent: ContextId, kind: NameId, name: NameId, module: Option<NameId>) -> ContextId {
        let outer = self[parent];
        let module = module.unwrap_or(outer.module);
        *self.known.entry((parent, [kind, name, module])).or_insert_with(|| {
            let in_break = Break::of_span(kind).into_iter().chain(outer.in_break).min();
            self.contexts.push(Context { parent, kind, name, module, in_break });
            ContextId(self.contexts.len() as u32 - 1)
        })
    }

    /// Frees what only [`Self::enter`] needs.
    pub(crate) fn finish(&mut self) {
        self.known = FxHashMap::default();
        self.contexts.shrink_to_fit();
    }

    /// The names of a span and of those around it, innermost first.
    pub(crate) fn names_around(&self, id: ContextId) -> impl Iterator<Item = NameId> + Clone {
        let ids = std::iter::successors(Some(id), |&id| Some(self[id].parent));
        ids.take_while(|&id| id != ContextId::ROOT).map(|id| self[id].name)
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = NameId> {
        self.contexts.iter().map(|context| context.name)
    }
}

impl std::ops::Index<ContextId> for Nesting {
    type Output = Context;

    #[inline]
    fn index(&self, id: ContextId) -> &Context {
        &self.contexts[id.0 as usize]
    }
}
