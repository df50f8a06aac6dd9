//! Tells waiting for a communication from stalling. Neither is recorded.
//!
//! Two readings of the scheduler's counters say how long the thread slept between them, but not when. Sleep that can
//! end with one of the process's communications is a wait for it, and the rest is a stall. In doubt it is a wait, which
//! accuses nobody.

use std::cmp::Reverse;
use std::ops::Range;

use marey_format::internal::{Nanos, RankTime, Table, Tables};

use crate::calls::{Call, Pattern};
use crate::marks::{Marks, extent};
use crate::timeline::{Activity, Timeline};

/// Less than this is the error of the readings.
const SHORTEST_WAIT: Nanos = Nanos(10_000);
const SHORTEST_STALL: Nanos = Nanos(200_000);

/// Gloo wakes the waiting thread before it stamps the end, and that thread may then hold the CPU for a time slice.
const LATE_STAMP: Nanos = Nanos::from_millis(10);

/// The time between two readings.
#[derive(Debug)]
pub(crate) struct Interval {
    pub time: Range<RankTime>,
    /// Sleep that is not yet explained.
    asleep: Nanos,
    queued: Nanos,
    /// The share of `queued` in the time that was neither a wait nor a stall.
    pub queue_share: f64,
    /// The part of `queued` that the process's own communication threads cannot have caused.
    pub foreign_queue: Nanos,
}

#[derive(Debug)]
pub(crate) struct Scheduling {
    pub intervals: Vec<Interval>,
    pub has_run_queue: bool,
}

impl Scheduling {
    /// Finds the waits of `calls`, and paints them and the stalls on the timeline.
    pub(crate) fn infer(tables: &Tables, marks: &Marks, timeline: &mut Timeline, calls: &mut [Call]) -> Self {
        let mut scheduling = Self::read(tables, marks);
        let readings = scheduling.intervals.iter().flat_map(|interval| [interval.time.start, interval.time.end]);
        let launches = calls.iter().filter(|call| !call.background).map(|call| call.launch);
        let edges = marks.steps.iter().flat_map(|step| [step.time.start, step.time.end]);
        timeline.cut(readings.chain(launches).chain(edges).collect());

        scheduling.excuse(&timeline.handed_over);
        scheduling.find_waits(marks, timeline, calls);
        timeline.paint(&calls.iter().filter_map(|call| call.wait.clone()).collect::<Vec<_>>(), Activity::Wait);
        scheduling.place_the_rest(marks, timeline, calls);
        scheduling.share_run_queue(timeline, calls);
        scheduling
    }

    fn read(tables: &Tables, marks: &Marks) -> Self {
        let on_thread = tables.thread_times.rows().filter(|row| Some(row.thread) == marks.thread);
        let mut readings: Vec<_> = on_thread.filter(|row| extent(row.start_ns, Some(Nanos(0))).is_some()).collect();
        readings.sort_by_key(|row| row.start_ns);
        readings.dedup_by_key(|row| row.start_ns);
        // A thread that loses its CPU in the middle of a reading reports that queue time one reading late. Going
        // backwards, what does not fit in an interval is handed to the one before.
        let mut late = Nanos(0);
        let intervals = readings.iter().zip(readings.iter().skip(1)).rev().map(|(from, to)| {
            let length = to.start_ns - from.start_ns;
            let awake = (to.cpu_ns - from.cpu_ns).clamp(Nanos(0), length);
            let reported =
                to.run_queue_ns.zip(from.run_queue_ns).map_or(Nanos(0), |(to, from)| to - from).max(Nanos(0));
            let queued = (reported + late).min(length - awake);
            late = (reported + late - queued).min(reported);
            let (time, asleep) = (from.start_ns..to.start_ns, length - awake - queued);
            Interval { time, asleep, queued, queue_share: 0.0, foreign_queue: Nanos(0) }
        });
        let mut intervals: Vec<_> = intervals.collect();
        intervals.reverse();
        Self { intervals, has_run_queue: readings.iter().all(|row| row.run_queue_ns.is_some()) }
    }

    /// The thread sleeps while autograd's runs the backward pass.
    fn excuse(&mut self, times: &[Range<RankTime>]) {
        for Interval { time, asleep, .. } in &mut self.intervals {
            let later = &times[times.partition_point(|other| other.end <= time.start)..];
            let shared = later.iter().take_while(|other| other.start < time.end);
            let excused: Nanos = shared.map(|other| other.end.min(time.end) - other.start.max(time.start)).sum();
            *asleep = (*asleep - excused).max(Nanos(0));
        }
    }

    pub(crate) fn interval_at(&self, time: RankTime) -> Option<usize> {
        let index = self.intervals.partition_point(|interval| interval.time.end <= time);
        self.intervals.get(index).filter(|interval| interval.time.start <= time).map(|_| index)
    }

    fn find_waits(&mut self, marks: &Marks, timeline: &Timeline, calls: &mut [Call]) {
        let mut ends: Vec<_> = calls.iter().enumerate().map(|(index, call)| (call.run.end, index)).collect();
        ends.sort_unstable();
        // Where several calls could explain one sleep, the likeliest is the latest launched, and never a send.
        let mut order: Vec<_> = (0..calls.len()).collect();
        order.sort_by_key(|&index| (calls[index].background, calls[index].pattern == Pattern::Send, Reverse(index)));
        for index in order {
            let call = &mut calls[index];
            let (end, last_moment) = (call.run.end, call.run.end - Nanos(1));
            let piece = timeline.at(last_moment);
            let previous_end = ends[..ends.partition_point(|&other| other < (end, index))].last();
            let room = end - previous_end.map_or(piece.start, |&(other, _)| other.max(piece.start)).max(call.launch);
            if room <= Nanos(0) || marks.step_at(last_moment).is_none() {
                continue;
            }
            let loader_communicates =
                piece.activity == Activity::Loading && timeline.at(call.launch).activity == Activity::Loading;
            let mut length = Nanos(0);
            if piece.activity.is_open() || loader_communicates {
                let interval = self.interval_at(last_moment).map(|index| &mut self.intervals[index]);
                length = interval.as_ref().map_or(room, |interval| interval.asleep.min(room));
                match interval {
                    _ if length < SHORTEST_WAIT => length = Nanos(0),
                    Some(interval) => interval.asleep = interval.asleep - length,
                    None => {}
                }
            }
            // A message's span ends inside `wait()`, so the thread needed it then even if it did not sleep.
            if call.pattern.is_message() && !call.background {
                length = length.max(Nanos(1));
            }
            call.wait = (length > Nanos(0)).then(|| end - length..end);
        }
    }

    /// Puts the remaining sleep in the longest pieces that can hold it.
    fn place_the_rest(&self, marks: &Marks, timeline: &mut Timeline, calls: &mut [Call]) {
        let collectives = calls.iter().enumerate().filter(|(_, call)| !call.pattern.is_message());
        let mut ends: Vec<_> = collectives.map(|(index, call)| (call.run.end, index)).collect();
        ends.sort_unstable();
        let (mut stalls, mut late_waits, mut given_up) = (Vec::new(), Vec::new(), Vec::new());
        for interval in self.intervals.iter().filter(|interval| interval.asleep >= SHORTEST_STALL) {
            let open = timeline.within(interval.time.clone()).filter(|(_, piece)| piece.activity.is_open());
            let mut rooms: Vec<_> = open.map(|(time, _)| time).collect();
            rooms.sort_by_key(|room| Reverse(room.end - room.start));
            let mut asleep = interval.asleep;
            for room in rooms {
                let length = asleep.min(room.end - room.start);
                if length < SHORTEST_STALL {
                    break;
                }
                asleep = asleep - length;
                let later = &ends[ends.partition_point(|&(end, _)| end <= room.end)..];
                let mut soon = later.iter().take_while(|&&(end, _)| end <= room.end + LATE_STAMP).take(16);
                let awaited = soon.find(|&&(_, index)| {
                    let call = &calls[index];
                    let shorter = call.wait.as_ref().is_none_or(|wait| wait.end - wait.start < length);
                    let running = call.launch <= room.start && call.run.start < room.end && call.end() > room.end;
                    shorter && running && marks.step_at(room.start).is_some()
                });
                match awaited {
                    Some(&(_, index)) => {
                        given_up.extend(calls[index].wait.replace(room.end - length..room.end));
                        late_waits.push(room.end - length..room.end);
                    }
                    None => stalls.push(room.start..room.start + length),
                }
            }
        }
        timeline.paint(&late_waits, Activity::Wait);
        // A call has one wait, and time in which the thread waits for nothing must count as its own.
        timeline.paint(&given_up, Activity::Untraced);
        timeline.paint(&stalls, Activity::Stall);
    }

    fn share_run_queue(&mut self, timeline: &Timeline, calls: &[Call]) {
        let mut in_flight = Vec::<Range<RankTime>>::new();
        for call in calls.iter().filter(|call| !call.pattern.is_message()) {
            match in_flight.last_mut() {
                Some(last) if call.launch <= last.end => last.end = last.end.max(call.run.end),
                _ => in_flight.push(call.launch..call.run.end),
            }
        }
        for interval in self.intervals.iter_mut().filter(|interval| interval.queued > Nanos(0)) {
            let (mut awake, mut shared) = (Nanos(0), Nanos(0));
            for (time, piece) in timeline.within(interval.time.clone()) {
                if !matches!(piece.activity, Activity::Wait | Activity::Stall) {
                    awake += time.end - time.start;
                    let flights = &in_flight[in_flight.partition_point(|flight| flight.end <= time.start)..];
                    for flight in flights.iter().take_while(|flight| flight.start < time.end) {
                        shared += flight.end.min(time.end) - flight.start.max(time.start);
                    }
                }
            }
            interval.queue_share = (interval.queued.0 as f64 / awake.0.max(1) as f64).min(1.0);
            interval.foreign_queue = (interval.queued - shared).max(Nanos(0));
        }
    }
}
