//! Lasting changes in the step time, within an attempt and since those before it.

mod causes;
mod levels;
mod reviews;

use std::collections::BTreeSet;

use chrono::{DateTime, Timelike};
use marey_format::internal::{Nanos, RankTime};
use marey_graph::Job;
use marey_text::{from_to, percent};
use serde::Serialize;

use crate::history::{Attempt, Entry};
use crate::ratio;
pub use causes::OnsetCause;
use causes::{Side, explain};
use levels::usual;
use reviews::{Change, changes};

/// Only so many of the latest changes are worth reading the rows around them.
const CHANGES_IN_DETAIL: usize = 3;
/// The steps on each side of a change that its cause is taken from.
const NEAREST_STEPS: usize = 200;
/// Earlier times are from a clock that does not count from 1970.
const YEAR_2015: RankTime = RankTime(1_420_070_400_000_000_000);

#[derive(Debug, Serialize)]
pub struct Onset {
    /// The first step at the new level.
    pub step: i64,
    pub attempt: usize,
    /// Medians of the whole level on each side.
    pub before_step_ns: Nanos,
    pub after_step_ns: Nanos,
    pub cause: OnsetCause,
    pub ranks: Vec<i32>,
    pub text: String,
}

/// In order. `job` is of the last attempt, and spares reading again the steps that it has.
///
/// `written` is set while the job runs: the moment up to which all ranks have written their steps.
pub(crate) fn onsets(history: &[Attempt], job: Option<&Job>, written: Option<RankTime>) -> Vec<Onset> {
    let own = history.last().map_or(0, |attempt| attempt.trace.attempt());
    let mut series: Vec<_> =
        history.iter().flat_map(|attempt| attempt.settled().iter().map(move |it| (attempt, it))).collect();
    if let Some(written) = written {
        while series.pop_if(|(_, entry)| entry.end > written).is_some() {}
    }
    let durations: Vec<_> = series.iter().map(|(_, entry)| entry.training()).collect();
    let changes = changes(&durations, written.is_none());
    let onset = |(index, change): (usize, &Change)| {
        let pair = [&change.before, &change.after];
        let [before, after] = [0, 1].map(|side| usual(&durations[pair[side].clone()]));
        let (attempt, at) = (series[pair[1].start].0.trace.attempt(), series[pair[1].start].1);
        let sides = [nearest(series[pair[0].clone()].iter().rev()), nearest(series[pair[1].clone()].iter())];
        let [earlier, later] = sides.each_ref().map(|(attempt, numbers)| (*attempt, numbers));
        let is_recent = index + CHANGES_IN_DETAIL >= changes.len();
        let in_detail = |(attempt, numbers): (&Attempt, &BTreeSet<i64>)| {
            let has_all = |job: &&Job| {
                let held = job.steps.iter().filter(|step| step.selected && numbers.contains(&step.number));
                attempt.trace.attempt() == own && held.count() == numbers.len()
            };
            let known = job.filter(has_all).map(|job| Side::of(job, numbers));
            known.or_else(|| is_recent.then(|| Side::read(attempt, numbers, std::ptr::eq(numbers, earlier.1)))?)
        };
        let sides = in_detail(earlier).and_then(|earlier| Some((earlier, in_detail(later)?)));
        let sides =
            sides.unwrap_or_else(|| (Side::from_summary(earlier.0, earlier.1), Side::from_summary(later.0, later.1)));
        let (cause, ranks, why) = explain(&sides.0, &sides.1, after - before);
        let place = match (earlier.0.trace.attempt() == attempt, attempt == own) {
            (false, _) => format!("attempt {attempt} began"),
            (true, true) => format!("step {}", at.step),
            (true, false) => format!("step {} of attempt {attempt}", at.step),
        };
        let size = match ratio(after, before) {
            times @ 2.0.. => format!("{times:.1} times as long"),
            times @ 1.0.. => format!("{} longer", percent(times - 1.0)),
            times => format!("{} less", percent(1.0 - times)),
        };
        let text =
            format!("since {place}{}, steps take {size}, {}{why}", time_of_day(at.start), from_to(before, after));
        Onset { step: at.step, attempt, before_step_ns: before, after_step_ns: after, cause, ranks, text }
    };
    changes.iter().enumerate().map(onset).collect()
}

/// The first steps of a level, which is never empty, that lie in one attempt.
fn nearest<'a>(level: impl Iterator<Item = &'a (&'a Attempt, &'a Entry)>) -> (&'a Attempt, BTreeSet<i64>) {
    let steps: Vec<_> = level.take(NEAREST_STEPS).collect();
    let attempt = steps[0].0;
    (attempt, steps.iter().filter(|it| std::ptr::eq(it.0, attempt)).map(|it| it.1.step).collect())
}

fn time_of_day(time: RankTime) -> String {
    let moment = DateTime::from_timestamp_nanos(time.0);
    if time < YEAR_2015 {
        String::new()
    } else {
        format!(" ({} {:02}:{:02} UTC)", moment.date_naive(), moment.hour(), moment.minute())
    }
}
