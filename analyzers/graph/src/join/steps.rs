//! The job's steps, and which of them its figures are taken from.

use std::collections::BTreeMap;

use marey_format::internal::Nanos;
use typed_index_collections::TiVec;

use crate::base::{JobStepIndex, ProcessIndex, StepIndex, StepNumber, median};
use crate::load::{LONGEST_WARM_UP, Processes, Selection};
use crate::rank::marks::MarkedStep;
use crate::rank::profile::StepProfile;

/// The steps that follow the very first one are warm-up while they take this many times the median.
const SLOW_START: f64 = 1.5;

pub(super) type JobSteps = TiVec<JobStepIndex, JobStep>;

#[derive(Clone, Debug)]
pub struct JobStep {
    pub number: StepNumber,
    /// One for each rank that finished it, in the order of the ranks.
    pub members: Vec<StepMember>,
    /// No rank recorded the step just before it.
    pub opens_window: bool,
    /// Every rank recorded its operators.
    pub has_operators: bool,
    /// It is one of the steps with operators that together stand for all steps.
    pub is_sampled: bool,
    /// Some rank's GPU was timed by events, which do not show when it was idle.
    pub is_between_events: bool,
    /// Some rank compiled, saved a checkpoint or evaluated in it.
    pub has_break: bool,
    pub selected: bool,
    pub warm_up: bool,
    /// Only a part of it was recorded, so its length says nothing.
    pub is_partial: bool,
    /// It is selected, whole, not warm-up, and recorded by all ranks at one level of detail.
    pub settled: bool,
    /// It is settled, and has no break unless most steps have one. Figures are taken from the steady steps.
    pub steady: bool,
}

/// One step of one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StepMember {
    pub process: ProcessIndex,
    pub step: StepIndex,
}

impl StepMember {
    pub(super) fn profile_in(self, processes: &Processes) -> &StepProfile {
        &processes[self.process].profile[self.step]
    }

    pub(crate) fn mark_in(self, processes: &Processes) -> &MarkedStep {
        &processes[self.process].marks.steps[self.step]
    }

    fn opens_window_in(self, processes: &Processes) -> bool {
        self.mark_in(processes).opens_window
    }
}

/// Lines up the processes' steps by their numbers. None is classified yet.
pub(super) fn collect_steps(processes: &Processes, selection: &Selection) -> JobSteps {
    let mut by_number = BTreeMap::<StepNumber, Vec<StepMember>>::new();
    for (index, process) in processes.iter_enumerated() {
        for (step, profile) in process.profile.iter_enumerated() {
            let members = by_number.entry(profile.number).or_default();
            // If a rank recorded a step twice, the first counts.
            if members.last().is_none_or(|last| processes[last.process].rank != process.rank) {
                members.push(StepMember { process: index, step });
            }
        }
    }
    let mut steps = TiVec::with_capacity(by_number.len());
    for (number, members) in by_number {
        steps.push(JobStep {
            number,
            opens_window: members.iter().all(|member| member.opens_window_in(processes)),
            has_operators: members.iter().all(|member| member.profile_in(processes).has_operators),
            is_sampled: false,
            is_between_events: members.iter().any(|member| member.mark_in(processes).is_between_events()),
            has_break: members.iter().any(|member| member.profile_in(processes).has_break),
            members,
            selected: selection.has_step(number.0),
            warm_up: false,
            is_partial: false,
            settled: false,
            steady: false,
        });
    }
    steps
}

/// How many of a run's first steps are warm-up, given their durations and that of a usual step.
pub fn slow_start(durations: impl Iterator<Item = Nanos>, usual: Nanos) -> usize {
    let slow = durations.skip(1).take_while(|duration| duration.0 as f64 > usual.0 as f64 * SLOW_START).count();
    (1 + slow).min(LONGEST_WARM_UP)
}

/// Flags the warm-up, partial, settled and steady steps. Returns how many steps are not steady only because some rank
/// lacks them or has another detail.
///
/// The steps before `first_kept` were deleted to keep the trace within a size.
pub(crate) fn classify_steps(
    steps: &mut JobSteps,
    processes: &Processes,
    durations: &[Nanos],
    first_kept: Option<i64>,
) -> usize {
    flag_warm_up_and_partial(steps, processes, durations, first_kept);
    // Figures need at least one step, so neither flag may take them all.
    if !steps.iter().any(|step| step.selected && !step.is_partial) {
        for step in steps.iter_mut() {
            step.is_partial = false;
        }
    }
    let mut candidates: Vec<_> = steps.iter_mut().filter(|step| step.selected && !step.is_partial).collect();
    if candidates.iter().all(|step| step.warm_up) {
        let still_warm_up = usize::from(candidates.len() > 1);
        for step in &mut candidates[still_warm_up..] {
            step.warm_up = false;
        }
    }
    candidates.retain(|step| !step.warm_up);
    flag_steady(candidates, processes)
}

fn flag_warm_up_and_partial(steps: &mut JobSteps, processes: &Processes, durations: &[Nanos], first_kept: Option<i64>) {
    // In a recording that begins in mid-run, a slow step is a fault like any other.
    let mut slow_steps = 0;
    if steps[JobStepIndex::FIRST].number == StepNumber(0) {
        let usual = median(durations.iter().copied()).unwrap_or_default();
        slow_steps = slow_start(durations.iter().copied(), usual);
    }
    let are_single_samples = steps.iter().all(|step| step.opens_window);
    for index in steps.keys() {
        let is_stub = is_stub(steps, index, processes);
        let step = &mut steps[index];
        // Ranks enter a window at different times, so its first step is no measure of the others.
        let enters_window = !are_single_samples && step.members.iter().any(|member| member.opens_window_in(processes));
        // After deleted steps the job was in full swing, and only what led into the step is gone.
        let follows_deleted = enters_window && step.number.0 > 0 && first_kept == Some(step.number.0);
        step.is_partial |= follows_deleted || is_stub;
        step.warm_up = (enters_window && !follows_deleted) || index.get() < slow_steps;
    }
}

/// torch.profiler marks a step from the last call of `step()` until it stops, in which next to nothing happens.
fn is_stub(steps: &JobSteps, index: JobStepIndex, processes: &Processes) -> bool {
    let Some(previous) = index.previous().map(|previous| &steps[previous]) else { return false };
    let step = &steps[index];
    let ends_window = !step.opens_window && steps.get(index.next()).is_none_or(|next| next.opens_window);
    ends_window
        && step.has_operators
        && previous.has_operators
        && calls_per_rank(step, processes) * 10 < calls_per_rank(previous, processes)
}

/// The operators and kernels of a step's average rank.
fn calls_per_rank(step: &JobStep, processes: &Processes) -> i64 {
    let mut calls = 0;
    for member in &step.members {
        let profile = member.profile_in(processes);
        calls += profile.operators.iter().chain(&profile.kernels).map(|(_, total)| total.calls).sum::<i64>();
    }
    calls / step.members.len() as i64
}

/// How completely a step was recorded. Only the most complete steps are settled.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Completeness {
    ranks: usize,
    has_one_detail: bool,
}

fn completeness(step: &JobStep, processes: &Processes) -> Completeness {
    let is_all_light = step.members.iter().all(|member| !member.profile_in(processes).has_operators);
    Completeness { ranks: step.members.len(), has_one_detail: step.has_operators || is_all_light }
}

/// Returns how many of the candidates were recorded less completely than the best.
fn flag_steady(candidates: Vec<&mut JobStep>, processes: &Processes) -> usize {
    // A checkpoint or an evaluation is no fault of the rank that does it. Where most steps have one, it is the job.
    let are_breaks_rare = candidates.iter().filter(|step| step.has_break).count() * 2 < candidates.len();
    let is_usual = |step: &JobStep| !(are_breaks_rare && step.has_break);
    let best = candidates.iter().filter(|step| is_usual(step)).map(|step| completeness(step, processes)).max();
    let mut incomplete = 0;
    for step in candidates {
        step.settled = Some(completeness(step, processes)) == best;
        step.steady = step.settled && is_usual(step);
        if is_usual(step) && !step.settled {
            incomplete += 1;
        }
    }
    incomplete
}
