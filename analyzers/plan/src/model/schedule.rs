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

/// The length of a step. An interleaved schedule needs a multiple of its ranks as the number of microbatches.
pub(crate) fn replay_schedule(schedule: Schedule, stages: &[Stage], microbatches: usize) -> Nanos {
    let mut timetable = Timetable::default();
    let forward: Vec<_> = stages.iter().map(|stage| add_passes(&mut timetable, stage.forward, microbatches)).collect();
    let backward: Vec<_> =
        stages.iter().map(|stage| add_passes(&mut timetable, stage.backward, microbatches)).collect();
    let ranks = stages.len() / schedule.chunks();
    for rank in 0..ranks {
        let own_forward = in_rounds(forward.iter().skip(rank).step_by(ranks), ranks);
        let own_backward = in_rounds(backward.iter().skip(rank).step_by(ranks).rev(), ranks);
        let ahead = schedule.in_flight(rank, ranks, microbatches);
        for pair in running_order(&own_forward, &own_backward, ahead).windows(2) {
            timetable.delay(pair[0].end, pair[1].start, Nanos(0));
        }
    }

    let step_end = timetable.moment();
    for (index, stage) in stages.iter().enumerate() {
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

/// A rank takes as many microbatches as there are ranks through each of its stages in turn, and then the next ones.
fn in_rounds<'a>(stages: impl Iterator<Item = &'a Vec<Pass>>, ranks: usize) -> Vec<Pass> {
    let mut rounds: Vec<_> = stages.map(|passes| passes.chunks(ranks)).collect();
    let mut order = Vec::new();
    for _ in 0..rounds[0].len() {
        order.extend(rounds.iter_mut().filter_map(Iterator::next).flatten());
    }
    order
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Narayanan et al. (2021) give the bubble as `(ranks - 1) / chunks` passes.
    #[test]
    fn interleaving_divides_the_bubble_by_the_chunks() {
        for (ranks, chunks, microbatches) in [(2, 2, 2), (4, 2, 8), (4, 3, 4), (8, 5, 32)] {
            let stage = Stage { forward: Nanos(10), backward: Nanos(20), ..Stage::default() };
            let step = replay_schedule(Schedule::Interleaved { chunks }, &vec![stage; ranks * chunks], microbatches);
            assert_eq!(step, Nanos(30 * (microbatches * chunks + ranks - 1) as i64), "{ranks} {chunks} {microbatches}");
        }
    }
}
