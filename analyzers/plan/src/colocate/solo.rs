//! What a job's own trace says about how it would share.

use marey_graph::{BarKind, Cost};

use crate::base::config::Strategy;
use crate::measure::run::Run;
use crate::model::link::Traffic;
use crate::{mean, middle};

/// Shares are of its step, on the busiest rank.
#[derive(Clone, Copy, Debug)]
pub(super) struct Solo {
    pub step_ns: f64,
    pub workers: i64,
    pub is_on_gpus: bool,
    /// Of its GPU, or of a core if it has none.
    pub busy: f64,
    /// Of the bus to the host.
    pub copying: f64,
    /// What each worker sends in a step.
    pub sent_bytes: f64,
    pub memory_bytes: Option<f64>,
    pub device_bytes: Option<f64>,
}

/// A process's CUDA context and its libraries' workspaces.
const CONTEXT_BYTES: f64 = 600e6;

impl Solo {
    pub(super) fn of(run: &Run) -> Self {
        let (step_ns, is_on_gpus) = (run.measured_step().0.max(1) as f64, run.layout.is_on_gpus);
        let (mut busy, mut copying) = (0.0, 0.0);
        for (worker, part) in run.workers.iter().zip(&run.job.parts).filter(|(worker, _)| !worker.steps.is_empty()) {
            let mut copies = vec![0.0; part.profile.len()];
            let over_the_bus =
                part.tasks().filter(|it| it.kind == BarKind::Memory && crate::model::gpus::crosses_the_bus(it.name));
            over_the_bus.for_each(|task| task.step.into_iter().for_each(|step| copies[step] += task.busy.0 as f64));
            let costs: &[_] = if is_on_gpus { &[Cost::Device] } else { &[Cost::Work, Cost::Gc] };
            let own = |&step: &usize| {
                costs.iter().map(|&cost| part.profile[step].costs[cost].0 as f64).sum::<f64>() - copies[step]
            };
            busy = middle(worker.steps.iter().map(own)).max(busy);
            copying = middle(worker.steps.iter().map(|&step| copies[step])).max(copying);
        }
        let steady = run.exchanges.iter().filter(|it| it.is_steady && it.parts.contains(&0));
        let sent =
            steady.filter_map(|it| Some(Traffic::of(&it.op, it.ranks, it.size?, Strategy::Ring).bytes)).sum::<f64>();
        let peaks = run.workers.iter().filter_map(|worker| Some(worker.memory?.peak));
        let capacities: Vec<_> =
            run.workers.iter().filter_map(|worker| Some(worker.device.as_ref()?.memory_bytes? as f64)).collect();
        Self {
            busy: (busy / step_ns).clamp(0.0, 1.0),
            copying: (copying / step_ns).clamp(0.0, 1.0),
            sent_bytes: sent / run.workers[0].steps.len().max(1) as f64,
            memory_bytes: peaks.reduce(f64::max).map(|peak| peak + if is_on_gpus { CONTEXT_BYTES } else { 0.0 }),
            device_bytes: (!capacities.is_empty()).then(|| mean(capacities)),
            workers: run.layout.cluster.ranks,
            step_ns,
            is_on_gpus,
        }
    }

    /// Its speed under time slicing: if the two meet at random, and if they fall into step.
    pub(super) fn beside(&self, other: &Self) -> [f64; 2] {
        let at_random = 1.0 + self.busy * other.busy + self.copying * other.copying;
        let in_step = (self.busy + other.busy).max(self.copying + other.copying).clamp(1.0, at_random);
        [at_random.recip(), in_step.recip()]
    }
}
