//! The calls that launch kernels: how long they take, and how long their kernels then wait.

use marey_format::internal::{Nanos, words};
use marey_graph::length;

use crate::tables::input::{Input, Labels, kernel_labels, launches};
use crate::tables::result::{Column, Unit, Value, values};
use crate::tables::summing::{Figures, Groups, Key, Row, Sample, Spec};

pub(super) const SPEC: Spec = Spec {
    name: "launches",
    keys: &[Key::Start, Key::Device, Key::Stream, Key::Name, Key::Kind, Key::Operator, Key::Module, Key::Annotation],
    default_keys: &[Key::Rank, Key::Step],
    needed_keys: &[],
    weight: Some("call_ns"),
    needs: "device work with its launches, which only `full` steps have",
    build: |request| request.sum(measure),
};

#[derive(Default)]
struct Launches {
    /// The lengths of the calls.
    calls: Sample,
    /// From the end of each call to the start of its first kernel.
    delays: Sample,
    /// From the start of the operator around each call to the call.
    preludes: Sample,
    /// How many calls took longer than their kernels.
    short_count: i64,
    device: Nanos,
}

fn measure(input: &Input, by: &[Key]) -> Vec<Row<Launches>> {
    let mut groups = Groups::<Launches>::new(input, by);
    for launch in launches(input) {
        let call = launch.call;
        let labels = Labels { start: Some(call.time.start), ..kernel_labels(input, launch.first_kernel) };
        let Some(figures) = groups.figures_for(&labels) else { continue };
        let kernel_start = input.kernels[launch.first_kernel].time.start;
        if kernel_start < call.time.start {
            input.note("some work starts before its launch, so the device's clock is behind and delays are too short");
        }
        figures.calls.push(length(&call.time));
        figures.delays.push(length(&(call.time.end..kernel_start)));
        figures.device += call.device_time;
        if call.device_time < length(&call.time) {
            figures.short_count += 1;
        }
        if let Some(parent) = call.parent
            && input.span_kind(parent) == words::OPERATOR
        {
            figures.preludes.push(length(&(input.tree()[parent].time.start..call.time.start)));
        }
    }
    groups.into_rows()
}

impl Figures for Launches {
    const COLUMNS: &[Column] = &[
        Column::new("count", Unit::Count, "count"),
        Column::new("short_count", Unit::Count, "short"),
        Column::new("call_ns", Unit::Time, "in calls"),
        Column::new("median_delay_ns", Unit::Time, "median delay"),
        Column::new("max_delay_ns", Unit::Time, "longest"),
        Column::new("median_call_ns", Unit::Time, "median call"),
        Column::untitled("max_call_ns", Unit::Time),
        Column::untitled("median_prelude_ns", Unit::Time),
        Column::untitled("device_ns", Unit::Time),
    ];

    fn merge(&mut self, other: Self) {
        self.calls.merge(other.calls);
        self.delays.merge(other.delays);
        self.preludes.merge(other.preludes);
        self.short_count += other.short_count;
        self.device += other.device;
    }

    fn values(self) -> Vec<Value> {
        values![
            self.calls.count(),
            self.short_count,
            self.calls.total(),
            self.delays.median(),
            self.delays.max(),
            self.calls.median(),
            self.calls.max(),
            self.preludes.median(),
            self.device,
        ]
    }
}
