//! Each device's time, divided into compute, exposed communication, memory and idle.

use marey_format::internal::Nanos;
use serde::Serialize;

use super::Spec;
use super::cover::{Cover, length};
use super::groups::{Groups, Key, Labels, Measure, Rows};
use super::output::{Column, Unit, Value, values};
use super::view::{Class, View};

pub(super) const SPEC: Spec = Spec {
    name: "time",
    keys: &[Key::Device],
    default_keys: &[Key::Rank, Key::Step],
    needed_keys: &[],
    needs: "device work; the table `host` divides the time of a job on CPUs",
    build: |request| request.build(measure),
};

/// Compute, exposed communication, memory, idle and unknown add up to the total.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct TimeSplit {
    pub total_ns: Nanos,
    pub compute_ns: Nanos,
    pub exposed_comm_ns: Nanos,
    pub memory_ns: Nanos,
    pub idle_ns: Nanos,
    /// What would be idle, in steps that launched work which the trace does not show.
    pub unknown_ns: Nanos,
    /// Communication that compute hides.
    pub overlap_ns: Nanos,
}

impl TimeSplit {
    pub fn overlap_share(&self) -> Option<f64> {
        let all = self.overlap_ns + self.exposed_comm_ns;
        (all.0 > 0).then(|| self.overlap_ns.0 as f64 / all.0 as f64)
    }
}

pub(crate) fn measure(view: &View, by: &[Key]) -> Rows<TimeSplit> {
    let (mut groups, frames) = (Groups::<TimeSplit>::new(view, by), view.device_frames());
    for (device, indices) in view.work_by_device() {
        view.note_if_light("`light` steps merge their kernels and copies, so overlap is an estimate there");
        let cover = |keep: fn(Class) -> bool| -> Cover {
            let work = indices.iter().map(|&index| &view.work[index]);
            work.filter(|work| keep(work.class)).map(|work| work.time.clone()).collect()
        };
        let covers = [
            cover(|class| matches!(class, Class::Compute | Class::Merged)),
            cover(|class| class == Class::Communication),
            cover(|class| class != Class::Copy),
            cover(|_| true),
        ];
        for frame in &frames {
            let Some(split) = groups.at(&Labels { step: frame.step, device, ..Labels::default() }) else { continue };
            let [compute, communication, kernels, busy] = covers.each_ref().map(|cover| cover.length_in(&frame.time));
            let rest = length(&frame.time) - busy;
            let unknown_ns = if view.has_unseen_work(frame.step) { rest } else { Nanos(0) };
            split.merge(TimeSplit {
                total_ns: length(&frame.time),
                compute_ns: compute,
                exposed_comm_ns: kernels - compute,
                memory_ns: busy - kernels,
                idle_ns: rest - unknown_ns,
                unknown_ns,
                overlap_ns: communication - (kernels - compute),
            });
        }
    }
    groups.finish()
}

impl Measure for TimeSplit {
    const COLUMNS: &[Column] = &[
        Column::new("total_ns", Unit::Time, "total"),
        Column::new("compute_ns", Unit::Time, "compute"),
        Column::new("exposed_comm_ns", Unit::Time, "exposed comm"),
        Column::new("memory_ns", Unit::Time, "memory"),
        Column::new("idle_ns", Unit::Time, "idle"),
        Column::new("unknown_ns", Unit::Time, ""),
        Column::new("overlap_ns", Unit::Time, ""),
        Column::new("overlap_share", Unit::Share, "comm hidden"),
    ];
    const WEIGHT: Option<usize> = None;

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
        let Self { total_ns, compute_ns, exposed_comm_ns, memory_ns, idle_ns, unknown_ns, overlap_ns } = self;
        values![total_ns, compute_ns, exposed_comm_ns, memory_ns, idle_ns, unknown_ns, overlap_ns, self.overlap_share()]
    }
}
