//! Follows each collective from its launch to its end, in a Gloo span or in a kernel.

use std::collections::BTreeMap;
use std::sync::Arc;

use marey_format::internal::{Collective, Collectives, Kernel, NameId, Nanos, RankTime, Table, words};
use rustc_hash::FxHashMap;

use super::copy_engine::Copies;
use super::{Output, Patience};
use crate::record::{Call, Carrier};

/// One call can run as several spans or kernels, one after the other, so a finished one waits this long for more.
const LINGER: Nanos = Nanos::from_millis(200);
/// Past this, the oldest are written as they stand.
const MAX_IN_FLIGHT: usize = 16_384;
/// How long after a later collective of its group has ended the records of an earlier one may still come.
const LATE_RECORDS: Nanos = Nanos::from_millis(30_000);
const UNSEEN_WORK: &str = "some collectives finished without any kernel or copy that marey could tie to them, so they \
    have no times";

/// The next sequence number of each group, and of each direction, peer and tag within a group.
#[derive(Clone, Default)]
pub(crate) struct Sequences(FxHashMap<(Arc<str>, Option<Channel>), i64>);

type Channel = (bool, i32, Option<i64>);

#[derive(Clone)]
pub(super) struct Launched {
    pub row: Collective,
    carrier: Carrier,
    pub is_batched: bool,
    pub thread: i64,
    /// When the call began and returned. In a replay these are the times of the capture.
    pub called: RankTime,
    pub returned: Option<RankTime>,
    /// When the graph that holds it was replayed.
    pub replay: Option<RankTime>,
    torch_thread: u8,
    handles: (u64, u64),
    running_parts: u32,
    pub ended: Option<RankTime>,
    /// Only if NCCL runs it on the copy engines.
    pub copies: Option<Box<Copies>>,
    /// When a later collective of its group ended. A group works in order, so this one was over by then.
    overtaken: Option<RankTime>,
}

#[derive(Default)]
pub(super) struct InFlight {
    sequences: Sequences,
    next_id: i64,
    /// By launch id, so oldest first.
    launched: BTreeMap<i64, Launched>,
    gloo_spans: FxHashMap<u64, i64>,
    capturing: Vec<Launched>,
    captured: FxHashMap<u64, Vec<Launched>>,
    unfinished_changed: bool,
}

impl Sequences {
    pub(super) fn next(&mut self, row: &Collective, output: &Output) -> Option<i64> {
        let is_message = matches!(row.op, words::SEND | words::RECV);
        let channel = if is_message { Some((row.op == words::SEND, row.peer?, row.tag)) } else { None };
        let next = self.0.entry((output.tables.names.share(row.group_name?), channel)).or_default();
        Some(std::mem::replace(next, *next + 1))
    }
}

impl Launched {
    /// Widens the row to cover one more span or kernel.
    pub(super) fn cover(&mut self, start: Option<RankTime>, end: Option<RankTime>) {
        self.row.start_ns = self.row.start_ns.into_iter().chain(start).min();
        self.ended = self.ended.max(end);
    }

    /// Notes a kernel that carries it.
    pub(super) fn run_in(&mut self, kernel: &Kernel) {
        self.cover(kernel.start_ns, kernel.start_ns.zip(kernel.duration_ns).map(|(start, duration)| start + duration));
        if self.row.stream.is_none() {
            self.row.correlation = kernel.correlation;
            self.row.device = kernel.device;
            self.row.stream = kernel.stream;
        }
    }

    fn is_on_device(&self) -> bool {
        matches!(self.carrier, Carrier::Device | Carrier::Captured)
    }

    /// NCCL drops a collective that is empty on all members. This rank's input shows only its own part of that.
    fn may_have_been_dropped(&self) -> bool {
        let is_empty = self.row.bytes == Some(0) && !matches!(self.row.op, words::BARRIER | words::SEND | words::RECV);
        is_empty && self.replay.is_none()
    }

    /// For one that is known to be over and has no kernel.
    fn end_without_kernel(&mut self, output: &mut Output) {
        if self.may_have_been_dropped() {
            self.cover(Some(self.called), self.returned);
        } else {
            output.warnings.insert(UNSEEN_WORK);
        }
    }

    pub(super) fn was_open_at(&self, time: RankTime) -> bool {
        self.called <= time && self.returned.is_none_or(|returned| time <= returned)
    }

    fn is_finished(&self) -> bool {
        self.returned.is_some() && self.running_parts == 0 && self.ended.is_some()
    }

    fn finished_row(&self) -> Collective {
        let span = self.row.start_ns.zip(self.ended).filter(|_| self.running_parts == 0);
        Collective { duration_ns: span.map(|(start, end)| end - start), ..self.row }
    }
}

impl InFlight {
    pub(super) fn new(sequences: Sequences) -> Self {
        Self { sequences, ..Self::default() }
    }

    pub(super) fn into_sequences(self) -> Sequences {
        self.sequences
    }

    pub(super) fn launch(
        &mut self,
        thread: i64,
        time: RankTime,
        call: &Call,
        (handle, torch_thread): (u64, u8),
        step: Option<i64>,
        output: &mut Output,
    ) {
        let op = output.label(call.op).name;
        // NCCL drops an empty collective. With these, one member's empty input means that all are empty.
        let is_dropped = call.bytes == 0
            && matches!(op, words::ALL_REDUCE | words::REDUCE_SCATTER | words::BROADCAST | words::REDUCE);
        let carrier = if is_dropped && call.carrier == Carrier::Device { Carrier::Call } else { call.carrier };
        let row = Collective {
            op,
            group_name: output.name(call.group),
            dtype: output.name(call.dtype),
            bytes: (call.bytes >= 0).then_some(call.bytes),
            peer: call.peer,
            tag: matches!(op, words::SEND | words::RECV).then_some(call.tag.into()),
            start_ns: (carrier == Carrier::Call).then_some(time),
            source: Some(words::TORCH),
            ..Collective::default()
        };
        let launched = Launched {
            row,
            carrier,
            is_batched: call.is_batched,
            thread,
            called: time,
            returned: None,
            replay: None,
            torch_thread,
            handles: (handle, u64::MAX),
            running_parts: 0,
            ended: None,
            copies: None,
            overtaken: None,
        };
        match carrier {
            Carrier::Captured => self.capturing.push(launched),
            _ => self.admit(launched, thread, time, step, output),
        }
    }

    /// Collectives outside the recorded steps are counted too, so that all ranks keep the same numbers.
    fn admit(&mut self, mut launched: Launched, thread: i64, time: RankTime, step: Option<i64>, output: &Output) {
        let sequence = self.sequences.next(&launched.row, output);
        let launch_id = self.next_launch_id();
        if step.is_some() {
            launched.row = Collective {
                step,
                sequence,
                launch_ns: Some(time),
                thread: Some(thread),
                launch_id: Some(launch_id),
                ..launched.row
            };
            self.launched.insert(launch_id, launched);
            self.unfinished_changed = true;
        }
    }

    pub(super) fn next_launch_id(&mut self) -> i64 {
        self.next_id += 1;
        self.next_id
    }

    pub(super) fn returned(&mut self, thread: i64, time: RankTime, handle: u64, failed: bool) {
        let mut newest_first = self.capturing.iter_mut().rev().chain(self.launched.values_mut().rev());
        let Some(call) = newest_first.find(|call| call.thread == thread && call.returned.is_none()) else { return };
        call.returned = Some(time);
        call.handles.1 = if handle == 0 { u64::MAX } else { handle };
        match call.carrier {
            Carrier::Call if !failed => call.ended = Some(time),
            Carrier::Gloo | Carrier::Device | Carrier::Captured if !failed => {}
            _ => call.carrier = Carrier::Unseen,
        }
    }

    pub(super) fn gloo_began(&mut self, key: u64, time: RankTime, handle: u64, torch_thread: u8) {
        let mut on_gloo = self.launched.iter_mut().filter(|(_, call)| call.carrier == Carrier::Gloo);
        let found = match handle {
            // Without handles only the order is left, which two workers can swap.
            0 => on_gloo.find(|(_, call)| call.row.start_ns.is_none()),
            _ => on_gloo.rfind(|(_, call)| call.torch_thread == torch_thread && call.handles.0 < handle),
        };
        if let Some((&id, call)) = found.filter(|(_, call)| handle < call.handles.1) {
            call.cover(Some(time), None);
            call.running_parts += 1;
            self.gloo_spans.insert(key, id);
            self.unfinished_changed = true;
        }
    }

    /// False if the key is not a Gloo span's.
    pub(super) fn gloo_ended(&mut self, key: u64, time: RankTime) -> bool {
        let Some(id) = self.gloo_spans.remove(&key) else { return false };
        if let Some(call) = self.launched.get_mut(&id) {
            call.cover(None, Some(time));
            call.running_parts -= 1;
        }
        true
    }

    pub(super) fn capture_began(&mut self) {
        self.capturing.clear();
    }

    pub(super) fn capture_ended(&mut self, graph: u64) {
        self.captured.insert(graph, std::mem::take(&mut self.capturing));
    }

    pub(super) fn forget_graph(&mut self, graph: u64) {
        self.captured.remove(&graph);
    }

    pub(super) fn replay(&mut self, graph: u64, thread: i64, time: RankTime, step: Option<i64>, output: &Output) {
        for call in self.captured.get(&graph).cloned().unwrap_or_default() {
            self.admit(Launched { replay: Some(time), ..call }, thread, time, step, output);
        }
    }

    /// The calls that a kernel might carry, oldest first.
    pub(super) fn on_device(&mut self) -> impl DoubleEndedIterator<Item = &mut Launched> {
        self.unfinished_changed = true;
        self.launched.values_mut().filter(|call| call.is_on_device())
    }

    /// The device's call that a thread was in at some time. A captured one is there once more for each replay.
    pub(super) fn open_at(&mut self, thread: i64, time: RankTime) -> impl Iterator<Item = &mut Launched> {
        let captured = self.capturing.iter_mut().chain(self.captured.values_mut().flatten());
        let all = self.launched.values_mut().chain(captured);
        all.filter(move |call| call.is_on_device() && call.thread == thread && call.was_open_at(time))
    }

    /// Whether some call has yet to be tied to its work on the device.
    pub(super) fn awaits_device_work(&self) -> bool {
        self.launched.values().rev().any(|call| call.is_on_device() && call.row.stream.is_none())
    }

    fn note_overtaken(&mut self) {
        let mut next_ends = FxHashMap::default();
        for call in self.launched.values_mut().rev() {
            // Messages may go through communicators of their own.
            if !call.is_on_device() || matches!(call.row.op, words::SEND | words::RECV) {
                continue;
            }
            match call.ended {
                Some(ended) => _ = next_ends.insert(call.row.group_name, ended),
                None => call.overtaken = call.overtaken.or(next_ends.get(&call.row.group_name).copied()),
            }
        }
    }

    pub(super) fn settle(&mut self, now: RankTime, patience: Patience, output: &mut Output) {
        self.note_overtaken();
        let mut surplus = self.launched.len().saturating_sub(MAX_IN_FLIGHT);
        self.launched.retain(|_, call| {
            let has_lingered = patience != Patience::Normal || call.ended.is_some_and(|ended| now - ended > LINGER);
            let is_over =
                (call.is_finished() && has_lingered) || (call.carrier == Carrier::Unseen && call.returned.is_some());
            let is_passed =
                call.overtaken.is_some_and(|overtaken| patience == Patience::Closing || now - overtaken > LATE_RECORDS);
            let was_dropped = patience == Patience::Closing && call.is_on_device() && call.may_have_been_dropped();
            if (is_passed || was_dropped) && call.row.stream.is_none() {
                call.end_without_kernel(output);
            }
            let is_due = is_over || is_passed || patience == Patience::Closing || surplus > 0;
            surplus = surplus.saturating_sub(1);
            if is_due {
                output.tables.collectives.push(call.finished_row());
            }
            !is_due
        });
        if self.gloo_spans.len() > 2 * MAX_IN_FLIGHT {
            self.gloo_spans.retain(|_, id| self.launched.contains_key(id));
        }
    }

    /// Those that only linger are listed with their durations, so that a kill does not show them as unfinished.
    pub(super) fn changed_unfinished(&mut self) -> Option<Collectives> {
        if !std::mem::take(&mut self.unfinished_changed) || self.launched.is_empty() {
            return None;
        }
        let mut rows = Collectives::default();
        self.launched.values().for_each(|call| rows.push(call.finished_row()));
        Some(rows)
    }
}

/// The format's name for an NCCL function, found anywhere in `text`.
pub(super) fn op_of_nccl(text: &str) -> NameId {
    let functions = [
        ("AllReduce", words::ALL_REDUCE),
        // From 2.29, NCCL runs a group of broadcasts in a kernel of this name.
        ("AllGatherV", words::BROADCAST),
        ("AllGather", words::ALL_GATHER),
        ("ReduceScatter", words::REDUCE_SCATTER),
        ("Broadcast", words::BROADCAST),
        ("Reduce", words::REDUCE),
        ("SendRecv", words::UNKNOWN),
        ("Send", words::SEND),
        ("Recv", words::RECV),
    ];
    functions.into_iter().find(|(name, _)| text.contains(name)).map_or(words::UNKNOWN, |(_, op)| op)
}
