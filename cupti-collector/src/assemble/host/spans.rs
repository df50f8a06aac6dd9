//! Pairs the beginnings of host spans with their ends, and gives each its module.

use std::collections::VecDeque;

use marey_format::internal::{NameId, RankTime, Span, Step, StepSummary, Table, words};
use marey_format::stored::UNNAMED_SPANS;
use rustc_hash::FxHashMap;

use super::forward_operators::{ForwardOperator, ForwardOperators};
use super::shapes::Shapes;
use crate::assemble::output::ModuleScope;
use crate::assemble::output::Output;
use crate::events::host::{Event, Label, NO_SHAPES, Record, Scope};

/// A deeper stack means that ends were lost, or that the job opens spans and never closes them.
const MAX_OPEN: usize = 1024;
/// Changes of operator kept for each thread: several seconds of a busy one, which CUPTI may lag by.
const HISTORY: usize = 1 << 19;

/// What a thread was inside.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Context {
    pub operator: Option<NameId>,
    pub module: Option<NameId>,
}

#[derive(PartialEq)]
pub(crate) enum Ended {
    Here,
    Unknown,
}

#[derive(Default)]
pub(crate) struct OpenSpans {
    threads: FxHashMap<i64, Thread>,
    shapes: Shapes,
    forward_operators: ForwardOperators,
    keeps_history: bool,
    step_start: RankTime,
}

#[derive(Default)]
struct Thread {
    open: Vec<Open>,
    /// The dims of all open spans, innermost last.
    dims: Vec<i32>,
    /// Each change of what the thread was inside, to name the launches that are reported later.
    history: VecDeque<(RankTime, Context)>,
    summary: StepSummary,
    /// The modules whose forward pass FSDP has begun and not ended.
    sharded: Vec<NameId>,
}

struct Open {
    key: u64,
    step: Option<i64>,
    start: RankTime,
    kind: NameId,
    name: NameId,
    sequence: Option<i64>,
    context: Context,
    /// A hook or autograd gave its module, which PyTorch's labels then do not override.
    is_module_known: bool,
    first_dim: usize,
    dim_count: u8,
}

impl OpenSpans {
    pub(crate) fn keep_history(&mut self) {
        self.keeps_history = true;
    }

    pub(crate) fn knows_thread(&self, thread: i64) -> bool {
        self.threads.contains_key(&thread)
    }

    pub(crate) fn context_at(&self, thread: i64, time: RankTime) -> Context {
        let Some(Thread { history, .. }) = self.threads.get(&thread) else { return Context::default() };
        let last = history.partition_point(|(changed, _)| *changed <= time).checked_sub(1);
        last.map(|index| history[index].1).unwrap_or_default()
    }

    #[inline]
    pub(crate) fn begin(&mut self, thread: i64, begin: &Record, step: Option<i64>, output: &mut Output) {
        let Event::Begin { dims, .. } = &begin.event else { return };
        let state = self.threads.entry(thread).or_default();
        if state.open.len() == MAX_OPEN {
            state.abandon(thread, output);
        }
        let Some(open) = state.describe(begin, step, &mut self.forward_operators, output) else { return };
        state.open.push(open);
        state.add_dims(dims);
        if self.keeps_history {
            state.remember(begin.time, state.context());
        }
    }

    /// Does what `begin` and `end` would, for an operator whose end is its thread's next record. Most operators are
    /// such, and need not pass through the stack of open spans.
    #[inline]
    pub(crate) fn add_leaf(
        &mut self,
        thread: i64,
        begin: &Record,
        end: RankTime,
        step: Option<i64>,
        output: &mut Output,
    ) {
        let Event::Begin { dims, dim_count, .. } = &begin.event else { return };
        let state = self.threads.entry(thread).or_default();
        let Some(leaf) = state.describe(begin, step, &mut self.forward_operators, output) else { return };
        leaf.write_row(thread, end, dims.get(..usize::from(*dim_count)), &mut self.shapes, output);
        if self.keeps_history {
            state.remember(begin.time, leaf.context);
            state.remember(end, state.context());
        }
    }

    pub(crate) fn more_dims(&mut self, thread: i64, dims: &[i32]) {
        self.threads.entry(thread).or_default().add_dims(dims);
    }

    #[inline]
    pub(crate) fn end(&mut self, thread: i64, key: u64, time: RankTime, output: &mut Output) -> Ended {
        let Some(state) = self.threads.get_mut(&thread) else { return Ended::Unknown };
        let Some(index) = state.open.iter().rposition(|open| open.key == key) else { return Ended::Unknown };
        let open = &state.open[index];
        let dims = state.dims.get(open.first_dim..open.end_of_dims()).filter(|_| open.dim_count != NO_SHAPES);
        open.write_row(thread, time, dims, &mut self.shapes, output);
        if StepSummary::counts(open.kind) {
            state.summary.add(open.kind, open.start.max(self.step_start)..time);
        }
        // Nearly always the innermost span ends, and `remove` would call `memmove` even then.
        if index + 1 == state.open.len() {
            state.open.pop();
        } else {
            state.open.remove(index);
        }
        state.dims.truncate(state.open.last().map_or(0, Open::end_of_dims));
        if self.keeps_history {
            state.remember(time, state.context());
        }
        Ended::Here
    }

    pub(crate) fn add_past(
        &mut self,
        thread: i64,
        time: RankTime,
        event: &Event,
        step: Option<i64>,
        output: &mut Output,
    ) {
        let (&Event::Past { start, label, scope }, Some(_)) = (event, step) else { return };
        let label = output.label(label);
        let kind = kind_of(scope, label.user_kind);
        let start_ns = start.clamp(self.step_start.min(time), time);
        self.threads.entry(thread).or_default().summary.add(kind, start_ns..time);
        output.tables.spans.push(Span {
            step,
            start_ns,
            duration_ns: Some(time - start_ns),
            thread: Some(thread),
            kind,
            name: label.name,
            ..Span::default()
        });
    }

    /// Returns the summary of the step that `thread` ends here.
    pub(crate) fn end_step(&mut self, thread: i64, time: RankTime) -> Step {
        let start = std::mem::replace(&mut self.step_start, time);
        let state = self.threads.entry(thread).or_default();
        for open in state.open.iter().rev() {
            state.summary.add(open.kind, open.start.max(start)..time);
        }
        let summary = state.summary.finish(Step::default());
        for state in self.threads.values_mut() {
            state.summary.finish(summary);
            state.sharded.clear();
        }
        summary
    }

    /// For an asynchronous span, which one thread begins and another ends.
    pub(crate) fn end_elsewhere(&mut self, key: u64, time: RankTime, output: &mut Output) {
        let owner = self.threads.iter().find(|(_, state)| state.open.iter().any(|open| open.key == key));
        if let Some((&thread, _)) = owner {
            self.end(thread, key, time, output);
        }
    }

    pub(crate) fn forget_thread(&mut self, thread: i64, output: &mut Output) {
        if let Some(mut state) = self.threads.remove(&thread) {
            state.abandon(thread, output);
        }
    }

    pub(crate) fn abandon(&mut self, output: &mut Output) {
        for (&thread, state) in &mut self.threads {
            state.abandon(thread, output);
        }
    }
}

fn kind_of(scope: Scope, user_kind: NameId) -> NameId {
    match scope {
        Scope::Operator | Scope::Backward => words::OPERATOR,
        Scope::User => user_kind,
        Scope::Annotation => words::ANNOTATION,
        Scope::Module => words::MODULE,
        Scope::DataLoading => words::DATA_LOADING,
        Scope::Gc => words::GC,
        Scope::Compilation => words::COMPILATION,
        Scope::Recompilation => words::RECOMPILATION,
        Scope::Checkpoint => words::CHECKPOINT,
        Scope::Evaluation => words::EVALUATION,
    }
}

impl Open {
    #[inline(always)]
    fn write_row(&self, thread: i64, end: RankTime, dims: Option<&[i32]>, shapes: &mut Shapes, output: &mut Output) {
        if self.step.is_none() {
            return;
        }
        let inputs = dims.map(|dims| shapes.describe(dims, output));
        output.tables.spans.push(Span {
            duration_ns: Some(end - self.start),
            shapes: inputs.and_then(|inputs| inputs.shapes),
            args: inputs.and_then(|inputs| inputs.args),
            input_elements: inputs.map(|inputs| inputs.elements),
            ..self.unfinished_row(thread)
        });
    }

    #[inline]
    fn unfinished_row(&self, thread: i64) -> Span {
        Span {
            step: self.step,
            start_ns: self.start,
            thread: Some(thread),
            kind: self.kind,
            name: self.name,
            module: self.context.module,
            sequence: self.sequence,
            ..Span::default()
        }
    }

    fn end_of_dims(&self) -> usize {
        self.first_dim + if self.dim_count == NO_SHAPES { 0 } else { self.dim_count.into() }
    }
}

impl Thread {
    /// Works out the kind and the module of a span that begins. `None` if the record is no beginning.
    #[inline(always)]
    fn describe(
        &mut self,
        begin: &Record,
        step: Option<i64>,
        forward_operators: &mut ForwardOperators,
        output: &mut Output,
    ) -> Option<Open> {
        let Event::Begin { key, label, scope, number, torch_thread, dim_count, .. } = begin.event else { return None };
        if label == Label::OVERFLOW {
            output.lose(UNNAMED_SPANS, 1);
        }
        let label = output.label(label);
        let kind = kind_of(scope, label.user_kind);
        let mut context = self.context();
        let mut is_module_known = scope == Scope::Module || self.open.last().is_some_and(|outer| outer.is_module_known);
        match scope {
            Scope::Module => context.module = Some(label.name),
            _ => context.operator = Some(label.name),
        }
        if !is_module_known {
            (context.module, is_module_known) = self.labelled_module(label.scope, label.name, context.module);
        }
        let sequence = (kind == words::OPERATOR && number >= 0).then_some(number);
        if let Some(sequence) = sequence {
            let slot = forward_operators.slot(sequence);
            if scope == Scope::Operator {
                *slot = ForwardOperator { sequence, torch_thread, module: context.module };
            } else if slot.sequence == sequence && slot.torch_thread == torch_thread {
                context.module = slot.module;
                is_module_known = slot.module.is_some();
            }
        }
        Some(Open {
            key,
            step,
            start: begin.time,
            kind,
            name: label.name,
            sequence,
            context,
            is_module_known,
            first_dim: self.dims.len(),
            dim_count,
        })
    }

    #[inline]
    fn context(&self) -> Context {
        self.open.last().map(|open| open.context).unwrap_or_default()
    }

    /// FSDP's innermost module, or else the outermost compiled region; and whether that holds for all inside the span.
    #[inline]
    fn labelled_module(
        &mut self,
        scope: Option<ModuleScope>,
        name: NameId,
        outer: Option<NameId>,
    ) -> (Option<NameId>, bool) {
        match scope {
            None => (self.sharded.last().copied().or(outer), false),
            Some(ModuleScope::CompiledRegion) => (self.sharded.last().copied().or(outer).or(Some(name)), false),
            Some(ModuleScope::Serves(module)) => (Some(module), true),
            Some(ModuleScope::Enters(module)) => {
                if !self.sharded.contains(&module) {
                    self.sharded.push(module);
                }
                (Some(module), true)
            }
            Some(ModuleScope::Leaves(module)) => {
                if let Some(depth) = self.sharded.iter().position(|&entered| entered == module) {
                    self.sharded.truncate(depth);
                }
                (Some(module), true)
            }
        }
    }

    #[inline]
    fn add_dims(&mut self, dims: &[i32]) {
        let lacking = self.open.last().map_or(0, |open| open.end_of_dims().saturating_sub(self.dims.len()));
        self.dims.extend_from_slice(&dims[..lacking.min(dims.len())]);
    }

    fn remember(&mut self, time: RankTime, context: Context) {
        if self.history.len() == HISTORY {
            self.history.pop_front();
        }
        self.history.push_back((time, context));
    }

    /// Writes the open spans as unfinished.
    fn abandon(&mut self, thread: i64, output: &mut Output) {
        for open in self.open.drain(..) {
            if open.step.is_some() {
                output.tables.spans.push(open.unfinished_row(thread));
            }
        }
        self.dims.clear();
    }
}
