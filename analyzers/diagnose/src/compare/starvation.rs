//! Ranks that are all short of CPU. No one of them stands out, and Gloo's threads queue like the rest, so their
//! transfers take long over a sound link.

use marey_format::internal::Nanos;
use marey_graph::{Cost, Peers, StepProfile, mean, median, ratio};

/// A rank is starved if others keep it off the CPU for this share of the time in which it wants to run.
const STARVED: f64 = 0.2;

pub(crate) struct Starvation {
    /// The share of the time in which a thread wants to run that it has a CPU.
    pub running_share: f64,
    /// Some transfers are made by the hosts' own threads, so their times say nothing of the links.
    pub slows_transfers: bool,
}

impl Starvation {
    /// `None` unless most ranks are starved.
    pub(crate) fn find(peers: &Peers) -> Option<Self> {
        let on_middle_rank =
            |measure: fn(&StepProfile) -> Nanos| median(peers.ranks.iter().map(|rank| mean(rank.per_step(measure))));
        let awake = on_middle_rank(wants_to_run)?;
        if ratio(on_middle_rank(|step| step.foreign_queue)?, awake) < STARVED {
            return None;
        }
        let mut calls = peers.job.processes().iter().flat_map(|process| &process.calls);
        Some(Self {
            running_share: 1.0 - ratio(on_middle_rank(|step| step.costs[Cost::RunQueue])?, awake),
            slows_transfers: calls.any(|call| call.is_on_host()),
        })
    }
}

pub(crate) fn is_starved(step: &StepProfile) -> bool {
    ratio(step.foreign_queue, wants_to_run(step)) >= STARVED
}

fn wants_to_run(step: &StepProfile) -> Nanos {
    step.costs[Cost::Cpu] + step.costs[Cost::Gc] + step.costs[Cost::RunQueue]
}
