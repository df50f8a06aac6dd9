//! Which blocks of a very long run `analyze` replays.
//!
//! A straggler that comes or goes changes the step time, which the `steps` table shows without a replay. So of a stretch
//! of blocks with one mean step time, only the first and the last are replayed, unless their verdicts differ.

use std::ops::Range;

use marey_format::internal::Nanos;
use marey_graph::Selection;

use crate::history::{Attempt, Entry, StepTime};
use crate::{mean, ratio};

/// A run of up to this many blocks is replayed whole.
const ALWAYS_REPLAYED: usize = 6;
/// The mean step times of a stretch are within this ratio of each other. A straggler must cost 3% to be reported.
const SAME_STEP_TIME: f64 = 1.02;

/// Divides the blocks into stretches, as ranges of their indices.
pub(crate) fn stretches(blocks: &[Selection], attempt: &Attempt) -> Vec<Range<usize>> {
    if blocks.len() <= ALWAYS_REPLAYED {
        return (0..blocks.len()).map(|index| index..index + 1).collect();
    }
    let mut stretches = Vec::<Range<usize>>::new();
    let mut shortest = Nanos(0);
    let mut longest = Nanos(0);
    for (index, block) in blocks.iter().enumerate() {
        let steady = marked_steps(block, attempt).filter(|step| step.steady);
        let step_time = mean(steady.map(|step| step.duration));
        shortest = shortest.min(step_time);
        longest = longest.max(step_time);
        match stretches.last_mut() {
            Some(stretch) if shortest > Nanos(0) && ratio(longest, shortest) <= SAME_STEP_TIME => stretch.end += 1,
            _ => {
                stretches.push(index..index + 1);
                shortest = step_time;
                longest = step_time;
            }
        }
    }
    stretches
}

/// The steps of a block as their marks time them, which needs no replay.
pub(crate) fn marked_steps(block: &Selection, attempt: &Attempt) -> impl Iterator<Item = StepTime> {
    let time = |entry: &Entry| StepTime {
        number: entry.step,
        duration: entry.duration,
        steady: entry.training() == entry.duration,
        warm_up: false,
        is_partial: false,
    };
    attempt.settled().iter().filter(|entry| block.has_step(entry.step)).map(time)
}
