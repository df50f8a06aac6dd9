//! One recording, with the steps that are selected of it.

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use marey_format::internal::{NameId, Process, RankTime, Recording, Table, Tables, words};
use marey_graph::TiVec;
use marey_graph::{
    FinishedIndex, FinishedKernel, Marks, Selection, SpanIndex, SpanNode, SpanTree, UnseenKernels, extent,
    finished_kernels, span_tree, unseen_kernels,
};

pub(crate) struct Input<'a> {
    pub process: &'a Process,
    pub tables: &'a Tables,
    selection: &'a Selection,
    pub marks: Marks,
    /// The finished kernels, copies and memsets, in the order of their starts.
    pub kernels: TiVec<FinishedIndex, FinishedKernel>,
    pub unseen_work: Option<UnseenKernels>,
    /// The tree takes long to build, and the totals do without it.
    tree: OnceCell<SpanTree>,
    notes: RefCell<BTreeSet<&'static str>>,
}

impl<'a> Input<'a> {
    pub(crate) fn new(recording: &'a Recording, selection: &'a Selection) -> Self {
        let tables = &recording.tables;
        Self {
            process: &recording.process,
            tables,
            selection,
            marks: Marks::read(tables),
            kernels: finished_kernels(tables),
            unseen_work: unseen_kernels(tables),
            tree: OnceCell::new(),
            notes: RefCell::default(),
        }
    }

    /// The step of a row whose `step` column holds this. A recording with no marks is all step 0.
    pub(crate) fn step_number(&self, recorded: Option<i64>) -> Option<i64> {
        if self.marks.is_marked { recorded } else { Some(0) }
    }

    /// Whether a row whose `step` column holds this is selected. Rows outside steps are, unless steps were chosen.
    pub(crate) fn selects(&self, recorded: Option<i64>) -> bool {
        match self.step_number(recorded) {
            Some(step) => self.selection.has_step(step),
            None => self.selection.steps.is_none(),
        }
    }

    pub(crate) fn main_thread(&self) -> Option<i64> {
        self.marks.main_thread
    }

    pub(crate) fn text(&self, id: impl Into<Option<NameId>>) -> Option<&'a str> {
        id.into().map(|id| &self.tables.names[id])
    }

    pub(crate) fn has_kernels(&self) -> bool {
        !self.kernels.is_empty()
    }

    /// Whether the device may have worked in this step where the trace shows nothing.
    pub(crate) fn has_unseen_work(&self, step: Option<i64>) -> bool {
        self.unseen_work.as_ref().is_some_and(|unseen| unseen.steps.contains(&step))
    }

    /// Each device's kernels, in the order of their starts.
    pub(crate) fn kernels_by_device(&self) -> BTreeMap<Option<i32>, Vec<FinishedIndex>> {
        let mut devices = BTreeMap::<Option<i32>, Vec<FinishedIndex>>::new();
        for (index, kernel) in self.kernels.iter_enumerated() {
            devices.entry(self.tables.kernels.device.get(kernel.row)).or_default().push(index);
        }
        devices
    }

    pub(crate) fn tree(&self) -> &SpanTree {
        self.tree.get_or_init(|| span_tree(self.tables, self.main_thread(), &self.kernels))
    }

    pub(crate) fn span_kind(&self, span: SpanIndex) -> NameId {
        self.tables.spans.kind.get(self.tree()[span].row)
    }

    /// The API call that launched a kernel.
    pub(crate) fn launch_of(&self, kernel: FinishedIndex) -> Option<&SpanNode> {
        let tree = self.tree();
        tree.origins[kernel].launch.map(|call| &tree[call])
    }

    /// The times of the finished spans of one kind for which `is_wanted(thread, name)` holds.
    pub(crate) fn span_times(
        &self,
        kind: NameId,
        is_wanted: impl Fn(Option<i64>, &str) -> bool,
    ) -> Vec<Range<RankTime>> {
        let spans = &self.tables.spans;
        let mut times = Vec::new();
        for row in 0..spans.len() {
            if spans.kind.get(row) == kind && is_wanted(spans.thread.get(row), &self.tables.names[spans.name.get(row)])
            {
                times.extend(extent(spans.start_ns.get(row), spans.duration_ns.get(row)));
            }
        }
        times
    }

    /// Adds a warning that a figure lacks some detail. Each is given once, however many recordings note it.
    pub(crate) fn note(&self, warning: &'static str) {
        self.notes.borrow_mut().insert(warning);
    }

    /// Adds the warning if a selected step is `light`.
    pub(crate) fn note_if_light(&self, warning: &'static str) {
        if self.tables.steps.rows().any(|row| row.detail == Some(words::LIGHT) && self.selects(row.step)) {
            self.note(warning);
        }
    }

    pub(super) fn take_notes(&self) -> BTreeSet<&'static str> {
        self.notes.take()
    }
}
