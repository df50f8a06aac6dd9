//! Kernels, copies and memsets.

use marey_format::internal::{Nanos, Table};
use marey_graph::{KernelKind, length};

use crate::tables::input::{Input, kernel_labels};
use crate::tables::result::{Column, Unit, Value, values};
use crate::tables::summing::{Figures, Groups, Key, Row, Sample, Spec};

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
    weight: Some("total_ns"),
    needs: "device work",
    build: |request| request.sum(measure),
};

#[derive(Default)]
pub(crate) struct Kernels {
    pub count: i64,
    pub total: Nanos,
    lengths: Sample,
    /// Some of the kernels are in a merged run, so their single lengths are unknown.
    has_merged: bool,
}

pub(crate) fn measure(input: &Input, by: &[Key]) -> Vec<Row<Kernels>> {
    let mut groups = Groups::<Kernels>::new(input, by);
    for (index, kernel) in input.kernels.iter_enumerated() {
        let Some(figures) = groups.figures_for(&kernel_labels(input, index)) else { continue };
        figures.total += length(&kernel.time);
        if kernel.kind == KernelKind::Merged {
            input.note("`light` steps keep no names but those of NCCL's kernels; the rest are under `busy`");
            figures.count += i64::from(input.tables.kernels.kernel_count.get(kernel.row).unwrap_or(0).max(0));
            figures.has_merged = true;
        } else {
            figures.count += 1;
            figures.lengths.push(length(&kernel.time));
        }
    }
    if input.kernels.len() < input.tables.kernels.len() {
        input.note("device work that never finished is left out");
    }
    groups.into_rows()
}

impl Figures for Kernels {
    const COLUMNS: &[Column] = &[
        Column::new("count", Unit::Count, "count"),
        Column::new("total_ns", Unit::Time, "total"),
        Column::new("mean_ns", Unit::Time, "mean"),
        Column::untitled("min_ns", Unit::Time),
        Column::untitled("median_ns", Unit::Time),
        Column::new("max_ns", Unit::Time, "longest"),
    ];

    fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.total += other.total;
        self.lengths.merge(other.lengths);
        self.has_merged |= other.has_merged;
    }

    fn values(self) -> Vec<Value> {
        let lengths = if self.has_merged { Sample::default() } else { self.lengths };
        let mean = self.total.0.checked_div(self.count);
        values![self.count, self.total, mean, lengths.min(), lengths.median(), lengths.max()]
    }
}
