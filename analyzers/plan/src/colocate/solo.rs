//! What a job's own trace says about how it would share.

use marey_graph::{Cost, ProcessIndex, StepIndex};

use crate::base::{Bytes, Strategy, Time, mean, median};
use crate::measure::Run;
use crate::model::{Traffic, crosses_the_bus};

/// A process's CUDA context and its libraries' workspaces.
const CONTEXT: Bytes = Bytes(600e6);

#[derive(Clone, Copy, Debug)]
pub(super) struct Solo {
    pub step: Time,
    pub workers: i64,
    pub is_on_gpus: bool,
    /// The share of the step for which the busiest rank uses its GPU, or a core if it has none.
    pub busy: f64,
    /// The same for the bus to the host.
    copying: f64,
    /// What each worker sends in a step.
    pub sent: Bytes,
    pub memory: Option<Bytes>,
    pub device_memory: Option<Bytes>,
}

/// A job's speed under time slicing, as a share of its speed alone.
#[derive(Clone, Copy)]
pub(super) struct SlicedSpeed {
    /// If the two jobs' work meets at random.
    pub at_random: f64,
    /// If each falls into the other's gaps.
    pub in_step: f64,
}

impl Solo {
    pub(super) fn measure(run: &Run) -> Self {
        let step = Time::at_least_one(run.measured_step());
        let is_on_gpus = run.layout.is_on_gpus;
        let work: &[Cost] = if is_on_gpus { &[Cost::Device] } else { &[Cost::Cpu, Cost::Gc] };

        let mut busy = Time::ZERO;
        let mut copying = Time::ZERO;
        for worker in run.steady_workers() {
            let profile = &run.job.process(worker.process).profile;
            let copies = worker.kernel_time(|kernel| if crosses_the_bus(kernel) { 1.0 } else { 0.0 });
            let work_in =
                |step: StepIndex| work.iter().map(|&cost| Time::from(profile[step].costs[cost])).sum::<Time>();
            busy = busy.max(median(worker.steady_steps.iter().map(|&step| work_in(step) - copies[step])));
            copying = copying.max(median(worker.steady_steps.iter().map(|&step| copies[step])));
        }

        let peak = run.workers.iter().filter_map(|worker| Some(worker.memory?.peak)).reduce(Bytes::max);
        let capacities: Vec<_> = run.workers.iter().filter_map(|worker| worker.device_memory()).collect();
        Self {
            step,
            workers: run.layout.cluster.ranks,
            is_on_gpus,
            busy: (busy / step).clamp(0.0, 1.0),
            copying: (copying / step).clamp(0.0, 1.0),
            sent: sent_in_a_step(run),
            memory: peak.map(|peak| if is_on_gpus { peak + CONTEXT } else { peak }),
            device_memory: (!capacities.is_empty()).then(|| mean(capacities)),
        }
    }

    pub(super) fn beside(&self, other: &Self) -> SlicedSpeed {
        let stretch_at_random = 1.0 + self.busy * other.busy + self.copying * other.copying;
        let stretch_in_step = (self.busy + other.busy).max(self.copying + other.copying).clamp(1.0, stretch_at_random);
        SlicedSpeed { at_random: stretch_at_random.recip(), in_step: stretch_in_step.recip() }
    }
}

/// By the first worker.
fn sent_in_a_step(run: &Run) -> Bytes {
    let mut sent = Bytes::ZERO;
    for collective in run.collectives.iter().filter(|collective| collective.is_steady) {
        if collective.processes.contains(&ProcessIndex::FIRST)
            && let Some(size) = collective.size
        {
            sent += Traffic::new(&collective.op, collective.ranks, size, Strategy::Ring).bytes;
        }
    }
    sent / run.workers[ProcessIndex::FIRST].steady_steps.len().max(1) as f64
}
