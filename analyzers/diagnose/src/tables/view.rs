//! One recording, with what several tables derive from it.

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use marey_format::Trace;
use marey_format::internal::{
    Kernel, NameId, Nanos, Process, RankTime, Recording, Table, Tables, Warning, WarningKind, Warnings,
    is_communication_kernel, words,
};
use marey_graph::{Error, Selection, UnseenWork, unseen_work, whole_extent};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::cover::{Cover, Stretch, stretch};
use super::groups::Labels;
use super::tree::Tree;

/// A step that starts this close to the previous mark continues its window.
const SEAM: Nanos = Nanos::from_millis(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Compute,
    Communication,
    Copy,
    /// A `busy` row.
    Merged,
}

/// A finished row of `kernels`.
pub(super) struct Work {
    pub row: usize,
    pub class: Class,
    /// A merged run's busy time is put at its start.
    pub time: Stretch,
    pub end: RankTime,
}

/// A step, or with no number some time outside steps.
pub(super) struct Frame {
    pub step: Option<i64>,
    pub time: Stretch,
}

pub(crate) struct View<'a> {
    pub process: &'a Process,
    pub tables: &'a Tables,
    selection: &'a Selection,
    /// In order of start.
    pub(super) work: Vec<Work>,
    pub(crate) unseen: Option<UnseenWork>,
    tree: OnceCell<Tree>,
    notes: RefCell<BTreeSet<&'static str>>,
}

/// Looks at each selected recording, and gathers the warnings. Only as many are held at once as there are threads.
pub(crate) fn each_view<T: Send>(
    trace: &Trace,
    selection: &Selection,
    look: impl Fn(&View) -> T + Sync,
) -> Result<(Vec<T>, Warnings), Error> {
    let trace = &selection.narrow(trace)?;
    let one = |process: usize| {
        let recording = trace.read(process)?;
        let view = View::new(&recording, selection);
        let (seen, notes) = (look(&view), view.notes.take());
        let mut steps: Vec<_> = recording.tables.steps.step.iter().flatten().collect();
        steps.extend(view.step(None));
        let unseen = view.unseen.map(|unseen| unseen.warning);
        Ok((seen, steps, notes, recording.damage.into_iter().chain(unseen).collect::<Vec<_>>()))
    };
    let parts: Vec<_> = selection.processes(trace)?.into_par_iter().map(one).collect::<Result<_, Error>>()?;
    let steps = || parts.iter().flat_map(|part| &part.1).copied();
    if let Some((first, last)) = steps().min().zip(steps().max())
        && !steps().any(|step| selection.has_step(step))
    {
        return Err(Error::NoSuchStep { first, last });
    }
    let mut warnings = trace.typed_warnings().clone();
    warnings.extend(parts.iter().flat_map(|part| &part.3).cloned());
    let notes: BTreeSet<_> = parts.iter().flat_map(|part| &part.2).collect();
    warnings.extend(notes.into_iter().map(|note| Warning::new(WarningKind::MissingDetail, note)));
    Ok((parts.into_iter().map(|part| part.0).collect(), warnings))
}

impl<'a> View<'a> {
    pub(crate) fn new(Recording { process, tables, .. }: &'a Recording, selection: &'a Selection) -> Self {
        let mut communicates = FxHashMap::<NameId, bool>::default();
        let finished = |(row, kernel): (usize, Kernel)| {
            let whole = stretch(kernel.start_ns?, kernel.duration_ns)?;
            let ask = || is_communication_kernel(&tables.names[kernel.name]);
            let class = match kernel.kind {
                words::BUSY => Class::Merged,
                words::MEMCPY | words::MEMSET => Class::Copy,
                _ if *communicates.entry(kernel.name).or_insert_with(ask) => Class::Communication,
                _ => Class::Compute,
            };
            let busy = stretch(whole.start, kernel.busy_ns.filter(|_| class == Class::Merged));
            let time = busy.filter(|busy| busy.end <= whole.end).unwrap_or(whole.clone());
            Some(Work { row, class, time, end: whole.end })
        };
        let mut work: Vec<_> = tables.kernels.rows().enumerate().filter_map(finished).collect();
        work.sort_by_key(|work| work.time.start);
        Self {
            process,
            tables,
            selection,
            work,
            unseen: unseen_work(tables),
            tree: OnceCell::new(),
            notes: RefCell::default(),
        }
    }

    /// A recording with no marks is all step 0.
    pub(crate) fn step(&self, recorded: Option<i64>) -> Option<i64> {
        if self.tables.steps.is_empty() { Some(0) } else { recorded }
    }

    pub(super) fn selects(&self, step: Option<i64>) -> bool {
        self.selection.steps.is_none() || step.is_some_and(|step| self.selection.has_step(step))
    }

    pub(crate) fn has_device_work(&self) -> bool {
        !self.work.is_empty()
    }

    pub(super) fn tree(&self) -> &Tree {
        self.tree.get_or_init(|| Tree::new(self))
    }

    pub(super) fn text(&self, id: impl Into<Option<NameId>>) -> Option<&'a str> {
        id.into().map(|id| &self.tables.names[id])
    }

    pub(super) fn note(&self, warning: &'static str) {
        self.notes.borrow_mut().insert(warning);
    }

    pub(super) fn note_if_light(&self, warning: &'static str) {
        if self.tables.steps.rows().any(|row| row.detail == Some(words::LIGHT) && self.selects(row.step)) {
            self.note(warning);
        }
    }

    /// The thread that marks steps, else the one that loads or annotates, else the busiest.
    pub(super) fn main_thread(&self) -> Option<i64> {
        let spans = || self.tables.spans.thread.iter().zip(self.tables.spans.kind.iter());
        let of_kind = |wanted| commonest(spans().filter(|&(_, kind)| kind == wanted).map(|(thread, _)| thread));
        commonest(self.tables.steps.thread.iter())
            .or_else(|| [words::DATA_LOADING, words::ANNOTATION, words::OPERATOR].into_iter().find_map(of_kind))
    }

    /// The finished spans of one kind for which `keep(thread, name)` holds.
    pub(super) fn span_times(&self, kind: NameId, keep: impl Fn(Option<i64>, &str) -> bool) -> Vec<Stretch> {
        let spans = &self.tables.spans;
        let rows = (0..spans.len()).filter(|&row| spans.kind.get(row) == kind);
        rows.filter(|&row| keep(spans.thread.get(row), &self.tables.names[spans.name.get(row)]))
            .filter_map(|row| stretch(spans.start_ns.get(row), spans.duration_ns.get(row)))
            .collect()
    }

    /// Indices into `work`, in order.
    pub(super) fn work_by_device(&self) -> BTreeMap<Option<i32>, Vec<usize>> {
        let mut devices = BTreeMap::<_, Vec<_>>::new();
        for (index, work) in self.work.iter().enumerate() {
            devices.entry(self.tables.kernels.device.get(work.row)).or_default().push(index);
        }
        devices
    }

    /// The steps, disjoint and in order. Each lasts until its mark, or until `held(step)` if that is later.
    pub(super) fn step_frames(&self, held: impl Fn(i64) -> Option<RankTime>) -> Vec<Frame> {
        let rows = self.tables.steps.rows();
        let mut marks: Vec<_> = rows.filter_map(|row| row.step.zip(stretch(row.start_ns, row.duration_ns))).collect();
        marks.sort_by_key(|(step, time)| (time.start, *step));
        let (mut frames, mut last_mark) = (Vec::<Frame>::new(), RankTime(i64::MIN));
        for (step, time) in marks {
            if time.start + SEAM < last_mark {
                self.note("some steps overlap in time, and the time that they share is given to the earliest");
            }
            let start = match frames.last() {
                Some(last) if time.start <= last_mark + SEAM => last.time.end,
                Some(last) => time.start.max(last.time.end),
                None => time.start,
            };
            let end = time.end.max(start).max(held(step).unwrap_or(start));
            frames.push(Frame { step: Some(step), time: start..end });
            last_mark = time.end;
        }
        frames
    }

    /// The steps as the devices see them, and between steps the time from the first device work to the last.
    pub(super) fn device_frames(&self) -> Vec<Frame> {
        if self.tables.steps.is_empty() {
            return whole_extent(self.tables).map(|time| Frame { step: None, time }).into_iter().collect();
        }
        let mut ends = FxHashMap::<Option<i64>, RankTime>::default();
        for work in &self.work {
            let end = ends.entry(self.tables.kernels.step.get(work.row)).or_insert(work.end);
            *end = work.end.max(*end);
        }
        let mut frames = self.step_frames(|step| ends.get(&Some(step)).copied());
        let in_steps: Cover = frames.iter().map(|frame| frame.time.clone()).collect();
        let working: Cover = self.work.iter().map(|work| work.time.start..work.end).collect();
        for outside in in_steps.gaps_in(&(RankTime(i64::MIN)..RankTime(i64::MAX))) {
            let ends = working.within(&outside).next().zip(working.within(&outside).next_back());
            frames.extend(ends.map(|(first, last)| Frame { step: None, time: first.start..last.end }));
        }
        frames
    }

    /// Whether the device may have worked in this step where the trace shows nothing.
    pub(super) fn has_unseen_work(&self, step: Option<i64>) -> bool {
        self.unseen.as_ref().is_some_and(|unseen| unseen.steps.contains(&step))
    }

    /// Each step's length, with the work that the devices finish after its mark.
    pub(crate) fn step_lengths(&self) -> impl Iterator<Item = (i64, Nanos)> {
        self.device_frames().into_iter().filter_map(|frame| Some((frame.step?, frame.time.end - frame.time.start)))
    }

    /// Of the work at this index.
    pub(super) fn work_labels(&self, index: usize) -> Labels<'a> {
        let (work, tree) = (&self.work[index], self.tree());
        let (kernel, origin) = (self.tables.kernels.row(work.row), &tree.origins[index]);
        let around = origin.owner.map(|owner| self.span_labels(owner)).unwrap_or_default();
        // A replayed graph's kernel names the operator that was captured, which is not the one around this launch.
        let operator = self.text(kernel.operator).or(around.operator);
        Labels {
            step: kernel.step,
            start: Some(work.time.start),
            device: kernel.device,
            stream: kernel.stream,
            size: kernel.bytes,
            name: self.text(kernel.name),
            kind: match work.class {
                Class::Compute => Some("compute"),
                Class::Communication => Some("communication"),
                Class::Copy | Class::Merged => self.text(kernel.kind),
            },
            operator,
            shapes: around.shapes.filter(|_| operator == around.operator),
            module: self.text(kernel.module).or(around.module),
            annotation: around.annotation,
            ..Labels::default()
        }
    }

    /// Of the span at this node of the tree. Its operator and its annotation may be itself.
    pub(super) fn span_labels(&self, node: usize) -> Labels<'a> {
        let (spans, tree) = (&self.tables.spans, self.tree());
        let row = tree.nodes[node].row;
        let innermost = |kinds: &[NameId]| {
            tree.outwards(node).map(|node| tree.nodes[node].row).find(|&row| kinds.contains(&spans.kind.get(row)))
        };
        let operator = innermost(&[words::OPERATOR, words::ANNOTATION]);
        Labels {
            step: spans.step.get(row),
            start: Some(spans.start_ns.get(row)),
            thread: spans.thread.get(row),
            name: self.text(spans.name.get(row)),
            kind: self.text(spans.kind.get(row)),
            operator: self.text(operator.map(|row| spans.name.get(row))),
            shapes: self.text(operator.and_then(|row| spans.shapes.get(row))),
            module: self.text(spans.module.get(row)),
            annotation: self.text(innermost(&[words::ANNOTATION]).map(|row| spans.name.get(row))),
            ..Labels::default()
        }
    }
}

fn commonest(threads: impl Iterator<Item = Option<i64>>) -> Option<i64> {
    let mut counts = FxHashMap::<i64, usize>::default();
    threads.flatten().for_each(|thread| *counts.entry(thread).or_default() += 1);
    counts.into_iter().max_by_key(|&(thread, count)| (count, thread)).map(|(thread, _)| thread)
}
