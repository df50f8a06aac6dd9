//! A pipeline's schedule, laid out for any stages and any number of microbatches, and replayed.

use marey_format::internal::Nanos;
use marey_graph::{Moment, Timetable};

use crate::measure::Schedule;

/// The times of one microbatch in a stage, and the stage's work after the last.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Stage {
    pub forward: Nanos,
    pub backward: Nanos,
    /// To the next stage, or back from it.
    pub message: Nanos,
    pub update: Nanos,
}

/// The length of a step.
pub(crate) fn replay_schedule(schedule: Schedule, stages: &[Stage], microbatches: usize) -> Nanos {
    let mut timetable = Timetable::default();
    let forward: Vec<_> = stages.iter().map(|stage| add_passes(&mut timetable, stage.forward, microbatches)).collect();
    let backward: Vec<_> =
        stages.iter().map(|stage| add_passes(&mut timetable, stage.backward, microbatches)).collect();
    let step_end = timetable.moment();
    for (index, stage) in stages.iter().enumerate() {
        let ahead = schedule.in_flight(index, stages.len(), microbatches);
        for pair in running_order(&forward[index], &backward[index], ahead).windows(2) {
            timetable.delay(pair[0].end, pair[1].start, Nanos(0));
        }
        timetable.delay(backward[index][microbatches - 1].end, step_end, stage.update);

        let next = index + 1;
        if next < stages.len() {
            for microbatch in 0..microbatches {
                timetable.delay(forward[index][microbatch].end, forward[next][microbatch].start, stage.message);
                timetable.delay(backward[next][microbatch].end, backward[index][microbatch].start, stage.message);
            }
        }
    }
    timetable.replay().map_or(Nanos(0), |time_of| time_of(step_end))
}

/// One microbatch's forward or backward pass through one stage.
#[derive(Clone, Copy)]
struct Pass {
    start: Moment,
    end: Moment,
}

fn add_passes(timetable: &mut Timetable, length: Nanos, microbatches: usize) -> Vec<Pass> {
    let mut passes = Vec::with_capacity(microbatches);
    for _ in 0..microbatches {
        let pass = Pass { start: timetable.moment(), end: timetable.moment() };
        timetable.delay(pass.start, pass.end, length);
        passes.push(pass);
    }
    passes
}

/// A stage runs some forward passes ahead, and then one more after each backward pass.
fn running_order(forward: &[Pass], backward: &[Pass], ahead: usize) -> Vec<Pass> {
    let mut order = Vec::with_capacity(forward.len() + backward.len());
    order.extend_from_slice(&forward[..ahead]);
    for (microbatch, &pass) in backward.iter().enumerate() {
        order.push(pass);
        order.extend(forward.get(microbatch + ahead));
    }
    order
}
