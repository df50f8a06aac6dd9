//! When the host waited for a device: in a call that synchronises, by polling, or because the queue of launches was
//! full.

use std::ops::Range;

use marey_format::internal::{Nanos, RankTime, Synchronization, Table, Tables, is_polled_by_host, words};
use rustc_hash::{FxHashMap, FxHashSet};
use typed_index_collections::TiVec;

use super::api_calls::{ApiCall, ApiCalls, Purpose};
use super::kernels::{KernelKind, SortedKernels, StreamIndex};
use crate::base::{Hint, KernelIndex};
use crate::rank::marks::{MarkedStep, Marks};

/// CUDA's queue holds about a thousand launches.
const FULL_QUEUE: i64 = 512;
/// Merged kernels are counted less exactly, and nothing else shows that the host was held.
const SURELY_FULL_QUEUE: i64 = 768;
/// A call that returns sooner than this was not held.
const QUICK_CALL: Nanos = Nanos(10_000);
/// A polling host goes on within this of the end of its kernel, which writes its answer a little before that.
const POLL_ERROR: Nanos = Nanos(200_000);

#[derive(Clone, Debug)]
pub(crate) struct HostWait {
    /// Never empty. If the kernel had ended before it, the call found nothing to wait for this time.
    pub time: Range<RankTime>,
    pub kernel: KernelIndex,
    /// The job asked to wait, rather than ran out of queue.
    pub is_asked_for: bool,
}

/// The waits, with those that are known already, disjoint and in order.
pub(super) fn find_host_waits(
    sorted: &SortedKernels,
    calls: &ApiCalls,
    training_threads: &FxHashSet<i64>,
    tables: &Tables,
    marks: &Marks,
    mut waits: Vec<HostWait>,
) -> Vec<HostWait> {
    let queue = LaunchQueue::new(sorted);
    let finder = WaitFinder::new(sorted, &queue, tables);
    for call in calls.numbered.iter().chain(&calls.unnumbered) {
        if call.thread.is_none_or(|thread| training_threads.contains(&thread)) {
            waits.extend(finder.wait_in(call));
        }
    }
    add_waits_in_light_steps(sorted, &queue, tables, marks, &mut waits);
    add_polls(sorted, calls, tables, &mut waits);
    waits.sort_by_key(|wait| wait.time.end);

    let mut previous_end = RankTime(i64::MIN);
    waits.retain_mut(|HostWait { time, .. }| {
        let Some(step) = marks.step_at(time.end - Nanos(1)) else { return false };
        // The threads count as one, which was not waiting while any of them launched a kernel.
        if let Some(launch) = queue.last_launch_before(time.end) {
            time.start = time.start.max(launch.time);
        }
        time.start = time.start.max(marks.steps[step].time.start).max(previous_end);
        previous_end = time.end;
        !time.is_empty()
    });
    waits
}

/// A `light` step that counted its kernels records no launches. Where its queue is full, the host only keeps pace with
/// the device.
fn add_waits_in_light_steps(
    sorted: &SortedKernels,
    queue: &LaunchQueue,
    tables: &Tables,
    marks: &Marks,
    waits: &mut Vec<HostWait>,
) {
    let has_counts = |step: &MarkedStep| !step.has_operators && !step.is_between_events();
    if !marks.steps.iter().any(has_counts) {
        return;
    }
    let pauses = tables.spans.rows().filter(|row| matches!(row.kind, words::DATA_LOADING | words::GC | words::API));
    let mut pause_ends: Vec<_> = pauses.filter_map(|row| Some(row.start_ns + row.duration_ns?)).collect();
    pause_ends.sort();

    let launches = queue.launches.iter().map(|launch| launch.time);
    let step_ends = marks.steps.iter().map(|step| step.time.end);
    for end in launches.chain(step_ends) {
        let is_light = marks.step_at(end - Nanos(1)).is_some_and(|step| has_counts(&marks.steps[step]));
        if !is_light || queue.depth_at(end) < SURELY_FULL_QUEUE {
            continue;
        }
        let Some(kernel) = sorted.ended_by(end).next() else { continue };
        let ended_pauses = &pause_ends[..pause_ends.partition_point(|&pause_end| pause_end <= end)];
        let start = ended_pauses.last().copied().unwrap_or(RankTime(i64::MIN));
        waits.push(HostWait { time: start..end, kernel, is_asked_for: false });
    }
}

/// A host that polls for a kernel makes no call from its launch until just about its end.
fn add_polls(sorted: &SortedKernels, calls: &ApiCalls, tables: &Tables, waits: &mut Vec<HostWait>) {
    for (index, kernel) in sorted.kernels.iter_enumerated() {
        if kernel.kind != KernelKind::Communication || !is_polled_by_host(&tables.names[kernel.name]) {
            continue;
        }
        let Some(launch) = kernel.launch else { continue };
        let earlier_calls = calls.numbered.partition_point(|call| Some(call.correlation) <= kernel.correlation);
        let Some(next_call) = calls.numbered.get(earlier_calls) else { continue };
        if (next_call.time.start - kernel.time.end).0.abs() <= POLL_ERROR.0 {
            waits.push(HostWait { time: launch..kernel.time.end, kernel: index, is_asked_for: false });
        }
    }
}

/// Finds the kernel that an API call waited for.
struct WaitFinder<'a> {
    sorted: &'a SortedKernels,
    queue: &'a LaunchQueue<'a>,
    /// By a call's correlation id, what the trace says that it waited for.
    recorded: FxHashMap<i64, AwaitedStream>,
    /// By a call's correlation id, the copy that it made.
    copies: FxHashMap<i64, KernelIndex>,
}

struct AwaitedStream {
    stream: StreamIndex,
    /// The call waits for the kernels whose correlation ids are below this.
    until: i64,
}

impl<'a> WaitFinder<'a> {
    fn new(sorted: &'a SortedKernels, queue: &'a LaunchQueue, tables: &Tables) -> Self {
        let recorded = tables.syncs.rows().filter_map(|row| Some((row.correlation?, awaited_stream(sorted, &row)?)));
        let mut copies = FxHashMap::default();
        for (index, kernel) in sorted.kernels.iter_enumerated() {
            if let (KernelKind::Memory, Some(correlation)) = (kernel.kind, kernel.correlation) {
                copies.insert(correlation, index);
            }
        }
        Self { sorted, queue, recorded: recorded.collect(), copies }
    }

    fn wait_in(&self, call: &ApiCall) -> Option<HostWait> {
        let time = &call.time;
        let synchronises = matches!(call.purpose, Purpose::Synchronize | Purpose::AwaitEvent);
        if !synchronises && time.end - time.start < QUICK_CALL {
            return None;
        }
        let asked_for = match (call.purpose, self.recorded.get(&call.correlation)) {
            (_, Some(awaited)) if synchronises => self.sorted.last_on(awaited.stream, awaited.until, time.end),
            (Purpose::Synchronize, _) => self.last_to_end_before(call),
            (Purpose::AwaitEvent | Purpose::Free, _) => self.last_to_end_during(call),
            (Purpose::Copy, _) => self.copy_finished_in(call),
            (Purpose::OrderStreams | Purpose::Other, _) => None,
        };
        let kernel = match asked_for {
            Some(kernel) => kernel,
            None if self.queue.depth_at(time.start) >= FULL_QUEUE => self.last_to_end_during(call)?,
            None => return None,
        };
        // What is left of the call after the kernel has ended is the host's own time.
        let kernel_end = self.end_of(kernel);
        let time = if kernel_end > time.start { time.start..kernel_end } else { time.end - Nanos(1)..time.end };
        Some(HostWait { time, kernel, is_asked_for: asked_for.is_some() })
    }

    /// Of the kernels that were launched before the call, the last to end before it returned.
    fn last_to_end_before(&self, call: &ApiCall) -> Option<KernelIndex> {
        let mut latest = self.sorted.ended_by(call.time.end).take(64);
        latest.find(|&kernel| self.sorted.kernels[kernel].correlation < Some(call.correlation))
    }

    fn last_to_end_during(&self, call: &ApiCall) -> Option<KernelIndex> {
        self.last_to_end_before(call).filter(|&kernel| self.end_of(kernel) > call.time.start)
    }

    fn copy_finished_in(&self, call: &ApiCall) -> Option<KernelIndex> {
        self.copies.get(&call.correlation).copied().filter(|&copy| self.end_of(copy) <= call.time.end)
    }

    fn end_of(&self, kernel: KernelIndex) -> RankTime {
        self.sorted.kernels[kernel].time.end
    }
}

fn awaited_stream(sorted: &SortedKernels, row: &Synchronization) -> Option<AwaitedStream> {
    let (id, until) = match row.kind {
        words::STREAM_SYNC => (row.stream, row.correlation?),
        words::EVENT_SYNC => (row.awaited_stream, row.awaited_correlation?),
        _ => return None,
    };
    Some(AwaitedStream { stream: sorted.stream_with_id(id, row.device)?, until })
}

/// How many launches were waiting for the device at any time.
struct LaunchQueue<'a> {
    sorted: &'a SortedKernels,
    /// Those of the training threads, in order.
    launches: Vec<QueuedLaunch>,
    /// At position `n`, the places in the queue that the first `n` kernels to end had taken.
    freed_places: Vec<i64>,
    launch_hint: Hint,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct QueuedLaunch {
    time: RankTime,
    /// The places in the queue that this launch and all before it took.
    taken_places: i64,
}

impl<'a> LaunchQueue<'a> {
    fn new(sorted: &'a SortedKernels) -> Self {
        let places = places_in_queue(sorted);
        let mut launches = Vec::new();
        for (kernel, &taken_places) in sorted.kernels.iter().zip(&places) {
            if let (Some(time), false) = (kernel.launch, kernel.is_background) {
                launches.push(QueuedLaunch { time, taken_places });
            }
        }
        launches.sort();
        let mut taken = 0;
        for launch in &mut launches {
            taken += launch.taken_places;
            launch.taken_places = taken;
        }
        let mut freed = 0;
        let mut freed_places = vec![0];
        for &(_, kernel) in &sorted.by_end {
            freed += places[kernel];
            freed_places.push(freed);
        }
        Self { sorted, launches, freed_places, launch_hint: Hint::new() }
    }

    fn last_launch_before(&self, time: RankTime) -> Option<&QueuedLaunch> {
        self.launches[..self.launch_hint.partition_point(&self.launches, |launch| launch.time < time)].last()
    }

    fn depth_at(&self, time: RankTime) -> i64 {
        let taken = self.last_launch_before(time).map_or(0, |launch| launch.taken_places);
        taken - self.freed_places[self.sorted.ended_by(time).len()]
    }
}

/// A CUDA graph's kernels take one place in the queue together, and are the only kernels that share a launch.
fn places_in_queue(sorted: &SortedKernels) -> TiVec<KernelIndex, i64> {
    let mut places = TiVec::with_capacity(sorted.kernels.len());
    let mut previous_correlation = None;
    for kernel in &sorted.kernels {
        let mut shares_launch = false;
        if kernel.kind != KernelKind::Merged {
            shares_launch = previous_correlation == kernel.correlation;
            previous_correlation = kernel.correlation;
        }
        places.push(if kernel.launch.is_none() || shares_launch { 0 } else { i64::from(kernel.count) });
    }
    places
}
