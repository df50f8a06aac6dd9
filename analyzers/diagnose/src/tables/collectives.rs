//! Communications as each rank saw them, waiting included.

use marey_format::internal::Table;

use super::Spec;
use super::groups::{Groups, Key, Labels, Measure, Rows, Sample};
use super::output::{Column, Unit, Value, values};
use super::view::View;

pub(super) const SPEC: Spec = Spec {
    name: "collectives",
    keys: &[Key::Start, Key::Op, Key::Group, Key::Size, Key::Dtype],
    default_keys: &[Key::Rank, Key::Op],
    needed_keys: &[],
    needs: "collectives",
    build: |request| request.build(measure),
};

#[derive(Default)]
pub(crate) struct Communications {
    pub count: i64,
    pub lengths: Sample,
    bytes: i64,
    lacks_a_size: bool,
}

pub(crate) fn measure(view: &View, by: &[Key]) -> Rows<Communications> {
    let mut groups = Groups::<Communications>::new(view, by);
    for row in view.tables.collectives.rows() {
        let labels = Labels {
            step: row.step,
            start: row.start_ns,
            kind: view.text(row.op),
            group: view.text(row.group_name),
            size: row.bytes,
            dtype: view.text(row.dtype),
            ..Labels::default()
        };
        let Some(group) = groups.at(&labels) else { continue };
        group.count += 1;
        group.lengths.0.extend(row.duration_ns.filter(|length| length.0 >= 0));
        group.bytes = group.bytes.saturating_add(row.bytes.unwrap_or(0));
        group.lacks_a_size |= row.bytes.is_none();
    }
    groups.finish()
}

impl Measure for Communications {
    const COLUMNS: &[Column] = &[
        Column::new("count", Unit::Count, "count"),
        Column::new("bytes", Unit::Bytes, "bytes"),
        Column::new("total_ns", Unit::Time, "total"),
        Column::new("min_ns", Unit::Time, ""),
        Column::new("median_ns", Unit::Time, "median"),
        Column::new("max_ns", Unit::Time, "longest"),
    ];
    const WEIGHT: Option<usize> = Some(2);

    fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.lengths.merge(other.lengths);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.lacks_a_size |= other.lacks_a_size;
    }

    fn values(self) -> Vec<Value> {
        let (each, bytes) = (self.lengths, (!self.lacks_a_size).then_some(self.bytes));
        let total = (!each.0.is_empty()).then(|| each.total());
        values![self.count, bytes, total, each.least(), each.median(), each.most()]
    }
}
