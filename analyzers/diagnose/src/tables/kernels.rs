//! Device work: kernels, copies and memsets.

use marey_format::internal::{Nanos, Table};

use super::Spec;
use super::cover::length;
use super::groups::{Groups, Key, Measure, Rows, Sample};
use super::output::{Column, Unit, Value, values};
use super::view::{Class, View};

pub(super) const SPEC: Spec = Spec {
    name: "kernels",
    keys: &[
        Key::Start,
        Key::Device,
        Key::Stream,
        Key::Name,
        Key::Kind,
        Key::Operator,
        Key::Shapes,
        Key::Module,
        Key::Annotation,
    ],
    default_keys: &[Key::Name],
    needed_keys: &[],
    needs: "device work",
    build: |request| request.build(measure),
};

#[derive(Default)]
pub(crate) struct Runs {
    pub count: i64,
    pub total: Nanos,
    lengths: Sample,
    has_merged: bool,
}

pub(crate) fn measure(view: &View, by: &[Key]) -> Rows<Runs> {
    let mut groups = Groups::<Runs>::new(view, by);
    for (index, work) in view.work.iter().enumerate() {
        let Some(runs) = groups.at(&view.work_labels(index)) else { continue };
        runs.total += length(&work.time);
        if work.class == Class::Merged {
            view.note("`light` steps keep no names but those of NCCL's kernels; the rest are under `busy`");
            runs.count += i64::from(view.tables.kernels.kernel_count.get(work.row).unwrap_or(0).max(0));
            runs.has_merged = true;
        } else {
            runs.count += 1;
            runs.lengths.0.push(length(&work.time));
        }
    }
    if view.work.len() < view.tables.kernels.len() {
        view.note("device work that never finished is left out");
    }
    groups.finish()
}

impl Measure for Runs {
    const COLUMNS: &[Column] = &[
        Column::new("count", Unit::Count, "count"),
        Column::new("total_ns", Unit::Time, "total"),
        Column::new("mean_ns", Unit::Time, "mean"),
        Column::new("min_ns", Unit::Time, ""),
        Column::new("median_ns", Unit::Time, ""),
        Column::new("max_ns", Unit::Time, "longest"),
    ];
    const WEIGHT: Option<usize> = Some(1);

    fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.total += other.total;
        self.lengths.merge(other.lengths);
        self.has_merged |= other.has_merged;
    }

    fn values(self) -> Vec<Value> {
        let each = if self.has_merged { Sample::default() } else { self.lengths };
        let mean = self.total.0.checked_div(self.count);
        values![self.count, self.total, mean, each.least(), each.median(), each.most()]
    }
}
