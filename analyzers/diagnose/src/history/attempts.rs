//! The attempts of a run, each with its steps.

use marey_format::Trace;
use marey_format::internal::{Nanos, Process};
use marey_graph::{Error, Selection, StepNumber, median, slow_start};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::marked_step::{MarkedStep, StepTotal, read_step_rows, read_summarised_rows};

const MOST_EARLIER_ATTEMPTS: usize = 64;
/// Ranks keep step with each other, so an earlier attempt is read from only this many processes.
const PROCESSES_OF_EARLIER_ATTEMPTS: usize = 8;
/// Where `steps` has no summary, one is made from the spans of only this many processes.
const SUMMARISED_PROCESSES: usize = 4;

pub(crate) struct Attempt {
    pub trace: Trace,
    pub selection: Selection,
    /// In the order of their numbers.
    pub steps: Vec<MarkedStep>,
}

/// The oldest first. The last is the trace's own, and only that may have no steps. Earlier attempts are left out if
/// only some steps or ranks are selected.
pub(crate) fn read_history(trace: &Trace, selection: &Selection) -> Result<Vec<Attempt>, Error> {
    let own = Attempt::read(trace.within(trace.steps()), selection.clone(), usize::MAX)?;
    let mut attempts = Vec::new();
    if selection.steps.is_none() && selection.ranks.is_none() {
        for earlier in std::iter::successors(own.trace.predecessor(), Trace::predecessor).take(MOST_EARLIER_ATTEMPTS) {
            attempts.push(Attempt::read(earlier, Selection::default(), PROCESSES_OF_EARLIER_ATTEMPTS)?);
        }
    }
    attempts.retain(|attempt| !attempt.steps.is_empty());
    attempts.reverse();
    attempts.push(own);
    Ok(attempts)
}

impl Attempt {
    fn read(trace: Trace, selection: Selection, most_processes: usize) -> Result<Self, Error> {
        let mut processes = selection.processes(&trace)?;
        processes.truncate(most_processes);
        let read_rows = |&process: &usize| {
            let is_summarised = process < processes[0] + SUMMARISED_PROCESSES;
            if is_summarised { read_summarised_rows(&trace, process) } else { read_step_rows(&trace, process) }
        };
        let mut totals = FxHashMap::<StepNumber, StepTotal>::default();
        for batch in processes.chunks(2 * rayon::current_num_threads()) {
            let rows: Vec<_> = batch.par_iter().map(read_rows).collect::<Result<_, _>>()?;
            for step in rows.iter().flatten().filter_map(MarkedStep::from_row) {
                if selection.has_step(step.number.0) {
                    totals
                        .entry(step.number)
                        .and_modify(|total| total.add(step))
                        .or_insert_with(|| StepTotal::new(step));
                }
            }
        }
        let mut steps: Vec<_> = totals.into_values().map(StepTotal::finish).collect();
        steps.sort_unstable_by_key(|step| step.number);
        Ok(Self { trace, selection, steps })
    }

    /// Its steps without the first, which holds the job's set-up, unless that is all.
    pub(crate) fn settled(&self) -> &[MarkedStep] {
        &self.steps[usize::from(self.steps.len() > 1)..]
    }

    /// Its first steps, while they are slow. There are none if it is not known to begin with the job.
    pub(super) fn start_up(&self) -> &[MarkedStep] {
        let process = self.first_process();
        let has_first_steps = process.retired.as_ref().is_none_or(|deleted| deleted.parts.get("steps") <= Some(&0));
        let is_resumed = process.resumed && has_first_steps && self.selection.steps.is_none();
        if self.steps.len() < 2 || !(self.steps[0].number == StepNumber(0) || is_resumed) {
            return &[];
        }
        let usual = median(self.settled().iter().map(|step| step.duration)).unwrap_or_default();
        let slow_count = slow_start(self.steps.iter().map(|step| step.duration), usual);
        &self.steps[..slow_count.min(self.steps.len() - 1)]
    }

    /// The median time that a step spends on training.
    pub(super) fn usual_training(&self) -> Nanos {
        median(self.settled().iter().map(MarkedStep::training)).unwrap_or_default()
    }

    pub(super) fn first_process(&self) -> &Process {
        &self.trace.processes()[0]
    }

    pub(super) fn was_killed(&self) -> bool {
        self.trace.processes().iter().any(Process::was_killed)
    }
}
