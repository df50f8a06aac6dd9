//! Which full steps stand for a run that is mostly light.
//!
//! Full steps come at the start and when the job has slowed down, so they are no fair sample of it. They are sorted by
//! how fast the light steps around them were, and each such pace keeps a share of them that is like its share of the
//! run.

use marey_format::internal::Nanos;

use super::steps::JobStep;
use crate::base::{median, ratio};

/// A pace is the median of this many light steps.
const NEIGHBOURS: usize = 16;
/// Paces within this ratio of each other are the same.
const SAME_PACE: f64 = 1.15;
/// A pace with fewer full steps does not thin out the others, which would leave too few of all.
const FEWEST_TO_COUNT: usize = 4;

struct Pace {
    step_time: Nanos,
    /// The positions of its full steps.
    full: Vec<usize>,
    /// How many steps ran at it.
    steps: usize,
}

/// The steps must be classified otherwise.
pub(crate) fn flag_sampled(steps: &mut [JobStep], durations: &[Nanos]) {
    for step in steps.iter_mut() {
        step.is_sampled = step.has_operators;
    }
    let light: Vec<_> = (0..steps.len()).filter(|&step| steps[step].steady && !steps[step].has_operators).collect();
    if light.len() < NEIGHBOURS {
        return;
    }
    let usual = |positions: &[usize]| median(positions.iter().map(|&step| durations[step])).unwrap_or_default();
    let full = (0..steps.len()).filter(|&step| steps[step].settled && steps[step].has_operators);
    let with_pace = |step: usize| {
        let first = light.partition_point(|&other| other < step).saturating_sub(NEIGHBOURS / 2);
        (usual(&light[first.min(light.len() - NEIGHBOURS)..][..NEIGHBOURS]), step)
    };
    let mut paces = sort_into_paces(full.map(with_pace).collect());
    for stretch in light.chunks(NEIGHBOURS) {
        let step_time = usual(stretch);
        if let Some(nearest) = paces.iter_mut().min_by_key(|pace| (pace.step_time - step_time).0.abs()) {
            nearest.steps += stretch.len();
        }
    }

    let share_in_full = |pace: &Pace| pace.full.len() as f64 / pace.steps as f64;
    let counted = paces.iter().filter(|pace| pace.full.len() >= FEWEST_TO_COUNT);
    let least_share = counted.map(share_in_full).fold(1.0, f64::min);
    for pace in &paces {
        let kept = (least_share * pace.steps as f64).round() as usize;
        for (place, &step) in pace.full.iter().enumerate() {
            // So many are kept, evenly spread.
            steps[step].is_sampled = (place + 1) * kept / pace.full.len() > place * kept / pace.full.len();
        }
    }
}

fn sort_into_paces(mut full: Vec<(Nanos, usize)>) -> Vec<Pace> {
    full.sort_unstable();
    let mut paces = Vec::<Pace>::new();
    for (step_time, step) in full {
        match paces.last_mut().filter(|pace| ratio(step_time, pace.step_time) <= SAME_PACE) {
            Some(pace) => {
                pace.full.push(step);
                pace.steps += 1;
            }
            None => paces.push(Pace { step_time, full: vec![step], steps: 1 }),
        }
    }
    paces
}
