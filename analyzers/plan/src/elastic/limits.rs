//! The most samples that a rank can take in one pass.

use marey_graph::RankNumber;

use super::request::{ElasticRequest, Event};
use crate::base::{Bytes, Error, Notes, refuse};
use crate::measure::{Memory, Worker};
use crate::model::{History, USABLE_SHARE, activations};

/// What the user says that one pass may take.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Limits {
    memory: Option<Bytes>,
    samples: Option<i64>,
}

impl Limits {
    pub(super) fn for_rank(request: &ElasticRequest, rank: RankNumber) -> Self {
        let for_this_rank = |values: &[i64]| match *values {
            [for_all] => Some(for_all),
            _ => values.get(rank.0 as usize).copied(),
        };
        Self {
            memory: for_this_rank(&request.memory_bytes).map(Bytes::from),
            samples: for_this_rank(&request.max_batch_sizes),
        }
    }

    /// With what an event says of the rank that joins.
    pub(super) fn with(self, event: &Event) -> Self {
        Self {
            memory: event.memory_bytes.map(|memory| Bytes::from(memory.0.round() as i64)).or(self.memory),
            samples: event.max_batch_size.or(self.samples),
        }
    }

    /// For a device like this worker's, which is expected to get about `even_share` samples.
    pub(super) fn pass_limit(
        self,
        worker: &Worker,
        history: &History,
        even_share: f64,
        notes: &mut Notes,
    ) -> Result<i64, Error> {
        let by_count = self.samples.unwrap_or(i64::MAX);
        if let Some(memory) = worker.memory
            && let Some(capacity) = self.memory.or(worker.device_memory())
        {
            return Ok(samples_that_fit(worker, memory, capacity, history, even_share).min(by_count));
        }
        if let Some(capacity) = self.memory {
            refuse!(
                "the trace has no memory readings to hold against {}; give --max-batch-size instead, or `max_batch_size` \
                 for a rank that joins",
                capacity.in_words()
            );
        }
        if self.samples.is_none() {
            notes.assume("any batch fits in memory, since the trace has no readings; --max-batch-size sets limits");
        }
        Ok(by_count)
    }
}

fn samples_that_fit(worker: &Worker, memory: Memory, capacity: Bytes, history: &History, even_share: f64) -> i64 {
    let must_shrink = memory.peak > capacity;
    let near = if must_shrink { worker.pass_size() / 2.0 } else { even_share.max(worker.pass_size()) };
    let line = activations(history, worker, near).without_negative_base();
    let room = capacity * USABLE_SHARE - memory.resting - line.base;
    let by_line = room / line.per_sample.max(Bytes(1e-9));
    // What the worker was seen to hold, it can hold.
    let seen = if must_shrink { 0.0 } else { worker.pass_size() };
    by_line.max(seen) as i64
}
