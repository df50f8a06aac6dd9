//! Proposes which calls on different ranks are one collective. No clocks are compared yet.

use marey_format::Trace;
use marey_format::internal::Process;
use rustc_hash::FxHashMap;

use super::by_order::propose_by_order;
use super::matched::{Channel, Member, Proposal, Route};
use crate::load::Processes;
use crate::rank::calls::{CollectiveCall, Pattern};

/// Puts calls together by their sequence numbers, and those that have none by their order.
pub(super) fn propose_collectives(trace: &Trace, processes: &Processes) -> Vec<Proposal> {
    let mut proposals = Vec::<Proposal>::new();
    let mut positions = FxHashMap::default();
    let mut unnumbered = Vec::new();
    // How often the current rank has used each number. A rank that records again may count from zero again.
    let mut uses = FxHashMap::<_, usize>::default();
    for (index, process) in processes.iter_enumerated() {
        if index.previous().is_some_and(|previous| processes[previous].rank != process.rank) {
            uses.clear();
        }
        let description = &trace.processes()[process.index_in_trace];
        for (call_index, call) in process.calls.iter_enumerated() {
            let member = Member { process: index, call: call_index };
            let channel = channel_of(call, process.rank.0, description);
            let (Some(_), Some(sequence)) = (channel.group, call.sequence) else {
                unnumbered.push((channel, member));
                continue;
            };
            let used = uses.entry((channel, sequence)).or_default();
            *used += 1;
            let position = *positions.entry((channel, sequence, *used)).or_insert(proposals.len());
            match proposals.get_mut(position) {
                Some(proposal) => proposal.push(member),
                None => proposals.push(vec![member]),
            }
        }
    }
    proposals.extend(propose_by_order(processes, unnumbered));
    proposals
}

fn channel_of<'a>(call: &'a CollectiveCall, rank: i32, description: &Process) -> Channel<'a> {
    let group = call.group.as_deref();
    let first_rank = group.and_then(|name| description.groups.get(name)?.ranks.first().copied());
    let peer = match call.peer {
        // Of two ranks, each can only mean the other.
        None if description.world_size == Some(2) => Some(rank ^ 1),
        peer => peer,
    };
    let route = match call.pattern {
        Pattern::Send => Some(Route { source: Some(rank), destination: peer, tag: call.tag }),
        Pattern::Receive => Some(Route { source: peer, destination: Some(rank), tag: call.tag }),
        Pattern::Barrier | Pattern::Rooted => None,
    };
    Channel { group, first_rank, route }
}
