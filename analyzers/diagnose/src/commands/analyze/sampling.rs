//! Which blocks of a very long run are replayed, and which steps of a block give its critical path.
//!
//! A straggler that comes or goes changes the step time, which the `steps` table shows without a replay. So of a
//! stretch of blocks with one mean step time, only the first and the last are replayed, unless their verdicts differ.

use std::ops::Range;

use marey_format::internal::Nanos;
use marey_graph::{JobStepIndex, Selection, mean, ratio};

use crate::history::{Attempt, StepTime};

/// A run of up to this many blocks is replayed whole.
const ALWAYS_REPLAYED: usize = 6;
/// The mean step times of a stretch are within this ratio of each other. A straggler must cost 3% to be reported.
const SAME_STEP_TIME: f64 = 1.02;

/// The path of a long run is taken from about this many steps, to bound its time and memory.
const MOST_PATHS: usize = 500;
/// Paths are taken from this many steps in a row, since single steps at a stride could fall in with a periodic pause.
const PATHS_IN_A_ROW: usize = 50;

/// Divides the blocks into stretches, as ranges of their positions.
pub(super) fn stretches(blocks: &[Selection], attempt: &Attempt) -> Vec<Range<usize>> {
    if blocks.len() <= ALWAYS_REPLAYED {
        return (0..blocks.len()).map(|position| position..position + 1).collect();
    }
    let mut stretches = Vec::<Range<usize>>::new();
    let mut shortest = Nanos(0);
    let mut longest = Nanos(0);
    for (position, block) in blocks.iter().enumerate() {
        let steady = marked_steps(block, attempt).filter(|step| step.steady);
        let step_time = mean(steady.map(|step| step.duration));
        shortest = shortest.min(step_time);
        longest = longest.max(step_time);
        match stretches.last_mut() {
            Some(stretch) if shortest > Nanos(0) && ratio(longest, shortest) <= SAME_STEP_TIME => stretch.end += 1,
            _ => {
                stretches.push(position..position + 1);
                shortest = step_time;
                longest = step_time;
            }
        }
    }
    stretches
}

/// The steps of a block as their marks time them, which needs no replay.
pub(super) fn marked_steps(block: &Selection, attempt: &Attempt) -> impl Iterator<Item = StepTime> {
    attempt.settled().iter().filter(|step| block.has_step(step.number.0)).map(StepTime::marked)
}

/// From how many steps each replayed block's path is taken.
pub(super) fn paths_per_block(stretches: &[Range<usize>]) -> usize {
    let replayed_blocks: usize = stretches.iter().map(|stretch| stretch.len().min(2)).sum();
    (MOST_PATHS / replayed_blocks.max(1)).max(PATHS_IN_A_ROW)
}

/// About `most` of these steps, in rows that are spread over them.
pub(super) fn steps_for_paths(steps: Vec<JobStepIndex>, most: usize) -> Vec<JobStepIndex> {
    if steps.len() <= most {
        return steps;
    }
    let row_count = most.div_ceil(PATHS_IN_A_ROW);
    let mut sampled = Vec::new();
    for section in steps.chunks(steps.len().div_ceil(row_count)) {
        let start = section.len().saturating_sub(PATHS_IN_A_ROW) / 2;
        sampled.extend(section[start..].iter().take(PATHS_IN_A_ROW));
    }
    sampled
}
