//! The host's calls into CUDA or HIP.

use std::ops::Range;

use marey_format::internal::{RankTime, Table, Tables, words};

use crate::marks::extent;
use crate::partition_near;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// Waits for a stream or a device.
    Synchronize,
    /// Waits for an event, which may lie far back.
    AwaitEvent,
    /// Makes a stream wait.
    OrderStreams,
    Copy,
    /// Frees memory, which waits for the whole device.
    Free,
    Other,
}

pub(super) struct ApiCall {
    pub time: Range<RankTime>,
    pub correlation: i64,
    pub thread: Option<i64>,
    pub purpose: Purpose,
}

/// In the order of their correlation ids, which is that in which they were made.
pub(super) struct ApiCalls {
    pub all: Vec<ApiCall>,
    /// Synchronising calls that have no id, each with one just past those of the calls before it.
    pub unnumbered: Vec<ApiCall>,
    /// The times in which PyTorch was starting a communication, in order.
    pub communicating: Vec<Range<RankTime>>,
}

impl ApiCalls {
    pub(super) fn of(tables: &Tables) -> Self {
        let (spans, count) = (&tables.spans, tables.names.count());
        let (mut purposes, mut communicates) = (vec![None; count], vec![None; count]);
        let (mut all, mut unnumbered, mut communicating) = (Vec::new(), Vec::new(), Vec::new());
        for row in 0..spans.len() {
            let (name, time) = (spans.name.get(row), || extent(spans.start_ns.get(row), spans.duration_ns.get(row)));
            if spans.kind.get(row) == words::API {
                let Some(time) = time() else { continue };
                let purpose = *purposes[name.index()].get_or_insert_with(|| purpose(&tables.names[name]));
                let call = |correlation| ApiCall { time, correlation, thread: spans.thread.get(row), purpose };
                match spans.correlation.get(row) {
                    Some(correlation) => all.push(call(correlation)),
                    None => unnumbered.extend((purpose == Purpose::Synchronize).then(|| call(0))),
                }
            } else if *communicates[name.index()].get_or_insert_with(|| starts_communication(&tables.names[name])) {
                communicating.extend(time());
            }
        }
        // A driver's call inside the runtime's has its id.
        all.sort_by_key(|call| (call.correlation, call.time.start));
        all.dedup_by_key(|call| call.correlation);
        for call in &mut unnumbered {
            let earlier = &all[..all.partition_point(|other| other.time.start <= call.time.start)];
            call.correlation = earlier.last().map_or(i64::MIN, |last| last.correlation.saturating_add(1));
        }
        communicating.sort_by_key(|time| time.start);
        communicating.dedup_by(|inner, outer| inner.end <= outer.end);
        Self { all, unnumbered, communicating }
    }

    pub(super) fn by_correlation(&self, id: i64) -> Option<&ApiCall> {
        // Ids rise about evenly, so the search starts where this one should be. From the ends it misses the cache.
        let (first, last) = (self.all.first()?.correlation as f64, self.all.last()?.correlation as f64);
        let guess = ((id as f64 - first) / (last - first + 1.0) * self.all.len() as f64) as usize;
        self.all
            .get(partition_near(&self.all, guess, |call| call.correlation < id))
            .filter(|call| call.correlation == id)
    }

    pub(super) fn is_communicating(&self, time: RankTime) -> bool {
        let earlier = &self.communicating[..self.communicating.partition_point(|call| call.start <= time)];
        earlier.last().is_some_and(|call| time < call.end)
    }
}

fn starts_communication(name: &str) -> bool {
    name.starts_with("c10d::") || name.starts_with("nccl:")
}

fn purpose(name: &str) -> Purpose {
    match name {
        _ if name.contains("EventSynchronize") => Purpose::AwaitEvent,
        _ if name.contains("Synchronize") => Purpose::Synchronize,
        _ if name.contains("StreamWaitEvent") => Purpose::OrderStreams,
        _ if name.contains("Memcpy") => Purpose::Copy,
        _ if name.contains("Free") && !name.contains("Async") => Purpose::Free,
        _ => Purpose::Other,
    }
}
