//! A recorded pipeline's step with any number of microbatches.

use marey_format::internal::Nanos;
use marey_graph::{CollectiveIndex, Cost, Edits, RankNumber, median, ratio};

use super::schedule::{Stage, replay_schedule};
use crate::base::{Error, Time, mean, refuse};
use crate::measure::{Collective, Pipeline, Run, Worker};

/// A backward pass computes two products for each one of the forward pass.
const BACKWARD_SHARE: f64 = 2.0 / 3.0;
/// A schedule that misses the recorded step by more is not the one that ran.
const WORST_FIT: f64 = 0.25;

/// `work` gives a worker's time in all its passes, and `message` a message's time for a recorded microbatch.
pub(crate) fn laid_out_step(
    run: &Run,
    pipeline: Pipeline,
    microbatches: i64,
    work: &dyn Fn(&Worker) -> Time,
    message: &dyn Fn(CollectiveIndex) -> Nanos,
) -> Nanos {
    let messages = run.collectives.iter_enumerated().filter(|(_, collective)| is_steady_message(collective));
    let recorded_message = median(messages.map(|(index, _)| message(index))).unwrap_or_default();
    let message = Time::from(recorded_message) * pipeline.microbatches as f64 / microbatches as f64;

    let stage = |ranks: &Vec<RankNumber>| {
        let workers = run.steady_workers().filter(|worker| ranks.contains(&worker.rank));
        let pass = mean(workers.clone().map(work)) / microbatches as f64;
        Stage {
            forward: (pass * (1.0 - BACKWARD_SHARE)).rounded(),
            backward: (pass * BACKWARD_SHARE).rounded(),
            message: message.rounded(),
            update: mean(workers.map(|worker| worker.load.fixed)).rounded(),
        }
    };
    let stages: Vec<_> = run.layout.stages.iter().map(stage).collect();
    replay_schedule(pipeline.schedule, &stages, microbatches as usize)
}

/// Refuses a pipeline whose schedule is neither of the known ones.
pub(crate) fn check_schedule(run: &Run, pipeline: Pipeline) -> Result<(), Error> {
    let recorded_work = |worker: &Worker| worker.load.variable.max(worker.load.feeding);
    let recorded_message = |index: CollectiveIndex| run.collectives[index].length();
    let laid_out = laid_out_step(run, pipeline, pipeline.microbatches, &recorded_work, &recorded_message);
    let misfit = (ratio(laid_out, run.replay_step(&only_the_schedule(run))?) - 1.0).abs();

    if run.skips_stages() || misfit > WORST_FIT {
        refuse!(
            "the recorded pipeline does not behave like 1F1B or GPipe with {} microbatches, and no other schedule is \
             modelled; record it with the count that you want",
            pipeline.microbatches
        );
    }
    Ok(())
}

fn is_steady_message(collective: &Collective) -> bool {
    collective.is_steady && collective.is_message
}

/// Removes what a schedule does not account for.
fn only_the_schedule(run: &Run) -> Edits {
    let mut edits = Edits::without([Cost::DataLoading, Cost::Gc, Cost::Stall]);
    edits.dropped = run.collectives.keys().filter(|&index| !run.collectives[index].is_message).collect();
    edits
}
