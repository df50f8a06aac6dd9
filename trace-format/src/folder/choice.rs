//! Which attempt is meant when the user names none.
//!
//! A *run* is an attempt of the job itself. A *side job*, such as a probe or an evaluation, only shares its folder.

use std::iter::Rev;
use std::ops::Range;

use super::listing::Folder;
use super::relations::{agree, descends_from, first_start, last_seen, may_have_swapped_ranks, ran_before};
use crate::base::time::{Nanos, RankTime};
use crate::base::warning::{Warning, WarningKind};
use crate::description::process::Process;
use crate::tables::declare::Table;
use crate::tables::names::Names;
use crate::tables::schema::Steps;

/// The attempt to analyse, which is the latest run that finished a step, else the latest run; and the reason, in words.
pub(crate) fn default_attempt(folder: &Folder) -> (usize, String) {
    let with_step = runs(folder).find(|&attempt| has_finished_step(folder, attempt));
    let attempt = with_step.unwrap_or_else(|| latest_run(folder));
    let mut reason = String::from("the latest");
    if with_step.is_some() || has_finished_step(folder, attempt) {
        reason += " with a finished step";
    }
    if (attempt + 1..folder.attempts.len()).any(|later| is_side_job(folder, later)) {
        reason += ", apart from shorter jobs that ran beside it or that it started";
    }
    (attempt, reason)
}

/// Tells the user which of `count` attempts was chosen, and why.
pub(crate) fn note_on_choice(attempt: usize, count: usize, reason: &str) -> Warning {
    let last = count - 1;
    let text = format!(
        "the folder holds attempts 0 to {last}; this is attempt {attempt}, {reason} (choose another with --attempt)"
    );
    Warning::new(WarningKind::OtherAttempts, text)
}

/// The runs, latest first.
pub(crate) fn runs(folder: &Folder) -> impl Iterator<Item = usize> {
    latest_first(folder).filter(|&attempt| !is_side_job(folder, attempt))
}

/// If all attempts are side jobs of each other, the latest of them.
pub(crate) fn latest_run(folder: &Folder) -> usize {
    runs(folder).next().unwrap_or(folder.attempts.len() - 1)
}

/// The latest run that is recording now, else the latest side job that is.
pub(crate) fn live_attempt(folder: &Folder) -> Option<usize> {
    let mut live = latest_first(folder).filter(|&attempt| folder.attempts[attempt].iter().any(Process::is_recording));
    live.clone().find(|&attempt| !is_side_job(folder, attempt)).or_else(|| live.next())
}

/// The latest run that was over when this one began. Other jobs may share the folder, so one with its id comes first.
pub(crate) fn predecessor_of(folder: &Folder, attempt: usize) -> Option<usize> {
    let processes = &folder.attempts[attempt];
    let job_id = &processes[0].job_id;
    let is_earlier_run = |&other: &usize| ran_before(&folder.attempts[other], processes) && !is_side_job(folder, other);
    let has_same_id = |&other: &usize| job_id.is_some() && folder.attempts[other][0].job_id == *job_id;
    let mut earlier = (0..attempt).rev();
    earlier.clone().filter(has_same_id).find(is_earlier_run).or_else(|| earlier.find(is_earlier_run))
}

/// Another attempt with which this one may have swapped ranks.
pub(crate) fn twin_of(folder: &Folder, attempt: usize) -> Option<usize> {
    others(folder, attempt).find(|&other| may_have_swapped_ranks(&folder.attempts[attempt], &folder.attempts[other]))
}

fn latest_first(folder: &Folder) -> Rev<Range<usize>> {
    (0..folder.attempts.len()).rev()
}

fn others(folder: &Folder, attempt: usize) -> impl Iterator<Item = usize> {
    (0..folder.attempts.len()).filter(move |&other| other != attempt)
}

fn has_finished_step(folder: &Folder, attempt: usize) -> bool {
    folder.attempts[attempt].iter().any(|process| !read_steps(folder, process).is_empty())
}

/// Damage is passed over here. It is met again, and reported, when the chosen attempt is read.
fn read_steps(folder: &Folder, process: &Process) -> Steps {
    match folder.held.of(process) {
        Some(recording) => recording.tables.steps.clone(),
        None => folder.reader(process).table(&mut Names::default()),
    }
}

fn is_side_job(folder: &Folder, attempt: usize) -> bool {
    others(folder, attempt).any(|other| is_side_job_of(folder, &folder.attempts[attempt], &folder.attempts[other]))
}

/// Whether `job` started `side`, or ran before and after it, and did more of the training.
fn is_side_job_of(folder: &Folder, side: &[Process], job: &[Process]) -> bool {
    let is_child = descends_from(side, job);
    let is_enclosed = first_start(job) < first_start(side)
        && last_seen(side) < last_seen(job)
        && !side.iter().any(Process::is_recording)
        && !descends_from(job, side);
    if !is_child && !is_enclosed {
        return false;
    }
    let side_training = measure_training(folder, side);
    let job_training = measure_training(folder, job);
    if !is_child {
        return job_training.last_step_end > last_seen(side) && side_training.time < job_training.time;
    }
    if job_training.last_step_end > first_start(side) {
        // The parent went on training. Only a launcher that tries a few steps of its own does far less of it.
        return side_training.time.0 / 2 < job_training.time.0;
    }
    // A job may also end by starting its own next part.
    let is_next_part = side[0].resumed || !agree(&side[0].job_id, &job[0].job_id);
    !is_next_part && side_training.time < job_training.time
}

/// How much an attempt trained.
struct Training {
    /// Summed over the ranks, at the pace of the median step, so that set-up and waiting for a child do not count.
    time: Nanos,
    last_step_end: Option<RankTime>,
}

/// Ranks keep step with each other, so only the first is read.
fn measure_training(folder: &Folder, attempt: &[Process]) -> Training {
    let mut lengths = Vec::new();
    let mut last_step_end = None;
    for process in attempt.iter().take_while(|process| process.rank == attempt[0].rank) {
        for step in read_steps(folder, process).rows() {
            let length = step.duration_ns.unwrap_or_default();
            last_step_end = last_step_end.max(Some(step.start_ns + length));
            lengths.push(length);
        }
    }
    // The first step holds the set-up.
    let steady = lengths.get_mut(1..).unwrap_or_default();
    steady.sort_unstable();
    let median = steady.get(steady.len().saturating_sub(1) / 2).copied().unwrap_or_default();
    let ranks = attempt.chunk_by(|a, b| a.rank == b.rank).count();
    Training { time: Nanos(median.0.saturating_mul((steady.len() * ranks) as i64)), last_step_end }
}
