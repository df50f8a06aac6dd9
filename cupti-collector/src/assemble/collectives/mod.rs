//! Follows each collective from its launch to its end, in a Gloo span, in a kernel or between two events. `device` and
//! `timed_work` say which those are.

mod in_flight;
mod sequences;

use std::collections::BTreeMap;

use marey_format::internal::{Collective, Collectives, Nanos, RankTime, Table, words};
use rustc_hash::FxHashMap;

use crate::assemble::host::steps::Stretch;
use crate::assemble::output::Output;
use crate::assemble::urgency::Urgency;
use crate::events::host::{Call, Carrier, DeviceDetail};
pub(crate) use in_flight::Launched;
pub(crate) use sequences::Sequences;

/// One call can run as several spans or kernels, one after the other, so a finished one waits this long for more.
const LINGER: Nanos = Nanos::from_millis(200);
/// Past this, the oldest are written as they stand.
const MAX_IN_FLIGHT: usize = 16_384;
/// How long after a later collective of its group has ended the records of an earlier one may still come.
const LATE_RECORDS: Nanos = Nanos::from_millis(30_000);

#[derive(Default)]
pub(crate) struct InFlight {
    sequences: Sequences,
    next_id: i64,
    /// By launch id, so oldest first.
    launched: BTreeMap<i64, Launched>,
    /// The launch id of each open Gloo span, by the span's key.
    gloo_spans: FxHashMap<u64, i64>,
    /// Set while a CUDA graph is being captured.
    capturing: Option<Captured>,
    captured: FxHashMap<u64, Captured>,
    /// The latest graph to be replayed was captured before the recording began.
    is_last_replay_unseen: bool,
    has_used_device: bool,
    unfinished_changed: bool,
}

#[derive(Clone, Default)]
struct Captured {
    /// The calls that each replay of the graph makes again.
    calls: Vec<Launched>,
    /// CUPTI saw the capture, so a replay's kernels can be tied to these calls.
    is_traced: bool,
}

/// Where and when a collective was launched.
pub(crate) struct CallSite {
    pub thread: i64,
    pub time: RankTime,
    pub stretch: Stretch,
    /// A RecordFunction handle drawn just before the call, or 0.
    pub handle: u64,
    pub torch_thread: u8,
}

impl InFlight {
    pub(crate) fn new(sequences: Sequences) -> Self {
        Self { sequences, ..Self::default() }
    }

    pub(crate) fn into_sequences(self) -> Sequences {
        self.sequences
    }

    pub(crate) fn launch(&mut self, call: &Call, site: CallSite, output: &mut Output) {
        let CallSite { thread, time, stretch, handle, torch_thread } = site;
        let op = output.label(call.op).name;
        // NCCL drops an empty collective. With these, one member's empty input means that all are empty.
        let is_dropped = call.bytes == 0
            && matches!(op, words::ALL_REDUCE | words::REDUCE_SCATTER | words::BROADCAST | words::REDUCE);
        self.has_used_device |= call.carrier == Carrier::Device;
        let carrier = match call.carrier {
            Carrier::Device if self.capturing.is_some() => Carrier::Captured,
            Carrier::Device if is_dropped => Carrier::Call,
            carrier => carrier,
        };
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
            is_between_events: false,
            thread,
            called: time,
            returned: None,
            replay: None,
            torch_thread,
            handle_before: handle,
            handle_after: u64::MAX,
            running_parts: 0,
            ended: None,
            copies: None,
            overtaken: None,
        };
        match &mut self.capturing {
            Some(capturing) if carrier == Carrier::Captured => capturing.calls.push(launched),
            _ => self.admit(launched, thread, time, stretch, output),
        }
    }

    /// Collectives outside the recorded steps are counted too, so that all ranks keep the same numbers.
    fn admit(&mut self, mut launched: Launched, thread: i64, time: RankTime, stretch: Stretch, output: &Output) {
        let step = stretch.step();
        let sequence = self.sequences.next(&launched.row, &output.tables.names);
        let launch_id = self.next_launch_id();
        if step.is_some() {
            launched.is_between_events = stretch.device_witness() == DeviceDetail::Events;
            if launched.is_on_device() && stretch.device_witness() == DeviceDetail::Unseen {
                launched.carrier = Carrier::Unseen;
                launched.row.source = Some(words::LAUNCH);
            }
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

    pub(crate) fn next_launch_id(&mut self) -> i64 {
        self.next_id += 1;
        self.next_id
    }

    pub(crate) fn returned(&mut self, thread: i64, time: RankTime, handle: u64, failed: bool) {
        let mut newest_first =
            self.capturing.iter_mut().flat_map(|it| &mut it.calls).rev().chain(self.launched.values_mut().rev());
        let Some(call) = newest_first.find(|call| call.thread == thread && call.returned.is_none()) else { return };
        call.returned = Some(time);
        call.handle_after = if handle == 0 { u64::MAX } else { handle };
        match call.carrier {
            Carrier::Call if !failed => call.ended = Some(time),
            Carrier::Gloo | Carrier::Device | Carrier::Captured if !failed => {}
            _ => call.carrier = Carrier::Unseen,
        }
    }

    pub(crate) fn gloo_began(&mut self, key: u64, time: RankTime, handle: u64, torch_thread: u8) {
        let mut on_gloo = self.launched.iter_mut().filter(|(_, call)| call.carrier == Carrier::Gloo);
        let found = match handle {
            // Without handles only the order is left, which two workers can swap.
            0 => on_gloo.find(|(_, call)| call.row.start_ns.is_none()),
            _ => on_gloo.rfind(|(_, call)| call.torch_thread == torch_thread && call.handle_before < handle),
        };
        if let Some((&id, call)) = found.filter(|(_, call)| handle < call.handle_after) {
            call.cover(Some(time), None);
            call.begin_part();
            self.gloo_spans.insert(key, id);
            self.unfinished_changed = true;
        }
    }

    /// False if the key is not a Gloo span's.
    pub(crate) fn gloo_ended(&mut self, key: u64, time: RankTime) -> bool {
        let Some(id) = self.gloo_spans.remove(&key) else { return false };
        if let Some(call) = self.launched.get_mut(&id) {
            call.end_part(time);
        }
        true
    }

    pub(crate) fn capture_began(&mut self, is_traced: bool) {
        self.capturing = Some(Captured { calls: Vec::new(), is_traced });
    }

    pub(crate) fn capture_ended(&mut self, graph: u64) {
        self.captured.insert(graph, self.capturing.take().unwrap_or_default());
    }

    pub(crate) fn forget_graph(&mut self, graph: u64) {
        self.captured.remove(&graph);
    }

    pub(crate) fn replay(&mut self, graph: u64, thread: i64, time: RankTime, stretch: Stretch, output: &Output) {
        self.is_last_replay_unseen = !self.captured.contains_key(&graph);
        let Captured { calls, is_traced } = self.captured.get(&graph).cloned().unwrap_or_default();
        // Kernels that cannot be tied to their calls get rows of their own, so the calls are only counted.
        let has_own_rows = !is_traced && stretch.device_witness() == DeviceDetail::Kernels;
        let stretch = if has_own_rows { Stretch::default() } else { stretch };
        for call in calls {
            self.admit(Launched { replay: Some(time), ..call }, thread, time, stretch, output);
        }
    }

    pub(crate) fn may_have_replayed_unseen_calls(&self) -> bool {
        self.is_last_replay_unseen && self.has_used_device
    }

    /// The calls that a transfer carries which a thread has just launched, with their launch ids. They are the call
    /// that the thread is in, and the batch or the replay that it has made since its last transfer.
    pub(crate) fn awaiting_transfer(
        &mut self,
        thread: i64,
        is_replay: bool,
    ) -> impl Iterator<Item = (i64, &mut Launched)> {
        self.unfinished_changed = true;
        let is_waiting = move |call: &Launched| {
            let is_held_back = call.row.stream.is_none() && (is_replay || call.is_batched);
            call.is_between_events && call.replay.is_some() == is_replay && (call.returned.is_none() || is_held_back)
        };
        let newest_first = self.launched.iter_mut().rev().map(|(&id, call)| (id, call));
        let own = newest_first.filter(move |(_, call)| call.is_on_device() && call.row.thread == Some(thread));
        own.take_while(move |(_, call)| is_waiting(call))
    }

    pub(crate) fn change_each(&mut self, launch_ids: &[i64], mut change: impl FnMut(&mut Launched)) {
        self.unfinished_changed |= !launch_ids.is_empty();
        for id in launch_ids {
            self.launched.get_mut(id).map(&mut change);
        }
    }

    /// The calls that a kernel might carry, oldest first.
    pub(crate) fn on_device(&mut self) -> impl DoubleEndedIterator<Item = &mut Launched> {
        self.unfinished_changed = true;
        self.launched.values_mut().filter(|call| call.is_on_device())
    }

    /// The device's call that a thread was in at some time. A captured one is there once more for each replay.
    pub(crate) fn open_at(&mut self, thread: i64, time: RankTime) -> impl Iterator<Item = &mut Launched> {
        let captured = self.capturing.iter_mut().chain(self.captured.values_mut()).flat_map(|it| &mut it.calls);
        let calls = self.launched.values_mut().chain(captured);
        calls.filter(move |call| call.is_on_device() && call.thread == thread && call.was_open_at(time))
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

    pub(crate) fn settle(&mut self, now: RankTime, urgency: Urgency, output: &mut Output) {
        self.note_overtaken();
        let mut surplus = self.launched.len().saturating_sub(MAX_IN_FLIGHT);
        self.launched.retain(|_, call| {
            let has_lingered = urgency != Urgency::Normal || call.ended.is_some_and(|ended| now - ended > LINGER);
            let is_over =
                (call.is_finished() && has_lingered) || (call.carrier == Carrier::Unseen && call.returned.is_some());
            let is_passed =
                call.overtaken.is_some_and(|overtaken| urgency == Urgency::Closing || now - overtaken > LATE_RECORDS);
            let was_dropped = urgency == Urgency::Closing && call.is_on_device() && call.may_have_been_dropped();
            if (is_passed || was_dropped) && call.row.stream.is_none() {
                call.end_without_kernel(output);
            }
            let is_due = is_over || is_passed || urgency == Urgency::Closing || surplus > 0;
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

    /// `None` if nothing has changed. Collectives that only linger are listed with their durations, so that a kill does
    /// not show them as unfinished.
    pub(crate) fn changed_unfinished(&mut self) -> Option<Collectives> {
        if !std::mem::take(&mut self.unfinished_changed) || self.launched.is_empty() {
            return None;
        }
        let mut rows = Collectives::default();
        for call in self.launched.values() {
            rows.push(call.finished_row());
        }
        Some(rows)
    }
}
