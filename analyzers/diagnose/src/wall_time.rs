//! Where a run's wall time went, apart from training: compilation, checkpoints, evaluation and restarts.

use std::cmp::Reverse;
use std::fmt::{self, Formatter};

use marey_format::internal::{Nanos, Process};
use marey_graph::median;
use marey_text::{count, paragraph, percent, table, time};
use serde::Serialize;

use crate::history::{Attempt, Entry, StepTime};
use crate::{mean, ratio};

#[derive(Debug, Serialize)]
pub struct WallTime {
    /// From the first step to the last, over this attempt and those that it restarts.
    pub total_ns: Nanos,
    /// The first steps of the run, while they are slow. It is zero if the trace begins in mid-run.
    pub start_up_ns: Nanos,
    /// These two are of this attempt's steps after warm-up, with all that interrupted them.
    pub mean_step_ns: Nanos,
    pub p99_step_ns: Nanos,
    pub compilation_ns: Option<Nanos>,
    pub recompilation_ns: Option<Nanos>,
    pub checkpoint_ns: Option<Nanos>,
    pub evaluation_ns: Option<Nanos>,
    pub restart_ns: Nanos,
    pub restarts: Vec<Restart>,
    /// What was not training after start-up, which would otherwise dwarf it in a short run.
    pub losses: Vec<Loss>,
    /// How many steps the mean is taken over.
    #[serde(skip)]
    pub(crate) step_count: usize,
    /// The part of start-up that went to compiling.
    #[serde(skip)]
    first_compilation: Nanos,
}

#[derive(Debug, Serialize)]
pub struct Loss {
    pub kind: &'static str,
    pub duration_ns: Nanos,
    /// Of the wall time after start-up.
    pub share: f64,
}

/// In the order of an entry's breaks.
const BREAKS: [&str; 4] = ["recompilation", "compilation", "checkpoint", "evaluation"];

#[derive(Debug, Serialize)]
pub struct Restart {
    /// The one that it began.
    pub attempt: usize,
    pub first_step: i64,
    /// From the last step before it until the job was training again.
    pub down_ns: Nanos,
    /// Unknown unless steps carry the job's own numbers.
    pub repeated_steps: Option<usize>,
    pub repeated_ns: Option<Nanos>,
}

impl WallTime {
    /// `None` if the trace marks no steps.
    pub(crate) fn of(history: &[Attempt], replayed: &[StepTime]) -> Option<Self> {
        let own = history.last()?;
        let last = own.entries.last()?;
        let linked = history.windows(2).rev().take_while(|pair| restarts(&pair[0], &pair[1])).count();
        let run = &history[history.len() - 1 - linked..];
        let first = run[0].entries[0];
        let restarts: Vec<_> = run.windows(2).map(|pair| Restart::of(&pair[0], &pair[1], first.step)).collect();
        let restart_ns = restarts.iter().map(|it| it.down_ns + it.repeated_ns.unwrap_or_default()).sum();
        let breaks = total_breaks(run.iter().flat_map(|attempt| &attempt.entries));
        // Some imports have steps whose clocks restart, and a device may work on after the last mark.
        let marked: Nanos = own.entries.iter().map(|entry| entry.duration).sum();
        let total_ns = (last.end - first.start).max(marked).max(replayed.iter().map(|step| step.duration).sum());

        let start_up = start_up(&run[0]);
        let start_up_ns = start_up.iter().map(|entry| entry.duration).sum();
        let in_start_up = total_breaks(start_up).map(Option::unwrap_or_default);
        let mut losses = Vec::new();
        let later_breaks = (0..BREAKS.len()).map(|at| (BREAKS[at], breaks[at].unwrap_or_default() - in_start_up[at]));
        for (kind, duration_ns) in later_breaks.chain([("restart", restart_ns)]) {
            if duration_ns > Nanos(0) {
                losses.push(Loss { kind, duration_ns, share: ratio(duration_ns, total_ns - start_up_ns) });
            }
        }
        losses.sort_by_key(|loss| Reverse(loss.duration_ns));

        let mut durations: Vec<_> = after_warm_up(own, replayed).into_iter().map(|(_, duration)| duration).collect();
        durations.sort_unstable();
        let [recompilation_ns, compilation_ns, checkpoint_ns, evaluation_ns] = breaks;
        Some(Self {
            total_ns,
            start_up_ns,
            step_count: durations.len(),
            p99_step_ns: *durations.get((durations.len() * 99).div_ceil(100).checked_sub(1)?)?,
            mean_step_ns: mean(durations),
            compilation_ns,
            recompilation_ns,
            checkpoint_ns,
            evaluation_ns,
            restart_ns,
            restarts,
            losses,
            first_compilation: in_start_up[0] + in_start_up[1],
        })
    }

    /// Nothing if no time was lost.
    pub(crate) fn write_losses(&self, out: &mut Formatter) -> fmt::Result {
        let mut sentences = Vec::new();
        if self.first_compilation > Nanos(0) {
            let (all, compiling) = (time(self.start_up_ns), time(self.first_compilation));
            sentences.push(format!("Start-up took {all}, with {compiling} of compilation."));
        }
        if !self.losses.is_empty() {
            let after = if self.start_up_ns > Nanos(0) { " after start-up" } else { "" };
            let wall_time = time(self.total_ns - self.start_up_ns);
            sentences.push(format!("Of {wall_time} of wall time{after}, this was not training:"));
        }
        if !sentences.is_empty() {
            writeln!(out)?;
            paragraph(out, "", &sentences.join(" "))?;
        }
        if self.losses.is_empty() {
            return Ok(());
        }
        let rows = self.losses.iter().map(|loss| [time(loss.duration_ns), percent(loss.share), self.name_of(loss)]);
        table(out, ["time", "share", "<on"], rows)
    }

    fn name_of(&self, loss: &Loss) -> String {
        let restarts = count(self.restarts.len(), "restart");
        match (loss.kind, self.restarts.iter().filter_map(|it| it.repeated_steps).sum()) {
            ("restart", 0) => restarts,
            ("restart", repeated) => format!("{restarts}, with {} done again", count(repeated, "step")),
            ("checkpoint", _) => "checkpoints".to_owned(),
            (kind, _) => kind.to_owned(),
        }
    }
}

/// Each is `None` if no step tells.
fn total_breaks<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> [Option<Nanos>; 4] {
    let mut totals = [None; 4];
    for breaks in entries.into_iter().filter_map(|entry| entry.breaks) {
        for (total, length) in totals.iter_mut().zip(breaks) {
            *total.get_or_insert(Nanos(0)) += length;
        }
    }
    totals
}

/// The first steps of an attempt, while they are slow. There are none if it is not known to begin with the job.
fn start_up(attempt: &Attempt) -> &[Entry] {
    let (entries, process) = (&attempt.entries, &attempt.trace.processes()[0]);
    let has_first_steps = process.retired.as_ref().is_none_or(|retired| retired.parts.get("steps") <= Some(&0));
    let is_resumed = process.resumed && has_first_steps && attempt.selection.steps.is_none();
    if entries.len() < 2 || !(entries[0].step == 0 || is_resumed) {
        return &[];
    }
    let usual = median(entries[1..].iter().map(|entry| entry.duration)).unwrap_or_default();
    let slow = marey_graph::slow_start(entries.iter().map(|entry| entry.duration), usual);
    &entries[..slow.min(entries.len() - 1)]
}

/// The number and duration of each step that the mean is taken over. Durations are the replay's, so that they agree with
/// the median, and the marks' for the steps whose rows are gone.
pub(crate) fn after_warm_up(own: &Attempt, replayed: &[StepTime]) -> Vec<(i64, Nanos)> {
    let whole = replayed.iter().filter(|step| !step.warm_up && !step.is_partial);
    let first_whole = whole.clone().next().map_or(i64::MAX, |step| step.number);
    let first_kept = own.trace.steps().start;
    let retired = own.entries.iter().skip(start_up(own).len());
    let retired = retired.filter(|entry| first_kept > 0 && entry.step <= first_kept && entry.step < first_whole);
    retired.map(|entry| (entry.step, entry.duration)).chain(whole.map(|step| (step.number, step.duration))).collect()
}

/// Another run in the same folder is no restart, and the time between the two is not lost.
fn restarts(earlier: &Attempt, later: &Attempt) -> bool {
    let [before, after] = [earlier, later].map(|attempt| &attempt.trace.processes()[0]);
    let is_counted = before.restart_count.zip(after.restart_count).is_some_and(|(before, after)| before < after);
    let is_same_job = before.job_id == after.job_id && (is_counted || (before.job_id.is_some() && was_killed(earlier)));
    let (first, last) = (earlier.entries[0].step, earlier.entries[earlier.entries.len() - 1].step);
    let resumed_at = later.entries[0].step;
    // A killed process lacks its last moments, so the step that was resumed may be past the last one on record.
    let unseen = ratio(Nanos::from_millis(2000), usual(earlier)) as i64 + 1;
    is_same_job
        || (after.resumed
            && first <= resumed_at
            && resumed_at <= last.saturating_add(unseen)
            && (first < resumed_at || was_killed(earlier)))
}

fn was_killed(attempt: &Attempt) -> bool {
    attempt.trace.processes().iter().any(Process::was_killed)
}

fn usual(attempt: &Attempt) -> Nanos {
    median(attempt.settled().iter().map(Entry::training)).unwrap_or_default()
}

impl Restart {
    fn of(earlier: &Attempt, later: &Attempt, first_of_run: i64) -> Self {
        let (last, first) = (earlier.entries[earlier.entries.len() - 1], later.entries[0]);
        let repeated = &earlier.entries[earlier.entries.partition_point(|entry| entry.step < first.step)..];
        let repeated = (first.step > first_of_run).then_some(repeated);
        let set_up = (first.training() - usual(later)).max(Nanos(0));
        Self {
            attempt: later.trace.attempt(),
            first_step: first.step,
            down_ns: (first.start - last.end).max(Nanos(0)) + set_up,
            repeated_steps: repeated.map(<[_]>::len),
            repeated_ns: repeated.map(|entries| entries.iter().map(Entry::training).sum()),
        }
    }
}
