//! The calls that launch device work: how long they take, and how long their work then waits.

use marey_format::internal::{Nanos, words};

use super::Spec;
use super::cover::length;
use super::groups::{Groups, Key, Labels, Measure, Rows, Sample};
use super::output::{Column, Unit, Value, values};
use super::view::View;

pub(super) const NEEDS: &str = "device work with its launches, which only `full` steps have";

pub(super) const SPEC: Spec = Spec {
    name: "launches",
    keys: &[Key::Start, Key::Device, Key::Stream, Key::Name, Key::Kind, Key::Operator, Key::Module, Key::Annotation],
    default_keys: &[Key::Rank, Key::Step],
    needed_keys: &[],
    needs: NEEDS,
    build: |request| request.build(measure),
};

#[derive(Default)]
struct Launches {
    calls: Sample,
    delays: Sample,
    preludes: Sample,
    short_count: i64,
    device: Nanos,
}

/// Each launching call, as a node of the tree, with the first work that it launched. In order of that work's start.
pub(super) fn first_work(view: &View) -> Vec<(usize, usize)> {
    let tree = view.tree();
    let mut is_seen = vec![false; tree.nodes.len()];
    let mut firsts = Vec::new();
    for (index, origin) in tree.origins.iter().enumerate() {
        match origin.launch {
            Some(call) if !std::mem::replace(&mut is_seen[call], true) => firsts.push((call, index)),
            None if view.selects(view.step(view.tables.kernels.step.get(view.work[index].row))) => {
                view.note("device work with no record of its launch, as in `light` steps, is left out");
            }
            _ => {}
        }
    }
    firsts
}

fn measure(view: &View, by: &[Key]) -> Rows<Launches> {
    let (mut groups, tree) = (Groups::<Launches>::new(view, by), view.tree());
    for (call, index) in first_work(view) {
        let (call, start) = (&tree.nodes[call], view.work[index].time.start);
        let Some(group) = groups.at(&Labels { start: Some(call.time.start), ..view.work_labels(index) }) else {
            continue;
        };
        if start < call.time.start {
            view.note("some work starts before its launch, so the device's clock is behind and delays are too short");
        }
        group.calls.0.push(length(&call.time));
        group.delays.0.push(length(&(call.time.end..start)));
        group.short_count += i64::from(call.device_time < length(&call.time));
        group.device += call.device_time;
        let outer = call.parent.map(|outer| &tree.nodes[outer]);
        let operator = outer.filter(|outer| view.tables.spans.kind.get(outer.row) == words::OPERATOR);
        group.preludes.0.extend(operator.map(|operator| length(&(operator.time.start..call.time.start))));
    }
    groups.finish()
}

impl Measure for Launches {
    const COLUMNS: &[Column] = &[
        Column::new("count", Unit::Count, "count"),
        Column::new("short_count", Unit::Count, "short"),
        Column::new("call_ns", Unit::Time, "in calls"),
        Column::new("median_delay_ns", Unit::Time, "median delay"),
        Column::new("max_delay_ns", Unit::Time, "longest"),
        Column::new("median_call_ns", Unit::Time, "median call"),
        Column::new("max_call_ns", Unit::Time, ""),
        Column::new("median_prelude_ns", Unit::Time, ""),
        Column::new("device_ns", Unit::Time, ""),
    ];
    const WEIGHT: Option<usize> = Some(2);

    fn merge(&mut self, other: Self) {
        self.calls.merge(other.calls);
        self.delays.merge(other.delays);
        self.preludes.merge(other.preludes);
        self.short_count += other.short_count;
        self.device += other.device;
    }

    fn values(self) -> Vec<Value> {
        let Self { calls, delays, preludes, short_count, device } = self;
        let (delay, call, prelude) = (delays.median(), calls.median(), preludes.median());
        values![calls.0.len(), short_count, calls.total(), delay, delays.most(), call, calls.most(), prelude, device]
    }
}
