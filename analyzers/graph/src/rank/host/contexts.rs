//! The spans around each moment of a host, as a tree in which equal chains of spans are one node.
//!
//! A model repeats the same few chains in every step, so this is far smaller than its spans.

use std::ops::Index;

use marey_format::internal::{NameId, words};
use rustc_hash::FxHashMap;
use typed_index_collections::{TiVec, ti_vec};

use crate::base::index_types;
use crate::edit::Break;

index_types! {
    pub(crate) struct ContextIndex;
}

impl ContextIndex {
    /// Outside every span.
    pub(crate) const ROOT: Self = Self::FIRST;
}

/// A span, inside the spans of its parent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Context {
    pub parent: ContextIndex,
    pub kind: NameId,
    pub name: NameId,
    /// The innermost module, or empty.
    pub module: NameId,
    pub in_break: Option<Break>,
}

#[derive(Debug)]
pub(crate) struct Contexts(TiVec<ContextIndex, Context>);

impl Contexts {
    /// The names of a span and of those around it, innermost first.
    pub(crate) fn names_around(&self, index: ContextIndex) -> impl Iterator<Item = NameId> + Clone {
        let outwards = std::iter::successors(Some(index), |&inner| Some(self[inner].parent));
        outwards.take_while(|&context| context != ContextIndex::ROOT).map(|context| self[context].name)
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = NameId> {
        self.0.iter().map(|context| context.name)
    }
}

impl Index<ContextIndex> for Contexts {
    type Output = Context;

    #[inline]
    fn index(&self, index: ContextIndex) -> &Context {
        &self.0[index]
    }
}

pub(super) struct ContextsBuilder {
    contexts: TiVec<ContextIndex, Context>,
    /// By parent, and by kind, name and module.
    known: FxHashMap<(ContextIndex, [NameId; 3]), ContextIndex>,
}

impl ContextsBuilder {
    pub(super) fn new() -> Self {
        let empty = words::EMPTY;
        let root = Context { parent: ContextIndex::ROOT, kind: empty, name: empty, module: empty, in_break: None };
        Self { contexts: ti_vec![root], known: FxHashMap::default() }
    }

    /// The context inside a span that begins in `parent`.
    pub(super) fn enter(
        &mut self,
        parent: ContextIndex,
        kind: NameId,
        name: NameId,
        module: Option<NameId>,
    ) -> ContextIndex {
        let outer = self.contexts[parent];
        let module = module.unwrap_or(outer.module);
        *self.known.entry((parent, [kind, name, module])).or_insert_with(|| {
            let in_break = Break::from_span_kind(kind).into_iter().chain(outer.in_break).min();
            self.contexts.push_and_get_key(Context { parent, kind, name, module, in_break })
        })
    }

    pub(super) fn is_in_module(&self, context: ContextIndex) -> bool {
        self.contexts[context].module != words::EMPTY
    }

    pub(super) fn finish(mut self) -> Contexts {
        self.contexts.shrink_to_fit();
        Contexts(self.contexts)
    }
}
