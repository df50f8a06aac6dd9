//! Host spans, with the time in each and the device work that it launched.

use marey_format::internal::{NameId, Nanos, SUMMARISED_KINDS, words};

use super::Spec;
use super::cover::length;
use super::groups::{Groups, Key, Measure, Rows};
use super::output::{Column, Unit, Value, values};
use super::view::View;

pub(super) const OPERATORS: Spec = Spec {
    name: "operators",
    keys: &[Key::Start, Key::Thread, Key::Name, Key::Shapes, Key::Module, Key::Annotation],
    default_keys: &[Key::Name],
    needed_keys: &[],
    needs: "operators, which only `full` steps have",
    build: |request| request.build(operators),
};

pub(super) const ANNOTATIONS: Spec = Spec {
    name: "annotations",
    keys: &[Key::Start, Key::Thread, Key::Name, Key::Kind, Key::Module],
    default_keys: &[Key::Name],
    needed_keys: &[],
    needs: "annotations, such as those of `marey.span` or `record_function`",
    build: |request| request.build(annotations),
};

pub(super) const API_CALLS: Spec = Spec {
    name: "api_calls",
    keys: &[Key::Start, Key::Thread, Key::Name, Key::Operator, Key::Module, Key::Annotation],
    default_keys: &[Key::Name],
    needed_keys: &[],
    needs: "calls to CUDA or HIP, which only `full` steps have",
    build: |request| request.build(|view, by| measure::<false>(view, by, &[words::API])),
};

/// Annotations are ordered by their whole time, and the others by their own.
#[derive(Default)]
pub(crate) struct Calls<const BY_WHOLE: bool> {
    pub count: i64,
    pub host: Nanos,
    pub self_host: Nanos,
    device: Nanos,
    self_device: Nanos,
    kernel_count: i64,
}

pub(crate) fn operators(view: &View, by: &[Key]) -> Rows<Calls<false>> {
    measure(view, by, &[words::OPERATOR])
}

pub(crate) fn annotations(view: &View, by: &[Key]) -> Rows<Calls<true>> {
    measure(view, by, &[&[words::ANNOTATION][..], &SUMMARISED_KINDS].concat())
}

fn measure<const BY_WHOLE: bool>(view: &View, by: &[Key], kinds: &[NameId]) -> Rows<Calls<BY_WHOLE>> {
    if !BY_WHOLE || view.has_device_work() {
        view.note_if_light("`light` steps have no operators or launches, so those and their device time are left out");
    }
    let (mut groups, tree) = (Groups::<Calls<BY_WHOLE>>::new(view, by), view.tree());
    let group = |node: usize| {
        let is_listed = kinds.contains(&view.tables.spans.kind.get(tree.nodes[node].row));
        is_listed.then(|| groups.index(&view.span_labels(node))).flatten()
    };
    let group_of: Vec<_> = (0..tree.nodes.len()).map(group).collect();
    for (index, node) in tree.nodes.iter().enumerate() {
        let Some(group) = group_of[index] else { continue };
        let calls = &mut groups.measures[group];
        calls.count += 1;
        calls.self_host += node.self_time;
        calls.self_device += node.self_device_time;
        // What is inside another span of its row is already in that one's figures.
        if tree.outwards(index).skip(1).all(|outer| group_of[outer] != Some(group)) {
            calls.host += length(&node.time);
            calls.device += node.device_time;
            calls.kernel_count += node.kernel_count;
        }
    }
    groups.finish()
}

impl<const BY_WHOLE: bool> Measure for Calls<BY_WHOLE> {
    const COLUMNS: &[Column] = &[
        Column::new("count", Unit::Count, "count"),
        Column::new("host_ns", Unit::Time, "host"),
        Column::new("self_host_ns", Unit::Time, "self"),
        Column::new("device_ns", Unit::Time, "device"),
        Column::new("self_device_ns", Unit::Time, if BY_WHOLE { "" } else { "self" }),
        Column::new("kernel_count", Unit::Count, ""),
    ];
    const WEIGHT: Option<usize> = Some(if BY_WHOLE { 1 } else { 2 });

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
