//! The durations of a run's steps, from the replay where their rows are there, and else from their marks.

use marey_format::internal::Nanos;
use marey_graph::{Job, Replay, StepNumber};

use super::attempts::Attempt;
use super::marked_step::MarkedStep;

/// Fewer light steps are a poorer measure of the job than its full ones.
const FEWEST_LIGHT_STEPS: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct StepTime {
    pub number: StepNumber,
    pub duration: Nanos,
    pub steady: bool,
    pub warm_up: bool,
    pub is_partial: bool,
    pub is_full: bool,
}

impl StepTime {
    /// The selected steps as the replay times them, with the kernels that finish after the marks.
    pub(crate) fn replayed(job: &Job) -> impl Iterator<Item = Self> {
        Self::in_replay(job, job.baseline())
    }

    pub(crate) fn in_replay(job: &Job, replay: &Replay) -> impl Iterator<Item = Self> {
        let selected = job.steps().iter().zip(replay.durations()).filter(|(step, _)| step.selected);
        selected.map(|(step, duration)| Self {
            number: step.number,
            duration,
            steady: step.steady,
            warm_up: step.warm_up,
            is_partial: step.is_partial,
            is_full: step.has_operators,
        })
    }

    /// A step after warm-up, as its marks time it.
    pub(crate) fn marked(step: &MarkedStep) -> Self {
        let steady = step.training() == step.duration;
        Self {
            number: step.number,
            duration: step.duration,
            steady,
            warm_up: false,
            is_partial: false,
            is_full: step.is_full,
        }
    }
}

/// The steady steps that the median is taken over. They are the light ones if there are enough, since recording slows
/// those least.
pub(crate) fn timing_steps(steps: &[StepTime]) -> impl Iterator<Item = &StepTime> + Clone {
    let steady = steps.iter().filter(|step| step.steady);
    let has_light = steady.clone().filter(|step| !step.is_full).count() >= FEWEST_LIGHT_STEPS;
    steady.filter(move |step| !(has_light && step.is_full))
}

/// The steps that the mean is taken over. Their durations are the replay's, so that they agree with the median, and the
/// marks' for the steps whose rows were deleted.
pub(crate) fn after_warm_up(attempt: &Attempt, replayed: &[StepTime]) -> Vec<StepTime> {
    let whole: Vec<_> = replayed.iter().copied().filter(|step| !step.warm_up && !step.is_partial).collect();
    let first_whole = whole.first().map_or(StepNumber(i64::MAX), |step| step.number);
    let first_kept = StepNumber(attempt.trace.steps().start);
    if first_kept <= StepNumber(0) {
        return whole;
    }
    let after_start_up = &attempt.steps[attempt.start_up().len()..];
    let deleted = after_start_up.iter().filter(|step| step.number <= first_kept && step.number < first_whole);
    deleted.map(StepTime::marked).chain(whole).collect()
}
