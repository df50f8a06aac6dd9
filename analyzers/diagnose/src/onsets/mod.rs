//! Lasting changes in the step time, within an attempt and since those before it.

mod causes;
mod levels;

use std::collections::BTreeSet;

use chrono::{DateTime, Timelike};
use marey_format::Trace;
use marey_format::internal::{Nanos, RankTime};
use marey_graph::{Job, Selection};
use serde::Serialize;

use crate::ratio;
use crate::text::{from_to, percent};
pub use causes::OnsetCause;
use causes::{Side, explain};
use levels::{levels, usual};

const MOST_EARLIER_ATTEMPTS: usize = 8;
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

#[derive(Clone, Copy)]
struct Point {
    attempt: usize,
    step: i64,
    start: RankTime,
    duration: Nanos,
}

fn points(job: &Job) -> Vec<Point> {
    let (attempt, steady) = (job.trace.attempt(), job.steps.iter().enumerate().filter(|(_, step)| step.steady));
    let point = |(index, step): (usize, &marey_graph::JobStep)| {
        let time = job.recorded.step_time(index);
        Point { attempt, step: step.number, start: job.origin() + Nanos(time.start.0), duration: time.end - time.start }
    };
    steady.map(point).collect()
}

/// In order. Earlier attempts count unless only some of this one's steps or ranks were asked for.
pub(crate) fn onsets(job: &Job) -> Vec<Onset> {
    let own = job.trace.attempt();
    let is_whole = job.steps.iter().all(|step| step.selected) && job.ranks() == job.trace.ranks();
    let first = if is_whole { own.saturating_sub(MOST_EARLIER_ATTEMPTS) } else { own };
    let earlier: Vec<Trace> = (first..own).filter_map(|attempt| job.trace.sibling(attempt)).collect();
    // Ranks keep step with each other, so one gives the series. The others are read only to explain a change.
    let of_one_rank = |trace: &Trace| {
        let ranks = Some(trace.ranks().into_iter().take(1).collect());
        Job::new(trace, &Selection { ranks, steps: None }).map(|job| points(&job)).unwrap_or_default()
    };
    let series: Vec<_> = earlier.iter().flat_map(of_one_rank).chain(points(job)).collect();
    let durations: Vec<_> = series.iter().map(|point| point.duration).collect();
    let side = |nearest: &mut dyn Iterator<Item = &Point>| {
        let mut nearest = nearest.take(NEAREST_STEPS).peekable();
        let attempt = nearest.peek()?.attempt;
        let numbers: BTreeSet<_> = nearest.filter(|point| point.attempt == attempt).map(|point| point.step).collect();
        match earlier.iter().find(|trace| trace.attempt() == attempt) {
            Some(trace) => Some(Side::of(&Job::new(trace, &Selection::default()).ok()?, &numbers)),
            None => Some(Side::of(job, &numbers)),
        }
    };
    let levels = levels(&durations);
    let onset = |pair: &[std::ops::Range<usize>]| {
        let ([before, after], at) = ([0, 1].map(|side| usual(&durations[pair[side].clone()])), series[pair[1].start]);
        let sides = side(&mut series[pair[0].clone()].iter().rev()).zip(side(&mut series[pair[1].clone()].iter()));
        let (cause, ranks, why) =
            sides.map_or((OnsetCause::Unknown, Vec::new(), String::new()), |it| explain(&it.0, &it.1, after - before));
        let place = match (series[pair[1].start - 1].attempt == at.attempt, at.attempt == own) {
            (false, _) => format!("attempt {} began", at.attempt),
            (true, true) => format!("step {}", at.step),
            (true, false) => format!("step {} of attempt {}", at.step, at.attempt),
        };
        let size = match ratio(after, before) {
            times @ 2.0.. => format!("{times:.1} times as long"),
            times @ 1.0.. => format!("{} longer", percent(times - 1.0)),
            times => format!("{} less", percent(1.0 - times)),
        };
        let text =
            format!("since {place}{}, steps take {size}, {}{why}", time_of_day(at.start), from_to(before, after));
        Onset { step: at.step, attempt: at.attempt, before_step_ns: before, after_step_ns: after, cause, ranks, text }
    };
    levels.windows(2).map(onset).collect()
}

fn time_of_day(time: RankTime) -> String {
    let moment = DateTime::from_timestamp_nanos(time.0);
    if time < YEAR_2015 {
        String::new()
    } else {
        format!(" ({} {:02}:{:02} UTC)", moment.date_naive(), moment.hour(), moment.minute())
    }
}
