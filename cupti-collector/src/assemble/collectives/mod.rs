//! Follows each collective from its launch to its end, in a Gloo span or in a kernel. `device` says which kernels those are.

mod in_flight;
mod sequences;

use std::collections::BTreeMap;

use marey_format::internal::{Collective, Collectives, Nanos, RankTime, Table, words};
use rustc_hash::FxHashMap;

use crate::assemble::output::Output;
use crate::assemble::urgency::Urgency;
use crate::events::host::{Call, Carrier};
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
    /// The calls made so far in the current capture of a CUDA graph.
    capturing: Vec<Launched>,
    /// The calls that each replay of a graph makes again.
    captured: FxHashMap<u64, Vec<Launched>>,
    unfinished_changed: bool,
}

/// Where and when a collective was launched.
pub(crate) struct CallSite {
    pub thread: i64,
    pub time: RankTime,
    pub step: Option<i64>,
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
        let CallSite { thread, time, step, handle, torch_thread } = site;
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
            handle_before: handle,
            handle_after: u64::MAX,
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
        let sequence = self.sequences.next(&launched.row, &output.tables.names);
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

    pub(crate) fn next_launch_id(&mut self) -> i64 {
        self.next_id += 1;
        self.next_id
    }

    pub(crate) fn returned(&mut self, thread: i64, time: RankTime, handle: u64, failed: bool) {
        let mut newest_first = self.capturing.iter_mut().rev().chain(self.launched.values_mut().rev());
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
            call.running_parts += 1;
            self.gloo_spans.insert(key, id);
            self.unfinished_changed = true;
        }
    }

    /// False if the key is not a Gloo span's.
    pub(crate) fn gloo_ended(&mut self, key: u64, time: RankTime) -> bool {
        let Some(id) = self.gloo_spans.remove(&key) else { return false };
        if let Some(call) = self.launched.get_mut(&id) {
            call.cover(None, Some(time));
            call.running_parts -= 1;
        }
        true
    }

    pub(crate) fn capture_began(&mut self) {
        self.capturing.clear();
    }

    pub(crate) fn capture_ended(&mut self, graph: u64) {
        self.captured.insert(graph, std::mem::take(&mut self.capturing));
    }

    pub(crate) fn forget_graph(&mut self, graph: u64) {
        self.captured.remove(&graph);
    }

    pub(crate) fn replay(&mut self, graph: u64, thread: i64, time: RankTime, step: Option<i64>, output: &Output) {
        for call in self.captured.get(&graph).cloned().unwrap_or_default() {
            self.admit(Launched { replay: Some(time), ..call }, thread, time, step, output);
        }
    }

    /// The calls that a kernel might carry, oldest first.
    pub(crate) fn on_device(&mut self) -> impl DoubleEndedIterator<Item = &mut Launched> {
        self.unfinished_changed = true;
        self.launched.values_mut().filter(|call| call.is_on_device())
    }

    /// The device's call that a thread was in at some time. A captured one is there once more for each replay.
    pub(crate) fn open_at(&mut self, thread: i64, time: RankTime) -> impl Iterator<Item = &mut Launched> {
        let captured = self.capturing.iter_mut().chain(self.captured.values_mut().flatten());
        let calls = self.launched.values_mut().chain(captured);
        calls.filter(move |call| call.is_on_device() && call.thread == thread && call.was_open_at(time))
    }

    /// Whether some call has yet to be tied to its work on the device.
    pub(crate) fn awaits_device_work(&self) -> bool {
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

    /// `None` if nothing has changed. Collectives that only linger are listed with their durations, so that a kill does not show them as unfinished.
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
