//! How the job is split over its ranks, as far as its communications show.

use std::collections::{BTreeMap, BTreeSet};

use marey_graph::{BarKind, Job};

use crate::peers::Peers;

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

pub struct Split {
    /// In order.
    pub ranks: Vec<i32>,
    pub kind: Parallelism,
    pub reason: &'static str,
}

/// The ranks at each place of the pipelines, if there are any.
pub fn stages(job: &Job) -> Vec<Vec<i32>> {
    Peers::of(job).stage_numbers()
}

/// From one step, given as an index into [`Job::steps`], which should have operators.
pub fn splits(job: &Job, stages: &[Vec<i32>], step: usize) -> Vec<Split> {
    let step = &job.steps[step];
    let has_operators = step.members.iter().all(|&(part, step)| job.parts[part].profile[step].has_operators);
    let (mut groups, mut passes) = (BTreeMap::<Vec<i32>, Calls>::new(), BTreeMap::new());
    for members in job.communications().map(|it| it.members).filter(|members| members.len() > 1) {
        let Some(lowest) = members.iter().min_by_key(|member| member.rank) else { continue };
        let (call, op) = (lowest.call, &*lowest.call.op);
        if lowest.step != step.number || call.pattern.is_message() || call.bytes.is_some_and(|it| it < SMALLEST_BYTES) {
            continue;
        }
        let backward = passes.entry(lowest.part).or_insert_with(|| {
            job.scopes(lowest.part, call.step).into_iter().filter(|scope| scope.is_backward()).collect::<Vec<_>>()
        });
        let ranks: BTreeSet<_> = members.iter().map(|other| other.rank).collect();
        let calls = groups.entry(ranks.into_iter().collect()).or_default();
        let next = backward.iter().find(|scope| lowest.launch < scope.time.end);
        let reduces = matches!(op, "all_reduce" | "reduce_scatter");
        calls.gathers += usize::from(op == "all_gather");
        calls.scatters += usize::from(op == "reduce_scatter");
        calls.exchanges += usize::from(op == "all_to_all");
        calls.reductions += usize::from(reduces);
        calls.forward_reductions += usize::from(reduces && next.is_some_and(|it| lowest.launch < it.time.start));
        let first = &members[0];
        let mut beside = job.device_bars(first.part, first.start..first.end);
        calls.overlapped_reductions +=
            usize::from(reduces && beside.any(|bar| bar.kind == BarKind::Compute && bar.time.start > first.start));
        calls.has_kernels |= call.device.is_some() && has_operators;
        calls.has_sizes |= call.bytes.is_some();
        calls.has_backward |= !backward.is_empty();
    }
    let stage_of: BTreeMap<_, _> =
        stages.iter().zip(0..).flat_map(|(ranks, at)| ranks.iter().zip([at].into_iter().cycle())).collect();
    let stage = |rank: &i32| stage_of.get(rank).copied().unwrap_or(0_usize);
    // Tied embeddings and gradient norms cross stages, and split nothing.
    let within = groups.into_iter().filter(|(ranks, _)| ranks.iter().all(|rank| stage(rank) == stage(&ranks[0])));
    within
        .flat_map(|(ranks, calls)| {
            calls.reveal().map(move |(kind, reason)| Split { ranks: ranks.clone(), kind, reason })
        })
        .collect()
}

/// What the first rank of a group calls in it, in one step.
#[derive(Default)]
struct Calls {
    gathers: usize,
    scatters: usize,
    exchanges: usize,
    reductions: usize,
    forward_reductions: usize,
    /// Those during which the first member to arrive went on computing.
    overlapped_reductions: usize,
    has_sizes: bool,
    /// Its kernels are known one by one.
    has_kernels: bool,
    has_backward: bool,
}

impl Calls {
    fn reveal(self) -> impl Iterator<Item = (Parallelism, &'static str)> {
        use Parallelism::{Data, DataOrTensor, Expert, ShardedData, Tensor};
        let fewest = if self.has_sizes { 1 } else { 2 };
        let by_reductions = if self.forward_reductions >= fewest && self.forward_reductions * 4 >= self.reductions {
            Some((Tensor, "the forward pass reduces its results"))
        } else if self.gathers > 0 && self.scatters > 0 {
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
        };
        by_reductions.into_iter().chain((self.exchanges > 1).then_some((Expert, "ranks exchange all-to-all and back")))
    }
}
