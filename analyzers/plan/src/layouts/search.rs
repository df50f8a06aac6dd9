//! The best candidate of each set of degrees, with an interval around its step.
//!
//! The candidates of each set of degrees are ranked by a closed form, and the best four are laid out for the replay.
//! Interleaving must gain 3% to be chosen.

use marey_format::internal::{Nanos, stop_if_interrupted};

use super::candidate::Candidate;
use super::cost::{Device, Memory, Stages, Step, peak_memory, replay_step, rough_step};
use super::machines::Machines;
use super::workload::Workload;
use crate::base::{NINE_IN_TEN, Side, Time, log_distance};
use crate::model::{ANOTHER_GPU, ANOTHER_RUN};

/// So many of the best by the closed form are replayed.
const FINALISTS: usize = 4;
/// Interleaving is harder to set up and has costs that are not modelled, so it must gain this share of the step.
const LEAST_GAIN_OF_INTERLEAVING: f64 = 0.03;
/// How far these may be off, nine times in ten: the work of a pass as recorded, that for each doubling or halving of
/// its samples or of the tensor degree, and a transfer on a link that others share.
const RECORDED_WORK: f64 = 0.08;
const EACH_RESIZING: f64 = 0.05;
const A_BUSY_LINK: f64 = 0.4;

pub(super) struct Search<'a> {
    workload: &'a Workload,
    machines: &'a Machines,
    device: Device,
}

pub(super) struct Finalist {
    pub candidate: Candidate,
    pub step: Step,
    pub low_step: Nanos,
    pub high_step: Nanos,
    pub memory: Memory,
    pub fits: bool,
}

#[derive(Clone, Copy)]
struct Estimate {
    candidate: Candidate,
    rough_step: Time,
    memory: Memory,
}

impl<'a> Search<'a> {
    pub(super) fn new(workload: &'a Workload, machines: &'a Machines) -> Self {
        Self { workload, machines, device: Device::new(workload) }
    }

    /// The fastest that fits, or else the one that needs least memory. `None` if there are no candidates.
    pub(super) fn best_of(&self, candidates: &[Candidate]) -> Option<Finalist> {
        let mut estimates: Vec<_> = candidates.iter().map(|candidate| self.estimate(candidate)).collect();
        let smallest = *estimates.iter().min_by(|a, b| a.memory.total().total_cmp(&b.memory.total()))?;
        estimates.retain(|estimate| estimate.memory.total() <= self.machines.capacity);
        let fits = !estimates.is_empty();
        if !fits {
            estimates.push(smallest);
        }
        estimates.sort_by(|a, b| {
            handicapped(&a.candidate, a.rough_step).total_cmp(&handicapped(&b.candidate, b.rough_step))
        });

        let replay = |estimate: &Estimate| (*estimate, self.replay(&estimate.candidate, self.machines, &self.device));
        let merit = |(estimate, step): &(Estimate, Step)| handicapped(&estimate.candidate, step.length.into());
        let finalists = estimates.iter().take(FINALISTS).map(replay);
        let (Estimate { candidate, memory, .. }, step) = finalists.min_by(|a, b| merit(a).total_cmp(&merit(b)))?;
        let [low_step, high_step] = [Side::Low, Side::High].map(|side| self.bound(&candidate, step.length, side));
        Some(Finalist { candidate, step, low_step, high_step, memory, fits })
    }

    fn estimate(&self, candidate: &Candidate) -> Estimate {
        stop_if_interrupted();
        let stages = Stages::new(self.workload, candidate, self.machines, &self.device);
        Estimate { candidate: *candidate, rough_step: rough_step(&stages), memory: peak_memory(&stages) }
    }

    fn replay(&self, candidate: &Candidate, machines: &Machines, device: &Device) -> Step {
        stop_if_interrupted();
        replay_step(&Stages::new(self.workload, candidate, machines, device))
    }

    /// Computing and transfers go to their bounds in turn, and the effects add as independent errors do.
    fn bound(&self, candidate: &Candidate, step: Nanos, side: Side) -> Nanos {
        let workload = self.workload;
        let resizings = log_distance(candidate.microbatch_size as f64, workload.pass_size)
            + log_distance(candidate.degrees.tensor as f64, workload.recorded_cut.split);
        let mut work_doubt = RECORDED_WORK + EACH_RESIZING * resizings / 2.0_f64.ln();
        if workload.is_on_another_gpu {
            work_doubt = work_doubt.hypot(ANOTHER_GPU);
        }
        let factor = |doubt: f64| (1.0 + doubt).powf(side.sign());
        let trials = [
            self.replay(candidate, self.machines, &self.device.slower_by(factor(work_doubt))),
            self.replay(candidate, &self.machines.with_slower_links(factor(A_BUSY_LINK)), &self.device),
        ];
        let mut log_error = ANOTHER_RUN.hypot(NINE_IN_TEN * workload.unsteadiness);
        for trial in trials {
            log_error = log_error.hypot((Time::at_least_one(trial.length) / Time::at_least_one(step)).ln());
        }
        (Time::from(step) * (side.sign() * log_error).exp()).rounded()
    }
}

fn handicapped(candidate: &Candidate, step: Time) -> Time {
    if candidate.chunks > 1 { step * (1.0 + LEAST_GAIN_OF_INTERLEAVING) } else { step }
}
