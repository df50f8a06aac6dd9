//! Copies and memsets, and the bandwidth that they reach.

use marey_format::internal::Nanos;
use marey_graph::{KernelKind, length};

use crate::tables::input::{Input, kernel_labels};
use crate::tables::result::{Column, Unit, Value, values};
use crate::tables::summing::{ByteCount, Figures, Groups, Key, Row, Spec, Throughput};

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
    weight: Some("total_ns"),
    needs: "copies or memsets, which only `full` steps have",
    build: |request| request.sum(measure),
};

#[derive(Default)]
struct Copies {
    count: i64,
    total: Nanos,
    bytes: ByteCount,
    /// Of the copies that have a size.
    throughput: Throughput,
    /// In bytes per second.
    fastest: f64,
}

fn measure(input: &Input, by: &[Key]) -> Vec<Row<Copies>> {
    if input.has_kernels() {
        input.note_if_light("`light` steps merge copies with kernels, so they are left out");
    }
    let mut groups = Groups::<Copies>::new(input, by);
    for (index, copy) in input.kernels.iter_enumerated() {
        if copy.kind != KernelKind::Memory {
            continue;
        }
        let Some(figures) = groups.figures_for(&kernel_labels(input, index)) else { continue };
        let time = length(&copy.time);
        let size = input.tables.kernels.bytes.get(copy.row).filter(|&size| size >= 0);
        figures.count += 1;
        figures.total += time;
        figures.bytes.add(size);
        if let Some(size) = size {
            let throughput = Throughput { amount: size as f64, time };
            figures.throughput.merge(throughput);
            figures.fastest = figures.fastest.max(throughput.per_second().unwrap_or(0.0));
        }
    }
    groups.into_rows()
}

impl Figures for Copies {
    const COLUMNS: &[Column] = &[
        Column::new("count", Unit::Count, "count"),
        Column::new("bytes", Unit::Bytes, "bytes"),
        Column::new("total_ns", Unit::Time, "total"),
        Column::new("bytes_per_second", Unit::ByteRate, "bandwidth"),
        Column::untitled("max_bytes_per_second", Unit::ByteRate),
    ];

    fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.total += other.total;
        self.bytes.add(other.bytes.total());
        self.throughput.merge(other.throughput);
        self.fastest = self.fastest.max(other.fastest);
    }

    fn values(self) -> Vec<Value> {
        let rate = self.throughput.per_second();
        let fastest = if rate.is_some() { Some(self.fastest) } else { None };
        values![self.count, self.bytes.total(), self.total, rate, fastest]
    }
}
