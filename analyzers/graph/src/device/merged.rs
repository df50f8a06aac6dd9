//! Gives the runs of kernels that a `light` step merged a plausible inside, and launches.
//!
//! A run says when it began and ended, and for how much of that its stream was busy. Its kernels were launched between
//! the host's calls that were recorded before and after it.

use std::ops::Range;

use marey_format::internal::{Nanos, RankTime};

use super::api::{ApiCalls, Purpose};
use super::{Work, WorkKind};
use crate::marks::Marks;

/// Idle time of up to this much a kernel is what a stream loses between them even when its queue is full.
const NATURAL_GAP: i64 = 3_000;
/// Work that starts within this of other work's end waited for that, and not for its launch.
const PROMPT: Nanos = Nanos(30_000);
const KERNELS_PER_PIECE: i32 = 128;
const MOST_PIECES: i32 = 64;

pub(super) fn unfold(works: Vec<Work>, calls: &ApiCalls, marks: &Marks) -> Vec<Work> {
    if works.iter().all(|work| work.kind != WorkKind::Merged) {
        return works;
    }
    let communications = || works.iter().filter(|work| work.kind == WorkKind::Communication);
    let waits = calls.all.iter().filter(|call| matches!(call.purpose, Purpose::Synchronize | Purpose::AwaitEvent));
    let launches = communications().filter_map(|work| Some((work.order?, work.launch?..work.launch?)));
    let mut anchors: Vec<_> = waits.map(|call| (call.correlation, call.time.clone())).chain(launches).collect();
    anchors.sort_by_key(|&(order, _)| order);
    let mut all_ends: Vec<_> = works.iter().map(|work| work.time.end).collect();
    all_ends.sort();
    let mut communication_ends: Vec<_> = communications().map(|work| (work.time.end, work.order)).collect();
    communication_ends.sort();

    let mut unfolded = Vec::with_capacity(works.len());
    for work in &works {
        let (WorkKind::Merged, Some(step)) = (work.kind, work.step) else {
            unfolded.push(work.clone());
            continue;
        };
        let (Range { start, end }, step) = (work.time.clone(), &marks.steps[step].time);
        let next = anchors.partition_point(|&(order, _)| Some(order) < work.order);
        let earliest = anchors[..next].last().map_or(step.start, |(_, call)| call.end.max(step.start));
        let latest = anchors.get(next).map_or(step.end, |(_, call)| call.start.min(step.end)) - Nanos(1);
        let between = |time: RankTime| time.min(latest).max(earliest);

        let previous_end = all_ends[..all_ends.partition_point(|&other| other <= start)].last();
        let was_queued = previous_end.is_some_and(|&previous| start - previous <= PROMPT);
        let first_launch = work.launch.unwrap_or(between(if was_queued { earliest } else { start }));
        if end - start - work.busy <= Nanos(NATURAL_GAP * i64::from(work.kernels)) + PROMPT {
            unfolded.extend(pieces(work, start..end, work.busy, first_launch));
            continue;
        }
        // The stream stood still until the last launch, or until a communication ended, and then ran to the end.
        let inside = &communication_ends[..communication_ends.partition_point(|&(other, _)| other < end)];
        let awaited = inside.iter().rev().take(8).find(|(_, order)| *order < work.order).map(|&(other, _)| other);
        let resumed = awaited.map_or(latest, |awaited| awaited.max(latest));
        let tail = (end - resumed).min(work.busy - Nanos(1)).max(Nanos(1));
        let head = (work.busy - tail).max(Nanos(1));
        unfolded.extend(pieces(work, start..start + head, head, first_launch));
        unfolded.extend(pieces(work, end - tail..end, tail, between(end - tail).max(first_launch)));
    }
    unfolded
}

/// Short enough to tell how far the device had got at any time.
fn pieces(run: &Work, time: Range<RankTime>, busy: Nanos, launch: RankTime) -> impl Iterator<Item = Work> {
    let kernels = (f64::from(run.kernels) * busy.0 as f64 / run.busy.0.max(1) as f64).round() as i32;
    // A graph is one launch, however many kernels it has.
    let kernels = if run.launch.is_some() { 1 } else { kernels };
    let count = (kernels / KERNELS_PER_PIECE).clamp(1, MOST_PIECES);
    let edge = move |piece: i32| time.start + Nanos((time.end - time.start).0 / i64::from(count) * i64::from(piece));
    (0..count).map(move |piece| Work {
        time: edge(piece)..if piece + 1 == count { time.end } else { edge(piece + 1) },
        busy: Nanos(busy.0 / i64::from(count)),
        kernels: kernels / count,
        launch: Some(launch),
        ..run.clone()
    })
}
