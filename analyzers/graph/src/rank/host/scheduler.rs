//! The scheduler's counters for the main thread: how long it slept, and how long it queued for a CPU.

use std::ops::Range;

use marey_format::internal::{Nanos, RankTime, Table, Tables};

use super::timeline::{Activity, Timeline};
use crate::base::{Intervals, ratio};
use crate::rank::calls::CollectiveCall;
use crate::rank::extent::instant;

#[derive(Debug)]
pub(crate) struct Scheduling {
    /// In order, with no gaps. Empty if the counters were not read.
    pub periods: Vec<Period>,
    /// Some kernels of the operating system do not count the time in the run queue.
    pub has_run_queue: bool,
}

/// The time between two readings of the counters.
#[derive(Debug)]
pub(crate) struct Period {
    pub time: Range<RankTime>,
    /// Sleep that is not yet explained.
    pub(super) asleep: Nanos,
    queued: Nanos,
    /// The share of the run queue in the time that was neither a wait nor a stall.
    pub queue_share: f64,
    /// The time in the run queue that the process's own communication threads cannot have caused.
    pub foreign_queue: Nanos,
}

impl Scheduling {
    pub(crate) fn read(tables: &Tables, main_thread: Option<i64>) -> Self {
        let on_thread = tables.thread_times.rows().filter(|row| Some(row.thread) == main_thread);
        let mut readings: Vec<_> = on_thread.filter(|row| instant(row.start_ns).is_some()).collect();
        readings.sort_by_key(|row| row.start_ns);
        readings.dedup_by_key(|row| row.start_ns);

        // A thread that loses its CPU in the middle of a reading reports that queue time one reading late. Going
        // backwards, what does not fit in a period is handed to the one before.
        let mut reported_late = Nanos(0);
        let mut periods = Vec::with_capacity(readings.len());
        for pair in readings.windows(2).rev() {
            let (from, to) = (&pair[0], &pair[1]);
            let length = to.start_ns - from.start_ns;
            let off_cpu = length - (to.cpu_ns - from.cpu_ns).clamp(Nanos(0), length);
            let reported = match (from.run_queue_ns, to.run_queue_ns) {
                (Some(before), Some(after)) => (after - before).max(Nanos(0)),
                _ => Nanos(0),
            };
            let queued = (reported + reported_late).min(off_cpu);
            reported_late = (reported + reported_late - queued).min(reported);
            let time = from.start_ns..to.start_ns;
            periods.push(Period { time, asleep: off_cpu - queued, queued, queue_share: 0.0, foreign_queue: Nanos(0) });
        }
        periods.reverse();
        Self { periods, has_run_queue: readings.iter().all(|row| row.run_queue_ns.is_some()) }
    }

    /// The position of the period that holds this moment.
    pub(super) fn position_at(&self, time: RankTime) -> Option<usize> {
        let position = self.periods.partition_point(|period| period.time.end <= time);
        (self.periods.get(position)?.time.start <= time).then_some(position)
    }

    pub(crate) fn queue_share_at(&self, time: RankTime) -> f64 {
        self.position_at(time).map_or(0.0, |position| self.periods[position].queue_share)
    }

    /// Spreads each period's time in the run queue over its pieces. The timeline must show its waits and stalls.
    pub(crate) fn share_out_run_queue(&mut self, timeline: &Timeline, calls: &[CollectiveCall]) {
        let mut in_flight = Intervals::default();
        for call in calls.iter().filter(|call| !call.pattern.is_message()) {
            in_flight.push(call.launch..call.run.end);
        }
        for period in self.periods.iter_mut().filter(|period| period.queued > Nanos(0)) {
            let mut awake = Nanos(0);
            let mut beside_collectives = Nanos(0);
            for (time, piece) in timeline.within(period.time.clone()) {
                if !matches!(piece.activity, Activity::Wait | Activity::Stall) {
                    awake += time.end - time.start;
                    beside_collectives += in_flight.length_in(&time);
                }
            }
            period.queue_share = ratio(period.queued, awake).min(1.0);
            period.foreign_queue = (period.queued - beside_collectives).max(Nanos(0));
        }
    }
}
