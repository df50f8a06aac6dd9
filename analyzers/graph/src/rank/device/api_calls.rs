//! The host's calls into CUDA or HIP.

use std::ops::Range;

use marey_format::internal::{RankTime, Table, Tables, words};

use crate::base::{Hint, PerName};
use crate::rank::extent::extent;

pub(super) struct ApiCalls {
    /// The calls that have a correlation id, in the order of the ids, which is that in which they were made.
    pub numbered: Vec<ApiCall>,
    /// Synchronising calls that have no id. Each is given one just past those of the calls before it.
    pub unnumbered: Vec<ApiCall>,
    /// The times in which PyTorch was starting a collective, in order.
    starting_collectives: Vec<Range<RankTime>>,
    numbered_hint: Hint,
}

pub(super) struct ApiCall {
    pub time: Range<RankTime>,
    pub correlation: i64,
    pub thread: Option<i64>,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// The call waits for a stream or a device.
    Synchronize,
    /// The call waits for an event, which may lie far back.
    AwaitEvent,
    /// The call makes one stream wait for another.
    OrderStreams,
    Copy,
    /// The call frees memory, which waits for the whole device.
    Free,
    Other,
}

impl ApiCalls {
    pub(super) fn read(tables: &Tables) -> Self {
        let spans = &tables.spans;
        let time_of = |row: usize| extent(spans.start_ns.get(row), spans.duration_ns.get(row));
        let mut purposes = PerName::new(&tables.names);
        let mut starters = PerName::new(&tables.names);
        let mut calls = Self {
            numbered: Vec::with_capacity(spans.kind.iter().filter(|&kind| kind == words::API).count()),
            unnumbered: Vec::new(),
            starting_collectives: Vec::new(),
            numbered_hint: Hint::new(),
        };
        for row in 0..spans.len() {
            let name = spans.name.get(row);
            if spans.kind.get(row) != words::API {
                if starters.get_or_compute(name, starts_collective) {
                    calls.starting_collectives.extend(time_of(row));
                }
                continue;
            }
            let Some(time) = time_of(row) else { continue };
            let purpose = purposes.get_or_compute(name, purpose_of);
            let call = ApiCall { time, correlation: 0, thread: spans.thread.get(row), purpose };
            match spans.correlation.get(row) {
                Some(correlation) => calls.numbered.push(ApiCall { correlation, ..call }),
                None if purpose == Purpose::Synchronize => calls.unnumbered.push(call),
                None => {}
            }
        }
        calls.put_in_order();
        calls
    }

    fn put_in_order(&mut self) {
        self.numbered.sort_by_key(|call| (call.correlation, call.time.start));
        // A driver's call inside the runtime's has the same id.
        self.numbered.dedup_by_key(|call| call.correlation);
        for call in &mut self.unnumbered {
            let earlier = self.numbered.partition_point(|other| other.time.start <= call.time.start);
            let previous = self.numbered[..earlier].last();
            call.correlation = previous.map_or(i64::MIN, |previous| previous.correlation.saturating_add(1));
        }
        self.starting_collectives.sort_by_key(|time| time.start);
        self.starting_collectives.dedup_by(|inner, outer| inner.end <= outer.end);
    }

    pub(super) fn by_correlation(&self, id: i64) -> Option<&ApiCall> {
        let position = self.numbered_hint.partition_point(&self.numbered, |call| call.correlation < id);
        self.numbered.get(position).filter(|call| call.correlation == id)
    }

    pub(super) fn is_starting_collective(&self, time: RankTime) -> bool {
        let begun = self.starting_collectives.partition_point(|span| span.start <= time);
        self.starting_collectives[..begun].last().is_some_and(|span| time < span.end)
    }
}

fn starts_collective(name: &str) -> bool {
    name.starts_with("c10d::") || name.starts_with("nccl:")
}

fn purpose_of(name: &str) -> Purpose {
    if name.contains("EventSynchronize") {
        Purpose::AwaitEvent
    } else if name.contains("Synchronize") {
        Purpose::Synchronize
    } else if name.contains("StreamWaitEvent") {
        Purpose::OrderStreams
    } else if name.contains("Memcpy") {
        Purpose::Copy
    } else if name.contains("Free") && !name.contains("Async") {
        Purpose::Free
    } else {
        Purpose::Other
    }
}
