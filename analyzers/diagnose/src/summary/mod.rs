//! Each rank's steps and device totals, straight from its rows. Nothing here compares ranks or replays the job.

mod result;
mod text;
mod totals;

use std::collections::BTreeMap;

use marey_format::Trace;
use marey_format::internal::{Nanos, Warning, WarningKind};
use marey_graph::{Error, Selection, length, median};
use rayon::prelude::*;

use crate::tables::catalog::time;
use crate::tables::input::{Input, check_steps_exist, device_periods};
use crate::tables::summing::Figures;
use result::RankSummary;
pub use result::Summary;

pub fn summary(trace: &Trace, selection: &Selection) -> Result<Summary, Error> {
    let mut processes_by_rank = BTreeMap::<i32, Vec<usize>>::new();
    for process in selection.processes(trace)? {
        processes_by_rank.entry(trace.processes()[process].rank).or_default().push(process);
    }
    let trace = selection.narrow(trace)?;
    let tallies: Vec<Tally> = processes_by_rank
        .into_par_iter()
        .map(|(rank, processes)| Tally::read(&trace, selection, rank, &processes))
        .collect::<Result<_, _>>()?;
    check_steps_exist(selection, tallies.iter().flat_map(|tally| &tally.step_numbers).copied())?;

    let has_merged_kernels = tallies.iter().any(|tally| tally.has_merged_kernels);
    let mut summary = Summary { ranks: Vec::new(), warnings: trace.typed_warnings().clone() };
    for tally in tallies {
        summary.ranks.push(tally.summary);
        summary.warnings.extend(tally.damage);
    }
    if has_merged_kernels {
        summary.warnings.add(
            WarningKind::MissingDetail,
            "`light` steps merge their kernels, so overlap between streams is an estimate there",
        );
    }
    Ok(summary)
}

/// One rank's summary, while its recordings are added up.
#[derive(Default)]
struct Tally {
    summary: RankSummary,
    step_lengths: Vec<Nanos>,
    /// Selected or not.
    step_numbers: Vec<i64>,
    has_merged_kernels: bool,
    damage: Vec<Warning>,
}

impl Tally {
    fn read(trace: &Trace, selection: &Selection, rank: i32, processes: &[usize]) -> Result<Self, Error> {
        let mut tally = Self::default();
        tally.summary.rank = rank;
        for &process in processes {
            let recording = trace.read_times(process)?;
            let input = Input::new(&recording, selection);
            tally.add_steps(&input);
            tally.add_device_time(&input);
            tally.summary.host = recording.process.host.clone();
            tally.damage.extend(recording.damage.iter().cloned());
            tally.damage.extend(input.unseen_work.map(|unseen| unseen.warning));
        }
        tally.summary.median_step_ns = median(tally.step_lengths.drain(..));
        Ok(tally)
    }

    fn add_steps(&mut self, input: &Input) {
        let tables = input.tables;
        let selected_count = tables.steps.step.iter().filter(|&step| input.selects(step)).count();
        self.summary.steps += selected_count;
        self.summary.collective_count += tables.collectives.step.iter().filter(|&step| input.selects(step)).count();
        self.step_numbers.extend(tables.steps.step.iter().flatten());

        let first = tables.steps.step.iter().flatten().min();
        for period in device_periods(input) {
            // The first step is warm-up, and counts only if there is no other.
            let counts = period.step != first || selected_count == 1;
            if period.step.is_some() && input.selects(period.step) && counts {
                self.step_lengths.push(length(&period.time));
            }
        }
    }

    fn add_device_time(&mut self, input: &Input) {
        let totals = totals::measure(input);
        self.has_merged_kernels |= totals.has_merged_kernels;
        let summary = &mut self.summary;
        summary.kernel_count += totals.kernel_count;
        summary.kernel_ns += totals.in_kernels;
        summary.gpu_busy_ns += totals.busy;
        summary.compute_ns += totals.compute;
        summary.comm_ns += totals.communication;
        summary.overlap_ns += totals.overlap;
        for row in time::measure(input, &[]) {
            summary.time_split.get_or_insert_default().merge(row.figures);
        }
    }
}
