//! The runs of kernels that operators launch again and again, which are what fusing would replace.

use std::ops::RangeInclusive;

use marey_format::internal::{Nanos, words};
use rustc_hash::FxHashMap;

use super::Spec;
use super::cover::length;
use super::groups::{Groups, Key, Labels, Measure, Rows};
use super::output::{Column, Unit, Value, values};
use super::view::View;

/// A longer one is a phase of the step, and no pattern.
const LENGTHS: RangeInclusive<i64> = 2..=128;

pub(super) const SPEC: Spec = Spec {
    name: "sequences",
    keys: &[Key::Operator, Key::Shapes, Key::Module, Key::Annotation, Key::Kernels],
    default_keys: &[Key::Operator],
    needed_keys: &[Key::Kernels],
    needs: "operators that launch several kernels, which only `full` steps have",
    build: |request| request.build(measure),
};

#[derive(Default)]
struct Repeats {
    count: i64,
    length: i64,
    device: Nanos,
    host: Nanos,
}

fn measure(view: &View, by: &[Key]) -> Rows<Repeats> {
    view.note_if_light("`light` steps have no operators or launches, so they are left out");
    let tree = view.tree();
    let mut launched: Vec<_> = tree.origins.iter().zip(&view.work).collect();
    launched.sort_by_key(|(origin, work)| origin.launch.map_or(work.time.start, |call| tree.nodes[call].time.start));
    let mut sequences = FxHashMap::<usize, Vec<&str>>::default();
    for (origin, work) in launched {
        let mut listed = 0;
        for index in origin.owner.into_iter().flat_map(|owner| tree.outwards(owner)) {
            let node = &tree.nodes[index];
            // Of spans that launch just the same kernels, the innermost stands for all.
            if matches!(view.tables.spans.kind.get(node.row), words::OPERATOR | words::ANNOTATION)
                && node.kernel_count > std::mem::replace(&mut listed, node.kernel_count)
                && LENGTHS.contains(&node.kernel_count)
            {
                sequences.entry(index).or_default().extend(view.text(view.tables.kernels.name.get(work.row)));
            }
        }
    }
    let mut groups = Groups::<Repeats>::new(view, by);
    for (index, kernels) in sequences {
        let node = &tree.nodes[index];
        if let Some(repeats) = groups.at(&Labels { kernels, ..view.span_labels(index) }) {
            let (device, host) = (node.device_time, length(&node.time));
            repeats.merge(Repeats { count: 1, length: node.kernel_count, device, host });
        }
    }
    groups.finish()
}

impl Measure for Repeats {
    const COLUMNS: &[Column] = &[
        Column::new("count", Unit::Count, "count"),
        Column::new("length", Unit::Count, "length"),
        Column::new("device_ns", Unit::Time, "device"),
        Column::new("host_ns", Unit::Time, "host"),
    ];
    const WEIGHT: Option<usize> = Some(0);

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
