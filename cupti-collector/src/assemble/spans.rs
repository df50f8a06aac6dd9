//! Pairs the beginnings of host spans with their ends, and gives each its module.

use std::collections::VecDeque;

use marey_format::internal::{NameId, RankTime, Span, Table, words};
use rustc_hash::FxHashMap;

use super::Output;
use super::shapes::Shapes;
use crate::record::{Event, Label, NO_SHAPES, Scope};

/// A deeper stack means that ends were lost, or that the job opens spans and never closes them.
const MAX_OPEN: usize = 1024;
/// How many forward operators' modules are remembered for the backward pass.
const FORWARD_SLOTS: usize = 1 << 17;
/// Changes of operator kept for each thread: several seconds of a busy one, which CUPTI may lag by.
const HISTORY: usize = 1 << 19;

/// What a thread was inside.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Context {
    pub operator: Option<NameId>,
    pub module: Option<NameId>,
}

#[derive(PartialEq)]
pub(super) enum Ended {
    Here,
    Unknown,
}

#[derive(Default)]
pub(super) struct OpenSpans {
    threads: FxHashMap<i64, Thread>,
    shapes: Shapes,
    /// By sequence number, which the entry repeats, with the thread, to tell it from one that it overwrote.
    forward_modules: Vec<(i64, u8, Option<NameId>)>,
    keeps_history: bool,
}

#[derive(Default)]
struct Thread {
    open: Vec<Open>,
    /// The dims of all open spans, innermost last.
    dims: Vec<i32>,
    history: VecDeque<(RankTime, Context)>,
}

struct Open {
    key: u64,
    row: Span,
    context: Context,
    first_dim: usize,
    dim_count: u8,
}

impl OpenSpans {
    pub(super) fn keep_history(&mut self) {
        self.keeps_history = true;
    }

    pub(super) fn knows_thread(&self, thread: i64) -> bool {
        self.threads.contains_key(&thread)
    }

    pub(super) fn context_at(&self, thread: i64, time: RankTime) -> Context {
        let Some(Thread { history, .. }) = self.threads.get(&thread) else { return Context::default() };
        let last = history.partition_point(|(changed, _)| *changed <= time).checked_sub(1);
        last.map(|index| history[index].1).unwrap_or_default()
    }

    #[inline]
    pub(super) fn begin(&mut self, thread: i64, time: RankTime, event: &Event, step: Option<i64>, output: &mut Output) {
        let &Event::Begin { key, label, scope, number, torch_thread, dim_count, ref dims } = event else { return };
        if label == Label::OVERFLOW {
            output.lose("spans_lack_their_name_because_there_were_too_many_different_ones", 1);
        }
        let label = output.label(label);
        let kind = match scope {
            Scope::Operator | Scope::Backward => words::OPERATOR,
            Scope::User => label.user_kind,
            Scope::Annotation => words::ANNOTATION,
            Scope::Module => words::MODULE,
            Scope::DataLoading => words::DATA_LOADING,
            Scope::Gc => words::GC,
            Scope::Compilation => words::COMPILATION,
            Scope::Checkpoint => words::CHECKPOINT,
        };
        let state = self.threads.entry(thread).or_default();
        if state.open.len() == MAX_OPEN {
            state.abandon(output);
        }
        let mut context = state.open.last().map(|outer| outer.context).unwrap_or_default();
        match scope {
            Scope::Module => context.module = Some(label.name),
            _ => context.operator = Some(label.name),
        }
        let sequence = (kind == words::OPERATOR && number >= 0).then_some(number);
        if let Some(sequence) = sequence {
            self.forward_modules.resize(FORWARD_SLOTS, (-1, 0, None));
            let slot = &mut self.forward_modules[sequence as usize % FORWARD_SLOTS];
            if scope == Scope::Operator {
                *slot = (sequence, torch_thread, context.module);
            } else if (slot.0, slot.1) == (sequence, torch_thread) {
                context.module = slot.2;
            }
        }
        let (name, module) = (label.name, context.module);
        let row = Span { step, start_ns: time, thread: Some(thread), kind, name, module, sequence, ..Span::default() };
        state.open.push(Open { key, row, context, first_dim: state.dims.len(), dim_count });
        state.add_dims(dims);
        if self.keeps_history {
            state.remember(time);
        }
    }

    pub(super) fn more_dims(&mut self, thread: i64, dims: &[i32]) {
        self.threads.entry(thread).or_default().add_dims(dims);
    }

    #[inline]
    pub(super) fn end(&mut self, thread: i64, key: u64, time: RankTime, output: &mut Output) -> Ended {
        let Some(state) = self.threads.get_mut(&thread) else { return Ended::Unknown };
        let Some(index) = state.open.iter().rposition(|open| open.key == key) else { return Ended::Unknown };
        let Open { mut row, first_dim, dim_count, .. } = state.open.remove(index);
        if row.step.is_some() {
            let dims = state.dims.get(first_dim..first_dim + usize::from(dim_count));
            if let Some(dims) = dims.filter(|_| dim_count != NO_SHAPES) {
                let (shapes, elements) = self.shapes.describe(dims, output);
                (row.shapes, row.input_elements) = (shapes, Some(elements));
            }
            output.tables.spans.push(Span { duration_ns: Some(time - row.start_ns), ..row });
        }
        state.dims.truncate(state.open.last().map_or(0, Open::end_of_dims));
        if self.keeps_history {
            state.remember(time);
        }
        Ended::Here
    }

    /// For an asynchronous span, which one thread begins and another ends.
    pub(super) fn end_elsewhere(&mut self, key: u64, time: RankTime, output: &mut Output) {
        let owner = self.threads.iter().find(|(_, state)| state.open.iter().any(|open| open.key == key));
        if let Some((&thread, _)) = owner {
            self.end(thread, key, time, output);
        }
    }

    pub(super) fn forget_thread(&mut self, thread: i64, output: &mut Output) {
        if let Some(mut state) = self.threads.remove(&thread) {
            state.abandon(output);
        }
    }

    pub(super) fn abandon(&mut self, output: &mut Output) {
        self.threads.values_mut().for_each(|state| state.abandon(output));
    }
}

impl Open {
    fn end_of_dims(&self) -> usize {
        self.first_dim + if self.dim_count == NO_SHAPES { 0 } else { self.dim_count.into() }
    }
}

impl Thread {
    #[inline]
    fn add_dims(&mut self, dims: &[i32]) {
        let lacking = self.open.last().map_or(0, |open| open.end_of_dims().saturating_sub(self.dims.len()));
        self.dims.extend_from_slice(&dims[..lacking.min(dims.len())]);
    }

    fn remember(&mut self, time: RankTime) {
        if self.history.len() == HISTORY {
            self.history.pop_front();
        }
        self.history.push_back((time, self.open.last().map(|open| open.context).unwrap_or_default()));
    }

    /// Writes the open spans as unfinished.
    fn abandon(&mut self, output: &mut Output) {
        self.open.drain(..).filter(|open| open.row.step.is_some()).for_each(|open| output.tables.spans.push(open.row));
        self.dims.clear();
    }
}
