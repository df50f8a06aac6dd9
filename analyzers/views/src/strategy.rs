//! How the job is split over its ranks, as far as its communications show.

use std::collections::{BTreeMap, BTreeSet};

use marey_diagnose::text::numbered;
use marey_graph::BarKind;
use serde::Serialize;

use crate::scene::Scene;

/// Smaller collectives carry losses and norms, which any strategy has.
const SMALLEST_BYTES: i64 = 1024;
const MANY_REDUCTIONS: usize = 8;
const MOST_GROUPS: usize = 8;

#[derive(Serialize)]
pub(crate) struct Strategy {
    name: &'static str,
    reason: &'static str,
    group_count: usize,
    /// The first few, in words.
    groups: Vec<String>,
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

/// From one step, which should have operators.
pub(crate) fn strategies(scene: &Scene, step: usize) -> Vec<Strategy> {
    let mut groups = BTreeMap::<Vec<i32>, Calls>::new();
    for member in scene.members(step) {
        let scopes = scene.job.scopes(member.part, member.step);
        let backward: Vec<_> = scopes.iter().filter(|scope| scope.is_backward()).collect();
        for (index, call) in scene.calls(&member).filter(|(_, it)| !it.call.pattern.is_message()) {
            let members = &scene.communications[index].members;
            let is_first = members.len() > 1 && members.iter().all(|other| other.rank >= member.rank);
            if !is_first || call.call.bytes.is_some_and(|bytes| bytes < SMALLEST_BYTES) {
                continue;
            }
            let ranks: BTreeSet<_> = members.iter().map(|other| other.rank).collect();
            let (calls, op) = (groups.entry(ranks.into_iter().collect()).or_default(), &*call.call.op);
            let next = backward.iter().find(|scope| call.launch < scope.time.end);
            let reduces = matches!(op, "all_reduce" | "reduce_scatter");
            calls.gathers += usize::from(op == "all_gather");
            calls.scatters += usize::from(op == "reduce_scatter");
            calls.exchanges += usize::from(op == "all_to_all");
            calls.reductions += usize::from(reduces);
            calls.forward_reductions += usize::from(reduces && next.is_some_and(|it| call.launch < it.time.start));
            let first = &members[0];
            let mut beside = scene.job.device_bars(first.part, first.start..first.end);
            calls.overlapped_reductions +=
                usize::from(reduces && beside.any(|bar| bar.kind == BarKind::Compute && bar.time.start > first.start));
            calls.has_kernels |= call.call.device.is_some() && scene.has_operators(step);
            calls.has_sizes |= call.call.bytes.is_some();
            calls.has_backward |= !backward.is_empty();
        }
    }
    let mut found = BTreeMap::<_, Vec<String>>::new();
    for (ranks, calls) in groups {
        // Tied embeddings and gradient norms cross stages, and split nothing.
        if ranks.iter().all(|&rank| scene.stage(rank) == scene.stage(ranks[0])) {
            calls.reveal().for_each(|kind| found.entry(kind).or_default().push(in_words(&ranks)));
        }
    }
    if scene.has_stages() {
        let stages = scene.analysis.stages.iter().enumerate();
        let stages = stages.map(|(stage, ranks)| format!("stage {stage}: {}", in_words(ranks)));
        found.insert(("pipeline parallel", "ranks pass messages along a chain"), stages.collect());
    }
    let strategy = |((name, reason), mut groups): (_, Vec<_>)| {
        let group_count = groups.len();
        groups.truncate(MOST_GROUPS);
        Strategy { name, reason, group_count, groups }
    };
    found.into_iter().map(strategy).collect()
}

/// Groups are mostly strided, and then can be given whole.
fn in_words(ranks: &[i32]) -> String {
    match ranks {
        [first, second, _, _, .., last]
            if ranks.windows(2).all(|pair| pair[1] - pair[0] == second - first) && second - first > 1 =>
        {
            format!("ranks {first}, {second} … {last}")
        }
        _ => numbered("rank", ranks),
    }
}

impl Calls {
    /// Names, each with its reason.
    fn reveal(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let fewest = if self.has_sizes { 1 } else { 2 };
        let by_reductions = if self.forward_reductions >= fewest && self.forward_reductions * 4 >= self.reductions {
            Some(("tensor parallel", "the forward pass reduces its results"))
        } else if self.gathers > 0 && self.scatters > 0 {
            Some(("sharded data parallel", "all-gathers pair with reduce-scatters"))
        } else if self.reductions == 0 {
            None
        } else if self.has_backward {
            Some(("data parallel", "reductions come in or after the backward pass"))
        } else if self.has_kernels && self.overlapped_reductions * 2 >= self.reductions {
            Some(("data parallel", "reductions run beside the computing"))
        } else if self.has_kernels && self.overlapped_reductions == 0 && self.reductions >= MANY_REDUCTIONS {
            Some(("tensor parallel", "computing stops for each of many reductions, and there is no backward pass"))
        } else {
            Some(("data or tensor parallel", "ranks all-reduce, and no backward pass was recorded to tell which"))
        };
        let by_exchanges = (self.exchanges > 1).then_some(("expert parallel", "ranks exchange all-to-all and back"));
        by_reductions.into_iter().chain(by_exchanges)
    }
}
