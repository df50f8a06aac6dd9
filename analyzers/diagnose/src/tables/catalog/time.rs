//! Each device's time, divided into compute, exposed communication, memory and idle.

use marey_format::internal::Nanos;
use marey_graph::{FinishedIndex, Intervals, KernelKind, length, ratio};
use serde::Serialize;

use crate::tables::input::{Input, Labels, Period, device_periods};
use crate::tables::result::{Column, Unit, Value, values};
use crate::tables::summing::{Figures, Groups, Key, Row, Spec};

pub(super) const SPEC: Spec = Spec {
    name: "time",
    keys: &[Key::Device],
    default_keys: &[Key::Rank, Key::Step],
    needed_keys: &[],
    weight: None,
    needs: "device work; the table `host` divides the time of a job on CPUs",
    build: |request| request.sum(measure),
};

/// Compute, exposed communication, memory, idle and unknown add up to the total.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct TimeSplit {
    pub total_ns: Nanos,
    pub compute_ns: Nanos,
    pub exposed_comm_ns: Nanos,
    pub memory_ns: Nanos,
    pub idle_ns: Nanos,
    /// What would be idle, in steps that launched kernels which the trace does not show.
    pub unknown_ns: Nanos,
    /// Communication that compute hides.
    pub overlap_ns: Nanos,
}

impl TimeSplit {
    /// The share of communication that compute hides. `None` if there is no communication.
    pub fn overlap_share(&self) -> Option<f64> {
        let communication = self.overlap_ns + self.exposed_comm_ns;
        if communication > Nanos(0) { Some(ratio(self.overlap_ns, communication)) } else { None }
    }
}

pub(crate) fn measure(input: &Input, by: &[Key]) -> Vec<Row<TimeSplit>> {
    let mut groups = Groups::<TimeSplit>::new(input, by);
    let periods = device_periods(input);
    for (device, kernels) in input.kernels_by_device() {
        input.note_if_light("`light` steps merge their kernels and copies, so overlap is an estimate there");
        let busy = Busy::new(input, &kernels);
        for period in &periods {
            if let Some(figures) = groups.figures_for(&Labels { step: period.step, device, ..Labels::default() }) {
                figures.merge(busy.split(input, period));
            }
        }
    }
    groups.into_rows()
}

/// When one device runs each kind of kernel.
struct Busy {
    computing: Intervals,
    communicating: Intervals,
    computing_or_communicating: Intervals,
    /// Copies and memsets included.
    with_anything: Intervals,
}

impl Busy {
    fn new(input: &Input, kernels: &[FinishedIndex]) -> Self {
        let running = |is_wanted: fn(KernelKind) -> bool| {
            let kernels = kernels.iter().map(|&index| &input.kernels[index]);
            kernels.filter(|kernel| is_wanted(kernel.kind)).map(|kernel| kernel.time.clone()).collect()
        };
        Self {
            computing: running(|kind| matches!(kind, KernelKind::Compute | KernelKind::Merged)),
            communicating: running(|kind| kind == KernelKind::Communication),
            computing_or_communicating: running(|kind| kind != KernelKind::Memory),
            with_anything: running(|_| true),
        }
    }

    fn split(&self, input: &Input, period: &Period) -> TimeSplit {
        let total = length(&period.time);
        let compute = self.computing.length_in(&period.time);
        let communication = self.communicating.length_in(&period.time);
        let either = self.computing_or_communicating.length_in(&period.time);
        let busy = self.with_anything.length_in(&period.time);
        let exposed_communication = either - compute;
        let unknown = if input.has_unseen_work(period.step) { total - busy } else { Nanos(0) };
        TimeSplit {
            total_ns: total,
            compute_ns: compute,
            exposed_comm_ns: exposed_communication,
            memory_ns: busy - either,
            idle_ns: total - busy - unknown,
            unknown_ns: unknown,
            overlap_ns: communication - exposed_communication,
        }
    }
}

impl Figures for TimeSplit {
    const COLUMNS: &[Column] = &[
        Column::new("total_ns", Unit::Time, "total"),
        Column::new("compute_ns", Unit::Time, "compute"),
        Column::new("exposed_comm_ns", Unit::Time, "exposed comm"),
        Column::new("memory_ns", Unit::Time, "memory"),
        Column::new("idle_ns", Unit::Time, "idle"),
        Column::untitled("unknown_ns", Unit::Time),
        Column::untitled("overlap_ns", Unit::Time),
        Column::new("overlap_share", Unit::Share, "comm hidden"),
    ];

    fn merge(&mut self, other: Self) {
        self.total_ns += other.total_ns;
        self.compute_ns += other.compute_ns;
        self.exposed_comm_ns += other.exposed_comm_ns;
        self.memory_ns += other.memory_ns;
        self.idle_ns += other.idle_ns;
        self.unknown_ns += other.unknown_ns;
        self.overlap_ns += other.overlap_ns;
    }

    fn values(self) -> Vec<Value> {
        values![
            self.total_ns,
            self.compute_ns,
            self.exposed_comm_ns,
            self.memory_ns,
            self.idle_ns,
            self.unknown_ns,
            self.overlap_ns,
            self.overlap_share(),
        ]
    }
}
