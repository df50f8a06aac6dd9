//! One replay of a scenario, in which an uncertain cost may be pushed to one of its bounds.

use marey_format::internal::Nanos;
use marey_graph::{Cost, Edits, ProcessIndex, ratio};
use typed_index_collections::TiVec;

use super::scenario::Scenario;
use crate::base::{Error, Side, Time, mean};
use crate::measure::{Pipeline, Worker};
use crate::model::{Factors, busy_time, laid_out_step, work_edit};

/// A recording in which little overlapped says too little to be multiplied further.
const MOST_OVERLAP_FACTOR: f64 = 3.0;

/// How a trial departs from the likeliest costs.
#[derive(Clone, Copy)]
pub(super) struct Lean {
    /// The bound that the work of a new batch size takes.
    pub batch: Option<Side>,
    /// Factors on kernels that moved to another GPU, and on all transfers.
    pub gpu: f64,
    pub links: f64,
    /// Gloo's threads no longer take the core from the work.
    pub without_run_queue: bool,
}

impl Lean {
    pub(super) const NONE: Self = Self { batch: None, gpu: 1.0, links: 1.0, without_run_queue: false };
}

pub(super) struct Trial {
    pub step: Nanos,
    /// The mean time that a rank computes in the step.
    pub busy: Time,
}

pub(super) fn run_trial(scenario: &Scenario, lean: Lean) -> Result<Trial, Error> {
    let run = scenario.run;
    let mut edits = Edits { transfer_factor: Some(lean.links), ..scenario.transfers.clone() };
    if lean.without_run_queue {
        edits.removed.push(Cost::RunQueue);
    }
    let busy: TiVec<ProcessIndex, Time> =
        run.workers.iter().map(|worker| edit_worker(scenario, worker, lean, &mut edits)).collect();

    let mut step = run.replay_step(&edits)?;
    if let Some(pipeline) = run.pipeline
        && let Some(microbatches) = scenario.asked.microbatches
    {
        // No schedule is shorter than the busiest rank's work.
        let shortest = busy.iter().copied().fold(Time::ZERO, Time::max).rounded().min(step);
        step = shortest.max(step + bubble_change(scenario, pipeline, microbatches, &busy, lean));
    }
    Ok(Trial { step, busy: mean(run.steady_workers().map(|worker| busy[worker.process])) })
}

/// Adds a worker's change to the edits, and gives the time that it then computes in a step.
fn edit_worker(scenario: &Scenario, worker: &Worker, lean: Lean, edits: &mut Edits) -> Time {
    let process = scenario.run.job.process(worker.process);
    let change = &scenario.changes[worker.process];
    let to_bound = lean.batch.map_or(1.0, |side| change.bounds.on(side));
    let factors = Factors { variable: change.factors.variable * to_bound, ..change.factors };

    let mut edit = work_edit(worker, process, factors);
    if let Some(moved) = &change.moved {
        for (kernel, factor) in moved.factors.iter_enumerated() {
            edit.scale_kernel(kernel, factor * lean.gpu);
        }
    }
    if scenario.overlap_factor != 1.0 && !process.has_kernels() {
        for step in &process.profile {
            let share_of_gloo = 1.0 - ratio(step.foreign_queue, step.costs[Cost::RunQueue]).min(1.0);
            edit.scale(
                step.number,
                Cost::RunQueue,
                1.0 + share_of_gloo * (scenario.overlap_factor.min(MOST_OVERLAP_FACTOR) - 1.0),
            );
        }
    }
    let busy = busy_time(worker, process, factors, &edit);

    let with_hooks = edits.process(worker.process);
    edit.hooks = std::mem::take(&mut with_hooks.hooks);
    *with_hooks = edit;
    busy
}

/// The graph has the recorded microbatches, grown to hold the new work. Another count of them changes the bubble.
fn bubble_change(
    scenario: &Scenario,
    pipeline: Pipeline,
    microbatches: i64,
    busy: &TiVec<ProcessIndex, Time>,
    lean: Lean,
) -> Nanos {
    let run = scenario.run;
    let work = |worker: &Worker| {
        let feeding = worker.load.feeding * scenario.changes[worker.process].factors.feeding;
        feeding.max(busy[worker.process] - worker.load.fixed)
    };
    let message = |index| {
        let price = scenario.transfers.prices.get(&index);
        let length = price.map_or(run.collectives[index].length(), |price| price.total());
        (Time::from(length) * lean.links).rounded()
    };
    let step_with = |microbatches| laid_out_step(run, pipeline, microbatches, &work, &message);
    step_with(microbatches) - step_with(pipeline.microbatches)
}
