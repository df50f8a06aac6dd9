//! Each rank's steps and device totals, straight from its rows.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use marey_format::Trace;
use marey_format::internal::{Nanos, RankTime, Table, Warning, WarningKind, Warnings, is_communication_kernel, words};
use marey_graph::{Selection, median};
use marey_text::{percent, table, time};
use rayon::prelude::*;
use serde::Serialize;

use crate::Error;
use crate::tables::groups::Measure;
use crate::tables::view::View;
use crate::tables::{self, TimeSplit};

#[derive(Debug, Serialize)]
pub struct Summary {
    pub ranks: Vec<RankSummary>,
    #[serde(flatten)]
    pub warnings: Warnings,
}

#[derive(Debug, Default, Serialize)]
pub struct RankSummary {
    pub rank: i32,
    pub host: Option<String>,
    pub steps: usize,
    /// As this rank alone saw it, with the work that its devices finish after the marks. It is without the first step of each recording unless there is no other.
    pub median_step_ns: Option<Nanos>,
    pub collective_count: usize,
    pub kernel_count: i64,
    pub kernel_ns: Nanos,
    pub gpu_busy_ns: Nanos,
    pub compute_ns: Nanos,
    pub comm_ns: Nanos,
    pub overlap_ns: Nanos,
    /// Summed over its devices. `None` without device work.
    pub time_split: Option<TimeSplit>,
}

#[derive(Default)]
struct Tally {
    summary: RankSummary,
    step_lengths: Vec<Nanos>,
    step_range: Option<(i64, i64)>,
    has_merged_kernels: bool,
    damage: Vec<Warning>,
}

pub fn summary(trace: &Trace, selection: &Selection) -> Result<Summary, Error> {
    let mut processes_of = BTreeMap::<i32, Vec<usize>>::new();
    for process in selection.processes(trace)? {
        processes_of.entry(trace.processes()[process].rank).or_default().push(process);
    }
    let trace = &selection.narrow(trace)?;
    let tally_rank = |(rank, processes): (i32, Vec<usize>)| {
        let mut tally = Tally::default();
        for process in processes {
            let recording = trace.read_times(process)?;
            let view = View::new(&recording, selection);
            tally.add(&view, selection);
            for (_, split) in tables::time::measure(&view, &[]) {
                tally.summary.time_split.get_or_insert_default().merge(split);
            }
            let unseen = view.unseen.map(|unseen| unseen.warning);
            tally.damage.extend(recording.damage.into_iter().chain(unseen));
            (tally.summary.rank, tally.summary.host) = (rank, recording.process.host);
        }
        tally.summary.median_step_ns = median(tally.step_lengths.drain(..));
        Ok(tally)
    };
    let tallies: Vec<Tally> =
        processes_of.into_par_iter().map(tally_rank).collect::<Result<_, marey_graph::Error>>()?;
    let step_range = tallies.iter().filter_map(|tally| tally.step_range).reduce(widen);
    if let Some((first, last)) = step_range.filter(|_| tallies.iter().all(|tally| tally.summary.steps == 0)) {
        return Err(marey_graph::Error::NoSuchStep { first, last }.into());
    }

    let mut warnings = trace.typed_warnings().clone();
    warnings.extend(tallies.iter().flat_map(|tally| &tally.damage).cloned());
    if tallies.iter().any(|tally| tally.has_merged_kernels) {
        warnings.add(
            WarningKind::MissingDetail,
            "`light` steps merge their kernels, so overlap between streams is an estimate there",
        );
    }
    Ok(Summary { ranks: tallies.into_iter().map(|tally| tally.summary).collect(), warnings })
}

fn widen(a: (i64, i64), b: (i64, i64)) -> (i64, i64) {
    (a.0.min(b.0), a.1.max(b.1))
}

impl Tally {
    fn add(&mut self, view: &View, selection: &Selection) {
        let tables = view.tables;
        let selected =
            |step: Option<i64>| selection.steps.is_none() || step.is_some_and(|step| selection.has_step(step));
        let numbers = || tables.steps.step.iter().flatten();
        self.step_range = numbers().map(|number| (number, number)).chain(self.step_range).reduce(widen);
        let first = numbers().min();
        let steps: Vec<_> = tables.steps.rows().filter(|row| selected(row.step)).collect();
        for (step, length) in view.step_lengths() {
            if selection.has_step(step) && (Some(step) != first || steps.len() == 1) {
                self.step_lengths.push(length);
            }
        }
        let summary = &mut self.summary;
        summary.steps += steps.len();
        summary.collective_count += tables.collectives.step.iter().filter(|&step| selected(step)).count();

        let [mut compute, mut communication, mut copies] = [Vec::new(), Vec::new(), Vec::new()];
        let mut communicates = vec![None; tables.names.count()];
        for kernel in tables.kernels.rows().filter(|kernel| selected(kernel.step)) {
            let merged = kernel.kind == words::BUSY;
            let length = kernel.busy_ns.filter(|_| merged).or(kernel.duration_ns).filter(|length| length.0 >= 0);
            let Some((start, length)) = kernel.start_ns.zip(length) else { continue };
            self.has_merged_kernels |= merged;
            if matches!(kernel.kind, words::MEMCPY | words::MEMSET) {
                copies.push((start, start + length));
                continue;
            }
            summary.kernel_count += if merged { kernel.kernel_count.unwrap_or(0).into() } else { 1 };
            summary.kernel_ns += length;
            let communicates = *communicates[kernel.name.index()]
                .get_or_insert_with(|| is_communication_kernel(&tables.names[kernel.name]));
            if communicates { &mut communication } else { &mut compute }.push((start, start + length));
        }
        let (compute_ns, comm_ns) = (union(&[&compute]), union(&[&communication]));
        summary.compute_ns += compute_ns;
        summary.comm_ns += comm_ns;
        summary.overlap_ns += compute_ns + comm_ns - union(&[&compute, &communication]);
        summary.gpu_busy_ns += union(&[&compute, &communication, &copies]);
    }
}

fn union(lists: &[&[(RankTime, RankTime)]]) -> Nanos {
    let mut times = lists.concat();
    // Stable, because that sort makes use of the long stretches that are in order already.
    times.sort();
    let (mut total, mut edge) = (Nanos(0), RankTime(i64::MIN));
    for (start, end) in times {
        total += end.max(edge) - start.max(edge);
        edge = edge.max(end);
    }
    total
}

impl Display for Summary {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let steps = self.ranks.iter().map(|rank| {
            let (host, step) = (rank.host.as_deref().unwrap_or("-"), rank.median_step_ns.map_or("-".to_owned(), time));
            let host = host.chars().take(32).collect();
            [rank.rank.to_string(), host, rank.steps.to_string(), step, rank.collective_count.to_string()]
        });
        table(out, ["rank", "<host", "steps", "its median step", "collectives"], steps)?;
        if self.ranks.iter().all(|rank| rank.kernel_count == 0 && rank.gpu_busy_ns == Nanos(0)) {
            return Ok(());
        }
        let devices = self.ranks.iter().map(|rank| {
            let [kernels, busy, compute, comm, overlap] =
                [rank.kernel_ns, rank.gpu_busy_ns, rank.compute_ns, rank.comm_ns, rank.overlap_ns].map(time);
            [rank.rank.to_string(), rank.kernel_count.to_string(), kernels, busy, compute, comm, overlap]
        });
        writeln!(out)?;
        table(out, ["rank", "kernels", "kernel time", "GPU busy", "compute", "communication", "overlap"], devices)?;
        let splits = self.ranks.iter().filter_map(|rank| {
            let split = rank.time_split?;
            let [compute, comm, memory, idle] =
                [split.compute_ns, split.exposed_comm_ns, split.memory_ns, split.idle_ns]
                    .map(|part| percent(part.0 as f64 / split.total_ns.0.max(1) as f64));
            let idle = if split.unknown_ns > Nanos(0) { "unknown".to_owned() } else { idle };
            let hidden = split.overlap_share().map_or("-".to_owned(), percent);
            Some([rank.rank.to_string(), time(split.total_ns), compute, comm, memory, idle, hidden])
        });
        writeln!(out)?;
        table(out, ["rank", "GPU time", "compute", "exposed comm", "memory", "idle", "comm hidden"], splits)
    }
}
