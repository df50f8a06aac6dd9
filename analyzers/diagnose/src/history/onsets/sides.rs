//! What the steps on one side of a change spent their time on.

use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::{Nanos, Step, words};
use marey_graph::{Cost, Error, Intervals, Job, JobTime, RankNumber, StepNumber, median, query};
use rayon::prelude::*;
use serde::Serialize;

use crate::compare::is_starved;
use crate::history::attempts::Attempt;
use crate::history::marked_step::read_step_rows;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum OnsetCause {
    DataLoading,
    Gc,
    HostStall,
    CpuContention,
    /// Kernels, or operators where there is no GPU.
    Compute,
    /// The work of a GPU's host.
    Host,
    Transfer,
    /// marey's own level of detail.
    Recording,
    Unknown,
}

/// The steps nearest to a change, on one side of it.
pub(super) struct SideSteps<'a> {
    pub attempt: &'a Attempt,
    pub numbers: BTreeSet<StepNumber>,
    pub is_before: bool,
}

impl SideSteps<'_> {
    pub(super) fn are_all_in(&self, job: &Job) -> bool {
        let held = job.steps().iter().filter(|step| step.selected && self.numbers.contains(&step.number));
        job.trace().attempt() == self.attempt.trace.attempt() && held.count() == self.numbers.len()
    }
}

/// Each figure is the median over the steps.
#[derive(Default)]
pub(super) struct Side {
    pub costs: BTreeMap<(OnsetCause, RankNumber), Nanos>,
    pub rank_count: usize,
    pub batch_size: Option<i64>,
    pub is_full: bool,
    /// Most ranks are short of CPU.
    pub is_starved: bool,
    /// It is from the `steps` table, so it lacks stalls, transfers and the devices' work.
    pub is_summary: bool,
}

impl Side {
    /// `None` if the rows were deleted. Of more steps than one job can hold, it takes those nearest to the change.
    pub(super) fn read_rows(steps: &SideSteps) -> Result<Option<Self>, Error> {
        let Attempt { trace, selection, .. } = steps.attempt;
        let (Some(first), Some(last)) = (steps.numbers.first(), steps.numbers.last()) else { return Ok(None) };
        if !trace.steps().contains(&first.0) {
            return Ok(None);
        }
        let blocks = selection.with_steps(first.0..last.0.saturating_add(1)).blocks(trace)?;
        let Some(nearest) = (if steps.is_before { blocks.last() } else { blocks.first() }) else { return Ok(None) };
        match Job::new(trace, nearest) {
            Ok(job) => Ok(Some(Self::from_job(&job, steps))),
            Err(Error::StepsDeleted { .. } | Error::NoSuchStep { .. } | Error::Empty) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(super) fn from_job(job: &Job, steps: &SideSteps) -> Self {
        let mut transfers = BTreeMap::<_, Vec<_>>::new();
        for collective in query::collectives(job) {
            for member in collective.members.iter().filter(|member| steps.numbers.contains(&member.step)) {
                transfers.entry((member.process, member.step)).or_default().push(member.transfer_start..member.end);
            }
        }
        let on_side = job.steps().iter().filter(|step| steps.numbers.contains(&step.number));
        let members = on_side.flat_map(|step| step.members.iter().copied());

        let mut costs = BTreeMap::<_, Vec<Nanos>>::new();
        for member in members.clone() {
            let process = job.process(member.process);
            let profile = job.profile(member);
            let mut note = |cause, length| costs.entry((cause, process.rank)).or_default().push(length);
            for cost in Cost::ALL {
                if let Some(cause) = cause_of(cost, process.has_kernels()) {
                    note(cause, profile.costs[cost]);
                }
            }
            let in_transfers = transfers.remove(&(member.process, profile.number)).unwrap_or_default();
            note(OnsetCause::Transfer, Intervals::<JobTime>::from_iter(in_transfers).total_length());
        }
        let profiles = members.clone().map(|member| job.profile(member));
        Self {
            costs: costs.into_iter().map(|(key, lengths)| (key, median(lengths).unwrap_or_default())).collect(),
            rank_count: job.ranks().len(),
            batch_size: median(members.filter_map(|member| job.description(member.process).batch_size)),
            is_full: median(profiles.clone().map(|profile| profile.has_operators)).unwrap_or_default(),
            is_starved: median(profiles.map(is_starved)).unwrap_or_default(),
            is_summary: false,
        }
    }

    pub(super) fn read_summary(steps: &SideSteps) -> Result<Self, Error> {
        let processes = steps.attempt.selection.processes(&steps.attempt.trace)?.into_par_iter();
        let read: Vec<_> = processes.map(|process| ProcessSummary::read(steps, process)).collect::<Result<_, _>>()?;
        let summaries: Vec<_> = read.into_iter().flatten().collect();
        let mut costs = BTreeMap::new();
        for summary in &summaries {
            costs.extend(summary.costs.iter().map(|&(cause, length)| ((cause, summary.rank), length)));
        }
        Ok(Self {
            costs,
            rank_count: summaries.iter().map(|summary| summary.rank).collect::<BTreeSet<_>>().len(),
            batch_size: median(summaries.iter().filter_map(|summary| summary.batch_size)),
            is_full: median(summaries.iter().map(|summary| summary.is_full)).unwrap_or_default(),
            is_starved: false,
            is_summary: true,
        })
    }
}

fn cause_of(cost: Cost, has_kernels: bool) -> Option<OnsetCause> {
    Some(match cost {
        Cost::Cpu if has_kernels => OnsetCause::Host,
        Cost::Device if !has_kernels => return None,
        Cost::Cpu | Cost::Device => OnsetCause::Compute,
        Cost::DataLoading => OnsetCause::DataLoading,
        Cost::Gc => OnsetCause::Gc,
        Cost::Stall => OnsetCause::HostStall,
        Cost::RunQueue => OnsetCause::CpuContention,
    })
}

struct ProcessSummary {
    rank: RankNumber,
    costs: Vec<(OnsetCause, Nanos)>,
    batch_size: Option<i64>,
    is_full: bool,
}

impl ProcessSummary {
    /// `None` if the process has none of the steps.
    fn read(steps: &SideSteps, index_in_trace: usize) -> Result<Option<Self>, Error> {
        let process = &steps.attempt.trace.processes()[index_in_trace];
        let mut rows = read_step_rows(&steps.attempt.trace, index_in_trace)?;
        rows.retain(|row| row.step.is_some_and(|number| steps.numbers.contains(&StepNumber(number))));
        let Some(is_full) = median(rows.iter().map(|row| row.detail != Some(words::LIGHT))) else { return Ok(None) };

        let mut costs = Vec::new();
        let mut note = |cause, measure: fn(&Step) -> Option<Nanos>| {
            costs.extend(median(rows.iter().filter_map(measure)).map(|length| (cause, length)));
        };
        note(OnsetCause::DataLoading, |row| row.data_loading_ns);
        note(OnsetCause::Gc, |row| row.gc_ns);
        note(OnsetCause::CpuContention, |row| row.run_queue_ns);
        // The thread that feeds a GPU also spins while it waits, so its CPU time is no measure of its work.
        if process.devices.is_empty() {
            note(OnsetCause::Compute, |row| Some((row.cpu_ns? - row.gc_ns? - row.data_loading_ns?).max(Nanos(0))));
        }
        Ok(Some(Self { rank: RankNumber(process.rank), costs, batch_size: process.batch_size, is_full }))
    }
}
