//! Steps, and which of them a moment fell in.

use std::collections::VecDeque;

use marey_format::internal::{Nanos, Progress, RankTime, Step, Table, words};
use rustc_hash::FxHashMap;

use crate::assemble::output::Output;
use crate::events::host::{Detail, Mark};

/// CUPTI reports work seconds late, and a step can be a fraction of a millisecond.
const REMEMBERED_STEPS: usize = 65_536;

/// A thread's time on a CPU so far, and its time waiting for one.
#[derive(Clone, Copy)]
pub(crate) struct Counters {
    pub cpu: Nanos,
    pub run_queue: Option<Nanos>,
}

/// The time from one mark to the next, which is a step unless its detail is off.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stretch {
    pub start: RankTime,
    number: i64,
    pub detail: Detail,
}

impl Stretch {
    /// `None` outside the steps that are recorded.
    pub(crate) fn step(&self) -> Option<i64> {
        (self.detail != Detail::Off).then_some(self.number)
    }
}

#[derive(Default)]
pub(crate) struct StepLog {
    stretches: VecDeque<Stretch>,
    latest_counters: FxHashMap<i64, Counters>,
    /// The thread that made the latest mark, and its counters then.
    counters_at_start: Option<(i64, Counters)>,
}

impl StepLog {
    #[inline]
    pub(crate) fn current(&self) -> Option<i64> {
        self.stretches.back()?.step()
    }

    pub(crate) fn current_detail(&self) -> Detail {
        self.stretches.back().map_or(Detail::Off, |stretch| stretch.detail)
    }

    pub(crate) fn number(&self) -> i64 {
        self.stretches.back().map_or(0, |stretch| stretch.number)
    }

    pub(crate) fn progress(&self) -> Progress {
        const RECENT_STEPS: usize = 9;
        // The first stretch holds the job's set-up.
        let latest = self.stretches.iter().skip(1).rev();
        let lengths = latest.clone().zip(latest.skip(1)).map(|(later, earlier)| later.start - earlier.start);
        let mut lengths: Vec<_> = lengths.take(RECENT_STEPS).collect();
        lengths.sort_unstable();
        Progress { step: self.number(), step_ns: lengths.get(lengths.len().saturating_sub(1) / 2).copied() }
    }

    /// The stretch that holds `time`.
    #[inline]
    pub(crate) fn at(&self, time: RankTime) -> Stretch {
        self.with_end_at(time).0
    }

    /// The stretch that holds `time`, and when it ended, if it has.
    #[inline]
    pub(crate) fn with_end_at(&self, time: RankTime) -> (Stretch, Option<RankTime>) {
        let next = self.stretches.partition_point(|stretch| stretch.start <= time);
        let stretch = next.checked_sub(1).map(|index| self.stretches[index]).unwrap_or_default();
        (stretch, self.stretches.get(next).map(|next| next.start))
    }

    pub(crate) fn note_counters(&mut self, thread: i64, counters: Counters) {
        self.latest_counters.insert(thread, counters);
    }

    pub(crate) fn forget_thread(&mut self, thread: i64) {
        self.latest_counters.remove(&thread);
    }

    pub(crate) fn mark(&mut self, thread: i64, time: RankTime, mark: Mark, summary: Step, output: &mut Output) {
        let now = self.latest_counters.get(&thread).copied();
        let before = self.counters_at_start.filter(|(marker, _)| *marker == thread).map(|(_, counters)| counters);
        if let Some(ended) = self.stretches.back().filter(|ended| mark.ends_step && ended.detail != Detail::Off) {
            let counters = before.zip(now);
            output.tables.steps.push(Step {
                step: Some(ended.number),
                start_ns: ended.start,
                duration_ns: Some(time - ended.start),
                detail: Some(if ended.detail == Detail::Full { words::FULL } else { words::LIGHT }),
                thread: Some(thread),
                cpu_ns: counters.map(|(before, now)| now.cpu - before.cpu),
                run_queue_ns: counters.and_then(|(before, now)| Some(now.run_queue? - before.run_queue?)),
                memory_allocated_bytes: mark.memory.map(|(allocated, _)| allocated),
                memory_peak_bytes: mark.memory.map(|(_, peak)| peak),
                ..summary
            });
        }
        self.counters_at_start = now.map(|counters| (thread, counters));
        if self.stretches.len() == REMEMBERED_STEPS {
            self.stretches.pop_front();
        }
        self.stretches.push_back(Stretch { start: time, number: mark.next_step, detail: mark.next_detail });
    }
}
