//! Works out who communicates with whom, where the trace names no process group. torch.profiler before 2.3 names none.
//!
//! PyTorch gives each group a stream of its own, so the calls on one stream of one rank, a [`Series`], belong to one
//! group. The members of a group finish each of their calls together. Their clocks may differ, so each rank first
//! gets the offset under which most of its series finish together with another rank's. Series that then do are a group.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use marey_format::internal::Nanos;

use super::series::{Role, Series, find_series};
use crate::base::{RankNumber, median};
use crate::load::Processes;

/// Every series is compared with every other, which takes too long past this many processes.
const MOST_PROCESSES: usize = 1024;
/// Any two calls finish together under some offset. One that is not zero has to explain this many.
const FEWEST_CALLS_FOR_AN_OFFSET: usize = 2;

/// For each rank, how far its clock is ahead of the lowest rank's.
type Offsets = BTreeMap<RankNumber, Nanos>;

/// Gives a group to the collectives that lack one, and a peer to the messages. What is not clear stays as it is.
pub(super) fn infer_groups(processes: &mut Processes) {
    if processes.len() > MOST_PROCESSES {
        return;
    }
    let series = find_series(processes);
    let offsets = find_offsets(&series);
    let aligned: Vec<_> = series.iter().filter(|series| offsets.contains_key(&series.rank)).collect();

    for (number, members) in find_groups(&aligned, &offsets).into_iter().enumerate() {
        let name: Arc<str> = format!("inferred-{number}").into();
        for member in members {
            for &call in &member.calls {
                processes[member.process].calls[call].join_group(&name, member.place);
            }
        }
    }
    for (sends, receives) in pair_sends_with_receives(&aligned, &offsets, processes) {
        set_peer(processes, sends, receives.rank);
        set_peer(processes, receives, sends.rank);
    }
}

fn set_peer(processes: &mut Processes, messages: &Series, peer: RankNumber) {
    for &call in &messages.calls {
        processes[messages.process].calls[call].peer = Some(peer.0);
    }
}

fn find_offsets(series: &[Series]) -> Offsets {
    let mut ranks = series.chunk_by(|a, b| a.rank == b.rank);
    let Some(lowest) = ranks.next() else { return Offsets::new() };
    let mut offsets = Offsets::from([(lowest[0].rank, Nanos(0))]);
    let mut aligned: Vec<&Series> = lowest.iter().collect();
    let mut unaligned: Vec<_> = ranks.collect();
    // A rank may share nothing with those before it, and something with one that comes later.
    loop {
        let count_before = unaligned.len();
        unaligned.retain(|&of_rank| {
            let Some(offset) = best_offset(of_rank, &aligned, &offsets) else { return true };
            offsets.insert(of_rank[0].rank, offset);
            aligned.extend(of_rank);
            false
        });
        if unaligned.len() == count_before {
            return offsets;
        }
    }
}

/// The better of two candidates is the greater.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    explained_series: usize,
    /// Hosts keep their clocks close, so the smallest offset wins a tie.
    size: Reverse<u64>,
    /// The middle of what the series suggest. With any other, the errors of rank after rank would add up.
    offset: Option<Nanos>,
}

/// The offset that explains most of one rank's series.
fn best_offset(of_rank: &[Series], aligned: &[&Series], offsets: &Offsets) -> Option<Nanos> {
    let suggestions: Vec<_> = of_rank.iter().map(|series| suggested_offsets(series, aligned, offsets)).collect();
    let mut best = None;
    for &offset in suggestions.iter().flatten().chain([&Nanos(0)]) {
        let mut middles = Vec::new();
        let mut explained_calls = 0;
        for (series, suggested) in of_rank.iter().zip(&suggestions) {
            let first = suggested.partition_point(|&other| other < offset - series.tolerance);
            let end = suggested.partition_point(|&other| other <= offset + series.tolerance);
            if first < end {
                middles.push(suggested[(first + end) / 2]);
                explained_calls += series.compared_calls();
            }
        }
        if explained_calls >= FEWEST_CALLS_FOR_AN_OFFSET || (explained_calls > 0 && offset == Nanos(0)) {
            let size = Reverse(offset.0.unsigned_abs());
            best = best.max(Some(Candidate { explained_series: middles.len(), size, offset: median(middles) }));
        }
    }
    best?.offset
}

/// The offsets under which a series finishes together with an aligned one, in order.
fn suggested_offsets(series: &Series, aligned: &[&Series], offsets: &Offsets) -> Vec<Nanos> {
    let mut suggested = Vec::new();
    for other in aligned.iter().filter(|other| series.may_match(other)) {
        if let Some(lead) = series.steady_lead_over(other) {
            suggested.push(lead + offsets[&other.rank]);
        }
    }
    suggested.sort_unstable();
    suggested
}

fn find_groups<'a>(aligned: &[&'a Series], offsets: &Offsets) -> Vec<Vec<&'a Series>> {
    // Each holds series of different ranks that finish together.
    let mut clusters = Vec::<Vec<&Series>>::new();
    for &series in aligned.iter().filter(|series| series.role == Role::Collectives) {
        let mut nearest = None;
        for (position, members) in clusters.iter().enumerate() {
            let lead = offsets[&series.rank] - offsets[&members[0].rank];
            if let Some(distance) = series.distance_from(members[0], lead)
                && distance <= series.tolerance
                && members.iter().all(|member| member.rank != series.rank)
            {
                nearest = nearest.max(Some((Reverse(distance), position)));
            }
        }
        match nearest {
            Some((_, position)) => clusters[position].push(series),
            None => clusters.push(vec![series]),
        }
    }
    clusters.into_iter().flat_map(split_by_place).filter(|members| members.len() > 1).collect()
}

/// Several groups may finish together. Each then has one rank at every place, and frameworks lay them out in order.
fn split_by_place(members: Vec<&Series>) -> Vec<Vec<&Series>> {
    if members.iter().any(|member| member.place.is_none()) {
        return vec![members];
    }
    let mut groups = Vec::<Vec<&Series>>::new();
    let mut seen_at_place = BTreeMap::<_, usize>::new();
    for member in members {
        let seen = seen_at_place.entry(member.place).or_default();
        if *seen == groups.len() {
            groups.push(Vec::new());
        }
        groups[*seen].push(member);
        *seen += 1;
    }
    groups
}

fn pair_sends_with_receives<'a>(
    aligned: &[&'a Series],
    offsets: &Offsets,
    processes: &Processes,
) -> Vec<(&'a Series, &'a Series)> {
    let mut unpaired: Vec<_> = aligned.iter().copied().filter(|series| series.role == Role::Receives).collect();
    let mut pairs = Vec::new();
    for &sends in aligned.iter().filter(|series| series.role == Role::Sends) {
        let distance_to = |receives: &&Series| {
            let lead = offsets[&sends.rank] - offsets[&receives.rank];
            // One kernel may serve two neighbours, and then it ends with only one of them. So overlapping is enough.
            let may_receive = sends.may_match(receives) && sends.overlaps(receives, lead, processes);
            if may_receive { sends.distance_from(receives, lead) } else { None }
        };
        let distances: Vec<_> = unpaired.iter().map(distance_to).collect();
        let Some(&least) = distances.iter().flatten().min() else { continue };
        // The ranks of a stage work in step, so timing cannot tell them apart. They pair up in order.
        let is_near = |distance: &Option<Nanos>| distance.is_some_and(|distance| distance <= least + sends.tolerance);
        if let Some(position) = distances.iter().position(is_near) {
            pairs.push((sends, unpaired.remove(position)));
        }
    }
    pairs
}
