//! The state of a job that may be running, for whoever follows it.

use marey_format::Trace;
use marey_format::internal::{Nanos, Process, RankTime, Warnings};
use marey_graph::{Selection, median};
use serde::Serialize;

use crate::Error;
use crate::hang::{Hang, hang};
use crate::history::history;
use crate::onsets::{Onset, onsets};
use crate::stragglers::{Stragglers, stragglers};

const JUDGED_STEPS: usize = 20;
/// A fast job is judged over more steps, so that a moment's disturbance is no straggler.
const JUDGED_TIME: Nanos = Nanos::from_millis(3000);
const MOST_JUDGED_STEPS: usize = 500;

#[derive(Debug, Serialize)]
pub struct Glance {
    pub attempt: usize,
    pub ranks: usize,
    pub is_recording: bool,
    pub was_killed: bool,
    /// The last that finished, and the median of the latest.
    pub step: Option<i64>,
    pub step_ns: Option<Nanos>,
    pub changes: Vec<Onset>,
    /// The first of the steps that `stragglers` is about.
    pub judged_from: Option<i64>,
    pub stragglers: Option<Stragglers>,
    /// Looked for only where a rank stands still or has gone.
    pub hang: Option<Hang>,
    pub hang_text: Option<String>,
    #[serde(flatten)]
    pub warnings: Warnings,
}

pub fn glance(trace: &Trace, now: RankTime) -> Result<Glance, Error> {
    let (history, processes) = (history(trace, &Selection::default())?, trace.processes());
    let entries = history.last().map_or(&[][..], |own| own.settled());
    let step_ns = median(entries.iter().rev().take(JUDGED_STEPS).map(|entry| entry.duration));
    let wanted =
        step_ns.map_or(0, |step| crate::ratio(JUDGED_TIME, step) as usize).clamp(JUDGED_STEPS, MOST_JUDGED_STEPS);
    let is_recording = processes.iter().any(Process::is_recording);
    // The ranks' journals are not all equally far.
    let written = entries.last().map_or(now, |last| last.end - Nanos::from_millis(if is_recording { 1000 } else { 0 }));
    let whole = &entries[..entries.partition_point(|entry| entry.end <= written)];
    let judged =
        whole.len().checked_sub(wanted).map(|first| whole[first].step..whole[whole.len() - 1].step.saturating_add(1));
    let is_suspect = processes.iter().any(|process| process.stall.is_some() || process.was_killed());
    let hang = is_suspect.then(|| hang(trace, now)).transpose().map_err(marey_graph::Error::from)?;
    Ok(Glance {
        attempt: trace.attempt(),
        ranks: trace.ranks().len(),
        is_recording,
        was_killed: processes.iter().any(Process::was_killed),
        step: entries.last().map(|entry| entry.step),
        step_ns,
        changes: onsets(&history, None, is_recording.then_some(written)),
        judged_from: judged.as_ref().map(|steps| steps.start),
        stragglers: judged.and_then(|steps| stragglers(trace, &Selection::default().with_steps(steps)).ok()),
        hang_text: hang.as_ref().map(Hang::to_string),
        hang,
        warnings: trace.typed_warnings().clone(),
    })
}
