//! Ties each wait for an event to the record of that event.

use std::collections::BTreeMap;

use marey_format::internal::{Nanos, RankTime, Synchronization, Table, words};
use rustc_hash::FxHashMap;

use super::launches::Launches;
use crate::assemble::host::steps::StepLog;
use crate::assemble::output::Output;
use crate::events::device::SyncRecord;

/// How long a record waits for its call and its event, which may be in another thread's buffer.
const TIMEOUT: Nanos = Nanos::from_millis(3000);
const REMEMBERED_EVENTS: usize = 1 << 16;

#[derive(Default)]
pub(crate) struct Syncs {
    waiting: Vec<Waiting>,
    /// The recordings of events.
    events: BTreeMap<EventKey, SyncRecord>,
    pub device_of_context: FxHashMap<u32, Option<i32>>,
}

struct Waiting {
    record: SyncRecord,
    first_tried: Option<RankTime>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct EventKey {
    context: u32,
    event: u32,
    correlation: i64,
}

impl Syncs {
    pub(crate) fn add(&mut self, record: SyncRecord) {
        if record.kind == words::EVENT_RECORD
            && let Some(event) = record.event
        {
            self.events.insert(EventKey { context: record.context, event, correlation: record.correlation }, record);
        }
        self.waiting.push(Waiting { record, first_tried: None });
    }

    /// Writes the records that are complete, or have waited long enough.
    pub(crate) fn settle(
        &mut self,
        now: RankTime,
        is_last: bool,
        launches: &Launches,
        steps: &StepLog,
        output: &mut Output,
    ) {
        let mut waiting = std::mem::take(&mut self.waiting);
        waiting.retain_mut(|Waiting { record, first_tried }| {
            let call = launches.get(record.correlation);
            let needs_event = record.event.is_some() && record.kind != words::EVENT_RECORD;
            let awaited = if needs_event { self.awaited_by(record) } else { None };
            let device = self.device_of_context.get(&record.context).copied().flatten();
            let is_complete = call.is_some() && needs_event == awaited.is_some() && device.is_some();
            if !is_complete && !is_last && now - *first_tried.get_or_insert(now) < TIMEOUT {
                return true;
            }
            // A call that is not recorded, such as a query that found its event done, waited for nothing.
            if let Some(call) = call.filter(|call| call.stretch.is_traced()) {
                let (start, end) = record.time.unwrap_or((call.time, call.time));
                output.tables.syncs.push(Synchronization {
                    step: steps.at(start).step(),
                    start_ns: start,
                    duration_ns: Some(end.max(start) - start),
                    kind: record.kind,
                    correlation: Some(record.correlation),
                    device,
                    stream: record.stream,
                    awaited_stream: awaited.and_then(|event| event.stream),
                    awaited_correlation: awaited.map(|event| event.correlation),
                });
            }
            false
        });
        self.waiting = waiting;
        self.forget_old_events();
    }

    /// The event's last recording before the wait. From CUPTI 12.8 the ids of the uses confirm it.
    fn awaited_by(&self, wait: &SyncRecord) -> Option<&SyncRecord> {
        let event = wait.event?;
        let key = |correlation| EventKey { context: wait.context, event, correlation };
        let (_, recording) = self.events.range(key(i64::MIN)..key(wait.correlation)).next_back()?;
        (recording.event_use == wait.event_use).then_some(recording)
    }

    fn forget_old_events(&mut self) {
        if self.events.len() > 2 * REMEMBERED_EVENTS {
            let mut ids: Vec<_> = self.events.keys().map(|key| key.correlation).collect();
            let (_, &mut oldest_kept, _) = ids.select_nth_unstable(self.events.len() - REMEMBERED_EVENTS);
            self.events.retain(|key, _| key.correlation >= oldest_kept);
        }
    }
}
