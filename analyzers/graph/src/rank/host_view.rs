//! What a process's host did, as the rules above this crate see it.

use std::ops::Range;

use marey_format::internal::{NameId, Nanos, RankTime, words};

use super::detail::ProcessDetail;
use super::host::{Activity, Frame, Piece, StackIndex};
use crate::edit::Break;

/// A stretch of time in which the host did one thing in one span.
#[derive(Clone, Debug)]
pub struct HostPiece<'a> {
    pub time: Range<RankTime>,
    pub state: HostState,
    /// The innermost span, leaving out those inside an operator or a loader that are no API call. Empty if there is
    /// none.
    pub name: &'a str,
    /// That span's `kind`.
    pub span_kind: NameId,
    /// The outermost computing operator.
    pub operator: Option<&'a str>,
    pub module: Option<&'a str>,
    pub in_break: Option<Break>,
}

impl HostPiece<'_> {
    /// Whether the host is in a call into CUDA or HIP.
    pub fn is_api_call(&self) -> bool {
        self.span_kind == words::API
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostState {
    /// It runs, or the trace has no counters to say that it does not.
    Working,
    /// It sleeps, and for neither a collective nor a device.
    Asleep,
    DataLoading,
    Gc,
    /// It waits for a collective or a device.
    Waiting,
}

/// An annotation or a backward pass.
pub struct HostScope<'a> {
    pub time: Range<RankTime>,
    /// `None` for a backward pass.
    pub annotation: Option<&'a str>,
}

impl ProcessDetail {
    /// The pieces that cover `time`, cut to it.
    pub fn host_pieces(&self, time: Range<RankTime>) -> impl Iterator<Item = HostPiece<'_>> {
        self.reading.timeline.within(time).map(|(time, piece)| self.describe_piece(time, piece))
    }

    /// The whole of the piece that holds this moment.
    pub fn host_piece_at(&self, moment: RankTime) -> HostPiece<'_> {
        let timeline = &self.reading.timeline;
        let piece = timeline.piece_at(moment);
        self.describe_piece(timeline.stretch_around(moment, |_| false), piece)
    }

    /// The time of the outermost computing operator around this moment, with the API calls that it made.
    pub fn operator_time_at(&self, moment: RankTime) -> Option<Range<RankTime>> {
        let timeline = &self.reading.timeline;
        let operator = timeline.piece_at(moment).operator;
        self.reading.text(operator)?;
        Some(timeline.stretch_around(moment, |neighbour| neighbour.operator == operator))
    }

    /// The names of the spans around this moment, innermost first.
    pub fn spans_around(&self, moment: RankTime) -> impl Iterator<Item = &str> {
        let timeline = &self.reading.timeline;
        timeline.contexts.names_around(timeline.piece_at(moment).context).map(|name| &self.reading.names[name])
    }

    /// The scopes that begin in `time`, in order.
    pub fn host_scopes(&self, time: Range<RankTime>) -> impl Iterator<Item = HostScope<'_>> {
        let scopes = &self.reading.scopes;
        let later = &scopes[scopes.partition_point(|scope| scope.time.start < time.start)..];
        let begun = later.iter().take_while(move |scope| scope.time.start < time.end);
        begun.map(|scope| HostScope {
            time: scope.time.clone(),
            annotation: scope.annotation.map(|name| &self.reading.names[name]),
        })
    }

    pub fn has_stacks(&self) -> bool {
        !self.reading.stacks.is_empty()
    }

    pub fn has_sampled_stacks(&self) -> bool {
        self.reading.stacks.are_sampled()
    }

    /// Python's stacks during `time`, each with the time that it stands for. A sample stands for more than its moment.
    pub fn stacks_within(&self, time: Range<RankTime>) -> impl Iterator<Item = (StackIndex, Nanos)> {
        self.reading.stacks.within(time)
    }

    /// The samples during `time` in which another thread held the GIL, each with that thread's stack.
    pub fn gil_holders_within(&self, time: Range<RankTime>) -> impl Iterator<Item = &super::host::StackSample> {
        self.reading.stacks.gil_holders_within(time).iter()
    }

    /// Outermost first.
    pub fn frames(&self, stack: StackIndex) -> Vec<Frame<'_>> {
        self.reading.stacks.frames(stack, &self.reading.names)
    }

    #[inline]
    fn describe_piece(&self, time: Range<RankTime>, piece: Piece) -> HostPiece<'_> {
        let reading = &self.reading;
        let context = &reading.timeline.contexts[piece.context];
        let state = match piece.activity {
            Activity::Compute | Activity::Launch | Activity::Host | Activity::Untraced | Activity::Pause => {
                HostState::Working
            }
            Activity::Stall => HostState::Asleep,
            Activity::DataLoading => HostState::DataLoading,
            Activity::Gc => HostState::Gc,
            Activity::Wait => HostState::Waiting,
        };
        HostPiece {
            time,
            state,
            name: &reading.names[piece.name],
            span_kind: context.kind,
            operator: reading.text(piece.operator),
            module: reading.text(context.module),
            in_break: context.in_break,
        }
    }
}
