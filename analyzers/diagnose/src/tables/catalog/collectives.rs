//! Collectives, sends and receives as each rank saw them, waiting included.

use marey_format::internal::{Nanos, Table};

use crate::tables::input::{Input, Labels};
use crate::tables::result::{Column, Unit, Value, values};
use crate::tables::summing::{ByteCount, Figures, Groups, Key, Row, Sample, Spec};

pub(super) const SPEC: Spec = Spec {
    name: "collectives",
    keys: &[Key::Start, Key::Op, Key::Group, Key::Size, Key::Dtype],
    default_keys: &[Key::Rank, Key::Op],
    needed_keys: &[],
    weight: Some("total_ns"),
    needs: "collectives",
    build: |request| request.sum(measure),
};

#[derive(Default)]
pub(crate) struct Collectives {
    pub count: i64,
    /// Of those that finished.
    pub lengths: Sample,
    bytes: ByteCount,
}

pub(crate) fn measure(input: &Input, by: &[Key]) -> Vec<Row<Collectives>> {
    let mut groups = Groups::<Collectives>::new(input, by);
    for row in input.tables.collectives.rows() {
        let labels = Labels {
            step: row.step,
            start: row.start_ns,
            kind: input.text(row.op),
            group: input.text(row.group_name),
            size: row.bytes,
            dtype: input.text(row.dtype),
            ..Labels::default()
        };
        let Some(figures) = groups.figures_for(&labels) else { continue };
        figures.count += 1;
        figures.bytes.add(row.bytes);
        if let Some(length) = row.duration_ns
            && length >= Nanos(0)
        {
            figures.lengths.push(length);
        }
    }
    groups.into_rows()
}

impl Figures for Collectives {
    const COLUMNS: &[Column] = &[
        Column::new("count", Unit::Count, "count"),
        Column::new("bytes", Unit::Bytes, "bytes"),
        Column::new("total_ns", Unit::Time, "total"),
        Column::untitled("min_ns", Unit::Time),
        Column::new("median_ns", Unit::Time, "median"),
        Column::new("max_ns", Unit::Time, "longest"),
    ];

    fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.lengths.merge(other.lengths);
        self.bytes.add(other.bytes.total());
    }

    fn values(self) -> Vec<Value> {
        let lengths = self.lengths;
        let total = if lengths.count() > 0 { Some(lengths.total()) } else { None };
        values![self.count, self.bytes.total(), total, lengths.min(), lengths.median(), lengths.max()]
    }
}
