//! Three tables of host spans, with the time in each and the kernels that it launched.

use marey_format::internal::{NameId, Nanos, SUMMARISED_KINDS, words};
use marey_graph::TiVec;
use marey_graph::{SpanIndex, length};

use crate::tables::input::{Input, span_labels};
use crate::tables::result::{Column, Unit, Value, values};
use crate::tables::summing::{Figures, GroupIndex, Groups, Key, Row, Spec};

pub(super) const OPERATORS: Spec = Spec {
    name: "operators",
    keys: &[Key::Start, Key::Thread, Key::Name, Key::Shapes, Key::Module, Key::Annotation],
    default_keys: &[Key::Name],
    needed_keys: &[],
    weight: Some("self_host_ns"),
    needs: "operators, which only `full` steps have",
    build: |request| request.sum(operators),
};

pub(super) const ANNOTATIONS: Spec = Spec {
    name: "annotations",
    keys: &[Key::Start, Key::Thread, Key::Name, Key::Kind, Key::Module],
    default_keys: &[Key::Name],
    needed_keys: &[],
    weight: Some("host_ns"),
    needs: "annotations, such as those of `marey.span` or `record_function`",
    // Annotations launch little themselves, so the text leaves that figure out.
    build: |request| Ok(request.sum(annotations)?.without_title("self_device_ns")),
};

pub(super) const API_CALLS: Spec = Spec {
    name: "api_calls",
    keys: &[Key::Start, Key::Thread, Key::Name, Key::Operator, Key::Module, Key::Annotation],
    default_keys: &[Key::Name],
    needed_keys: &[],
    weight: Some("self_host_ns"),
    needs: "calls to CUDA or HIP, which only `full` steps have",
    build: |request| request.sum(api_calls),
};

const LIGHT_STEPS_NOTE: &str =
    "`light` steps have no operators or launches, so those and their device time are left out";

/// The `self_` figures leave out the spans inside.
#[derive(Default)]
pub(crate) struct Spans {
    pub count: i64,
    pub host: Nanos,
    pub self_host: Nanos,
    device: Nanos,
    self_device: Nanos,
    kernel_count: i64,
}

pub(crate) fn operators(input: &Input, by: &[Key]) -> Vec<Row<Spans>> {
    input.note_if_light(LIGHT_STEPS_NOTE);
    measure(input, by, |kind| kind == words::OPERATOR)
}

/// Also loading, garbage collection, compilation, checkpoints and evaluation.
pub(crate) fn annotations(input: &Input, by: &[Key]) -> Vec<Row<Spans>> {
    // `light` steps do have annotations, and lack only their device time.
    if input.has_kernels() {
        input.note_if_light(LIGHT_STEPS_NOTE);
    }
    measure(input, by, |kind| kind == words::ANNOTATION || SUMMARISED_KINDS.contains(&kind))
}

fn api_calls(input: &Input, by: &[Key]) -> Vec<Row<Spans>> {
    input.note_if_light(LIGHT_STEPS_NOTE);
    measure(input, by, |kind| kind == words::API)
}

fn measure(input: &Input, by: &[Key], is_listed: fn(NameId) -> bool) -> Vec<Row<Spans>> {
    let tree = input.tree();
    let mut groups = Groups::<Spans>::new(input, by);
    let mut group_of = TiVec::<SpanIndex, Option<GroupIndex>>::with_capacity(tree.nodes.len());
    for index in tree.nodes.keys() {
        let group = if is_listed(input.span_kind(index)) { groups.index_for(&span_labels(input, index)) } else { None };
        group_of.push(group);
    }
    for (index, span) in tree.nodes.iter_enumerated() {
        let Some(group) = group_of[index] else { continue };
        let figures = &mut groups[group];
        figures.count += 1;
        figures.self_host += span.self_time;
        figures.self_device += span.self_device_time;
        // A span inside another of its row is already in that one's figures.
        let is_outermost_of_row = tree.outwards(index).skip(1).all(|outer| group_of[outer] != Some(group));
        if is_outermost_of_row {
            figures.host += length(&span.time);
            figures.device += span.device_time;
            figures.kernel_count += span.kernel_count;
        }
    }
    groups.into_rows()
}

impl Figures for Spans {
    const COLUMNS: &[Column] = &[
        Column::new("count", Unit::Count, "count"),
        Column::new("host_ns", Unit::Time, "host"),
        Column::new("self_host_ns", Unit::Time, "self"),
        Column::new("device_ns", Unit::Time, "device"),
        Column::new("self_device_ns", Unit::Time, "self"),
        Column::untitled("kernel_count", Unit::Count),
    ];

    fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.host += other.host;
        self.self_host += other.self_host;
        self.device += other.device;
        self.self_device += other.self_device;
        self.kernel_count += other.kernel_count;
    }

    fn values(self) -> Vec<Value> {
        values![self.count, self.host, self.self_host, self.device, self.self_device, self.kernel_count]
    }
}
