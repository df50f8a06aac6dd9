//! What the host was doing at each moment: the nested spans of the threads that train, flattened.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use marey_format::internal::{NameId, Nanos, RankTime, Table, Tables, words};
use rustc_hash::FxHashSet;

use crate::marks::{Marks, extent};
use crate::nesting::{Break, ContextId, Nesting};
use crate::observed::Operator;
use crate::scopes::{Scope, ScopeFinder};
use crate::{partition_near, partition_near_end};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activity {
    Compute,
    /// A call that starts or awaits a communication or device work.
    Launch,
    /// Inside an annotation, a module or an autograd node, and in none of its operators.
    Host,
    Loading,
    Gc,
    Untraced,
    /// Asleep, by the scheduler's counters.
    Stall,
    /// Far too long in one place, where there are no counters to say why.
    Pause,
    Wait,
}

impl Activity {
    pub(crate) fn is_work(self) -> bool {
        self.is_open() || self == Self::Compute
    }

    /// Whether a sleep here needs another explanation than the span around it.
    pub(crate) fn is_open(self) -> bool {
        matches!(self, Self::Launch | Self::Host | Self::Untraced)
    }
}

/// It lasts until the next piece starts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    pub start: RankTime,
    pub activity: Activity,
    pub name: NameId,
    /// The outermost computing operator around it. It is empty if there is none.
    pub operator: NameId,
    /// The spans around it. Those inside a computing operator, a loader or a collection are left out.
    pub context: ContextId,
}

/// Pieces that cover all of time. The thread leaves no event inside an open piece, so it may have slept through one.
#[derive(Debug)]
pub(crate) struct Timeline {
    pieces: Vec<Piece>,
    /// The piece that was last looked up, since most walks go forward in small steps.
    hint: AtomicUsize,
    /// When the thread that marks steps had handed over to another, such as autograd's. Disjoint and in order.
    pub handed_over: Vec<Range<RankTime>>,
    pub scopes: Vec<Scope>,
    pub nesting: Nesting,
}

const NOTHING: Piece = Piece {
    start: RankTime(i64::MIN),
    activity: Activity::Untraced,
    name: words::EMPTY,
    operator: words::EMPTY,
    context: ContextId::ROOT,
};

/// A thread that does nothing for longer has handed back.
const HAND_BACK: Nanos = Nanos::from_millis(1);

impl Timeline {
    /// Also returns the outermost computing operators, in order.
    pub(crate) fn of(tables: &Tables, marks: &Marks, feeding: &FxHashSet<i64>) -> (Self, Vec<Operator>) {
        let spans = &tables.spans;
        let time = |row: usize| extent(spans.start_ns.get(row), spans.duration_ns.get(row));
        let trains = |&row: &usize| {
            let thread = spans.thread.get(row);
            (thread == marks.thread || thread.is_some_and(|it| feeding.contains(&it)))
                && spans.kind.get(row) != words::OTHER
        };
        let mut order: Vec<_> = (0..spans.len())
            .filter(trains)
            .filter_map(|row| time(row).map(|time| (time.start, Reverse(time.end), Reverse(row))))
            .collect();
        // Stable, because that sort makes use of the long stretches that are in order already.
        order.sort();

        let mut timeline = Self {
            pieces: vec![NOTHING],
            hint: AtomicUsize::new(0),
            handed_over: Vec::new(),
            scopes: Vec::new(),
            nesting: Nesting::new(),
        };
        let (mut operators, mut finder) = (Vec::new(), ScopeFinder::default());
        let mut open = Vec::<(RankTime, Piece)>::new();
        let mut operator_activities = vec![None; tables.names.count()];
        for (start, Reverse(end), Reverse(row)) in order {
            timeline.close(&mut open, start);
            let (kind, name) = (spans.kind.get(row), spans.name.get(row));
            let activity = match kind {
                words::OPERATOR => {
                    *operator_activities[name.index()].get_or_insert_with(|| operator_activity(tables, name))
                }
                words::API => Activity::Launch,
                words::DATA_LOADING => Activity::Loading,
                words::GC => Activity::Gc,
                _ => Activity::Host,
            };
            let parent = open.last().map_or(NOTHING, |&(_, piece)| piece);
            let inherits = match parent.activity {
                Activity::Gc => true,
                Activity::Loading | Activity::Compute => !matches!(activity, Activity::Gc | Activity::Launch),
                _ => false,
            };
            let mut piece = Piece { start, ..parent };
            if !inherits {
                (piece.activity, piece.name) = (activity, name);
            }
            // A backward pass is compiled inside the operator that first runs it.
            if !inherits || Break::of_span(kind).is_some() {
                piece.context = timeline.nesting.enter(parent.context, kind, name, spans.module.get(row));
            }
            if !inherits && activity == Activity::Compute {
                let input_elements = spans.input_elements.get(row).unwrap_or(0);
                operators.push(Operator { time: start..end, name, input_elements });
                piece.operator = name;
                if spans.thread.get(row) == marks.thread {
                    finder.computing_operator(start);
                }
            } else if !inherits && activity == Activity::Host {
                let is_in_module = timeline.nesting[piece.context].module != words::EMPTY;
                finder.span(&tables.names, kind, name, start..end, is_in_module);
            }
            if spans.thread.get(row) != marks.thread {
                match timeline.handed_over.last_mut() {
                    Some(last) if start <= last.end + HAND_BACK => last.end = last.end.max(end),
                    _ => timeline.handed_over.push(start..end),
                }
            }
            timeline.push(piece);
            open.push((end, piece));
        }
        timeline.close(&mut open, RankTime(i64::MAX));
        timeline.pieces.shrink_to_fit();
        timeline.nesting.finish();
        (Self { scopes: finder.scopes, ..timeline }, operators)
    }

    fn close(&mut self, open: &mut Vec<(RankTime, Piece)>, now: RankTime) {
        while let Some((end, _)) = open.pop_if(|(end, _)| *end <= now) {
            // Spans from other tools need not nest: a parent may have ended before its child.
            while open.pop_if(|(parent_end, _)| *parent_end <= end).is_some() {}
            self.push(Piece { start: end, ..open.last().map_or(NOTHING, |&(_, piece)| piece) });
        }
    }

    fn push(&mut self, piece: Piece) {
        self.pieces.pop_if(|last| last.start == piece.start);
        let continues =
            |last: &Piece| (last.activity, last.name, last.context) == (piece.activity, piece.name, piece.context);
        if piece.activity.is_open() || !self.pieces.last().is_some_and(continues) {
            self.pieces.push(piece);
        }
    }

    /// Starts a new piece at each of these moments.
    pub(crate) fn cut(&mut self, mut times: Vec<RankTime>) {
        times.sort_unstable();
        times.dedup();
        let added = times.into_iter().filter_map(|start| {
            let piece = self.at(start);
            (piece.start != start).then_some(Piece { start, ..piece })
        });
        let added: Vec<_> = added.collect();
        if !added.is_empty() {
            self.pieces.extend(added);
            self.pieces.sort_by_key(|piece| piece.start);
        }
    }

    /// Gives these times another activity. They keep the names of the spans around them.
    pub(crate) fn paint(&mut self, times: &[Range<RankTime>], activity: Activity) {
        self.cut(times.iter().flat_map(|time| [time.start, time.end]).collect());
        for time in times {
            let pieces = self.index(time.start)..self.index(time.end);
            self.pieces[pieces].iter_mut().for_each(|piece| piece.activity = activity);
        }
    }

    /// Marks as a pause each piece of the host's own work that lasts this long, in a step that has operators.
    pub(crate) fn find_pauses(&mut self, shortest: Nanos, marks: &Marks) {
        for index in 1..self.pieces.len() {
            let (end, piece) = (self.pieces[index].start, &mut self.pieces[index - 1]);
            let has_operators = || marks.step_at(piece.start).is_some_and(|step| marks.steps[step].has_operators);
            if piece.activity.is_work() && end - piece.start >= shortest && has_operators() {
                piece.activity = Activity::Pause;
            }
        }
    }

    pub(crate) fn backwards(&self) -> Backwards<'_> {
        Backwards(&self.pieces)
    }

    fn index(&self, time: RankTime) -> usize {
        let index = partition_near(&self.pieces, self.hint.load(Relaxed), |piece| piece.start <= time) - 1;
        self.hint.store(index, Relaxed);
        index
    }

    pub(crate) fn at(&self, time: RankTime) -> Piece {
        self.pieces[self.index(time)]
    }

    /// The spans from which work was launched at this moment, without the launching call itself.
    pub(crate) fn launching_context(&self, launch: RankTime) -> ContextId {
        // A launch is timed by the end of its call, which may be the end of its operator too.
        let context = self.at(launch - Nanos(1)).context;
        if self.nesting[context].kind == words::API { self.nesting[context].parent } else { context }
    }

    /// The pieces that tile this time, each with its share of it.
    pub(crate) fn within(&self, time: Range<RankTime>) -> impl Iterator<Item = (Range<RankTime>, Piece)> + '_ {
        let pieces = &self.pieces[self.index(time.start)..];
        let ends = pieces.iter().skip(1).map(|next| next.start).chain([RankTime(i64::MAX)]);
        let clip = move |(piece, end): (&Piece, RankTime)| (piece.start.max(time.start)..end.min(time.end), *piece);
        pieces.iter().zip(ends).map(clip).take_while(|(time, _)| !time.is_empty())
    }
}

/// The pieces that a walk back in time has not yet passed.
pub(crate) struct Backwards<'a>(&'a [Piece]);

impl Backwards<'_> {
    /// Those that tile this time, last first, each with the start of its share.
    pub(crate) fn within(&mut self, time: Range<RankTime>) -> impl Iterator<Item = (RankTime, Piece)> {
        self.0 = &self.0[..partition_near_end(self.0, |piece| piece.start < time.end)];
        let first = partition_near_end(self.0, |piece| piece.start <= time.start).saturating_sub(1);
        let pieces = if time.is_empty() { &[] } else { &self.0[first..] };
        pieces.iter().rev().map(move |piece| (piece.start.max(time.start), *piece))
    }
}

/// Dispatcher operators are named `namespace::name`. Autograd's nodes are recorded as operators too, but hooks run
/// inside them, and those may wait.
fn operator_activity(tables: &Tables, name: NameId) -> Activity {
    let text = &tables.names[name];
    match text.split_once("::") {
        // The code that Inductor generates for a CPU is in no other operator.
        None if tables.kernels.is_empty() && matches!(text, "CompiledFunction" | "CompiledFunctionBackward") => {
            Activity::Compute
        }
        Some((namespace, _)) if namespace.contains("c10d") => Activity::Launch,
        Some(("autograd" | "torch" | "profiler" | "fsdp", _)) | None => Activity::Host,
        Some((namespace, _)) if namespace.starts_with("torch.") => Activity::Host,
        Some(_) => Activity::Compute,
    }
}
