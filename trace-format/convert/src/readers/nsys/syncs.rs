//! Waits, and the records of the CUDA events that they wait for.

use std::collections::BTreeMap;

use marey_format::internal::{Synchronization, words};
use rustc_hash::FxHashMap;

use super::context::{Export, times};
use super::database::Database;
use crate::stage::CaptureId;
use crate::stage::UNTIMED;

/// Where an event was recorded, by the correlation id of the call, which alone has the host's time.
pub(super) type Events = FxHashMap<(CaptureId, i64), Place>;

#[derive(Clone, Copy)]
pub(super) struct Place {
    pub device: Option<i32>,
    pub stream: Option<i64>,
}

pub(super) fn read(database: &Database, export: &mut Export) -> Events {
    const COMMON: &[&str] = &["globalPid", "deviceId", "streamId", "correlationId", "eventId", "eventSyncId"];
    let (mut events, mut records) = (Events::default(), BTreeMap::new());
    database.scan("CUPTI_ACTIVITY_KIND_CUDA_EVENT", COMMON, |row| {
        let Some((capture, correlation)) = export.processes.owner(row).zip(row.id("correlationId")) else { return };
        events.insert((capture, correlation), Place { device: row.small("deviceId"), stream: row.id("streamId") });
        records.extend(row.id("eventId").map(|event| ((capture, event, correlation), row.id("eventSyncId"))));
    });
    database.scan("CUPTI_ACTIVITY_KIND_SYNCHRONIZATION", &[COMMON, &["start", "end", "syncType"]].concat(), |row| {
        let Some(capture) = export.processes.owner(row) else { return };
        let Some((start_ns, duration_ns)) = times(row) else { return export.stage.capture(capture).count(UNTIMED, 1) };
        let kind = match row.integer("syncType") {
            Some(1) => words::EVENT_SYNC,
            Some(2) => words::STREAM_WAIT,
            Some(3) => words::STREAM_SYNC,
            Some(4) => words::DEVICE_SYNC,
            _ => words::UNKNOWN,
        };
        let correlation = row.id("correlationId");
        // An event is recorded again and again. Newer exports number the records, which shows if one was missed.
        let awaited = row.id("eventId").zip(correlation).and_then(|(event, correlation)| {
            let (&(.., record), number) =
                records.range((capture, event, i64::MIN)..=(capture, event, correlation)).next_back()?;
            number.zip(row.id("eventSyncId")).is_none_or(|(recorded, awaited)| recorded == awaited).then_some(record)
        });
        let awaited = awaited.filter(|_| matches!(kind, words::EVENT_SYNC | words::STREAM_WAIT));
        let row = Synchronization {
            step: None,
            start_ns,
            duration_ns,
            kind,
            correlation,
            device: row.small("deviceId"),
            stream: row.id("streamId"),
            awaited_stream: awaited.and_then(|record| events.get(&(capture, record))?.stream),
            awaited_correlation: awaited,
        };
        export.stage.sync(capture, row);
    });
    events
}
