//! Where a run's wall time went, apart from training: compilation, checkpoints, evaluation and restarts.

use std::fmt::{self, Formatter};

use marey_format::internal::{Nanos, Process};
use marey_graph::median;
use serde::Serialize;

use crate::history::{Attempt, Entry};
use crate::text::{count, percent, table, time};
use crate::{mean, ratio};

#[derive(Debug, Serialize)]
pub struct WallTime {
    /// From the first step to the last, over this attempt and those that it restarts.
    pub total_ns: Nanos,
    /// These two are of this attempt, with all that interrupted its steps.
    pub mean_step_ns: Nanos,
    pub p99_step_ns: Nanos,
    pub compilation_ns: Option<Nanos>,
    pub recompilation_ns: Option<Nanos>,
    pub checkpoint_ns: Option<Nanos>,
    pub evaluation_ns: Option<Nanos>,
    pub restart_ns: Nanos,
    pub restarts: Vec<Restart>,
}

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
    pub(crate) fn of(history: &[Attempt]) -> Option<Self> {
        let own = history.last()?;
        let last = own.entries.last()?;
        let linked = history.windows(2).rev().take_while(|pair| restarts(&pair[0], &pair[1])).count();
        let run = &history[history.len() - 1 - linked..];
        let first = run[0].entries[0];
        let restarts: Vec<_> = run.windows(2).map(|pair| Restart::of(&pair[0], &pair[1], first.step)).collect();
        let breaks = || run.iter().flat_map(|attempt| &attempt.entries).filter_map(|entry| entry.breaks);
        let [recompilation_ns, compilation_ns, checkpoint_ns, evaluation_ns] =
            std::array::from_fn(|kind| breaks().map(|breaks| breaks[kind]).reduce(|a, b| a + b));
        let mut durations: Vec<_> = own.settled().iter().map(|entry| entry.duration).collect();
        durations.sort_unstable();
        Some(Self {
            // Some imports have steps whose clocks restart.
            total_ns: (last.end() - first.start).max(own.entries.iter().map(|entry| entry.duration).sum()),
            p99_step_ns: durations[(durations.len() * 99).div_ceil(100) - 1],
            mean_step_ns: mean(durations),
            compilation_ns,
            recompilation_ns,
            checkpoint_ns,
            evaluation_ns,
            restart_ns: restarts.iter().map(|it| it.down_ns + it.repeated_ns.unwrap_or_default()).sum(),
            restarts,
        })
    }

    /// Nothing if no time was lost.
    pub(crate) fn write_losses(&self, out: &mut Formatter) -> fmt::Result {
        let mut restarts = count(self.restarts.len(), "restart");
        if let repeated @ 1.. = self.restarts.iter().filter_map(|it| it.repeated_steps).sum() {
            restarts += &format!(", with {} done again", count(repeated, "step"));
        }
        let losses = [
            (self.compilation_ns, "compilation"),
            (self.recompilation_ns, "recompilation"),
            (self.checkpoint_ns, "checkpoints"),
            (self.evaluation_ns, "evaluation"),
            (Some(self.restart_ns), &restarts),
        ];
        let rows = losses.iter().filter_map(|&(length, name)| Some((length.filter(|it| it.0 > 0)?, name)));
        let rows: Vec<_> =
            rows.map(|(lost, name)| [time(lost), percent(ratio(lost, self.total_ns)), name.to_owned()]).collect();
        if rows.is_empty() {
            return Ok(());
        }
        writeln!(out, "\nOf {} of wall time, this was not training:", time(self.total_ns))?;
        table(out, ["time", "share", "<on"], rows)
    }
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
            down_ns: (first.start - last.end()).max(Nanos(0)) + set_up,
            repeated_steps: repeated.map(<[_]>::len),
            repeated_ns: repeated.map(|entries| entries.iter().map(Entry::training).sum()),
        }
    }
}
