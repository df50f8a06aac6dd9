//! Ranks that are all short of CPU. No one of them stands out, and Gloo's threads queue like the rest, so their
//! transfers take long over a sound link.

use marey_format::internal::Nanos;
use marey_graph::{Cost, Edits, Job, StepProfile, median};

use crate::peers::Peers;
use crate::{mean, ratio, share};

/// A rank is starved if others keep it off the CPU for this share of the time in which it wants to run.
const STARVED: f64 = 0.2;

fn awake(step: &StepProfile) -> Nanos {
    step.costs[Cost::Work] + step.costs[Cost::Gc] + step.costs[Cost::RunQueue]
}

pub(crate) fn is_starved(step: &StepProfile) -> bool {
    ratio(step.foreign_queue, awake(step)) >= STARVED
}

/// The edit that gives every rank a CPU of its own. `None` unless most ranks are starved.
pub(crate) fn relief(job: &Job, peers: &Peers) -> Option<Edits> {
    let queued_share = |measure: fn(&StepProfile) -> Nanos| {
        let of_ranks = |measure| median(peers.ranks.iter().map(|rank| mean(rank.each_step(measure))));
        Some(ratio(of_ranks(measure)?, of_ranks(awake)?))
    };
    if queued_share(|step| step.foreign_queue)? < STARVED {
        return None;
    }
    let running_share = 1.0 - queued_share(|step| step.costs[Cost::RunQueue])?;
    let mut edits = Edits { removed: vec![Cost::RunQueue], ..Edits::default() };
    // The counters are the training thread's. Gloo's threads are taken to have got the same share of a CPU.
    for (index, communication) in job.communications().enumerate() {
        if communication.members[0].call.device.is_none() {
            edits.transfer_limits.insert(index, share(communication.transfer, running_share));
        }
    }
    Some(edits)
}

/// Whether some transfers are made by the hosts' own threads.
pub(crate) fn has_host_transfers(job: &Job) -> bool {
    job.parts.iter().flat_map(|part| &part.calls).any(|call| call.device.is_none())
}
