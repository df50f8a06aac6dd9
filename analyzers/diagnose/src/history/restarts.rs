//! Which attempts go on from the one before, and what each such restart cost.
//!
//! An attempt restarts the one before it if the launcher counted a restart, if that one was killed and had the same job
//! id, or if its steps' numbers resume that one's.

use marey_format::internal::Nanos;
use marey_graph::{StepNumber, ratio};
use serde::Serialize;

use super::attempts::Attempt;
use super::marked_step::MarkedStep;

/// A killed process lacks about this much of its last moments.
const UNWRITTEN: Nanos = Nanos::from_millis(2000);

#[derive(Debug, Serialize)]
pub struct Restart {
    /// The attempt that it began.
    pub attempt: usize,
    pub first_step: StepNumber,
    /// From the last step before it until the job was training again.
    pub down_ns: Nanos,
    /// These two are unknown unless steps carry the job's own numbers.
    pub repeated_steps: Option<usize>,
    pub repeated_ns: Option<Nanos>,
}

/// The last attempt, and those before it that it goes on from. All the attempts must have steps.
pub(super) fn latest_run(history: &[Attempt]) -> &[Attempt] {
    let restart_count = history.windows(2).rev().take_while(|pair| is_restart(&pair[0], &pair[1])).count();
    &history[history.len() - 1 - restart_count..]
}

/// Another run in the same folder is no restart, and the time between the two is not lost.
fn is_restart(earlier: &Attempt, later: &Attempt) -> bool {
    is_same_job(earlier, later) || (later.first_process().resumed && resumes_within(earlier, later))
}

fn is_same_job(earlier: &Attempt, later: &Attempt) -> bool {
    let before = earlier.first_process();
    let after = later.first_process();
    let is_counted =
        matches!((before.restart_count, after.restart_count), (Some(before), Some(after)) if before < after);
    before.job_id == after.job_id && (is_counted || (before.job_id.is_some() && earlier.was_killed()))
}

/// Whether the later attempt begins at a step that the earlier one reached.
fn resumes_within(earlier: &Attempt, later: &Attempt) -> bool {
    let first = earlier.steps[0].number.0;
    let last = earlier.steps[earlier.steps.len() - 1].number.0;
    let resumed_at = later.steps[0].number.0;
    let unwritten_steps = ratio(UNWRITTEN, earlier.usual_training()) as i64 + 1;
    let was_reached = (first..=last.saturating_add(unwritten_steps)).contains(&resumed_at);
    was_reached && (first < resumed_at || earlier.was_killed())
}

impl Restart {
    pub(super) fn between(earlier: &Attempt, later: &Attempt, first_of_run: StepNumber) -> Self {
        let last = earlier.steps[earlier.steps.len() - 1];
        let first = later.steps[0];
        let set_up = (first.training() - later.usual_training()).max(Nanos(0));
        let mut restart = Self {
            attempt: later.trace.attempt(),
            first_step: first.number,
            down_ns: (first.start - last.end).max(Nanos(0)) + set_up,
            repeated_steps: None,
            repeated_ns: None,
        };
        if first.number > first_of_run {
            let repeated = &earlier.steps[earlier.steps.partition_point(|step| step.number < first.number)..];
            restart.repeated_steps = Some(repeated.len());
            restart.repeated_ns = Some(repeated.iter().map(MarkedStep::training).sum());
        }
        restart
    }

    pub(super) fn cost(&self) -> Nanos {
        self.down_ns + self.repeated_ns.unwrap_or_default()
    }
}
