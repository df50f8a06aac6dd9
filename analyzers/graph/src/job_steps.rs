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
        members,
        selected: selection.has_step(number),
        warm_up: false,
        steady: false,
    };
    members.into_iter().map(step).collect()
}

/// Flags warm-up and steady steps, and returns how many others were left out of the figures.
pub(crate) fn classify(steps: &mut [JobStep], parts: &[Part], durations: &[Nanos]) -> usize {
    let usual = median(durations.iter().copied()).unwrap_or_default().0 as f64;
    let slow = durations.iter().skip(1).take_while(|duration| duration.0 as f64 > usual * SLOW_START).count();
    // In a recording that begins in mid-run, a slow step is a fault like any other.
    let slow_start = if steps[0].number == 0 { (1 + slow).min(LONGEST_WARM_UP) } else { 0 };
    let are_samples = steps.iter().all(|step| step.opens_window);
    for (index, step) in steps.iter_mut().enumerate() {
        // Ranks enter a window at different times, so its first step is no measure of the others.
        let enters = step.members.iter().any(|&(part, step)| parts[part].skeleton.step_nodes[step].opening.is_some());
        step.warm_up = (enters && !are_samples) || index < slow_start;
    }
    let stubs: Vec<_> = (0..steps.len()).map(|index| is_stub(steps, index, parts)).collect();
    let has_whole = steps.iter().zip(&stubs).any(|(step, is_stub)| step.selected && !is_stub);
    let chosen = steps.iter_mut().zip(stubs).filter(|(step, is_stub)| step.selected && !(has_whole && *is_stub));
    let mut candidates: Vec<_> = chosen.map(|(step, _)| step).collect();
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
    let is_interrupted =
        |step: &JobStep| step.members.iter().any(|&(part, step)| parts[part].profile[step].is_interrupted);
    if candidates.iter().filter(|step| is_interrupted(step)).count() * 2 < candidates.len() {
        candidates.retain(|step| !is_interrupted(step));
    }
    let best = candidates.iter().map(|step| standing(step)).max();
    candidates.iter_mut().for_each(|step| step.steady = Some(standing(step)) == best);
    candidates.iter().filter(|step| !step.steady).count()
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
