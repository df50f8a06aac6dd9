//! Which kernel waited for which, between streams.
//!
//! A wait that was recorded is taken as it is. Most profiles have only the call, which names no stream, and a `light`
//! step or a CUDA graph has not even that. An inferred wait never contradicts the recorded times.

use std::cmp::Reverse;

use marey_format::internal::{Nanos, Synchronization, Table, Tables, words};
use rustc_hash::FxHashSet;
use typed_index_collections::{TiVec, ti_vec};

use super::api_calls::{ApiCalls, Purpose};
use super::between_events::is_between_events;
use super::kernels::{KernelKind, SortedKernels, StreamIndex};
use crate::base::KernelIndex;
use crate::rank::marks::Marks;

/// A CUDA graph may spread its kernels over hundreds of streams. Waits for the lesser ones are found from gaps alone.
const MOST_STREAMS: usize = 16;
/// The time from a launch to its kernel varies by this much.
const LAUNCH_JITTER: Nanos = Nanos(20_000);
/// The time between two queued kernels varies by this much.
const QUEUE_JITTER: Nanos = Nanos(2_000);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StreamWait {
    pub waiting: KernelIndex,
    pub awaited: KernelIndex,
}

/// The waits, in order.
pub(super) fn find_stream_waits(
    sorted: &SortedKernels,
    calls: &ApiCalls,
    tables: &Tables,
    marks: &Marks,
) -> Vec<StreamWait> {
    if sorted.streams.len() < 2 {
        return Vec::new();
    }
    let mut waits = Vec::new();
    let mut recorded_calls = FxHashSet::default();
    for row in tables.syncs.rows() {
        if row.kind == words::STREAM_WAIT && row.awaited_correlation.is_some() {
            recorded_calls.extend(row.correlation);
            waits.extend(recorded_wait(sorted, &row));
        }
    }
    let launches = launches_in_order(sorted);
    add_waits_of_collectives(sorted, &launches, &mut waits);
    add_waits_between_events(sorted, marks, &mut waits);
    add_waits_after_calls(sorted, &launches, calls, &recorded_calls, &mut waits);
    waits.sort_unstable();
    waits.dedup();
    waits.extend(waits_from_gaps(sorted, &waits));
    waits.sort_unstable();
    waits
}

fn recorded_wait(sorted: &SortedKernels, row: &Synchronization) -> Option<StreamWait> {
    let call = row.correlation?;
    let on_stream = &sorted.streams[sorted.stream_with_id(row.stream, row.device)?].kernels;
    let launched_before = on_stream.partition_point(|&kernel| sorted.kernels[kernel].correlation < Some(call));
    let waiting = *on_stream.get(launched_before)?;
    let awaited_stream = sorted.stream_with_id(row.awaited_stream, row.device)?;
    wait_for_stream(sorted, waiting, awaited_stream, row.awaited_correlation?)
}

/// A wait for what was launched on `stream` before the call `correlation`.
fn wait_for_stream(
    sorted: &SortedKernels,
    waiting: KernelIndex,
    stream: StreamIndex,
    correlation: i64,
) -> Option<StreamWait> {
    let awaited = sorted.last_on(stream, correlation, sorted.kernels[waiting].time.start)?;
    Some(StreamWait { waiting, awaited })
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Launch {
    correlation: i64,
    kernel: KernelIndex,
}

fn launches_in_order(sorted: &SortedKernels) -> Vec<Launch> {
    let mut launches = Vec::new();
    for (index, kernel) in sorted.kernels.iter_enumerated() {
        launches.extend(kernel.correlation.map(|correlation| Launch { correlation, kernel: index }));
    }
    launches.sort();
    launches
}

/// A collective always follows the kernel that was launched just before it.
fn add_waits_of_collectives(sorted: &SortedKernels, launches: &[Launch], waits: &mut Vec<StreamWait>) {
    let mut computing_stream = None;
    for launch in launches {
        let kernel = &sorted.kernels[launch.kernel];
        if kernel.kind == KernelKind::Communication {
            if let Some(stream) = computing_stream
                && stream != kernel.stream
            {
                waits.extend(wait_for_stream(sorted, launch.kernel, stream, launch.correlation));
            }
        } else if !kernel.is_background {
            computing_stream = Some(kernel.stream);
        }
    }
}

/// Events give no ids, but the main stream gets a point just inside the call of each collective on another stream. The
/// collective follows the run that ends there.
fn add_waits_between_events(sorted: &SortedKernels, marks: &Marks, waits: &mut Vec<StreamWait>) {
    let timed = || sorted.kernels.iter_enumerated().filter(|(_, kernel)| is_between_events(kernel, marks));
    let runs: Vec<_> = timed().filter(|(_, kernel)| kernel.kind == KernelKind::Merged).collect();
    let mut transfers: Vec<_> = timed().filter(|(_, kernel)| kernel.kind == KernelKind::Communication).collect();
    transfers.sort_by_key(|(_, kernel)| kernel.asked_at());
    for (waiting, transfer) in transfers {
        let launched_before = runs.partition_point(|(_, run)| run.asked_at() < transfer.asked_at());
        let point = runs.get(launched_before).map_or(transfer.asked_at(), |(_, run)| run.asked_at());
        let launched = runs.partition_point(|(_, run)| run.asked_at() <= point);
        let ended = runs[..launched].partition_point(|(_, run)| run.time.end <= transfer.time.start);
        if let Some(&(awaited, _)) = runs[..ended].last().filter(|(_, run)| run.stream != transfer.stream) {
            waits.push(StreamWait { waiting, awaited });
        }
    }
}

/// After a call that orders streams and does not say which, the next kernel follows what the others had finished.
fn add_waits_after_calls(
    sorted: &SortedKernels,
    launches: &[Launch],
    calls: &ApiCalls,
    recorded_calls: &FxHashSet<i64>,
    waits: &mut Vec<StreamWait>,
) {
    let mut busiest: Vec<_> = sorted.streams.keys().collect();
    busiest.sort_by_key(|&stream| Reverse(sorted.streams[stream].kernels.len()));
    busiest.truncate(MOST_STREAMS);

    for call in calls.numbered.iter().filter(|call| call.purpose == Purpose::OrderStreams) {
        // NCCL's own calls around its launch hold up nothing of the job's.
        if recorded_calls.contains(&call.correlation) || calls.is_starting_collective(call.time.start) {
            continue;
        }
        let launched_before = launches.partition_point(|launch| launch.correlation < call.correlation);
        let Some(next) = launches.get(launched_before) else { continue };
        let kernel = &sorted.kernels[next.kernel];
        if kernel.kind == KernelKind::Communication {
            continue;
        }
        for &stream in busiest.iter().filter(|&&stream| stream != kernel.stream) {
            waits.extend(wait_for_stream(sorted, next.kernel, stream, call.correlation));
        }
    }
}

/// A kernel that started late, and just as some other kernel ended, waited for that.
fn waits_from_gaps(sorted: &SortedKernels, known: &[StreamWait]) -> Vec<StreamWait> {
    let kernels = &sorted.kernels;
    let mut known = known.iter().peekable();
    let mut free_at: TiVec<StreamIndex, _> = ti_vec![None; sorted.streams.len()];
    let mut waits = Vec::new();
    for (waiting, kernel) in kernels.iter_enumerated() {
        let mut ready = free_at[kernel.stream].replace(kernel.time.end);
        while let Some(wait) = known.next_if(|wait| wait.waiting == waiting) {
            ready = ready.max(Some(kernels[wait.awaited].time.end));
        }
        let jitter = if kernel.launch > ready { LAUNCH_JITTER } else { QUEUE_JITTER };
        let lateness = ready.max(kernel.launch).map(|ready| kernel.time.start - ready);
        if lateness.is_some_and(|lateness| lateness <= jitter) {
            continue;
        }
        let was_launched_before =
            |&other: &KernelIndex| kernels[other].correlation <= kernel.correlation || kernel.correlation.is_none();
        let Some(awaited) = sorted.ended_by(kernel.time.start).take(8).find(was_launched_before) else { continue };
        let unexplained = kernel.time.start - kernels[awaited].time.end;
        if lateness.is_none_or(|lateness| unexplained + unexplained + jitter < lateness) {
            waits.push(StreamWait { waiting, awaited });
        }
    }
    waits
}
