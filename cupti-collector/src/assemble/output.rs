//! The rows so far, their names, and what was lost on the way.

use marey_format::internal::{NameId, Tables, words};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::record::Label;

#[derive(Default)]
pub(crate) struct Output {
    pub tables: Tables,
    pub losses: FxHashMap<&'static str, u64>,
    pub warnings: FxHashSet<&'static str>,
    labels: Vec<LabelInfo>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct LabelInfo {
    pub name: NameId,
    /// The kind of a span in PyTorch's user scope that has this name.
    pub user_kind: NameId,
    pub is_gloo: bool,
    pub scope: Option<ModuleScope>,
}

/// What a span of PyTorch's own says of the module that runs, where no hook does.
#[derive(Clone, Copy)]
pub(super) enum ModuleScope {
    CompiledRegion,
    /// FSDP begins or ends the forward pass of this module.
    Enters(NameId),
    Leaves(NameId),
    /// Its work is for this module.
    Serves(NameId),
}

impl Output {
    pub(crate) fn lose(&mut self, kind: &'static str, count: u64) {
        *self.losses.entry(kind).or_default() += count;
    }

    pub(super) fn label_count(&self) -> usize {
        self.labels.len()
    }

    pub(super) fn learn_label(&mut self, text: &str) {
        let is_loading = text.starts_with("enumerate(DataLoader)#");
        let user_kind = if is_loading { words::DATA_LOADING } else { words::ANNOTATION };
        let sharded = text.strip_prefix("FSDP::").and_then(|rest| rest.strip_suffix(')')?.split_once(" ("));
        let scope = match sharded.map(|(phase, module)| (phase, self.tables.names.intern(module))) {
            Some(("pre_forward", module)) => Some(ModuleScope::Enters(module)),
            Some(("post_forward", module)) => Some(ModuleScope::Leaves(module)),
            Some((_, module)) => Some(ModuleScope::Serves(module)),
            None => text.starts_with("Torch-Compiled Region").then_some(ModuleScope::CompiledRegion),
        };
        self.labels.push(LabelInfo {
            scope,
            name: self.tables.names.intern(text),
            user_kind,
            is_gloo: text.starts_with("gloo:"),
        });
    }

    #[inline]
    pub(super) fn label(&self, label: Label) -> LabelInfo {
        self.labels.get(label.0 as usize).copied().unwrap_or_default()
    }

    pub(super) fn name(&self, label: Label) -> Option<NameId> {
        (label != Label::EMPTY).then(|| self.label(label).name)
    }
}
