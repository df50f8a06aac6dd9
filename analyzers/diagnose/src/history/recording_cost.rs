//! How much longer a step takes for being recorded in full.

use marey_format::internal::Nanos;
use marey_graph::median;

use super::step_time::StepTime;

/// The two sides of a change of detail are each taken from at most so many steps, and at least so many.
const MOST_STEPS: usize = 32;
const FEWEST_STEPS: usize = 8;

/// From the steady steps on both sides of where full steps first give way to light ones. `None` if they never do.
pub(crate) fn cost_of_full_steps(steps: &[StepTime]) -> Option<Nanos> {
    let steady: Vec<_> = steps.iter().filter(|step| step.steady).collect();
    let runs: Vec<_> = steady.chunk_by(|a, b| a.is_full == b.is_full).filter(|run| run.len() >= FEWEST_STEPS).collect();
    let pair = runs.windows(2).find(|pair| pair[0][0].is_full && !pair[1][0].is_full)?;
    let in_full = median(pair[0].iter().rev().take(MOST_STEPS).map(|step| step.duration))?;
    let in_light = median(pair[1].iter().take(MOST_STEPS).map(|step| step.duration))?;
    Some((in_full - in_light).max(Nanos(0)))
}
