//! Flattens the nested spans of the threads that train into one timeline.

use std::cmp::Reverse;
use std::ops::Range;

use marey_format::internal::{NameId, Nanos, RankTime, Spans, Table, Tables, words};
use rustc_hash::FxHashSet;

use super::contexts::ContextsBuilder;
use super::scopes::{ScopeFinder, ScopeSpan};
use super::timeline::{Activity, Piece, Timeline};
use crate::base::{Intervals, PerName};
use crate::edit::Break;
use crate::rank::extent::extent;

/// Another thread that does nothing for longer than this has handed back to the main thread.
const HAND_BACK: Nanos = Nanos::from_millis(1);

/// All that one pass over the spans gives.
pub(crate) struct HostSpans {
    /// It shows no waits or stalls yet.
    pub timeline: Timeline,
    /// In the order of their starts.
    pub operators: Vec<Operator>,
    /// In the order of their starts.
    pub scopes: Vec<ScopeSpan>,
    /// When the main thread had handed over to another, such as autograd's.
    pub handed_over: Intervals,
}

/// An outermost computing operator.
pub(crate) struct Operator {
    pub time: Range<RankTime>,
    pub name: NameId,
    pub input_elements: i64,
}

impl HostSpans {
    pub(crate) fn read(
        tables: &Tables,
        ordered: Vec<OrderedSpan>,
        main_thread: Option<i64>,
        training_threads: &FxHashSet<i64>,
    ) -> Self {
        // A span starts one piece where it opens, and one where it closes.
        let mut pieces = Vec::with_capacity(2 * ordered.len() + 1);
        pieces.push(Piece::OUTSIDE_SPANS);
        let mut flattener = Flattener {
            spans: &tables.spans,
            main_thread,
            has_kernels: !tables.kernels.is_empty(),
            operator_activities: PerName::new(&tables.names),
            open: Vec::new(),
            pieces,
            contexts: ContextsBuilder::new(),
            operators: Vec::new(),
            scopes: ScopeFinder::new(&tables.names),
            handed_over: Intervals::default(),
        };
        for span in ordered {
            let thread = tables.spans.thread.get(span.row.0);
            if thread == main_thread || thread.is_some_and(|thread| training_threads.contains(&thread)) {
                flattener.close_spans_until(span.start);
                flattener.open_span(span.row.0, span.start..span.end.0);
            }
        }
        flattener.close_spans_until(RankTime(i64::MAX));
        Self {
            timeline: Timeline::new(flattener.pieces, flattener.contexts.finish()),
            operators: flattener.operators,
            scopes: flattener.scopes.scopes,
            handed_over: flattener.handed_over,
        }
    }
}

/// Sorts before the spans inside it. Of two spans with the same times, the later row is the outer one.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct OrderedSpan {
    start: RankTime,
    end: Reverse<RankTime>,
    row: Reverse<usize>,
}

pub(crate) fn outer_spans_first(spans: &Spans) -> Vec<OrderedSpan> {
    let mut ordered = Vec::with_capacity(spans.len());
    for row in 0..spans.len() {
        if spans.kind.get(row) != words::OTHER
            && let Some(time) = extent(spans.start_ns.get(row), spans.duration_ns.get(row))
        {
            ordered.push(OrderedSpan { start: time.start, end: Reverse(time.end), row: Reverse(row) });
        }
    }
    // The stable sort makes use of the long stretches that are in order already.
    ordered.sort();
    ordered
}

struct Flattener<'a> {
    spans: &'a Spans,
    main_thread: Option<i64>,
    has_kernels: bool,
    operator_activities: PerName<'a, Activity>,
    /// The spans that have begun and not ended, outermost first.
    open: Vec<OpenSpan>,
    pieces: Vec<Piece>,
    contexts: ContextsBuilder,
    operators: Vec<Operator>,
    scopes: ScopeFinder<'a>,
    handed_over: Intervals,
}

struct OpenSpan {
    end: RankTime,
    piece: Piece,
}

impl Flattener<'_> {
    fn open_span(&mut self, row: usize, time: Range<RankTime>) {
        let kind = self.spans.kind.get(row);
        let name = self.spans.name.get(row);
        let is_on_main_thread = self.spans.thread.get(row) == self.main_thread;
        let activity = self.activity_of(kind, name);
        let mut piece = Piece { start: time.start, ..self.innermost_piece() };
        let is_absorbed = absorbs(piece.activity, activity);
        // A backward pass is compiled inside the operator that first runs it, and that break must not be lost.
        if !is_absorbed || Break::from_span_kind(kind).is_some() {
            piece.context = self.contexts.enter(piece.context, kind, name, self.spans.module.get(row));
        }
        if !is_absorbed {
            piece.activity = activity;
            piece.name = name;
            if activity == Activity::Compute {
                piece.operator = name;
                let input_elements = self.spans.input_elements.get(row).unwrap_or(0);
                self.operators.push(Operator { time: time.clone(), name, input_elements });
                if is_on_main_thread {
                    self.scopes.note_computing_operator(time.start);
                }
            } else if activity == Activity::Host {
                self.scopes.note_span(kind, name, time.clone(), self.contexts.is_in_module(piece.context));
            }
        }
        self.push_piece(piece);
        self.open.push(OpenSpan { end: time.end, piece });
        if !is_on_main_thread {
            self.handed_over.push_bridging(time, HAND_BACK);
        }
    }

    fn close_spans_until(&mut self, now: RankTime) {
        while let Some(closed) = self.open.pop_if(|span| span.end <= now) {
            // Spans from other tools need not nest: a parent may have ended before its child.
            while self.open.pop_if(|parent| parent.end <= closed.end).is_some() {}
            self.push_piece(Piece { start: closed.end, ..self.innermost_piece() });
        }
    }

    fn innermost_piece(&self) -> Piece {
        self.open.last().map_or(Piece::OUTSIDE_SPANS, |span| span.piece)
    }

    /// Equal neighbours are joined, unless they may hide a sleep. The thread was awake where one of those ends, and
    /// that bounds the sleep.
    fn push_piece(&mut self, piece: Piece) {
        self.pieces.pop_if(|last| last.start == piece.start);
        let is_same =
            |last: &Piece| last.activity == piece.activity && last.name == piece.name && last.context == piece.context;
        if piece.activity.may_hide_sleep() || !self.pieces.last().is_some_and(is_same) {
            self.pieces.push(piece);
        }
    }

    fn activity_of(&mut self, kind: NameId, name: NameId) -> Activity {
        match kind {
            words::OPERATOR => {
                self.operator_activities.get_or_compute(name, |text| operator_activity(text, self.has_kernels))
            }
            words::API => Activity::Launch,
            words::DATA_LOADING => Activity::DataLoading,
            words::GC => Activity::Gc,
            _ => Activity::Host,
        }
    }
}

/// Whether a span counts as part of the one around it, as the operators that a loader or another operator calls do.
fn absorbs(outer: Activity, inner: Activity) -> bool {
    match outer {
        Activity::Gc => true,
        Activity::DataLoading | Activity::Compute => !matches!(inner, Activity::Gc | Activity::Launch),
        _ => false,
    }
}

/// Dispatcher operators are named `namespace::name`. Autograd's nodes are recorded as operators too, but hooks run
/// inside them, and those may wait.
fn operator_activity(name: &str, has_kernels: bool) -> Activity {
    match name.split_once("::") {
        // The code that Inductor generates for a CPU is in no other operator.
        None if !has_kernels && matches!(name, "CompiledFunction" | "CompiledFunctionBackward") => Activity::Compute,
        Some((namespace, _)) if namespace.contains("c10d") => Activity::Launch,
        Some(("autograd" | "torch" | "profiler" | "fsdp", _)) | None => Activity::Host,
        Some((namespace, _)) if namespace.starts_with("torch.") => Activity::Host,
        Some(_) => Activity::Compute,
    }
}
