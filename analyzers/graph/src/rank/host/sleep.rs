//! Tells waiting for a collective from stalling. Neither is recorded.
//!
//! Two readings of the scheduler's counters say how long the thread slept between them, but not when. Sleep that can
//! end with one of the process's collectives is a wait for it, and the rest is a stall. In doubt it is a wait, which
//! accuses nobody.

use std::cmp::Reverse;
use std::ops::Range;

use marey_format::internal::{Nanos, RankTime};

use super::scheduler::Scheduling;
use super::timeline::{Activity, Timeline};
use crate::base::{Intervals, length};
use crate::rank::calls::{CollectiveCall, Pattern};
use crate::rank::marks::Marks;

/// Less than this is the error of the readings.
const SHORTEST_WAIT: Nanos = Nanos(10_000);
const SHORTEST_STALL: Nanos = Nanos(200_000);
/// Gloo wakes the waiting thread before it stamps the end, and that thread may then hold the CPU for a time slice.
const LATE_STAMP: Nanos = Nanos::from_millis(10);

/// Sets the waits of the calls on the host, and shows those and the stalls on the timeline.
pub(crate) fn explain_sleep(
    scheduling: &mut Scheduling,
    timeline: &mut Timeline,
    calls: &mut [CollectiveCall],
    marks: &Marks,
    handed_over: &Intervals,
) {
    // The thread was awake at each of these moments, so no sleep crosses one.
    let readings = scheduling.periods.iter().flat_map(|period| [period.time.start, period.time.end]);
    let launches = calls.iter().filter(|call| !call.is_background).map(|call| call.launch);
    let step_edges = marks.steps.iter().flat_map(|step| [step.time.start, step.time.end]);
    timeline.cut_at(readings.chain(launches).chain(step_edges).collect());

    // The main thread sleeps while autograd's runs the backward pass.
    for period in &mut scheduling.periods {
        period.asleep = (period.asleep - handed_over.length_in(&period.time)).max(Nanos(0));
    }
    find_waits(scheduling, timeline, calls, marks);
    let waits: Vec<_> = calls.iter().filter_map(|call| call.wait.clone()).collect();
    timeline.set_activity(&waits, Activity::Wait);
    place_remaining_sleep(scheduling, timeline, calls, marks);
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct CallEnd {
    time: RankTime,
    /// The call's position among those on the host.
    call: usize,
}

fn ends_in_order(calls: &[CollectiveCall]) -> Vec<CallEnd> {
    let ends = calls.iter().enumerate().map(|(position, call)| CallEnd { time: call.run.end, call: position });
    let mut ends: Vec<_> = ends.collect();
    ends.sort_unstable();
    ends
}

/// Gives each call the sleep that can have ended with it.
fn find_waits(scheduling: &mut Scheduling, timeline: &Timeline, calls: &mut [CollectiveCall], marks: &Marks) {
    let ends = ends_in_order(calls);
    // Where several calls could explain one sleep, the likeliest is the latest launched, and never a send.
    let mut likeliest_first: Vec<_> = (0..calls.len()).collect();
    likeliest_first.sort_by_key(|&position| {
        let call = &calls[position];
        (call.is_background, call.pattern == Pattern::Send, Reverse(position))
    });
    for position in likeliest_first {
        let call = &mut calls[position];
        let end = call.run.end;
        let last_moment = end - Nanos(1);
        let piece = timeline.piece_at(last_moment);
        let mut earliest_sleep = piece.start.max(call.launch);
        let earlier_ends = ends.partition_point(|&other| other < CallEnd { time: end, call: position });
        if let Some(previous) = ends[..earlier_ends].last() {
            earliest_sleep = earliest_sleep.max(previous.time);
        }
        if end <= earliest_sleep || marks.step_at(last_moment).is_none() {
            continue;
        }
        let is_called_by_loader =
            piece.activity == Activity::DataLoading && timeline.piece_at(call.launch).activity == Activity::DataLoading;
        let mut slept = Nanos(0);
        if piece.activity.may_hide_sleep() || is_called_by_loader {
            slept = take_sleep(scheduling, last_moment, end - earliest_sleep);
        }
        // A message's span ends inside `wait()`, so the thread needed it then even if it did not sleep.
        if call.pattern.is_message() && !call.is_background {
            slept = slept.max(Nanos(1));
        }
        if slept > Nanos(0) {
            call.wait = Some(end - slept..end);
        }
    }
}

/// Takes up to `most` of the unexplained sleep around a moment. Where there are no counters, all of `most` is sleep.
fn take_sleep(scheduling: &mut Scheduling, moment: RankTime, most: Nanos) -> Nanos {
    let period = scheduling.position_at(moment).map(|position| &mut scheduling.periods[position]);
    let slept = period.as_ref().map_or(most, |period| period.asleep.min(most));
    if slept < SHORTEST_WAIT {
        return Nanos(0);
    }
    if let Some(period) = period {
        period.asleep = period.asleep - slept;
    }
    slept
}

/// Puts the remaining sleep in the longest pieces that can hold it, as a stall or as a wait whose end was stamped late.
fn place_remaining_sleep(
    scheduling: &Scheduling,
    timeline: &mut Timeline,
    calls: &mut [CollectiveCall],
    marks: &Marks,
) {
    let mut ends = ends_in_order(calls);
    ends.retain(|end| !calls[end.call].pattern.is_message());
    let mut stalls = Vec::new();
    let mut late_waits = Vec::new();
    let mut replaced_waits = Vec::new();
    for period in scheduling.periods.iter().filter(|period| period.asleep >= SHORTEST_STALL) {
        let pieces = timeline.within(period.time.clone()).filter(|(_, piece)| piece.activity.may_hide_sleep());
        let mut rooms: Vec<_> = pieces.map(|(time, _)| time).collect();
        rooms.sort_by_key(|room| Reverse(length(room)));
        let mut asleep = period.asleep;
        for room in rooms {
            let slept = asleep.min(length(&room));
            if slept < SHORTEST_STALL {
                break;
            }
            asleep = asleep - slept;
            match call_stamped_late(calls, &ends, &room, slept) {
                Some(call) if marks.step_at(room.start).is_some() => {
                    let wait = room.end - slept..room.end;
                    replaced_waits.extend(calls[call].wait.replace(wait.clone()));
                    late_waits.push(wait);
                }
                _ => stalls.push(room.start..room.start + slept),
            }
        }
    }
    timeline.set_activity(&late_waits, Activity::Wait);
    // A call has one wait, and time in which the thread waits for nothing must count as its own.
    timeline.set_activity(&replaced_waits, Activity::Untraced);
    timeline.set_activity(&stalls, Activity::Stall);
}

/// The position of a call that ran throughout `room`, ended soon after it, and has no wait as long as `slept` yet.
fn call_stamped_late(
    calls: &[CollectiveCall],
    ends: &[CallEnd],
    room: &Range<RankTime>,
    slept: Nanos,
) -> Option<usize> {
    let later = &ends[ends.partition_point(|end| end.time <= room.end)..];
    for end in later.iter().take_while(|end| end.time <= room.end + LATE_STAMP).take(16) {
        let call = &calls[end.call];
        let was_running = call.launch <= room.start && call.run.start < room.end && call.end() > room.end;
        if was_running && call.wait.as_ref().is_none_or(|wait| length(wait) < slept) {
            return Some(end.call);
        }
    }
    None
}
