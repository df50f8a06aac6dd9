//! The rows so far, their names, and what was lost on the way.

use marey_format::internal::{NameId, Tables, words};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::events::host::Label;

#[derive(Default)]
pub(crate) struct Output {
    pub tables: Tables,
    pub losses: FxHashMap<&'static str, u64>,
    pub warnings: FxHashSet<&'static str>,
    labels: Vec<LabelInfo>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct LabelInfo {
    pub name: NameId,
    /// The kind of a span in PyTorch's user scope that has this name.
    pub user_kind: NameId,
    pub is_gloo: bool,
    pub scope: Option<ModuleScope>,
}

/// What a span of PyTorch's own says of the module that runs, where no hook does.
#[derive(Clone, Copy)]
pub(crate) enum ModuleScope {
    CompiledRegion,
    /// FSDP begins or ends the forward pass of this module.
    Enters(NameId),
    Leaves(NameId),
    /// The span's work is for this module.
    Serves(NameId),
}

impl Output {
    /// `kind` reads as the rest of a sentence that starts with the count.
    pub(crate) fn lose(&mut self, kind: &'static str, count: u64) {
        *self.losses.entry(kind).or_default() += count;
    }

    pub(crate) fn label_count(&self) -> usize {
        self.labels.len()
    }

    pub(crate) fn learn_label(&mut self, text: &str) {
        let is_loading = text.starts_with("enumerate(DataLoader)#");
        let user_kind = if is_loading { words::DATA_LOADING } else { words::ANNOTATION };
        let scope = self.module_scope(text);
        self.labels.push(LabelInfo {
            scope,
            name: self.tables.names.intern(text),
            user_kind,
            is_gloo: text.starts_with("gloo:"),
        });
    }

    /// FSDP's spans have names such as `FSDP::pre_forward (layers.0)`.
    fn module_scope(&mut self, text: &str) -> Option<ModuleScope> {
        if text.starts_with("Torch-Compiled Region") {
            return Some(ModuleScope::CompiledRegion);
        }
        let (phase, module) = text.strip_prefix("FSDP::")?.strip_suffix(')')?.split_once(" (")?;
        let module = self.tables.names.intern(module);
        Some(match phase {
            "pre_forward" => ModuleScope::Enters(module),
            "post_forward" => ModuleScope::Leaves(module),
            _ => ModuleScope::Serves(module),
        })
    }

    #[inline]
    pub(crate) fn label(&self, label: Label) -> LabelInfo {
        self.labels.get(label.0 as usize).copied().unwrap_or_default()
    }

    pub(crate) fn name(&self, label: Label) -> Option<NameId> {
        (label != Label::EMPTY).then(|| self.label(label).name)
    }
}
