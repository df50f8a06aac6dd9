//! When the host waited for a device: in a call that synchronises, by polling, or because the queue of launches was full.

use std::ops::Range;

use marey_format::internal::{Nanos, RankTime, Table, Tables, is_polled_by_host, words};
use rustc_hash::FxHashMap;

use super::api::{ApiCall, ApiCalls, Purpose};
use super::{DeviceWork, WorkKind};
use crate::marks::Marks;

/// CUDA's queue holds about a thousand launches.
const FULL_QUEUE: i64 = 512;
/// Merged kernels are counted less exactly, and nothing else shows that the host was held.
const SURELY_FULL_QUEUE: i64 = 768;
/// A call that returns sooner was not held.
const QUICK_CALL: Nanos = Nanos(10_000);
/// A polling host goes on within this of the end of its kernel, which writes its answer a little before that.
const POLL_ERROR: Nanos = Nanos(200_000);

#[derive(Clone, Debug)]
pub(crate) struct HostWait {
    /// Never empty. If the work had ended before it, the call found nothing to wait for this time.
    pub time: Range<RankTime>,
    pub work: usize,
    /// The job asked for it, rather than ran out of queue.
    pub is_asked_for: bool,
}

pub(super) fn find(device: &DeviceWork, calls: &ApiCalls, tables: &Tables, marks: &Marks) -> Vec<HostWait> {
    let finder = Finder::new(device, tables);
    let on_host = calls
        .all
        .iter()
        .chain(&calls.unnumbered)
        .filter(|call| call.thread.is_none_or(|thread| device.threads.contains(&thread)));
    let mut waits: Vec<_> = on_host.filter_map(|call| finder.wait_in(call)).collect();
    waits.extend(finder.unseen_waits(tables, marks));
    waits.extend(polls(device, calls, tables));
    waits.sort_by_key(|wait| wait.time.end);

    // The threads count as one, which was not waiting while any of them launched work.
    let mut previous_end = RankTime(i64::MIN);
    waits.retain_mut(|HostWait { time, .. }| {
        let Some(step) = marks.step_at(time.end - Nanos(1)) else { return false };
        let last_launch = finder.launches[..finder.launches.partition_point(|&(at, _)| at < time.end)].last();
        let start = last_launch.map_or(time.start, |&(at, _)| at.max(time.start));
        time.start = start.max(marks.steps[step].time.start).max(previous_end);
        previous_end = time.end;
        !time.is_empty()
    });
    waits
}

/// A host that polls for a kernel makes no call from its launch until just about its end.
fn polls(device: &DeviceWork, calls: &ApiCalls, tables: &Tables) -> Vec<HostWait> {
    let mut waits = Vec::new();
    for (index, work) in device.works.iter().enumerate() {
        if work.kind != WorkKind::Communication || !is_polled_by_host(&tables.names[work.name]) {
            continue;
        }
        let next_call = calls.all.get(calls.all.partition_point(|call| Some(call.correlation) <= work.order));
        let Some((launch, next_call)) = work.launch.zip(next_call) else { continue };
        if (next_call.time.start - work.time.end).0.abs() <= POLL_ERROR.0 {
            waits.push(HostWait { time: launch..work.time.end, work: index, is_asked_for: false });
        }
    }
    waits
}

struct Finder<'a> {
    device: &'a DeviceWork,
    /// By a call's correlation id: the stream that it waited for, and the call up to which.
    recorded: FxHashMap<i64, (usize, i64)>,
    copies: FxHashMap<i64, usize>,
    /// In order, each with the kernels launched up to then.
    launches: Vec<(RankTime, i64)>,
    /// Of those kernels, how many are in the first so many works to end.
    finished: Vec<i64>,
}

impl<'a> Finder<'a> {
    fn new(device: &'a DeviceWork, tables: &Tables) -> Self {
        let recorded = tables.syncs.rows().filter_map(|row| {
            let (stream, until) = match row.kind {
                words::STREAM_SYNC => (row.stream, row.correlation?),
                words::EVENT_SYNC => (row.awaited_stream, row.awaited_correlation?),
                _ => return None,
            };
            Some((row.correlation?, (device.stream_with_id(stream, row.device)?, until)))
        });
        let works = || device.works.iter().enumerate();
        let copies = works().filter(|(_, work)| work.kind == WorkKind::Memory);
        // A graph's kernels take one place in the queue together, and are the only ones that share a launch.
        let mut last_order = None;
        let places = works().map(|(_, work)| {
            let is_shared =
                work.kind != WorkKind::Merged && std::mem::replace(&mut last_order, work.order) == work.order;
            if work.launch.is_none() || is_shared { 0 } else { i64::from(work.kernels) }
        });
        let places: Vec<_> = places.collect();
        let foreground = works().filter(|(_, work)| !work.is_background);
        let mut launches: Vec<_> = foreground.filter_map(|(index, work)| Some((work.launch?, places[index]))).collect();
        launches.sort();
        let mut total = 0;
        for (_, count) in &mut launches {
            total += *count;
            *count = total;
        }
        let mut finished = vec![0];
        for &(_, index) in &device.ends {
            finished.push(finished[finished.len() - 1] + places[index]);
        }
        Self {
            device,
            recorded: recorded.collect(),
            copies: copies.filter_map(|(index, work)| Some((work.order?, index))).collect(),
            launches,
            finished,
        }
    }

    fn queued_at(&self, time: RankTime) -> i64 {
        let launched = self.launches[..self.launches.partition_point(|&(at, _)| at < time)].last();
        launched.map_or(0, |&(_, count)| count) - self.finished[self.device.ended_by(time).len()]
    }

    fn wait_in(&self, ApiCall { time, correlation, purpose, .. }: &ApiCall) -> Option<HostWait> {
        let (device, is_quick) = (self.device, time.end - time.start < QUICK_CALL);
        let end_of = |work: usize| device.works[work].time.end;
        let latest = || device.ended_by(time.end).take(64).find(|&work| device.works[work].order < Some(*correlation));
        let latest_inside = || latest().filter(|&work| end_of(work) > time.start);
        let recorded =
            || self.recorded.get(correlation).map(|&(stream, until)| device.last_on(stream, until, time.end));
        let asked_for = match purpose {
            Purpose::Synchronize => recorded().unwrap_or_else(latest),
            Purpose::AwaitEvent => recorded().unwrap_or_else(latest_inside),
            _ if is_quick => return None,
            Purpose::Copy => self.copies.get(correlation).copied().filter(|&copy| end_of(copy) <= time.end),
            Purpose::Free => latest_inside(),
            Purpose::OrderStreams | Purpose::Other => None,
        };
        let work = asked_for.or_else(|| (self.queued_at(time.start) >= FULL_QUEUE).then(latest_inside)?)?;
        // What is left of the call after the work has ended is the host's own time.
        let time = if end_of(work) > time.start { time.start..end_of(work) } else { time.end - Nanos(1)..time.end };
        Some(HostWait { time, work, is_asked_for: asked_for.is_some() })
    }

    /// A `light` step records no launches. Where its queue is full, the host only keeps pace with the device.
    fn unseen_waits(&self, tables: &Tables, marks: &Marks) -> Vec<HostWait> {
        if marks.steps.iter().all(|step| step.has_operators) {
            return Vec::new();
        }
        let pauses = tables.spans.rows().filter(|row| matches!(row.kind, words::DATA_LOADING | words::GC | words::API));
        let mut pause_ends: Vec<_> = pauses.filter_map(|row| Some(row.start_ns + row.duration_ns?)).collect();
        pause_ends.sort();
        let is_light =
            |&time: &RankTime| marks.step_at(time - Nanos(1)).is_some_and(|step| !marks.steps[step].has_operators);
        let moments = self.launches.iter().map(|&(at, _)| at).chain(marks.steps.iter().map(|step| step.time.end));
        let wait = |end: RankTime| {
            let start = pause_ends[..pause_ends.partition_point(|&at| at <= end)].last().copied();
            let work = self.device.ended_by(end).next()?;
            Some(HostWait { time: start.unwrap_or(RankTime(i64::MIN))..end, work, is_asked_for: false })
        };
        moments.filter(is_light).filter(|&time| self.queued_at(time) >= SURELY_FULL_QUEUE).filter_map(wait).collect()
    }
}
