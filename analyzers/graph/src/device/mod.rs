//! One recording's work on devices, and what each piece of it had to wait for.

mod api;
mod host_waits;
mod merged;
pub(crate) mod stream_waits;

use std::ops::Range;

use marey_format::internal::{Kernel, NameId, Nanos, RankTime, Table, Tables, is_communication_kernel, words};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::marks::{Marks, extent};
use api::{ApiCalls, Purpose};
pub(crate) use host_waits::HostWait;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WorkKind {
    Compute,
    Memory,
    /// Some of the kernels that a `light` step merged.
    Merged,
    Communication,
}

/// A kernel, a copy or a memset. Those of one stream do not overlap, and none is empty.
#[derive(Clone, Debug)]
pub(crate) struct Work {
    pub time: Range<RankTime>,
    /// As recorded, which tells it from the other kernels of its launch.
    pub recorded_start: RankTime,
    /// Without the gaps inside merged work.
    pub busy: Nanos,
    pub kind: WorkKind,
    /// Index into [`DeviceWork::streams`].
    pub stream: usize,
    pub name: NameId,
    /// The innermost around its launch, and the outermost that computes.
    pub operator: Option<NameId>,
    pub outermost_operator: Option<NameId>,
    pub module: Option<NameId>,
    /// Elements in its operator's inputs, else blocks in its grid or bytes copied, else 0.
    pub size: i64,
    pub kernels: i32,
    /// Index of the step that launched it.
    pub step: Option<usize>,
    /// Its correlation id, which rises with the order of the host's calls.
    pub order: Option<i64>,
    /// When the host had handed it over, if that was in a step.
    pub launch: Option<RankTime>,
    /// A thread that trains nothing launched it, so no step waits for it.
    pub is_background: bool,
}

impl Work {
    pub(crate) fn asked_at(&self) -> RankTime {
        self.launch.unwrap_or(self.time.start)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Stream {
    pub device: i32,
    pub id: Option<i64>,
    /// In order.
    pub works: Vec<usize>,
}

#[derive(Debug, Default)]
pub(crate) struct DeviceWork {
    /// In the order of their starts.
    pub works: Vec<Work>,
    pub streams: Vec<Stream>,
    /// Each work that waited for one on another stream, and that one, in order.
    pub stream_waits: Vec<(usize, usize)>,
    /// Disjoint and in order.
    pub host_waits: Vec<HostWait>,
    /// The threads that launch kernels, such as autograd's.
    pub threads: FxHashSet<i64>,
    /// How long work usually takes to start after its launch, and after the work before it, when only that holds it.
    pub launch_delay: Nanos,
    pub stream_delay: Nanos,
    /// The end of each work, in order.
    ends: Vec<(RankTime, usize)>,
}

impl DeviceWork {
    pub(crate) fn of(tables: &Tables, marks: &Marks) -> Self {
        let mut device = Self::default();
        let on_device = || tables.collectives.rows().filter(|row| row.device.is_some());
        if tables.kernels.is_empty() && on_device().next().is_none() {
            return device;
        }
        let calls = ApiCalls::of(tables);
        let mut carried: FxHashMap<_, _> = on_device().map(|row| ((row.stream, row.start_ns), row)).collect();
        let mut builder =
            Builder { tables, marks, streams: FxHashMap::default(), names: vec![None; tables.names.count()] };
        let mut launchers = Vec::new();
        for row in tables.kernels.rows() {
            let Some(mut work) = builder.work(&row, &mut device.streams) else { continue };
            let collective = (!carried.is_empty()).then(|| carried.remove(&(row.stream, row.start_ns))).flatten();
            if collective.is_some() {
                work.kind = WorkKind::Communication;
            }
            let (launch, thread) = match row.correlation.and_then(|id| calls.by_correlation(id)) {
                // A copy's call may wait for the copy.
                Some(call) if call.purpose == Purpose::Copy => (Some(call.time.start), call.thread),
                Some(call) => (Some(call.time.end), call.thread),
                None => collective.map_or((None, None), |row| (row.launch_ns, row.thread)),
            };
            device.threads.extend(thread.filter(|_| work.kind != WorkKind::Memory));
            launchers.push(thread);
            device.works.push(Work { launch, ..work });
        }
        // Some sources have collectives and no kernels.
        let mut bare: Vec<_> = carried.into_values().collect();
        bare.sort_by_key(|row| (row.start_ns, row.stream));
        for row in bare {
            let (step, start_ns, duration_ns, name) = (row.step, row.start_ns, row.duration_ns, row.op);
            let kernel = Kernel {
                step,
                start_ns,
                duration_ns,
                device: row.device,
                stream: row.stream,
                name,
                ..Kernel::default()
            };
            if let Some(work) = builder.work(&kernel, &mut device.streams) {
                device.works.push(Work { kind: WorkKind::Communication, launch: row.launch_ns, ..work });
            }
        }
        device.threads.extend(marks.thread);
        for (work, thread) in device.works.iter_mut().zip(launchers) {
            work.is_background = thread.is_some_and(|thread| !device.threads.contains(&thread));
        }
        device.works = merged::unfold(std::mem::take(&mut device.works), &calls, marks);
        device.put_in_order(marks);
        device.measure_delays();
        device.stream_waits = stream_waits::find(&device, &calls, tables);
        device.host_waits = host_waits::find(&device, &calls, tables, marks);
        device
    }

    /// A kernel may start a little before the one ahead of it has ended, or seem to start before its launch.
    fn put_in_order(&mut self, marks: &Marks) {
        self.works.sort_by_key(|work| (work.time.start, work.order));
        let mut free = vec![RankTime(i64::MIN); self.streams.len()];
        for work in &mut self.works {
            let start = work.time.start.max(free[work.stream]);
            work.time = start..work.time.end.max(start + Nanos(1));
            free[work.stream] = work.time.end;
            work.launch = work.launch.map(|launch| launch.min(start)).filter(|&launch| marks.step_at(launch).is_some());
        }
        self.works.sort_by_key(|work| work.time.start);
        for (index, work) in self.works.iter().enumerate() {
            self.streams[work.stream].works.push(index);
        }
        self.ends = self.works.iter().enumerate().map(|(index, work)| (work.time.end, index)).collect();
        self.ends.sort();
    }

    fn measure_delays(&mut self) {
        const LONGEST: Nanos = Nanos(20_000);
        let (mut after_launch, mut after_work) = (Vec::new(), Vec::new());
        for pair in self.streams.iter().flat_map(|stream| stream.works.windows(2)) {
            let (free, work) = (self.works[pair[0]].time.end, &self.works[pair[1]]);
            match work.launch {
                Some(launch) if launch >= free => after_launch.push(work.time.start - launch),
                _ => after_work.push(work.time.start - free),
            }
        }
        [self.launch_delay, self.stream_delay] =
            [after_launch, after_work].map(|delays| crate::median(delays).unwrap_or_default().min(LONGEST));
    }

    pub(crate) fn forget_lookups(&mut self) {
        self.ends = Vec::new();
        self.works.shrink_to_fit();
    }

    /// The works that had ended by this time, latest first.
    fn ended_by(&self, time: RankTime) -> impl ExactSizeIterator<Item = usize> + '_ {
        self.ends[..self.ends.partition_point(|&(end, _)| end <= time)].iter().rev().map(|&(_, index)| index)
    }

    /// The last work on a stream that was launched before one call and had ended by some time.
    fn last_on(&self, stream: usize, before: i64, ended_by: RankTime) -> Option<usize> {
        let works = &self.streams[stream].works;
        let fits = |&index: &usize| self.works[index].order < Some(before) && self.works[index].time.end <= ended_by;
        works[..works.partition_point(fits)].last().copied().filter(fits)
    }

    fn stream_with_id(&self, id: Option<i64>, device: Option<i32>) -> Option<usize> {
        let mut with_id = (0..self.streams.len()).filter(|&index| id.is_some() && self.streams[index].id == id);
        with_id.clone().find(|&index| Some(self.streams[index].device) == device).or(with_id.next())
    }
}

struct Builder<'a> {
    tables: &'a Tables,
    marks: &'a Marks,
    streams: FxHashMap<(i32, Option<i64>), usize>,
    /// For a kernel's name whether it communicates, and for a grid its blocks.
    names: Vec<Option<i64>>,
}

impl Builder<'_> {
    fn work(&mut self, row: &Kernel, streams: &mut Vec<Stream>) -> Option<Work> {
        let time = extent(row.start_ns?, row.duration_ns)?;
        let (device, id, length) = (row.device.unwrap_or(0), row.stream, time.end - time.start);
        let stream = *self.streams.entry((device, id)).or_insert_with(|| {
            streams.push(Stream { device, id, works: Vec::new() });
            streams.len() - 1
        });
        let kind = match row.kind {
            words::MEMCPY | words::MEMSET => WorkKind::Memory,
            words::BUSY => WorkKind::Merged,
            _ if self.once(row.name, |name| is_communication_kernel(name).into()) == 1 => WorkKind::Communication,
            _ => WorkKind::Compute,
        };
        let blocks = |grid: &str| {
            let sides = grid.split(['[', ',', ']']).filter_map(|side| side.trim().parse().ok());
            sides.reduce(i64::saturating_mul).unwrap_or(0)
        };
        Some(Work {
            recorded_start: time.start,
            time,
            busy: row.busy_ns.map_or(length, |busy| busy.clamp(Nanos(0), length)),
            kind,
            stream,
            name: row.name,
            operator: row.operator,
            outermost_operator: None,
            module: row.module,
            size: row.grid.map(|grid| self.once(grid, blocks)).or(row.bytes).unwrap_or(0).max(0),
            kernels: row.kernel_count.unwrap_or(1).max(1),
            step: self.marks.index_of(row.step),
            order: row.correlation,
            launch: None,
            is_background: false,
        })
    }

    fn once(&mut self, name: NameId, work_out: impl FnOnce(&str) -> i64) -> i64 {
        *self.names[name.index()].get_or_insert_with(|| work_out(&self.tables.names[name]))
    }
}
