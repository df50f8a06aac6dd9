//! Lasting changes in the step time, within an attempt and since those before it.
//!
//! `levels` and `reviews` find where the step time moved. `sides` reads the costs on both sides of such a change, and
//! `causes` says which of them accounts for it.
//!
//! A step's time here is the mean of the ranks, less compilation, checkpoints and evaluation. Captured steps are left
//! out, and the quicker pace after `auto`'s first full steps is no change. Up to 64 earlier attempts count too, unless
//! steps or ranks are selected; jobs that ran beside this one do not.
//!
//! The cause is the cost that moved most on any rank, over the nearest 200 steps, if that accounts for half of the
//! change. Where the detail was deleted, and in a long run for all but the last three changes, only loading, GC,
//! contention and a CPU's computing are known.

mod causes;
mod levels;
mod reviews;
mod sides;

use chrono::{DateTime, Timelike};
use marey_format::internal::{Nanos, RankTime, WarningKind, Warnings};
use marey_graph::{Error, Job, RankNumber, StepNumber, ratio};
use marey_text::{from_to, percent};
use serde::Serialize;

use super::attempts::Attempt;
use super::marked_step::MarkedStep;
use causes::explain;
use levels::usual;
use reviews::changes;
pub use sides::OnsetCause;
use sides::{Side, SideSteps};

/// Only this many of the latest changes are worth reading the rows around them.
const CHANGES_IN_DETAIL: usize = 3;
/// A change's cause is taken from this many steps on each side of it.
const NEAREST_STEPS: usize = 200;
/// Earlier times are from a clock that does not count from 1970.
const YEAR_2015: RankTime = RankTime(1_420_070_400_000_000_000);

#[derive(Clone, Debug, Serialize)]
pub struct Onset {
    /// The first step at the new level.
    pub step: StepNumber,
    pub attempt: usize,
    /// These two are medians of the whole level on each side.
    pub before_step_ns: Nanos,
    pub after_step_ns: Nanos,
    pub cause: OnsetCause,
    pub ranks: Vec<RankNumber>,
    pub text: String,
}

#[derive(Clone, Copy)]
struct StepOfRun<'a> {
    attempt: &'a Attempt,
    step: &'a MarkedStep,
}

/// The changes, in order. `job` is of the last attempt, and spares reading again the steps that it has.
///
/// `written` is set while the job runs. It is the moment up to which all ranks have written their steps.
pub(crate) fn find_onsets(
    history: &[Attempt],
    job: Option<&Job>,
    written: Option<RankTime>,
    warnings: &mut Warnings,
) -> Vec<Onset> {
    let own_attempt = history.last().map_or(0, |attempt| attempt.trace.attempt());
    let mut run = Vec::new();
    for attempt in history {
        run.extend(without_captures(attempt.settled()).map(|step| StepOfRun { attempt, step }));
    }
    if let Some(written) = written {
        while run.pop_if(|last| last.step.end > written).is_some() {}
    }
    let durations: Vec<_> = run.iter().map(|of_run| of_run.step.training()).collect();
    let changes = changes(&durations, written.is_none());

    let mut onsets = Vec::new();
    for (position, change) in changes.iter().enumerate() {
        let before = usual(&durations[change.before.clone()]);
        let after = usual(&durations[change.after.clone()]);
        let earlier = nearest(run[change.before.clone()].iter().rev(), true);
        let later = nearest(run[change.after.clone()].iter(), false);
        let may_read_rows = position + CHANGES_IN_DETAIL >= changes.len();
        let sides = read_sides(&earlier, &later, job, may_read_rows).unwrap_or_else(|error| {
            warnings.add(WarningKind::MissingDetail, format!("the cause of a change is not known, because {error}"));
            Default::default()
        });
        let explanation = explain(&sides[0], &sides[1], after - before);
        // That is the usual end of a recording's full steps, and no news.
        if explanation.cause == OnsetCause::Recording && after < before {
            continue;
        }

        let first = run[change.after.start];
        let attempt = first.attempt.trace.attempt();
        let place = if earlier.attempt.trace.attempt() != attempt {
            format!("attempt {attempt} began")
        } else if attempt == own_attempt {
            format!("step {}", first.step.number)
        } else {
            format!("step {} of attempt {attempt}", first.step.number)
        };
        let when = time_of_day(first.step.start);
        let size = size_in_words(before, after);
        onsets.push(Onset {
            step: first.step.number,
            attempt,
            before_step_ns: before,
            after_step_ns: after,
            cause: explanation.cause,
            ranks: explanation.ranks,
            text: format!("since {place}{when}, steps take {size}, {}{}", from_to(before, after), explanation.ending),
        });
    }
    onsets
}

/// Full steps between light ones are slower only for being recorded.
fn without_captures(steps: &[MarkedStep]) -> impl Iterator<Item = &MarkedStep> {
    let first_light = steps.iter().position(|step| !step.is_full).unwrap_or(steps.len());
    let (first, later) = steps.split_at(first_light);
    let light_count = later.iter().filter(|step| !step.is_full).count();
    first.iter().chain(later.iter().filter(move |step| !step.is_full || 2 * light_count < later.len()))
}

/// The first steps of a level, which is never empty, as far as they lie in one attempt.
fn nearest<'a>(level: impl Iterator<Item = &'a StepOfRun<'a>>, is_before: bool) -> SideSteps<'a> {
    let steps: Vec<_> = level.take(NEAREST_STEPS).collect();
    let attempt = steps[0].attempt;
    let in_attempt = steps.iter().filter(|of_run| std::ptr::eq(of_run.attempt, attempt));
    SideSteps { attempt, numbers: in_attempt.map(|of_run| of_run.step.number).collect(), is_before }
}

/// Both sides from their rows, or else both from the steps' summary, so that they are alike in what they lack.
fn read_sides(
    earlier: &SideSteps,
    later: &SideSteps,
    job: Option<&Job>,
    may_read_rows: bool,
) -> Result<[Side; 2], Error> {
    let in_detail = |steps: &SideSteps| match job {
        Some(job) if steps.are_all_in(job) => Ok(Some(Side::from_job(job, steps))),
        _ if may_read_rows => Side::read_rows(steps),
        _ => Ok(None),
    };
    if let Some(before) = in_detail(earlier)?
        && let Some(after) = in_detail(later)?
    {
        return Ok([before, after]);
    }
    Ok([Side::read_summary(earlier)?, Side::read_summary(later)?])
}

fn size_in_words(before: Nanos, after: Nanos) -> String {
    match ratio(after, before) {
        times @ 2.0.. => format!("{times:.1} times as long"),
        times @ 1.0.. => format!("{} longer", percent(times - 1.0)),
        times => format!("{} less", percent(1.0 - times)),
    }
}

fn time_of_day(time: RankTime) -> String {
    if time < YEAR_2015 {
        return String::new();
    }
    let moment = DateTime::from_timestamp_nanos(time.0);
    format!(" ({} {:02}:{:02} UTC)", moment.date_naive(), moment.hour(), moment.minute())
}
