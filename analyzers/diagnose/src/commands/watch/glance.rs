//! The state of a job that may be running, at one moment.

use std::ops::Range;

use marey_format::Trace;
use marey_format::internal::{Nanos, Process, RankTime, WarningKind, Warnings};
use marey_graph::{Selection, StepNumber, median, ratio};

use crate::commands::stragglers::stragglers;
use crate::hang::{Hang, hang};
use crate::history::{MarkedStep, Onset, find_onsets, read_history};
use crate::memory::{Alarms, find_alarms};
use crate::model::{Error, Stragglers};

const FEWEST_JUDGED_STEPS: usize = 20;
const MOST_JUDGED_STEPS: usize = 500;
/// A fast job is judged over more steps, so that a moment's disturbance is no straggler.
const JUDGED_TIME: Nanos = Nanos::from_millis(3000);
/// One rank's journal may be this far behind another's.
const JOURNAL_LAG: Nanos = Nanos::from_millis(1000);

#[derive(Default)]
pub(super) struct Glance {
    pub attempt: usize,
    pub is_recording: bool,
    pub was_killed: bool,
    /// The last step that finished.
    pub step: Option<StepNumber>,
    /// The median of the latest steps.
    pub pace: Option<Nanos>,
    pub changes: Vec<Onset>,
    /// `None` until there are enough steps.
    pub judged_steps: Option<Range<i64>>,
    pub latest_verdict: Option<LatestVerdict>,
    /// A hang is looked for only if a rank stands still or has gone.
    pub hang: Option<Hang>,
    pub memory: Alarms,
    pub warnings: Warnings,
}

pub(super) struct LatestVerdict {
    pub first_step: StepNumber,
    pub result: Stragglers,
}

impl Glance {
    /// A job that is still running may yet get over a failure.
    pub(super) fn has_run_out(&self) -> bool {
        self.memory.out_of_memory.is_some() && (!self.is_recording || self.hang.is_some())
    }

    pub(super) fn take(trace: &Trace, now: RankTime) -> Result<Self, Error> {
        let processes = trace.processes();
        let is_recording = processes.iter().any(Process::is_recording);
        let history = read_history(trace, &Selection::default())?;
        let steps = history.last().map_or(&[][..], |attempt| attempt.settled());
        let pace = median(steps.iter().rev().take(FEWEST_JUDGED_STEPS).map(|step| step.duration));
        let written = match steps.last() {
            Some(last) if is_recording => last.end - JOURNAL_LAG,
            Some(last) => last.end,
            None => now,
        };

        let mut warnings = trace.typed_warnings().clone();
        let mut latest_verdict = None;
        let judged_steps = judged_steps(steps, pace, written);
        if let Some(judged) = judged_steps.clone() {
            let first_step = StepNumber(judged.start);
            // A hang and the job's progress are still worth telling if these steps cannot be read.
            match stragglers(trace, &Selection::default().with_steps(judged)) {
                Ok(result) => latest_verdict = Some(LatestVerdict { first_step, result }),
                Err(error) => {
                    warnings.add(WarningKind::StepsLeftOut, format!("the latest steps were not judged: {error}"))
                }
            }
        }
        let may_hang = processes.iter().any(|process| process.stall.is_some() || process.was_killed());
        Ok(Self {
            attempt: trace.attempt(),
            is_recording,
            was_killed: processes.iter().any(Process::was_killed),
            step: steps.last().map(|step| step.number),
            pace,
            changes: find_onsets(&history, None, is_recording.then_some(written), &mut warnings),
            judged_steps,
            latest_verdict,
            hang: if may_hang { Some(hang(trace, now).map_err(marey_graph::Error::from)?) } else { None },
            memory: find_alarms(trace, &Selection::default())?,
            warnings,
        })
    }
}

/// The numbers of the latest steps that all ranks have written. `None` if there are too few.
fn judged_steps(steps: &[MarkedStep], pace: Option<Nanos>, written: RankTime) -> Option<Range<i64>> {
    let wanted = (ratio(JUDGED_TIME, pace?) as usize).clamp(FEWEST_JUDGED_STEPS, MOST_JUDGED_STEPS);
    let whole = &steps[..steps.partition_point(|step| step.end <= written)];
    let first = whole.get(whole.len().checked_sub(wanted)?)?;
    Some(first.number.0..whole.last()?.number.0.saturating_add(1))
}
