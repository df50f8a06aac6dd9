//! What the training thread was doing at each moment: its nested spans, flattened.

use std::cmp::Reverse;
use std::ops::Range;

use marey_format::internal::{NameId, Names, RankTime, Span, Table, Tables, words};

use crate::marks::{Marks, extent};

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
    Stall,
    Wait,
}

impl Activity {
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
}

/// Pieces that cover all of time. The thread leaves no event inside an open piece, so it may have slept through one.
#[derive(Debug)]
pub(crate) struct Timeline(Vec<Piece>);

const NOTHING: Piece = Piece { start: RankTime(i64::MIN), activity: Activity::Untraced, name: words::EMPTY };

impl Timeline {
    /// `operator` is told of each outermost computing operator.
    pub(crate) fn of(tables: &Tables, marks: &Marks, mut operator: impl FnMut(&Span)) -> Self {
        let spans = &tables.spans;
        let time = |row: usize| extent(spans.start_ns.get(row), spans.duration_ns.get(row));
        let on_thread = |&row: &usize| spans.thread.get(row) == marks.thread;
        let mut order: Vec<_> = (0..spans.len())
            .filter(on_thread)
            .filter_map(|row| time(row).map(|time| (time.start, Reverse(time.end), Reverse(row))))
            .collect();
        order.sort_unstable();

        let mut timeline = Self(vec![NOTHING]);
        let mut open = Vec::<(RankTime, Piece)>::new();
        let mut operator_activities = vec![None; tables.names.count()];
        for (start, Reverse(end), Reverse(row)) in order {
            timeline.close(&mut open, start);
            let span = spans.row(row);
            let activity = match span.kind {
                words::OPERATOR => *operator_activities[span.name.index()]
                    .get_or_insert_with(|| operator_activity(&tables.names, span.name)),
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
            if !inherits && activity == Activity::Compute {
                operator(&span);
            }
            let piece = if inherits { Piece { start, ..parent } } else { Piece { start, activity, name: span.name } };
            timeline.push(piece);
            open.push((end, piece));
        }
        timeline.close(&mut open, RankTime(i64::MAX));
        timeline
    }

    fn close(&mut self, open: &mut Vec<(RankTime, Piece)>, now: RankTime) {
        while let Some((end, _)) = open.pop_if(|(end, _)| *end <= now) {
            // Spans from other tools need not nest: a parent may have ended before its child.
            while open.pop_if(|(parent_end, _)| *parent_end <= end).is_some() {}
            self.push(Piece { start: end, ..open.last().map_or(NOTHING, |&(_, piece)| piece) });
        }
    }

    fn push(&mut self, piece: Piece) {
        self.0.pop_if(|last| last.start == piece.start);
        let continues = |last: &Piece| (last.activity, last.name) == (piece.activity, piece.name);
        if piece.activity.is_open() || !self.0.last().is_some_and(continues) {
            self.0.push(piece);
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
        self.0.extend(added.collect::<Vec<_>>());
        self.0.sort_by_key(|piece| piece.start);
    }

    /// Gives these times another activity. They keep the names of the spans around them.
    pub(crate) fn paint(&mut self, times: &[Range<RankTime>], activity: Activity) {
        self.cut(times.iter().flat_map(|time| [time.start, time.end]).collect());
        for time in times {
            let pieces = self.index(time.start)..self.index(time.end);
            self.0[pieces].iter_mut().for_each(|piece| piece.activity = activity);
        }
    }

    fn index(&self, time: RankTime) -> usize {
        self.0.partition_point(|piece| piece.start <= time) - 1
    }

    pub(crate) fn at(&self, time: RankTime) -> Piece {
        self.0[self.index(time)]
    }

    /// The pieces that tile this time, each with its share of it.
    pub(crate) fn within(&self, time: Range<RankTime>) -> impl Iterator<Item = (Range<RankTime>, Piece)> + '_ {
        let pieces = &self.0[self.index(time.start)..];
        let ends = pieces.iter().skip(1).map(|next| next.start).chain([RankTime(i64::MAX)]);
        let clip = move |(piece, end): (&Piece, RankTime)| (piece.start.max(time.start)..end.min(time.end), *piece);
        pieces.iter().zip(ends).map(clip).take_while(|(time, _)| !time.is_empty())
    }
}

/// Dispatcher operators are named `namespace::name`. Autograd's nodes are recorded as operators too, but hooks run
/// inside them, and those may wait.
fn operator_activity(names: &Names, name: NameId) -> Activity {
    match names[name].split_once("::") {
        Some((namespace, _)) if namespace.contains("c10d") => Activity::Launch,
        Some(("autograd" | "torch" | "profiler" | "fsdp", _)) | None => Activity::Host,
        Some((namespace, _)) if namespace.starts_with("torch.") => Activity::Host,
        Some(_) => Activity::Compute,
    }
}
