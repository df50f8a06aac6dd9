//! Turns the rows of the `kernels` table into kernels, each with its launch.

use marey_format::internal::{Collective, Kernel as KernelRow, Nanos, RankTime, Table, Tables};
use rustc_hash::{FxHashMap, FxHashSet};
use typed_index_collections::TiVec;

use super::api_calls::{ApiCalls, Purpose};
use super::finished::KernelKinds;
use super::kernels::{Kernel, KernelKind, Stream, StreamIndex};
use crate::base::{Hint, PerName};
use crate::rank::extent::extent;
use crate::rank::marks::Marks;

pub(super) struct KernelRows {
    /// In the order of their rows.
    pub kernels: Vec<Kernel>,
    /// They do not list their kernels yet.
    pub streams: TiVec<StreamIndex, Stream>,
    /// The main thread, and the others that launch more than copies.
    pub training_threads: FxHashSet<i64>,
}

pub(super) fn read_kernels(tables: &Tables, marks: &Marks, calls: &ApiCalls) -> KernelRows {
    let on_device = tables.collectives.rows().filter(|row| row.device.is_some());
    let mut collectives: FxHashMap<_, _> = on_device.map(|row| ((row.stream, row.start_ns), row)).collect();
    let mut collective_starts: Vec<_> = collectives.keys().map(|&(_, start)| start).collect();
    collective_starts.sort_unstable();
    let hint = Hint::new();
    let mut reader = RowReader::new(tables, marks);
    let mut kernels = Vec::with_capacity(tables.kernels.len());
    let mut launching_threads = Vec::with_capacity(tables.kernels.len());
    let mut training_threads = FxHashSet::from_iter(marks.main_thread);
    for row in tables.kernels.rows() {
        let Some(mut kernel) = reader.read(&row) else { continue };
        // Few kernels carry a collective, and a search near the last one rules the others out sooner than a hash does.
        let next_start = collective_starts.get(hint.partition_point(&collective_starts, |&start| start < row.start_ns));
        let may_carry = next_start == Some(&row.start_ns);
        let collective = if may_carry { collectives.remove(&(row.stream, row.start_ns)) } else { None };
        if collective.is_some() {
            kernel.kind = KernelKind::Communication;
        }
        let launch = find_launch(&row, collective.as_ref(), calls);
        kernel.launch = launch.time;
        if kernel.kind != KernelKind::Memory {
            training_threads.extend(launch.thread);
        }
        launching_threads.push(launch.thread);
        kernels.push(kernel);
    }
    for (kernel, thread) in kernels.iter_mut().zip(launching_threads) {
        kernel.is_background = thread.is_some_and(|thread| !training_threads.contains(&thread));
    }

    // Some sources have collectives and no kernels.
    let mut without_kernel: Vec<_> = collectives.into_values().collect();
    without_kernel.sort_by_key(|row| (row.start_ns, row.stream));
    for collective in without_kernel {
        if let Some(kernel) = reader.read(&row_standing_for(&collective)) {
            kernels.push(Kernel { kind: KernelKind::Communication, launch: collective.launch_ns, ..kernel });
        }
    }
    KernelRows { kernels, streams: reader.streams, training_threads }
}

#[derive(Default)]
struct Launch {
    time: Option<RankTime>,
    thread: Option<i64>,
}

fn find_launch(row: &KernelRow, collective: Option<&Collective>, calls: &ApiCalls) -> Launch {
    if row.launch_ns.is_some() {
        return Launch { time: row.launch_ns, thread: None };
    }
    if let Some(call) = row.correlation.and_then(|id| calls.by_correlation(id)) {
        // A copy's call may wait for the copy, so its end would be too late.
        let time = if call.purpose == Purpose::Copy { call.time.start } else { call.time.end };
        return Launch { time: Some(time), thread: call.thread };
    }
    collective.map_or_else(Launch::default, |row| Launch { time: row.launch_ns, thread: row.thread })
}

fn row_standing_for(collective: &Collective) -> KernelRow {
    KernelRow {
        step: collective.step,
        start_ns: collective.start_ns,
        duration_ns: collective.duration_ns,
        device: collective.device,
        stream: collective.stream,
        name: collective.op,
        ..KernelRow::default()
    }
}

struct RowReader<'a> {
    marks: &'a Marks,
    streams: TiVec<StreamIndex, Stream>,
    /// By device and id.
    known_streams: FxHashMap<(i32, Option<i64>), StreamIndex>,
    kinds: KernelKinds<'a>,
    blocks_in_grid: PerName<'a, i64>,
}

impl<'a> RowReader<'a> {
    fn new(tables: &'a Tables, marks: &'a Marks) -> Self {
        Self {
            marks,
            streams: TiVec::new(),
            known_streams: FxHashMap::default(),
            kinds: KernelKinds::new(tables),
            blocks_in_grid: PerName::new(&tables.names),
        }
    }

    /// The kernel, with no launch yet. `None` if the row has no usable time.
    fn read(&mut self, row: &KernelRow) -> Option<Kernel> {
        let time = extent(row.start_ns?, row.duration_ns)?;
        let length = time.end - time.start;
        let kind = self.kinds.kind_of(row);
        let blocks = row.grid.map(|grid| self.blocks_in_grid.get_or_compute(grid, count_blocks));
        Some(Kernel {
            recorded_start: time.start,
            time,
            busy: row.busy_ns.map_or(length, |busy| busy.clamp(Nanos(0), length)),
            kind,
            stream: self.stream(row.device.unwrap_or(0), row.stream),
            name: row.name,
            operator: row.operator,
            outermost_operator: None,
            module: row.module,
            size: blocks.or(row.bytes).unwrap_or(0).max(0),
            count: row.kernel_count.unwrap_or(1).max(1),
            step: self.marks.step_of_row(row.step),
            correlation: row.correlation,
            launch: None,
            is_background: false,
        })
    }

    fn stream(&mut self, device: i32, id: Option<i64>) -> StreamIndex {
        let add = || self.streams.push_and_get_key(Stream { device, id, kernels: Vec::new() });
        *self.known_streams.entry((device, id)).or_insert_with(add)
    }
}

/// The blocks in a grid such as `[8, 4, 1]`.
fn count_blocks(grid: &str) -> i64 {
    let sides = grid.split(['[', ',', ']']).filter_map(|side| side.trim().parse().ok());
    sides.reduce(i64::saturating_mul).unwrap_or(0)
}
