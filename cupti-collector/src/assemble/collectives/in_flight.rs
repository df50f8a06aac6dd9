//! One collective, between its launch and its row.

use marey_format::internal::{Collective, Kernel, RankTime, words};

use crate::assemble::output::Output;
use crate::events::host::Carrier;

const UNSEEN_WORK: &str = "some collectives finished without any kernel or copy that marey could tie to them, so they \
    have no times";

#[derive(Clone)]
pub(crate) struct Launched {
    pub row: Collective,
    pub(super) carrier: Carrier,
    pub is_batched: bool,
    /// Its times come from events, and not from kernels.
    pub(super) is_between_events: bool,
    pub thread: i64,
    /// When the call began and returned. In a replay these are the times of the capture.
    pub called: RankTime,
    pub returned: Option<RankTime>,
    /// When the graph that holds it was replayed.
    pub replay: Option<RankTime>,
    pub(super) torch_thread: u8,
    /// The RecordFunction handles drawn before and after the call. Those of its Gloo spans lie in between.
    pub(super) handle_before: u64,
    pub(super) handle_after: u64,
    /// How many of its Gloo spans, or of its transfers between events, have begun and not ended.
    pub(super) running_parts: u32,
    pub ended: Option<RankTime>,
    /// Only if NCCL runs it on the copy engines.
    pub copies: Option<Box<Copies>>,
    /// When a later collective of its group ended. A group works in order, so this one was over by then.
    pub(super) overtaken: Option<RankTime>,
}

/// What is known of the copies of a collective that runs on the copy engines.
#[derive(Clone, Default)]
pub(crate) struct Copies {
    pub barriers: u32,
    /// The correlation id of the last call that copies for it.
    pub last_call: Option<i64>,
    pub has_last_copy: bool,
    pub is_unfinished: bool,
    /// The row that stands for all the copies so far.
    pub merged: Option<Kernel>,
}

impl Launched {
    /// Widens the row to cover one more span or kernel.
    pub(crate) fn cover(&mut self, start: Option<RankTime>, end: Option<RankTime>) {
        self.row.start_ns = self.row.start_ns.into_iter().chain(start).min();
        self.ended = self.ended.max(end);
    }

    pub(crate) fn begin_part(&mut self) {
        self.running_parts += 1;
    }

    pub(crate) fn end_part(&mut self, time: RankTime) {
        self.cover(None, Some(time));
        self.running_parts -= 1;
    }

    /// Notes a kernel that carries it.
    pub(crate) fn run_in(&mut self, kernel: &Kernel) {
        self.cover(kernel.start_ns, end_of(kernel));
        if self.row.stream.is_none() {
            self.row.correlation = kernel.correlation;
            self.row.device = kernel.device;
            self.row.stream = kernel.stream;
        }
    }

    pub(super) fn is_on_device(&self) -> bool {
        matches!(self.carrier, Carrier::Device | Carrier::Captured)
    }

    /// NCCL drops a collective that is empty on all members. This rank's input shows only its own part of that.
    pub(super) fn may_have_been_dropped(&self) -> bool {
        let is_empty = self.row.bytes == Some(0) && !matches!(self.row.op, words::BARRIER | words::SEND | words::RECV);
        is_empty && self.replay.is_none()
    }

    /// For a collective that is known to be over and has no kernel.
    pub(super) fn end_without_kernel(&mut self, output: &mut Output) {
        if self.may_have_been_dropped() {
            self.cover(Some(self.called), self.returned);
        } else {
            output.warnings.insert(UNSEEN_WORK);
        }
    }

    pub(crate) fn was_open_at(&self, time: RankTime) -> bool {
        self.called <= time && self.returned.is_none_or(|returned| time <= returned)
    }

    pub(super) fn is_finished(&self) -> bool {
        self.returned.is_some() && self.running_parts == 0 && self.ended.is_some()
    }

    pub(super) fn finished_row(&self) -> Collective {
        let duration_ns = match (self.row.start_ns, self.ended) {
            (Some(start), Some(end)) if self.running_parts == 0 => Some(end - start),
            _ => None,
        };
        Collective { duration_ns, ..self.row }
    }
}

impl Copies {
    pub(crate) fn add(&mut self, copy: &Kernel) {
        self.is_unfinished |= copy.duration_ns.is_none();
        let Some(merged) = &mut self.merged else {
            self.merged = Some(*copy);
            return;
        };
        let end = end_of(merged).max(end_of(copy));
        merged.start_ns = merged.start_ns.into_iter().chain(copy.start_ns).min();
        merged.duration_ns = merged.start_ns.zip(end).map(|(start, end)| end - start);
        merged.bytes = merged.bytes.zip(copy.bytes).map(|(before, more)| before.saturating_add(more));
    }
}

fn end_of(work: &Kernel) -> Option<RankTime> {
    Some(work.start_ns? + work.duration_ns?)
}
