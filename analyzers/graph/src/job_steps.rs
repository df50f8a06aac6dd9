//! The job's steps, and which of them its figures are taken from.

use std::collections::BTreeMap;

use marey_format::internal::Nanos;

use crate::median;
use crate::part::Part;
use crate::selection::Selection;

/// The steps that follow the very first one are warm-up while they take this many times the median.
const SLOW_START: f64 = 1.5;
pub(crate) const LONGEST_WARM_UP: usize = 5;

#[derive(Clone, Debug)]
pub struct JobStep {
    pub number: i64,
    /// Each rank that finished it, as an index into [`crate::Job::parts`] and one into that part's profile.
    pub members: Vec<(usize, usize)>,
    pub opens_window: bool,
    pub selected: bool,
    pub warm_up: bool,
    /// Selected, whole, not warm-up or interrupted, and recorded by all ranks at one level of detail.
    pub steady: bool,
    /// Some rank compiled, saved a checkpoint or evaluated in it.
    pub has_break: bool,
    /// Steady, or so but for a compilation, a checkpoint or an evaluation.
    pub settled: bool,
    /// Only a part of it was recorded, so its length says nothing.
    pub is_partial: bool,
}

pub(crate) fn collect(parts: &[Part], selection: &Selection) -> Vec<JobStep> {
    let mut members = BTreeMap::<i64, Vec<(usize, usize)>>::new();
    for (index, part) in parts.iter().enumerate() {
        for (step, profile) in part.profile.iter().enumerate() {
            let members = members.entry(profile.number).or_default();
            if members.last().is_none_or(|&(other, _)| parts[other].rank != part.rank) {
                members.push((index, step));
            }
        }
    }
    let step = |(number, members): (i64, Vec<(usize, usize)>)| JobStep {
        number,
        opens_window: members.iter().all(|&(part, step)| parts[part].skeleton.step_nodes[step].opening.is_some()),
        has_break: members.iter().any(|&(part, step)| parts[part].profile[step].is_interrupted),
        members,
        selected: selection.has_step(number),
        warm_up: false,
        steady: false,
        settled: false,
        is_partial: false,
    };
    members.into_iter().map(step).collect()
}

/// How many of a job's first steps are warm-up.
pub fn slow_start(durations: impl Iterator<Item = Nanos>, usual: Nanos) -> usize {
    let slow = durations.skip(1).take_while(|duration| duration.0 as f64 > usual.0 as f64 * SLOW_START).count();
    (1 + slow).min(LONGEST_WARM_UP)
}

/// Flags warm-up and steady steps, and returns how many others were left out of the figures.
///
/// The steps before `first_kept` were deleted to keep within a size.
pub(crate) fn classify(steps: &mut [JobStep], parts: &[Part], durations: &[Nanos], first_kept: Option<i64>) -> usize {
    let usual = median(durations.iter().copied()).unwrap_or_default();
    // In a recording that begins in mid-run, a slow step is a fault like any other.
    let slow_start = if steps[0].number == 0 { slow_start(durations.iter().copied(), usual) } else { 0 };
    let are_samples = steps.iter().all(|step| step.opens_window);
    for index in 0..steps.len() {
        // Ranks enter a window at different times, so its first step is no measure of the others.
        let opens = |&(part, step): &(usize, usize)| parts[part].skeleton.step_nodes[step].opening.is_some();
        let enters = !are_samples && steps[index].members.iter().any(opens);
        // The job was in full swing there, and only what led into the step is gone.
        let follows_deleted = enters && first_kept.is_some_and(|first| first > 0 && first == steps[index].number);
        steps[index].is_partial |= follows_deleted || is_stub(steps, index, parts);
        steps[index].warm_up = (enters && !follows_deleted) || index < slow_start;
    }
    if !steps.iter().any(|step| step.selected && !step.is_partial) {
        steps.iter_mut().for_each(|step| step.is_partial = false);
    }
    let mut candidates: Vec<_> = steps.iter_mut().filter(|step| step.selected && !step.is_partial).collect();
    if candidates.iter().all(|step| step.warm_up) {
        let first = usize::from(candidates.len() > 1);
        candidates.iter_mut().skip(first).for_each(|step| step.warm_up = false);
    }

    let standing = |step: &JobStep| {
        let mut levels = step.members.iter().map(|&(part, step)| parts[part].profile[step].has_operators);
        let first = levels.next();
        (step.members.len(), levels.all(|level| Some(level) == first))
    };
    candidates.retain(|step| !step.warm_up);
    // A checkpoint or an evaluation is no fault of the rank that does it. Where most steps have one, it is the job.
    let are_breaks_rare = candidates.iter().filter(|step| step.has_break).count() * 2 < candidates.len();
    let is_usual = |step: &JobStep| !(are_breaks_rare && step.has_break);
    let best = candidates.iter().filter(|step| is_usual(step)).map(|step| standing(step)).max();
    let mut uneven = 0;
    for step in candidates {
        step.settled = Some(standing(step)) == best;
        step.steady = step.settled && is_usual(step);
        uneven += usize::from(is_usual(step) && !step.steady);
    }
    uneven
}

/// torch.profiler marks a step from the last call of `step()` until it stops, in which next to nothing happens.
fn is_stub(steps: &[JobStep], index: usize, parts: &[Part]) -> bool {
    let ends_window = !steps[index].opens_window && steps.get(index + 1).is_none_or(|next| next.opens_window);
    let calls = |step: &JobStep| {
        let profiles = step.members.iter().map(|&(part, step)| &parts[part].profile[step]);
        let totals = profiles.clone().flat_map(|profile| profile.operators.iter().chain(&profile.kernels));
        let calls = totals.map(|(_, total)| total.calls).sum::<i64>() / step.members.len() as i64;
        profiles.clone().all(|profile| profile.has_operators).then_some(calls)
    };
    ends_window
        && index > 0
        && calls(&steps[index]).zip(calls(&steps[index - 1])).is_some_and(|(own, usual)| own * 10 < usual)
}
