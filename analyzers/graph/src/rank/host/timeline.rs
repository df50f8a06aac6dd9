//! What the host was doing at each moment, as pieces of time with no gaps or overlaps.

use std::ops::Range;

use marey_format::internal::{NameId, Nanos, RankTime, words};

use super::contexts::{ContextIndex, Contexts};
use crate::base::{Hint, partition_near_end};
use crate::rank::marks::Marks;

thread_local! {
    /// Threads walk one timeline at different places, so each has its own.
    static HINT: Hint = const { Hint::new() };
}

#[derive(Debug)]
pub(crate) struct Timeline {
    /// In order. They cover all of time.
    pieces: Vec<Piece>,
    pub contexts: Contexts,
}

/// One activity in one span. It lasts until the next piece starts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    pub start: RankTime,
    pub activity: Activity,
    pub name: NameId,
    /// The outermost computing operator around it, or empty.
    pub operator: NameId,
    /// The spans around it. Those inside a computing operator, a loader or a garbage collection are left out.
    pub context: ContextIndex,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activity {
    /// An operator that computes, or on a GPU launches the kernels that do.
    Compute,
    /// A call that starts or awaits a collective or a kernel.
    Launch,
    /// Inside an annotation, a module or an autograd node, and in none of its operators.
    Host,
    DataLoading,
    Gc,
    /// In no span.
    Untraced,
    /// Asleep, by the scheduler's counters.
    Stall,
    /// Far too long in one place, where there are no counters to say why.
    Pause,
    /// Waiting for a collective or a device.
    Wait,
}

impl Activity {
    /// Whether this counts as [`crate::Cost::Cpu`].
    pub(crate) fn is_cpu_work(self) -> bool {
        self.may_hide_sleep() || self == Self::Compute
    }

    /// Whether the thread may have slept in such a piece, for another reason than the span around it.
    pub(super) fn may_hide_sleep(self) -> bool {
        matches!(self, Self::Launch | Self::Host | Self::Untraced)
    }
}

impl Piece {
    pub(super) const OUTSIDE_SPANS: Self = Self {
        start: RankTime(i64::MIN),
        activity: Activity::Untraced,
        name: words::EMPTY,
        operator: words::EMPTY,
        context: ContextIndex::ROOT,
    };
}

impl Timeline {
    /// The pieces must be in order, and the first must start at the beginning of time.
    pub(super) fn new(mut pieces: Vec<Piece>, contexts: Contexts) -> Self {
        pieces.shrink_to_fit();
        Self { pieces, contexts }
    }

    pub(crate) fn piece_at(&self, time: RankTime) -> Piece {
        self.pieces[self.position_at(time)]
    }

    /// The pieces that cover `time`, each with its share of it.
    pub(crate) fn within(&self, time: Range<RankTime>) -> impl Iterator<Item = (Range<RankTime>, Piece)> + '_ {
        let pieces = &self.pieces[self.position_at(time.start)..];
        let ends = pieces.iter().skip(1).map(|next| next.start).chain([RankTime(i64::MAX)]);
        let clip = move |(piece, end): (&Piece, RankTime)| (piece.start.max(time.start)..end.min(time.end), *piece);
        pieces.iter().zip(ends).map(clip).take_while(|(share, _)| !share.is_empty())
    }

    /// The time of the piece at this moment, with that of the pieces on both sides for as long as they `belong`.
    pub(crate) fn stretch_around(&self, moment: RankTime, belong: impl Fn(&Piece) -> bool) -> Range<RankTime> {
        let position = self.position_at(moment);
        let earlier = self.pieces[..position].iter().rev().take_while(|piece| belong(piece)).count();
        let next = self.pieces[position + 1..].iter().find(|piece| !belong(piece));
        self.pieces[position - earlier].start..next.map_or(RankTime(i64::MAX), |next| next.start)
    }

    pub(crate) fn walk_back(&self) -> BackwardWalk<'_> {
        BackwardWalk { earlier: &self.pieces }
    }

    /// The spans from which something was launched at this moment, without the launching call itself.
    pub(crate) fn launching_context(&self, launch: RankTime) -> ContextIndex {
        // A launch is timed by the end of its call, which may be the end of its operator too.
        let index = self.piece_at(launch - Nanos(1)).context;
        let context = &self.contexts[index];
        if context.kind == words::API { context.parent } else { index }
    }

    /// Starts a new piece at each of these moments.
    pub(super) fn cut_at(&mut self, mut times: Vec<RankTime>) {
        times.sort_unstable();
        times.dedup();
        let mut added = Vec::new();
        for start in times {
            let piece = self.piece_at(start);
            if piece.start != start {
                added.push(Piece { start, ..piece });
            }
        }
        // From the end, so that each piece moves only once.
        let mut unmoved = self.pieces.len();
        self.pieces.reserve_exact(added.len());
        self.pieces.extend_from_slice(&added);
        for (earlier_added, &piece) in added.iter().enumerate().rev() {
            let position = partition_near_end(&self.pieces[..unmoved], |other| other.start < piece.start);
            self.pieces.copy_within(position..unmoved, position + earlier_added + 1);
            self.pieces[position + earlier_added] = piece;
            unmoved = position;
        }
    }

    /// Gives these times another activity. They keep the names of the spans around them.
    pub(crate) fn set_activity(&mut self, times: &[Range<RankTime>], activity: Activity) {
        self.cut_at(times.iter().flat_map(|time| [time.start, time.end]).collect());
        for time in times {
            let positions = self.position_at(time.start)..self.position_at(time.end);
            for piece in &mut self.pieces[positions] {
                piece.activity = activity;
            }
        }
    }

    /// Makes a pause of each piece of the host's own work that is very long, in a step that has operators.
    pub(crate) fn find_pauses(&mut self, marks: &Marks) {
        /// A host that feeds a GPU does no one thing for this long, unless something holds it up.
        const SHORTEST_PAUSE: Nanos = Nanos::from_millis(2);
        for next in 1..self.pieces.len() {
            let end = self.pieces[next].start;
            let piece = &mut self.pieces[next - 1];
            let is_long_work = piece.activity.is_cpu_work() && end - piece.start >= SHORTEST_PAUSE;
            if is_long_work && marks.has_operators_at(piece.start) {
                piece.activity = Activity::Pause;
            }
        }
    }

    #[inline]
    fn position_at(&self, time: RankTime) -> usize {
        HINT.with(|hint| hint.partition_point(&self.pieces, |piece| piece.start <= time)) - 1
    }
}

/// A walk back in time.
pub(crate) struct BackwardWalk<'a> {
    /// The pieces that the walk has not yet passed.
    earlier: &'a [Piece],
}

impl BackwardWalk<'_> {
    /// The pieces that cover `time`, last first, with their starts clipped to it.
    pub(crate) fn within(&mut self, time: Range<RankTime>) -> impl Iterator<Item = Piece> {
        self.earlier = &self.earlier[..partition_near_end(self.earlier, |piece| piece.start < time.end)];
        let first = partition_near_end(self.earlier, |piece| piece.start <= time.start).saturating_sub(1);
        let pieces = if time.is_empty() { &[] } else { &self.earlier[first..] };
        pieces.iter().rev().map(move |piece| Piece { start: piece.start.max(time.start), ..*piece })
    }
}
