//! Which work waited for which, between streams.
//!
//! A wait that was recorded is taken as it is. Most profiles have only the call, which names no stream, and a `light`
//! step or a CUDA graph has not even that. An inferred wait never contradicts the recorded times.

use marey_format::internal::{Nanos, Table, Tables, words};
use rustc_hash::{FxHashMap, FxHashSet};

use super::api::{ApiCalls, Purpose};
use super::{DeviceWork, WorkKind};

/// A graph may spread its kernels over hundreds. Waits for the lesser ones are found from the gaps alone.
const MOST_STREAMS: usize = 16;
/// The time from a launch to its kernel varies by this much, and between two queued kernels by this much.
const LAUNCH_JITTER: Nanos = Nanos(20_000);
const QUEUE_JITTER: Nanos = Nanos(2_000);

pub(super) fn find(device: &DeviceWork, calls: &ApiCalls, tables: &Tables) -> Vec<(usize, usize)> {
    if device.streams.len() < 2 {
        return Vec::new();
    }
    let (mut waits, explained) = recorded(device, tables);
    waits.extend(from_calls(device, calls, &explained));
    waits.sort_unstable();
    waits.dedup();
    let more = from_gaps(device, &waits);
    waits.extend(more);
    waits.sort_unstable();
    waits
}

/// Whether a wait that held nothing up may have left no sign. Only kernels that the host launched one by one show
/// the calls that order them, so this is true of `light` steps, CUDA graphs and traces with no host.
pub(crate) fn may_be_missing(device: &DeviceWork) -> bool {
    if device.streams.len() < 2 {
        return false;
    }
    let mut stream_of_launch = FxHashMap::default();
    device.works.iter().any(|work| match work.order {
        _ if work.kind == WorkKind::Merged => true,
        Some(launch) => *stream_of_launch.entry(launch).or_insert(work.stream) != work.stream,
        None => work.kind == WorkKind::Compute,
    })
}

/// Also returns the calls that these come from.
fn recorded(device: &DeviceWork, tables: &Tables) -> (Vec<(usize, usize)>, FxHashSet<i64>) {
    let (mut waits, mut explained) = (Vec::new(), FxHashSet::default());
    for row in tables.syncs.rows().filter(|row| row.kind == words::STREAM_WAIT) {
        let (Some(call), Some(record)) = (row.correlation, row.awaited_correlation) else { continue };
        explained.insert(call);
        let wait = || {
            let works = &device.streams[device.stream_with_id(row.stream, row.device)?].works;
            let next = *works.get(works.partition_point(|&index| device.works[index].order < Some(call)))?;
            let awaited = device.stream_with_id(row.awaited_stream, row.device)?;
            Some((next, device.last_on(awaited, record, device.works[next].time.start)?))
        };
        waits.extend(wait());
    }
    (waits, explained)
}

/// A communication always follows the work launched just before it. After any other call that orders streams, the
/// next work follows what the other streams had finished.
fn from_calls(device: &DeviceWork, calls: &ApiCalls, explained: &FxHashSet<i64>) -> Vec<(usize, usize)> {
    let works = &device.works;
    let mut launched: Vec<_> = (0..works.len()).filter_map(|index| Some((works[index].order?, index))).collect();
    launched.sort();
    let mut busiest: Vec<_> = (0..device.streams.len()).collect();
    busiest.sort_by_key(|&stream| std::cmp::Reverse(device.streams[stream].works.len()));
    busiest.truncate(MOST_STREAMS);

    let (mut waits, mut last_computing) = (Vec::new(), None);
    for &(order, index) in &launched {
        let work = &works[index];
        match work.kind {
            WorkKind::Communication => {
                let other = last_computing.filter(|&stream| stream != work.stream);
                waits.extend(other.and_then(|stream| Some((index, device.last_on(stream, order, work.time.start)?))));
            }
            _ if !work.is_background => last_computing = Some(work.stream),
            _ => {}
        }
    }
    // NCCL's own calls around its launch hold up nothing of the job's.
    let ordering = calls.all.iter().filter(|call| call.purpose == Purpose::OrderStreams);
    for call in
        ordering.filter(|call| !explained.contains(&call.correlation) && !calls.is_communicating(call.time.start))
    {
        let Some(&(_, next)) = launched.get(launched.partition_point(|&(order, _)| order < call.correlation)) else {
            continue;
        };
        let work = &works[next];
        let others = busiest.iter().filter(|&&stream| stream != work.stream && work.kind != WorkKind::Communication);
        waits.extend(
            others.filter_map(|&stream| Some((next, device.last_on(stream, call.correlation, work.time.start)?))),
        );
    }
    waits
}

/// Work that started late, and just as some other work ended, waited for that.
fn from_gaps(device: &DeviceWork, known: &[(usize, usize)]) -> Vec<(usize, usize)> {
    let (works, mut waits) = (&device.works, Vec::new());
    let (mut free, mut known) = (vec![None; device.streams.len()], known.iter().peekable());
    for (index, work) in works.iter().enumerate() {
        let mut ready = free[work.stream].replace(work.time.end);
        while let Some(&(_, awaited)) = known.next_if(|&&(waiting, _)| waiting == index) {
            ready = ready.max(Some(works[awaited].time.end));
        }
        let jitter = if work.launch > ready { LAUNCH_JITTER } else { QUEUE_JITTER };
        let late = ready.max(work.launch).map(|ready| work.time.start - ready);
        if late.is_some_and(|late| late <= jitter) {
            continue;
        }
        let was_launched_before = |&other: &usize| works[other].order <= work.order || work.order.is_none();
        let explains = |&other: &usize| {
            let left = work.time.start - works[other].time.end;
            late.is_none_or(|late| left + left + jitter < late)
        };
        let cause = device.ended_by(work.time.start).take(8).find(was_launched_before).filter(explains);
        waits.extend(cause.map(|cause| (index, cause)));
    }
    waits
}
