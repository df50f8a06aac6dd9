//! Ties each wait for an event to the record of that event.

use std::collections::BTreeMap;

use marey_format::internal::{Nanos, RankTime, Synchronization, Table, words};
use rustc_hash::FxHashMap;

use super::Output;
use super::launches::Launches;
use super::steps::StepLog;
use crate::cupti::SyncRecord;

/// The other half may be in another thread's buffer.
const PATIENCE: Nanos = Nanos::from_millis(3000);
const REMEMBERED_EVENTS: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Syncs {
    /// With when each was first tried.
    waiting: Vec<(SyncRecord, Option<RankTime>)>,
    /// The records of events, by context, event and correlation id.
    events: BTreeMap<(u32, u32, i64), SyncRecord>,
    pub device_of_context: FxHashMap<u32, Option<i32>>,
}

impl Syncs {
    pub(super) fn add(&mut self, record: SyncRecord) {
        if let (words::EVENT_RECORD, Some(event)) = (record.kind, record.event) {
            self.events.insert((record.context, event, record.correlation), record);
        }
        self.waiting.push((record, None));
    }

    pub(super) fn settle(
        &mut self,
        now: RankTime,
        is_last: bool,
        launches: &Launches,
        steps: &StepLog,
        output: &mut Output,
    ) {
        let mut waiting = std::mem::take(&mut self.waiting);
        waiting.retain_mut(|(record, since)| {
            // A call that is not on the list, such as a query that found its event done, waited for nothing.
            let call = launches.get(record.correlation);
            let needs_event = record.event.is_some() && record.kind != words::EVENT_RECORD;
            let awaited = needs_event.then(|| self.awaited(record)).flatten();
            let device = self.device_of_context.get(&record.context).copied().flatten();
            let is_complete = call.is_some() && needs_event == awaited.is_some() && device.is_some();
            if !is_complete && !is_last && now - *since.get_or_insert(now) < PATIENCE {
                return true;
            }
            if let Some(call) = call.filter(|call| call.stretch.step().is_some()) {
                let start_ns = record.time.map_or(call.time, |(start, _)| start);
                output.tables.syncs.push(Synchronization {
                    step: steps.at(start_ns).0.step(),
                    start_ns,
                    duration_ns: Some(record.time.map_or(Nanos(0), |(start, end)| end.max(start) - start)),
                    kind: record.kind,
                    correlation: Some(record.correlation),
                    device,
                    stream: record.stream,
                    awaited_stream: awaited.and_then(|(_, stream)| stream),
                    awaited_correlation: awaited.map(|(correlation, _)| correlation),
                });
            }
            false
        });
        self.waiting = waiting;
        if self.events.len() > 2 * REMEMBERED_EVENTS {
            let mut ids: Vec<_> = self.events.keys().map(|key| key.2).collect();
            let oldest_kept = *ids.select_nth_unstable(self.events.len() - REMEMBERED_EVENTS).1;
            self.events.retain(|key, _| key.2 >= oldest_kept);
        }
    }

    /// The event's last record before the wait. From CUPTI 12.8 the ids of the uses confirm it.
    fn awaited(&self, wait: &SyncRecord) -> Option<(i64, Option<i64>)> {
        let key = |correlation| Some((wait.context, wait.event?, correlation));
        let (&(.., correlation), &SyncRecord { stream, event_use, .. }) =
            self.events.range(key(i64::MIN)?..key(wait.correlation)?).next_back()?;
        (event_use == wait.event_use).then_some((correlation, stream))
    }
}
