//! Gives the runs of kernels that a `light` step merged a plausible inside, and launches.
//!
//! A run says when it began and ended, and for how much of that its stream was busy. Its kernels were launched between
//! the host's calls that were recorded before and after it. Such runs come from older recordings and from Nsight
//! Systems; those that events timed are left to `between_events`.

use std::ops::Range;

use marey_format::internal::{Nanos, RankTime};

use super::api_calls::{ApiCalls, Purpose};
use super::between_events::{HostLandmarks, is_between_events};
use super::kernels::{Kernel, KernelKind};
use crate::rank::marks::Marks;

/// A stream loses up to this much between two kernels even when its queue is full.
const NATURAL_GAP: Nanos = Nanos(3_000);
/// A kernel that starts within this of another's end waited for that, and not for its launch.
const PROMPT: Nanos = Nanos(30_000);
const KERNELS_PER_PIECE: i32 = 128;
const MOST_PIECES: i32 = 64;

/// Replaces each merged run by pieces that have launches.
pub(super) fn unfold_merged(
    kernels: Vec<Kernel>,
    calls: &ApiCalls,
    between_events: Option<&HostLandmarks>,
    marks: &Marks,
) -> Vec<Kernel> {
    if kernels.iter().all(|kernel| kernel.kind != KernelKind::Merged) {
        return kernels;
    }
    let landmarks = Landmarks::find(&kernels, calls);
    let mut unfolded = Vec::with_capacity(kernels.len());
    for kernel in kernels {
        match (kernel.step, between_events) {
            (_, Some(host)) if kernel.kind == KernelKind::Merged && is_between_events(&kernel, marks) => {
                unfolded.extend(host.cut(&kernel));
            }
            (Some(step), _) if kernel.kind == KernelKind::Merged => {
                landmarks.unfold(&kernel, &marks.steps[step].time, &mut unfolded);
            }
            _ => unfolded.push(kernel),
        }
    }
    unfolded
}

/// What even a `light` step records around its runs.
struct Landmarks {
    /// The host's synchronising calls and launches of collectives, in the order of their ids.
    calls: Vec<RecordedCall>,
    /// The end of every kernel, in order.
    kernel_ends: Vec<RankTime>,
    /// In order.
    collective_ends: Vec<CollectiveEnd>,
}

struct RecordedCall {
    correlation: i64,
    time: Range<RankTime>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct CollectiveEnd {
    time: RankTime,
    correlation: Option<i64>,
}

impl Landmarks {
    fn find(kernels: &[Kernel], api_calls: &ApiCalls) -> Self {
        let mut calls = Vec::new();
        for call in &api_calls.numbered {
            if matches!(call.purpose, Purpose::Synchronize | Purpose::AwaitEvent) {
                calls.push(RecordedCall { correlation: call.correlation, time: call.time.clone() });
            }
        }
        let mut collective_ends = Vec::new();
        for kernel in kernels.iter().filter(|kernel| kernel.kind == KernelKind::Communication) {
            collective_ends.push(CollectiveEnd { time: kernel.time.end, correlation: kernel.correlation });
            if let (Some(correlation), Some(launch)) = (kernel.correlation, kernel.launch) {
                calls.push(RecordedCall { correlation, time: launch..launch });
            }
        }
        let mut kernel_ends: Vec<_> = kernels.iter().map(|kernel| kernel.time.end).collect();
        calls.sort_by_key(|call| call.correlation);
        collective_ends.sort();
        kernel_ends.sort();
        Self { calls, kernel_ends, collective_ends }
    }

    fn unfold(&self, run: &Kernel, step: &Range<RankTime>, unfolded: &mut Vec<Kernel>) {
        let Range { start, end } = run.time;
        let next_call = self.calls.partition_point(|call| Some(call.correlation) < run.correlation);
        let earliest_launch = self.calls[..next_call].last().map_or(step.start, |call| call.time.end.max(step.start));
        let latest_launch = self.calls.get(next_call).map_or(step.end, |call| call.time.start.min(step.end)) - Nanos(1);
        let possible_launch = |time: RankTime| time.min(latest_launch).max(earliest_launch);
        let first_launch = match run.launch {
            Some(launch) => launch,
            None if self.follows_a_kernel_promptly(start) => earliest_launch,
            None => possible_launch(start),
        };
        let idle = end - start - run.busy;
        if idle <= Nanos(NATURAL_GAP.0 * i64::from(run.count)) + PROMPT {
            push_pieces(run, start..end, run.busy, first_launch, unfolded);
            return;
        }
        // The stream stood still until the last launch, or until a collective ended, and then ran to the end.
        let resumed = self.last_awaited_collective(run).map_or(latest_launch, |awaited| awaited.max(latest_launch));
        let tail = (end - resumed).min(run.busy - Nanos(1)).max(Nanos(1));
        let head = (run.busy - tail).max(Nanos(1));
        push_pieces(run, start..start + head, head, first_launch, unfolded);
        push_pieces(run, end - tail..end, tail, possible_launch(end - tail).max(first_launch), unfolded);
    }

    fn follows_a_kernel_promptly(&self, start: RankTime) -> bool {
        let ended = self.kernel_ends.partition_point(|&end| end <= start);
        self.kernel_ends[..ended].last().is_some_and(|&end| start - end <= PROMPT)
    }

    /// When the last collective ended that was launched before the run, and ended before it.
    fn last_awaited_collective(&self, run: &Kernel) -> Option<RankTime> {
        let ended = self.collective_ends.partition_point(|end| end.time < run.time.end);
        let mut latest = self.collective_ends[..ended].iter().rev().take(8);
        latest.find(|end| end.correlation < run.correlation).map(|end| end.time)
    }
}

/// Cuts `time` into pieces that are short enough to tell how far the device had got at any moment.
fn push_pieces(run: &Kernel, time: Range<RankTime>, busy: Nanos, launch: RankTime, unfolded: &mut Vec<Kernel>) {
    let launches = match run.launch {
        // A CUDA graph is one launch, however many kernels it has.
        Some(_) => 1,
        None => (f64::from(run.count) * busy.0 as f64 / run.busy.0.max(1) as f64).round() as i32,
    };
    let pieces = (launches / KERNELS_PER_PIECE).clamp(1, MOST_PIECES);
    let start_of = |piece: i32| time.start + Nanos((time.end - time.start).0 / i64::from(pieces) * i64::from(piece));
    for piece in 0..pieces {
        let end = if piece + 1 == pieces { time.end } else { start_of(piece + 1) };
        unfolded.push(Kernel {
            time: start_of(piece)..end,
            busy: Nanos(busy.0 / i64::from(pieces)),
            count: launches / pieces,
            launch: Some(launch),
            ..run.clone()
        });
    }
}
