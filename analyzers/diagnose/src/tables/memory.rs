//! Memory over time: from each allocation where a trace has them, else from the readings at step marks.

use marey_format::internal::{RankTime, Table};

use super::Spec;
use super::groups::{Groups, Key, Labels, Measure, Rows};
use super::output::{Column, Unit, Value, values};
use super::view::View;

pub(super) const SPEC: Spec = Spec {
    name: "memory",
    keys: &[Key::Start, Key::Kind, Key::Device, Key::Operator, Key::Module, Key::Annotation],
    default_keys: &[Key::Rank, Key::Step],
    needed_keys: &[Key::Rank, Key::Kind, Key::Device],
    needs: "a recording on a GPU, or a profile that was taken with `profile_memory=True`",
    build: |request| request.build(measure),
};

#[derive(Default)]
struct Levels {
    /// The latest reading, and when it was.
    last: Option<(RankTime, i64)>,
    peak: Option<i64>,
    peak_so_far: Option<i64>,
    reserved: Option<i64>,
    /// Allocations, the bytes in them, and those less the bytes freed.
    traffic: Option<[i64; 3]>,
}

fn measure(view: &View, by: &[Key]) -> Rows<Levels> {
    let mut groups = Groups::<Levels>::new(view, by);
    let mut allocations: Vec<_> = view.tables.allocations.rows().collect();
    allocations.sort_by_key(|row| (row.start_ns, row.event_index));
    for row in &allocations {
        let around = view.tree().innermost_at(row.thread, row.start_ns).map(|node| view.span_labels(node));
        let (start, kind) = (Some(row.start_ns), Some(if row.device.is_some() { "device" } else { "host" }));
        let labels = Labels { step: row.step, start, kind, device: row.device, ..around.unwrap_or_default() };
        let Some(levels) = groups.at(&labels) else { continue };
        levels.merge(Levels {
            last: start.zip(row.allocated_bytes),
            // A block was there until it was freed.
            peak: row.allocated_bytes.map(|after| after.saturating_sub(row.bytes.min(0))),
            peak_so_far: None,
            reserved: row.reserved_bytes.filter(|_| row.device.is_some()),
            traffic: Some([i64::from(row.bytes > 0), row.bytes.max(0), row.bytes]),
        });
    }
    for row in view.tables.steps.rows().filter(|row| allocations.is_empty() && row.memory_allocated_bytes.is_some()) {
        let start = Some(row.start_ns + row.duration_ns.unwrap_or_default());
        if let Some(levels) = groups.at(&Labels { step: row.step, start, kind: Some("device"), ..Labels::default() }) {
            let (last, peak_so_far) = (start.zip(row.memory_allocated_bytes), row.memory_peak_bytes);
            levels.merge(Levels { last, peak_so_far, ..Levels::default() });
        }
    }
    groups.finish()
}

impl Measure for Levels {
    const COLUMNS: &[Column] = &[
        Column::new("allocated_bytes", Unit::Bytes, "at end"),
        Column::new("peak_bytes", Unit::Bytes, "peak"),
        Column::new("peak_so_far_bytes", Unit::Bytes, "peak so far"),
        Column::new("reserved_bytes", Unit::Bytes, "reserved"),
        Column::new("count", Unit::Count, ""),
        Column::new("taken_bytes", Unit::Bytes, "taken"),
        Column::new("net_bytes", Unit::Bytes, "net"),
    ];
    const WEIGHT: Option<usize> = Some(5);

    fn merge(&mut self, other: Self) {
        if other.last.map(|last| last.0) >= self.last.map(|last| last.0) {
            self.last = other.last;
        }
        self.peak = self.peak.max(other.peak);
        self.peak_so_far = self.peak_so_far.max(other.peak_so_far);
        self.reserved = self.reserved.max(other.reserved);
        let add = |a: [i64; 3], b: [i64; 3]| std::array::from_fn(|at| a[at].saturating_add(b[at]));
        self.traffic = self.traffic.into_iter().chain(other.traffic).reduce(add);
    }

    fn values(self) -> Vec<Value> {
        let [count, taken, net] = self.traffic.map_or([None; 3], |traffic| traffic.map(Some));
        values![self.last.map(|last| last.1), self.peak, self.peak_so_far, self.reserved, count, taken, net]
    }
}
