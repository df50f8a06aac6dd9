//! Memory over time: from each allocation in the steps that have them, and from the readings at step marks.

use marey_format::internal::{RankTime, Table};

use crate::tables::input::{Input, Labels, span_labels};
use crate::tables::result::{Column, Unit, Value, values};
use crate::tables::summing::{Figures, Groups, Key, Row, Spec};

pub(super) const SPEC: Spec = Spec {
    name: "memory",
    keys: &[Key::Start, Key::Kind, Key::Device, Key::Operator, Key::Module, Key::Annotation],
    default_keys: &[Key::Rank, Key::Step],
    needed_keys: &[Key::Rank, Key::Kind, Key::Device],
    weight: Some("taken_bytes"),
    needs: "a recording, or a profile that was taken with `profile_memory=True`",
    build: |request| request.sum(measure),
};

/// All sizes are in bytes.
#[derive(Default)]
struct Memory {
    latest: Option<Reading>,
    peak: Option<i64>,
    /// The allocator's own peak, which counts from the start of the job.
    peak_so_far: Option<i64>,
    reserved: Option<i64>,
    /// `None` if the trace has no single allocations.
    traffic: Option<Traffic>,
}

#[derive(Clone, Copy)]
struct Reading {
    time: RankTime,
    allocated: i64,
}

#[derive(Clone, Copy, Default)]
struct Traffic {
    allocation_count: i64,
    taken: i64,
    /// What was taken less what was freed.
    net: i64,
}

fn measure(input: &Input, by: &[Key]) -> Vec<Row<Memory>> {
    let mut groups = Groups::<Memory>::new(input, by);
    add_allocations(input, &mut groups);
    add_marks(input, &mut groups);
    groups.into_rows()
}

fn add_allocations<'a>(input: &Input<'a>, groups: &mut Groups<'a, Memory>) {
    let mut allocations: Vec<_> = input.tables.allocations.rows().collect();
    allocations.sort_by_key(|row| (row.start_ns, row.event_index));
    for row in allocations {
        let is_on_device = row.device.is_some();
        let span = input.tree().innermost_at(row.thread, row.start_ns);
        let labels = Labels {
            step: row.step,
            start: Some(row.start_ns),
            kind: Some(if is_on_device { "device" } else { "host" }),
            device: row.device,
            ..span.map(|span| span_labels(input, span)).unwrap_or_default()
        };
        let Some(figures) = groups.figures_for(&labels) else { continue };
        // A row of negative bytes frees a block, which was there until then.
        let peak = row.allocated_bytes.map(|after| after.saturating_sub(row.bytes.min(0)));
        figures.merge(Memory {
            latest: row.allocated_bytes.map(|allocated| Reading { time: row.start_ns, allocated }),
            peak,
            peak_so_far: None,
            reserved: if is_on_device { row.reserved_bytes } else { None },
            traffic: Some(Traffic {
                allocation_count: (row.bytes > 0).into(),
                taken: row.bytes.max(0),
                net: row.bytes,
            }),
        });
    }
}

fn add_marks(input: &Input, groups: &mut Groups<Memory>) {
    // A mark reads the device that the job allocates on.
    let device = input.tables.allocations.device.iter().flatten().next();
    for row in input.tables.steps.rows() {
        let Some(allocated) = row.memory_allocated_bytes else { continue };
        let time = row.start_ns + row.duration_ns.unwrap_or_default();
        let labels = Labels { step: row.step, start: Some(time), kind: Some("device"), device, ..Labels::default() };
        if let Some(figures) = groups.figures_for(&labels) {
            let latest = Some(Reading { time, allocated });
            figures.merge(Memory { latest, peak_so_far: row.memory_peak_bytes, ..Memory::default() });
        }
    }
}

impl Figures for Memory {
    const COLUMNS: &[Column] = &[
        Column::new("allocated_bytes", Unit::Bytes, "at end"),
        Column::new("peak_bytes", Unit::Bytes, "peak"),
        Column::new("peak_so_far_bytes", Unit::Bytes, "peak so far"),
        Column::new("reserved_bytes", Unit::Bytes, "reserved"),
        Column::untitled("count", Unit::Count),
        Column::new("taken_bytes", Unit::Bytes, "taken"),
        Column::new("net_bytes", Unit::Bytes, "net"),
    ];

    fn merge(&mut self, other: Self) {
        if let Some(reading) = other.latest
            && self.latest.is_none_or(|latest| reading.time >= latest.time)
        {
            self.latest = Some(reading);
        }
        self.peak = self.peak.max(other.peak);
        self.peak_so_far = self.peak_so_far.max(other.peak_so_far);
        self.reserved = self.reserved.max(other.reserved);
        if let Some(more) = other.traffic {
            let traffic = self.traffic.get_or_insert_default();
            traffic.allocation_count += more.allocation_count;
            traffic.taken = traffic.taken.saturating_add(more.taken);
            traffic.net = traffic.net.saturating_add(more.net);
        }
    }

    fn values(self) -> Vec<Value> {
        values![
            self.latest.map(|reading| reading.allocated),
            self.peak,
            self.peak_so_far,
            self.reserved,
            self.traffic.map(|traffic| traffic.allocation_count),
            self.traffic.map(|traffic| traffic.taken),
            self.traffic.map(|traffic| traffic.net),
        ]
    }
}
