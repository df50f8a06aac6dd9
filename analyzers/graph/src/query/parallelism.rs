//! How the job is split over its ranks, as far as its collectives show.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::bars::load_timeline;
use super::collectives::{TimedCall, collectives};
use crate::base::{Error, JobStepIndex, JobTime, ProcessIndex, RankNumber, TimeKind};
use crate::job::Job;

/// Smaller collectives carry losses and norms, which any strategy has.
const SMALLEST_BYTES: i64 = 1024;
const MANY_REDUCTIONS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parallelism {
    Data,
    ShardedData,
    Tensor,
    DataOrTensor,
    Expert,
}

impl Parallelism {
    pub fn in_words(self) -> &'static str {
        match self {
            Self::Data => "data parallel",
            Self::ShardedData => "sharded data parallel",
            Self::Tensor => "tensor parallel",
            Self::DataOrTensor => "data or tensor parallel",
            Self::Expert => "expert parallel",
        }
    }
}

/// Some ranks that share out their work in one way.
pub struct Split {
    /// In order.
    pub ranks: Vec<RankNumber>,
    pub kind: Parallelism,
    pub reason: &'static str,
}

/// The splits that one step shows, which should be one with operators. `stages` are [`crate::Peers::stage_numbers`].
pub fn splits(job: &Job, stages: &[Vec<RankNumber>], step: JobStepIndex) -> Result<Vec<Split>, Error> {
    let mut stage_of = BTreeMap::new();
    for (stage, ranks) in stages.iter().enumerate() {
        stage_of.extend(ranks.iter().map(|&rank| (rank, stage)));
    }
    let stage = |rank: &RankNumber| stage_of.get(rank).copied().unwrap_or(0);

    let mut splits = Vec::new();
    for (ranks, calls) in calls_by_group(job, step)? {
        // Tied embeddings and gradient norms cross stages, and split nothing.
        if ranks.iter().any(|rank| stage(rank) != stage(&ranks[0])) {
            continue;
        }
        if let Some((kind, reason)) = calls.kind_by_reductions() {
            splits.push(Split { ranks: ranks.clone(), kind, reason });
        }
        if calls.all_to_alls > 1 {
            splits.push(Split { ranks, kind: Parallelism::Expert, reason: "ranks exchange all-to-all and back" });
        }
    }
    Ok(splits)
}

/// What the lowest rank of a group calls in it, in one step.
#[derive(Default)]
struct GroupCalls {
    all_gathers: usize,
    reduce_scatters: usize,
    all_to_alls: usize,
    reductions: usize,
    forward_reductions: usize,
    /// The reductions during which the first member to arrive went on computing.
    overlapped_reductions: usize,
    has_sizes: bool,
    /// Its kernels are known one by one.
    has_kernels: bool,
    has_backward: bool,
}

fn calls_by_group(job: &Job, step: JobStepIndex) -> Result<BTreeMap<Vec<RankNumber>, GroupCalls>, Error> {
    let step = job.step(step);
    let mut groups = BTreeMap::<_, GroupCalls>::new();
    let mut known_passes = BTreeMap::<ProcessIndex, Vec<Range<JobTime>>>::new();
    for collective in collectives(job).filter(|collective| collective.members.len() > 1) {
        let members = &collective.members;
        let Some(lowest) = members.iter().min_by_key(|member| member.rank) else { continue };
        let call = lowest.call;
        let is_small = call.bytes.is_some_and(|bytes| bytes < SMALLEST_BYTES);
        if lowest.step != step.number || call.pattern.is_message() || is_small {
            continue;
        }
        let passes = match known_passes.entry(lowest.process) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert(backward_passes(job, lowest)?),
        };
        let ranks: BTreeSet<_> = members.iter().map(|member| member.rank).collect();
        let calls = groups.entry(ranks.into_iter().collect()).or_default();
        calls.has_kernels |= call.device.is_some() && step.has_operators;
        calls.has_sizes |= call.bytes.is_some();
        calls.has_backward |= !passes.is_empty();
        match &*call.op {
            "all_gather" => calls.all_gathers += 1,
            "reduce_scatter" => calls.reduce_scatters += 1,
            "all_to_all" => calls.all_to_alls += 1,
            _ => {}
        }
        if matches!(&*call.op, "all_reduce" | "reduce_scatter") {
            let next_pass = passes.iter().find(|pass| lowest.launch < pass.end);
            calls.reductions += 1;
            calls.forward_reductions += usize::from(next_pass.is_some_and(|pass| lowest.launch < pass.start));
            calls.overlapped_reductions += usize::from(computes_during(job, &members[0])?);
        }
    }
    Ok(groups)
}

/// The backward passes of the step that made this call.
fn backward_passes(job: &Job, member: &TimedCall) -> Result<Vec<Range<JobTime>>, Error> {
    let scopes = load_timeline(job, member.process)?.scopes(member.call.step);
    Ok(scopes.into_iter().filter(|scope| scope.is_backward).map(|scope| scope.time).collect())
}

fn computes_during(job: &Job, member: &TimedCall) -> Result<bool, Error> {
    let mut beside = load_timeline(job, member.process)?.device_bars(member.start..member.end);
    Ok(beside.any(|bar| bar.kind == TimeKind::Compute && bar.time.start > member.start))
}

impl GroupCalls {
    /// The kind of parallelism, and what shows it.
    fn kind_by_reductions(&self) -> Option<(Parallelism, &'static str)> {
        use Parallelism::{Data, DataOrTensor, ShardedData, Tensor};
        // Without sizes, a single reduction may be that of the loss.
        let fewest = if self.has_sizes { 1 } else { 2 };
        if self.forward_reductions >= fewest && self.forward_reductions * 4 >= self.reductions {
            Some((Tensor, "the forward pass reduces its results"))
        } else if self.all_gathers > 0 && self.reduce_scatters > 0 {
            Some((ShardedData, "all-gathers pair with reduce-scatters"))
        } else if self.reductions == 0 {
            None
        } else if self.has_backward {
            Some((Data, "reductions come in or after the backward pass"))
        } else if self.has_kernels && self.overlapped_reductions * 2 >= self.reductions {
            Some((Data, "reductions run beside the computing"))
        } else if self.has_kernels && self.overlapped_reductions == 0 && self.reductions >= MANY_REDUCTIONS {
            Some((Tensor, "computing stops for each of many reductions, and there is no backward pass"))
        } else {
            Some((DataOrTensor, "ranks all-reduce, and no backward pass was recorded to tell which"))
        }
    }
}
