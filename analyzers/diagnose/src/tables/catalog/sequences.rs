//! The runs of kernels that operators launch again and again, which are what fusing would replace.

use std::ops::RangeInclusive;

use marey_format::internal::{Nanos, words};
use marey_graph::{FinishedIndex, SpanIndex, length};
use rustc_hash::FxHashMap;

use crate::tables::input::{Input, Labels, span_labels};
use crate::tables::result::{Column, Unit, Value, values};
use crate::tables::summing::{Figures, Groups, Key, Row, Spec};

pub(super) const SPEC: Spec = Spec {
    name: "sequences",
    keys: &[Key::Operator, Key::Shapes, Key::Module, Key::Annotation, Key::Kernels],
    default_keys: &[Key::Operator],
    needed_keys: &[Key::Kernels],
    weight: Some("count"),
    needs: "operators that launch several kernels, which only `full` steps have",
    build: |request| request.sum(measure),
};

/// A longer sequence is a phase of the step, and no pattern.
const LENGTHS: RangeInclusive<i64> = 2..=128;

#[derive(Default)]
struct Sequences {
    count: i64,
    /// How many kernels each has.
    length: i64,
    device: Nanos,
    host: Nanos,
}

fn measure(input: &Input, by: &[Key]) -> Vec<Row<Sequences>> {
    input.note_if_light("`light` steps have no operators or launches, so they are left out");
    let mut groups = Groups::<Sequences>::new(input, by);
    for (index, kernels) in kernel_names_by_span(input) {
        let Some(figures) = groups.figures_for(&Labels { kernels, ..span_labels(input, index) }) else { continue };
        let span = &input.tree()[index];
        figures.merge(Sequences {
            count: 1,
            length: span.kernel_count,
            device: span.device_time,
            host: length(&span.time),
        });
    }
    groups.into_rows()
}

/// For each operator or annotation that launches a sequence, its kernels in the order of their launches.
fn kernel_names_by_span<'a>(input: &Input<'a>) -> FxHashMap<SpanIndex, Vec<&'a str>> {
    let tree = input.tree();
    let mut sequences = FxHashMap::<SpanIndex, Vec<&str>>::default();
    for kernel in in_order_of_launch(input) {
        let Some(owner) = tree.origins[kernel].owner else { continue };
        let name = &input.tables.names[input.tables.kernels.name.get(input.kernels[kernel].row)];
        let mut count_inside = 0;
        for span in tree.outwards(owner) {
            if !matches!(input.span_kind(span), words::OPERATOR | words::ANNOTATION) {
                continue;
            }
            // Of spans that launch just the same kernels, the innermost stands for all.
            let count = tree[span].kernel_count;
            if count > count_inside && LENGTHS.contains(&count) {
                sequences.entry(span).or_default().push(name);
            }
            count_inside = count;
        }
    }
    sequences
}

/// A kernel with no record of its launch goes by its own start.
fn in_order_of_launch(input: &Input) -> Vec<FinishedIndex> {
    let mut kernels: Vec<FinishedIndex> = input.kernels.keys().collect();
    kernels.sort_by_key(|&kernel| match input.launch_of(kernel) {
        Some(call) => call.time.start,
        None => input.kernels[kernel].time.start,
    });
    kernels
}

impl Figures for Sequences {
    const COLUMNS: &[Column] = &[
        Column::new("count", Unit::Count, "count"),
        Column::new("length", Unit::Count, "length"),
        Column::new("device_ns", Unit::Time, "device"),
        Column::new("host_ns", Unit::Time, "host"),
    ];

    fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.length = other.length;
        self.device += other.device;
        self.host += other.host;
    }

    fn values(self) -> Vec<Value> {
        values![self.count, self.length, self.device, self.host]
    }
}
