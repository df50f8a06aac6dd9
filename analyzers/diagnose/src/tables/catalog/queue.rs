//! How many launches wait on each stream: how far the host is ahead of its device.

use std::ops::Range;

use marey_format::internal::{Nanos, RankTime};
use marey_graph::length;
use rustc_hash::FxHashMap;

use crate::tables::input::{Input, Labels, launches};
use crate::tables::result::{Column, Unit, Value, values};
use crate::tables::summing::{Figures, Groups, Key, Row, Sample, Spec};

pub(super) const SPEC: Spec = Spec {
    name: "queue",
    keys: &[Key::Start, Key::Device, Key::Stream],
    default_keys: &[Key::Rank, Key::Stream],
    needed_keys: &[],
    weight: None,
    needs: "device work with its launches, which only `full` steps have",
    build: |request| request.sum(measure),
};

/// CUDA blocks a launch at about 1,024, and other commands, which no trace shows here, take some of those places.
const NEARLY_FULL: i64 = 1000;

#[derive(Default)]
struct Queue {
    /// At each launch, how many had not begun, that one included.
    depths: Sample<i64>,
    /// The time in launches that met a full queue.
    blocked: Nanos,
}

#[derive(PartialEq, Eq, Hash)]
struct Stream {
    device: Option<i32>,
    id: Option<i64>,
}

struct Queued {
    call: Range<RankTime>,
    /// When its first kernel began, which is never before the call.
    began: RankTime,
    step: Option<i64>,
}

fn measure(input: &Input, by: &[Key]) -> Vec<Row<Queue>> {
    let mut groups = Groups::<Queue>::new(input, by);
    for (stream, mut launches) in launches_by_stream(input) {
        launches.sort_by_key(|launch| launch.call.start);
        let mut beginnings: Vec<RankTime> = launches.iter().map(|launch| launch.began).collect();
        beginnings.sort_unstable();
        for (earlier_count, launch) in launches.into_iter().enumerate() {
            let labels = Labels {
                step: launch.step,
                start: Some(launch.call.start),
                device: stream.device,
                stream: stream.id,
                ..Labels::default()
            };
            let Some(figures) = groups.figures_for(&labels) else { continue };
            let begun_count = beginnings.partition_point(|&began| began <= launch.call.start).min(earlier_count);
            let depth = (earlier_count - begun_count + 1) as i64;
            figures.depths.push(depth);
            if depth >= NEARLY_FULL {
                figures.blocked += length(&launch.call);
            }
        }
    }
    groups.into_rows()
}

fn launches_by_stream(input: &Input) -> FxHashMap<Stream, Vec<Queued>> {
    let rows = &input.tables.kernels;
    let mut streams = FxHashMap::<Stream, Vec<Queued>>::default();
    for launch in launches(input) {
        let kernel = &input.kernels[launch.first_kernel];
        let stream = Stream { device: rows.device.get(kernel.row), id: rows.stream.get(kernel.row) };
        let call = launch.call.time.clone();
        let began = kernel.time.start.max(call.start);
        streams.entry(stream).or_default().push(Queued { call, began, step: rows.step.get(kernel.row) });
    }
    streams
}

impl Figures for Queue {
    const COLUMNS: &[Column] = &[
        Column::new("count", Unit::Count, "launches"),
        Column::new("mean_depth", Unit::Real, "mean depth"),
        Column::new("median_depth", Unit::Count, "median"),
        Column::new("max_depth", Unit::Count, "deepest"),
        Column::new("blocked_ns", Unit::Time, "queue full"),
    ];

    fn merge(&mut self, other: Self) {
        self.depths.merge(other.depths);
        self.blocked += other.blocked;
    }

    fn values(self) -> Vec<Value> {
        let depths = self.depths;
        let mean = depths.total() as f64 / depths.count() as f64;
        values![depths.count(), mean, depths.median(), depths.max(), self.blocked]
    }
}
