//! What took longer, or less long, on one side of a change than on the other.

use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::{Nanos, Step, words};
use marey_graph::{Cost, Job, median};
use marey_text::{from_to, numbered};
use rayon::prelude::*;
use serde::Serialize;

use crate::history::{Attempt, summarised_steps};
use crate::starvation::is_starved;

/// A cost must account for this share of the change to be named.
const LEAST_SHARE: f64 = 0.5;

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

/// Some steps on one side of a change.
pub(super) struct Side {
    /// By cause and rank, the median.
    costs: BTreeMap<(OnsetCause, i32), Nanos>,
    ranks: usize,
    batch_size: Option<i64>,
    is_full: bool,
    /// Most ranks are short of CPU.
    is_starved: bool,
    /// It lacks stalls, transfers and the device's work.
    is_summary: bool,
}

impl Side {
    /// `None` if the rows are gone. Of more steps than one job can hold it takes those nearest to the change.
    pub(super) fn read(attempt: &Attempt, numbers: &BTreeSet<i64>, is_before: bool) -> Option<Self> {
        let (&first, &last) = numbers.first().zip(numbers.last())?;
        attempt.trace.steps().contains(&first).then_some(())?;
        let blocks = attempt.selection.with_steps(first..last.saturating_add(1)).blocks(&attempt.trace).ok()?;
        let job = Job::new(&attempt.trace, if is_before { blocks.last()? } else { blocks.first()? }).ok()?;
        Some(Self::of(&job, numbers))
    }

    pub(super) fn from_summary(Attempt { trace, selection, .. }: &Attempt, numbers: &BTreeSet<i64>) -> Self {
        let of_process = |index: usize| {
            let (process, mut rows) = (&trace.processes()[index], summarised_steps(trace, index, false).ok()?);
            rows.retain(|row| row.step.is_some_and(|step| numbers.contains(&step)));
            // The thread that feeds a GPU also spins while it waits.
            let computing = |row: &Step| {
                Some(row.cpu_ns.filter(|_| process.devices.is_empty())? - row.gc_ns? - row.data_loading_ns?)
            };
            let costs = [
                (OnsetCause::DataLoading, median(rows.iter().filter_map(|row| row.data_loading_ns))),
                (OnsetCause::Gc, median(rows.iter().filter_map(|row| row.gc_ns))),
                (OnsetCause::CpuContention, median(rows.iter().filter_map(|row| row.run_queue_ns))),
                (OnsetCause::Compute, median(rows.iter().filter_map(computing)).map(|it| it.max(Nanos(0)))),
            ];
            let costs: Vec<_> =
                costs.into_iter().filter_map(|(cause, cost)| Some(((cause, process.rank), cost?))).collect();
            Some((costs, process, median(rows.iter().map(|row| row.detail != Some(words::LIGHT)))?))
        };
        let found: Vec<_> =
            selection.processes(trace).unwrap_or_default().into_par_iter().filter_map(of_process).collect();
        Self {
            ranks: found.iter().map(|it| it.1.rank).collect::<BTreeSet<_>>().len(),
            batch_size: median(found.iter().filter_map(|it| it.1.batch_size)),
            is_full: median(found.iter().map(|it| it.2)).unwrap_or_default(),
            costs: found.into_iter().flat_map(|it| it.0).collect(),
            is_starved: false,
            is_summary: true,
        }
    }

    pub(super) fn of(job: &Job, numbers: &BTreeSet<i64>) -> Self {
        let mut transfers = BTreeMap::<_, Vec<_>>::new();
        for communication in job.communications() {
            for member in communication.members.iter().filter(|member| numbers.contains(&member.step)) {
                transfers.entry((member.part, member.step)).or_default().push(member.transfer_start..member.end);
            }
        }
        let (mut costs, mut levels, mut sizes) = (BTreeMap::<_, Vec<Nanos>>::new(), Vec::new(), Vec::new());
        let mut starved = Vec::new();
        for &(index, at) in
            job.steps.iter().filter(|step| numbers.contains(&step.number)).flat_map(|step| &step.members)
        {
            let (part, profile) = (&job.parts[index], &job.parts[index].profile[at]);
            let mut note = |cause, length| costs.entry((cause, part.rank)).or_default().push(length);
            for cost in Cost::ALL.into_iter().filter(|&cost| cost != Cost::Device || part.has_device_work()) {
                let cause = match cost {
                    Cost::Work if part.has_device_work() => OnsetCause::Host,
                    Cost::Work | Cost::Device => OnsetCause::Compute,
                    Cost::Loading => OnsetCause::DataLoading,
                    Cost::Gc => OnsetCause::Gc,
                    Cost::Stall => OnsetCause::HostStall,
                    Cost::RunQueue => OnsetCause::CpuContention,
                };
                note(cause, profile.costs[cost]);
            }
            // Transfers that overlap count once.
            let mut times = transfers.remove(&(index, profile.number)).unwrap_or_default();
            times.sort_by_key(|time| time.start);
            let mut covered = times.first().map(|time| time.start).unwrap_or_default();
            let fresh = times.into_iter().map(|time| {
                let start = time.start.max(covered);
                covered = time.end.max(covered);
                covered - start.min(covered)
            });
            note(OnsetCause::Transfer, fresh.sum());
            levels.push(profile.has_operators);
            starved.push(is_starved(profile));
            sizes.extend(job.trace.processes()[part.process].batch_size);
        }
        Self {
            costs: costs.into_iter().map(|(key, lengths)| (key, median(lengths).unwrap_or_default())).collect(),
            ranks: job.ranks().len(),
            batch_size: median(sizes),
            is_full: median(levels).unwrap_or_default(),
            is_starved: median(starved).unwrap_or_default(),
            is_summary: false,
        }
    }
}

/// The cause, the ranks that it is on, and the rest of a sentence.
pub(super) fn explain(before: &Side, after: &Side, change: Nanos) -> (OnsetCause, Vec<i32>, String) {
    let both = || after.costs.iter().filter_map(|(key, &later)| Some((*key, *before.costs.get(key)?, later)));
    let growth = |earlier: Nanos, later: Nanos| (later - earlier).0.saturating_mul(change.0.signum()) as f64;
    // Gloo's threads queue for a CPU too, so transfers that slow down as the queue grows say nothing of the link.
    let queue = both().filter(|it| it.0.0 == OnsetCause::CpuContention);
    let queue = queue.max_by(|a, b| growth(a.1, a.2).total_cmp(&growth(b.1, b.2)));
    let starvation = queue.filter(|_| {
        if change.0 > 0 { after.is_starved && !before.is_starved } else { before.is_starved && !after.is_starved }
    });
    let largest = both().max_by(|a, b| growth(a.1, a.2).total_cmp(&growth(b.1, b.2)));
    let largest = largest.filter(|it| growth(it.1, it.2) >= LEAST_SHARE * change.0.abs() as f64);
    let largest = match largest {
        None | Some(((OnsetCause::Transfer, _), ..)) => starvation.or(largest),
        other => other,
    };
    let mut setup = Vec::new();
    setup.extend(
        (before.ranks != after.ranks).then(|| format!("the job went from {} to {} ranks", before.ranks, after.ranks)),
    );
    let sizes = before.batch_size.zip(after.batch_size).filter(|(earlier, later)| earlier != later);
    setup.extend(sizes.map(|(earlier, later)| format!("the batch size went from {earlier} to {later}")));
    let setup = if setup.is_empty() { String::new() } else { format!("; {}", setup.join(" and ")) };

    let is_own_cost = largest.is_none_or(|((cause, _), ..)| matches!(cause, OnsetCause::Compute | OnsetCause::Host));
    if is_own_cost && before.is_full != after.is_full && after.is_full == (change.0 > 0) {
        let (level, ranks) = (if after.is_full { "full" } else { "light" }, Vec::new());
        return (OnsetCause::Recording, ranks, format!(", when the recording's detail became `{level}`{setup}"));
    }
    let Some(((cause, _), earlier, later)) = largest else {
        let among = if after.is_summary { " in the steps' summary" } else { "" };
        return (OnsetCause::Unknown, Vec::new(), format!("; no one cost{among} accounts for half of that{setup}"));
    };
    let alike = both().filter(|it| it.0.0 == cause && growth(it.1, it.2) >= growth(earlier, later) / 2.0);
    let ranks: Vec<_> = alike.map(|it| it.0.1).collect();
    let place = match ranks.len() {
        1 if after.ranks == 1 => String::new(),
        count if count == after.ranks.min(before.ranks) => " on all ranks".to_owned(),
        _ => format!(" on {}", numbered("rank", &ranks)),
    };
    let what = match cause {
        OnsetCause::DataLoading => "data loading",
        OnsetCause::Gc => "garbage collection",
        OnsetCause::HostStall => "the host's stalls",
        OnsetCause::CpuContention => "waiting for a CPU",
        OnsetCause::Host => "the host's work",
        OnsetCause::Transfer => "transfers",
        _ => "computing",
    };
    (cause, ranks, format!(", because {what} went {}{place}{setup}", from_to(earlier, later)))
}
