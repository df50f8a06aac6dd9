//! Copies and memsets, and the bandwidth that they reach.

use marey_format::internal::Nanos;

use super::Spec;
use super::cover::length;
use super::groups::{Groups, Key, Measure, Rows, per_second};
use super::output::{Column, Unit, Value, values};
use super::view::{Class, View};

pub(super) const SPEC: Spec = Spec {
    name: "copies",
    keys: &[
        Key::Start,
        Key::Device,
        Key::Stream,
        Key::Name,
        Key::Kind,
        Key::Size,
        Key::Operator,
        Key::Module,
        Key::Annotation,
    ],
    default_keys: &[Key::Name],
    needed_keys: &[],
    needs: "copies or memsets, which only `full` steps have",
    build: |request| request.build(measure),
};

#[derive(Default)]
struct Copies {
    count: i64,
    total: Nanos,
    bytes: i64,
    lacks_a_size: bool,
    /// Of the copies that have a size and took some time.
    timed: (f64, Nanos),
    fastest: f64,
}

fn measure(view: &View, by: &[Key]) -> Rows<Copies> {
    if view.has_device_work() {
        view.note_if_light("`light` steps merge copies with kernels, so they are left out");
    }
    let mut groups = Groups::<Copies>::new(view, by);
    for (index, work) in view.work.iter().enumerate().filter(|(_, work)| work.class == Class::Copy) {
        let Some(copies) = groups.at(&view.work_labels(index)) else { continue };
        let (size, total) = (view.tables.kernels.bytes.get(work.row).filter(|&size| size >= 0), length(&work.time));
        let (bytes, rate) = (size.unwrap_or(0), size.and_then(|size| per_second(size as f64, total)));
        let timed = rate.map_or((0.0, Nanos(0)), |_| (bytes as f64, total));
        copies.merge(Copies {
            count: 1,
            total,
            bytes,
            lacks_a_size: size.is_none(),
            timed,
            fastest: rate.unwrap_or(0.0),
        });
    }
    groups.finish()
}

impl Measure for Copies {
    const COLUMNS: &[Column] = &[
        Column::new("count", Unit::Count, "count"),
        Column::new("bytes", Unit::Bytes, "bytes"),
        Column::new("total_ns", Unit::Time, "total"),
        Column::new("bytes_per_second", Unit::ByteRate, "bandwidth"),
        Column::new("max_bytes_per_second", Unit::ByteRate, ""),
    ];
    const WEIGHT: Option<usize> = Some(2);

    fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.total += other.total;
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.lacks_a_size |= other.lacks_a_size;
        self.timed = (self.timed.0 + other.timed.0, self.timed.1 + other.timed.1);
        self.fastest = self.fastest.max(other.fastest);
    }

    fn values(self) -> Vec<Value> {
        let rate = per_second(self.timed.0, self.timed.1);
        values![self.count, (!self.lacks_a_size).then_some(self.bytes), self.total, rate, rate.and(Some(self.fastest))]
    }
}
