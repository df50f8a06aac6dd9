//! Where a run's wall time went, apart from training: compilation, checkpoints, evaluation and restarts.

use std::cmp::Reverse;
use std::fmt::{self, Formatter};

use marey_format::internal::Nanos;
use marey_graph::{Break, mean, ratio};
use marey_text::{count, paragraph, percent, table, time};
use serde::Serialize;

use super::attempts::Attempt;
use super::marked_step::{Breaks, MarkedStep};
use super::restarts::{Restart, latest_run};
use super::step_time::{StepTime, after_warm_up};

const RESTART: &str = "restart";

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
    /// What was not training after start-up, the largest first. In a short run, start-up would dwarf it.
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

impl WallTime {
    /// `None` if the trace marks no steps.
    pub(crate) fn measure(history: &[Attempt], replayed: &[StepTime]) -> Option<Self> {
        let own = history.last()?;
        let last = own.steps.last()?;
        let run = latest_run(history);
        let first = run[0].steps[0];
        let restarts: Vec<_> = run.windows(2).map(|pair| Restart::between(&pair[0], &pair[1], first.number)).collect();
        let restart_ns = restarts.iter().map(Restart::cost).sum();

        // Some imports have steps whose clocks restart, and a device may work on after the last mark.
        let by_marks = own.steps.iter().map(|step| step.duration).sum();
        let by_replay = replayed.iter().map(|step| step.duration).sum();
        let total_ns = (last.end - first.start).max(by_marks).max(by_replay);
        let start_up = run[0].start_up();
        let start_up_ns = start_up.iter().map(|step| step.duration).sum();

        let breaks = total_breaks(run.iter().flat_map(|attempt| &attempt.steps));
        let in_start_up = total_breaks(start_up).unwrap_or_default();
        let after_start_up = Break::ALL.map(|kind| (kind.word(), breaks.unwrap_or_default()[kind] - in_start_up[kind]));
        let mut losses = Vec::new();
        for (kind, duration_ns) in after_start_up.into_iter().chain([(RESTART, restart_ns)]) {
            if duration_ns > Nanos(0) {
                losses.push(Loss { kind, duration_ns, share: ratio(duration_ns, total_ns - start_up_ns) });
            }
        }
        losses.sort_by_key(|loss| Reverse(loss.duration_ns));

        let mut durations: Vec<_> = after_warm_up(own, replayed).iter().map(|step| step.duration).collect();
        durations.sort_unstable();
        let p99_position = (durations.len() * 99).div_ceil(100).checked_sub(1)?;
        let in_break = |kind: Break| breaks.map(|breaks| breaks[kind]);
        Some(Self {
            total_ns,
            start_up_ns,
            step_count: durations.len(),
            p99_step_ns: durations[p99_position],
            mean_step_ns: mean(durations),
            compilation_ns: in_break(Break::Compilation),
            recompilation_ns: in_break(Break::Recompilation),
            checkpoint_ns: in_break(Break::Checkpoint),
            evaluation_ns: in_break(Break::Evaluation),
            restart_ns,
            restarts,
            losses,
            first_compilation: in_start_up[Break::Compilation] + in_start_up[Break::Recompilation],
        })
    }

    /// Writes nothing if no time was lost.
    pub(crate) fn write_losses(&self, out: &mut Formatter) -> fmt::Result {
        let mut sentences = Vec::new();
        if self.first_compilation > Nanos(0) {
            let start_up = time(self.start_up_ns);
            sentences.push(format!("Start-up took {start_up}, with {} of compilation.", time(self.first_compilation)));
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
        let repeated = self.restarts.iter().filter_map(|restart| restart.repeated_steps).sum();
        match loss.kind {
            RESTART if repeated == 0 => restarts,
            RESTART => format!("{restarts}, with {} done again", count(repeated, "step")),
            "checkpoint" => "checkpoints".to_owned(),
            kind => kind.to_owned(),
        }
    }
}

/// `None` if no step tells.
fn total_breaks<'a>(steps: impl IntoIterator<Item = &'a MarkedStep>) -> Option<Breaks> {
    let mut total: Option<Breaks> = None;
    for breaks in steps.into_iter().filter_map(|step| step.breaks) {
        for kind in Break::ALL {
            total.get_or_insert_default()[kind] += breaks[kind];
        }
    }
    total
}
