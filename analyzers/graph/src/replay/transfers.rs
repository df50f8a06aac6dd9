//! The edges of collectives. A member's call ends one transfer after the last of those whom it needs has arrived.
//!
//! Edits can give transfers other lengths, put them on other links, and add some that the job never made.

use marey_format::internal::Nanos;
use rustc_hash::FxHashMap;
use typed_index_collections::{TiVec, ti_vec};

use super::job_graph::{JobEdge, JobGraph, JobNode, TransferOf};
use super::outcome::{Numbering, Skeletons};
use crate::base::{CollectiveIndex, JobTime, median, scaled};
use crate::edit::{AddedMember, AddedTransfer, Edits};
use crate::join::{JoinedRanks, Member};

/// The transfer of one member of a collective.
struct Transfer {
    collective: CollectiveIndex,
    member: Member,
    /// The member itself is ready.
    ready: JobNode,
    /// All the members that it needs have arrived.
    arrived: JobNode,
    end: JobNode,
    length: Nanos,
}

impl Transfer {
    fn edge_from(&self, from: JobNode, length: Nanos) -> JobEdge {
        let transfer = Some(TransferOf { call: self.member.call, collective: self.collective });
        JobEdge { from, to: self.end, length, process: self.member.process, transfer }
    }
}

pub(super) fn add_transfers(
    graph: &mut JobGraph,
    ranks: &JoinedRanks,
    skeletons: &Skeletons,
    numbering: &Numbering,
    edits: &Edits,
) {
    let mut transfers = add_arrivals(graph, ranks, skeletons, numbering);
    measure_lengths(&mut transfers, &graph.times);
    if edits.median_transfers {
        set_median_lengths(&mut transfers, ranks);
    }
    for transfer in &mut transfers {
        edit_transfer(transfer, ranks, edits);
    }
    share_links(graph, &mut transfers, ranks, edits);
    add_new_transfers(graph, skeletons, numbering, edits);
    for transfer in transfers {
        graph.edges.push(transfer.edge_from(transfer.ready, transfer.length));
        graph.edges.push(transfer.edge_from(transfer.arrived, transfer.length));
    }
}

/// Gives each collective a chain of nodes, of which the n-th is when its first n members have all arrived. Returns
/// every member's transfer, with no length yet.
fn add_arrivals(
    graph: &mut JobGraph,
    ranks: &JoinedRanks,
    skeletons: &Skeletons,
    numbering: &Numbering,
) -> Vec<Transfer> {
    let nodes_of = |member: Member| skeletons[member.process].calls[member.call];
    let mut transfers = Vec::with_capacity(skeletons.iter().map(|skeleton| skeleton.calls.len()).sum());
    let mut arrivals = Vec::new();
    for (index, collective) in ranks.collectives.iter_enumerated() {
        arrivals.clear();
        for &member in &collective.members {
            let start = numbering.job_node(member.process, nodes_of(member).start);
            let arrival = graph.add_node(graph.times[start]);
            graph.add_delay(start, arrival, Nanos(0), member.process);
            if let Some(&previous) = arrivals.last() {
                graph.add_delay(previous, arrival, Nanos(0), member.process);
            }
            arrivals.push(arrival);
        }
        for &member in &collective.members {
            let ready = numbering.job_node(member.process, nodes_of(member).ready);
            let end = numbering.job_node(member.process, nodes_of(member).end);
            let last_needed =
                ranks.call(member).pattern.last_needed(&arrivals, |&node| graph.times[node] <= graph.times[end]);
            transfers.push(Transfer {
                collective: index,
                member,
                ready,
                arrived: arrivals[last_needed],
                end,
                length: Nanos(0),
            });
        }
    }
    transfers
}

/// A transfer lasts from the last arrival. A kernel that carries several calls needs the arrivals of them all.
fn measure_lengths(transfers: &mut [Transfer], recorded: &TiVec<JobNode, JobTime>) {
    let mut starts_by_end: TiVec<JobNode, _> = ti_vec![JobTime(i64::MIN); recorded.len()];
    for transfer in &*transfers {
        let start = recorded[transfer.ready].max(recorded[transfer.arrived]);
        starts_by_end[transfer.end] = starts_by_end[transfer.end].max(start);
    }
    for transfer in transfers {
        transfer.length = recorded[transfer.end] - starts_by_end[transfer.end];
    }
}

fn set_median_lengths(transfers: &mut [Transfer], ranks: &JoinedRanks) {
    let mut by_kind = FxHashMap::<_, Vec<&mut Transfer>>::default();
    for transfer in transfers {
        let call = ranks.call(transfer.member);
        let is_alone = ranks.collectives[transfer.collective].members.len() == 1;
        by_kind.entry((&call.op, &call.kernel_name, call.bytes, is_alone)).or_default().push(transfer);
    }
    for alike in by_kind.into_values() {
        let usual = median(alike.iter().map(|transfer| transfer.length)).unwrap_or_default();
        for transfer in alike {
            transfer.length = usual;
        }
    }
}

fn edit_transfer(transfer: &mut Transfer, ranks: &JoinedRanks, edits: &Edits) {
    let collective = transfer.collective;
    if edits.dropped.contains(&collective) {
        transfer.arrived = transfer.ready;
        transfer.length = Nanos(0);
        return;
    }
    let price = edits.prices.get(&collective);
    if let Some(price) = price {
        transfer.length = price.total();
    }
    // What is left of a clock's error can make a length negative, and that is no time to save.
    if transfer.length <= Nanos(0) {
        return;
    }
    let call = ranks.call(transfer.member);
    if edits.removes_break(call.in_break) {
        transfer.length = Nanos(0);
        return;
    }
    // Much of an unmatched call may be waiting, which no faster link shortens.
    if !ranks.collectives[collective].is_matched && price.is_none() {
        return;
    }
    if let Some(&limit) = edits.transfer_limits.get(&collective) {
        transfer.length = transfer.length.min(limit);
    }
    let by_name = edits.factor_for_names(std::iter::once(&*call.op).chain(call.kernel_name.as_deref()));
    transfer.length = scaled(transfer.length, by_name * edits.transfer_factor.unwrap_or(1.0));
}

/// The latest transfers on one link. Several have the same end if one kernel carries them.
struct LinkUse {
    previous_end: Option<JobNode>,
    end: JobNode,
    /// The time on the wire of all the transfers that have this end.
    wire: Nanos,
}

/// Makes priced transfers take turns on their links. The lengths of recorded transfers already show that they did.
fn share_links(graph: &mut JobGraph, transfers: &mut [Transfer], ranks: &JoinedRanks, edits: &Edits) {
    let is_priced = |collective| edits.prices.contains_key(&collective) && !edits.dropped.contains(&collective);
    let mut priced: Vec<_> = transfers.iter_mut().filter(|transfer| is_priced(transfer.collective)).collect();
    priced.sort_by_key(|transfer| transfer.member);
    let mut links = FxHashMap::default();
    for transfer in priced {
        let process = transfer.member.process;
        let call = ranks.call(transfer.member);
        // The host may wait for messages in any order.
        if call.pattern.is_message() && call.is_on_host() {
            continue;
        }
        let window = ranks.processes[process].marks.steps[call.step].window;
        let unused = LinkUse { previous_end: None, end: transfer.end, wire: Nanos(0) };
        let link = links.entry((process, &call.group, call.pattern, window)).or_insert(unused);
        if link.end != transfer.end {
            *link = LinkUse { previous_end: Some(link.end), end: transfer.end, wire: Nanos(0) };
        }
        transfer.length += link.wire;
        link.wire += scaled(edits.prices[&transfer.collective].wire, edits.transfer_factor.unwrap_or(1.0));
        // On a device, the stream keeps the order.
        if call.is_on_host()
            && let Some(previous_end) = link.previous_end
        {
            graph.edges.push(transfer.edge_from(previous_end, link.wire));
        }
    }
}

/// The latest added transfer of one process.
struct AddedEnd {
    end: JobNode,
    /// The node of that process which waits for it.
    needed_by: JobNode,
}

fn add_new_transfers(graph: &mut JobGraph, skeletons: &Skeletons, numbering: &Numbering, edits: &Edits) {
    let factor = edits.transfer_factor.unwrap_or(1.0);
    let mut latest = FxHashMap::default();
    for AddedTransfer { members, price } in &edits.added {
        let end = graph.add_node(JobTime(i64::MIN));
        for &AddedMember { process, follows, precedes } in members {
            let hooks = &skeletons[process].hooks;
            let (Some(follows), Some(precedes)) = (hooks[follows], hooks[precedes]) else { continue };
            let ready = numbering.job_node(process, follows.node);
            let needed_by = numbering.job_node(process, precedes.node);
            graph.add_delay(ready, end, follows.offset + scaled(price.total(), factor), process);
            graph.add_delay(end, needed_by, precedes.offset, process);
            // Transfers that the same work waits for take turns on the link.
            if let Some(previous) = latest.insert(process, AddedEnd { end, needed_by })
                && previous.needed_by == needed_by
            {
                graph.add_delay(previous.end, end, scaled(price.wire, factor), process);
            }
        }
    }
}
