//! Works out who communicates with whom, where the trace names no process group. torch.profiler before 2.3 names none.
//!
//! PyTorch gives each group a stream of its own, so the calls on one stream of one rank, a [`Series`], belong to one
//! group. The members of a group finish each of their calls together. Their clocks may differ, so each rank first
//! gets the offset under which most of its series finish together with another rank's. Series that then do are a group.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use marey_format::internal::Nanos;

use super::series::{Role, Series, all_series};
use crate::median;
use crate::part::Part;

/// Every series is compared with every other, which takes too long past this many recordings.
const MOST_PARTS: usize = 1024;
/// Any two calls finish together under some offset. One that is not zero has to explain this many.
const FEWEST_CALLS_FOR_AN_OFFSET: usize = 2;

/// By rank, how far its clock is ahead of the lowest rank's.
type Offsets = BTreeMap<i32, Nanos>;

/// Gives a group to the collectives that lack one, and a peer to the messages. What is not clear stays as it is.
pub(crate) fn infer(parts: &mut [Part]) {
    if parts.len() > MOST_PARTS {
        return;
    }
    let series = all_series(parts);
    let offsets = find_offsets(&series);
    let aligned: Vec<_> = series.iter().filter(|series| offsets.contains_key(&series.rank)).collect();

    for (number, members) in groups(&aligned, &offsets).into_iter().enumerate() {
        let name: Arc<str> = format!("inferred-{number}").into();
        for member in members {
            for &call in &member.calls {
                parts[member.part].calls[call].join_group(&name, member.place);
            }
        }
    }
    for (sends, receives) in routes(&aligned, &offsets, parts) {
        for (own, other) in [(sends, receives), (receives, sends)] {
            for &call in &own.calls {
                parts[own.part].calls[call].peer = Some(other.rank);
            }
        }
    }
}

fn find_offsets(series: &[Series]) -> Offsets {
    let mut waiting: Vec<_> = series.chunk_by(|a, b| a.rank == b.rank).collect();
    if waiting.is_empty() {
        return Offsets::new();
    }
    let first = waiting.remove(0);
    let mut offsets = Offsets::from([(first[0].rank, Nanos(0))]);
    let mut aligned: Vec<&Series> = first.iter().collect();
    // A rank may share nothing with those before it, and something with one that comes later.
    loop {
        let before = waiting.len();
        waiting.retain(|&own| {
            let Some(offset) = best_offset(own, &aligned, &offsets) else { return true };
            offsets.insert(own[0].rank, offset);
            aligned.extend(own);
            false
        });
        if waiting.len() == before {
            return offsets;
        }
    }
}

/// The offset that explains most of one rank's series. Hosts keep their clocks close, so the smallest wins a tie.
fn best_offset(own: &[Series], aligned: &[&Series], offsets: &Offsets) -> Option<Nanos> {
    // For each series, in order, the offsets under which it finishes together with an aligned one.
    let mut suggested = Vec::new();
    for series in own {
        let mut found = Vec::new();
        for other in aligned.iter().filter(|other| series.may_meet(other)) {
            found.extend(series.steady_lead_over(other).map(|lead| lead + offsets[&other.rank]));
        }
        found.sort_unstable();
        suggested.push(found);
    }
    let mut best = None;
    for &offset in suggested.iter().flatten().chain([&Nanos(0)]) {
        let (mut middles, mut calls) = (Vec::new(), 0);
        for (series, found) in own.iter().zip(&suggested) {
            let first = found.partition_point(|&other| other < offset - series.tolerance);
            let end = found.partition_point(|&other| other <= offset + series.tolerance);
            if first < end {
                middles.push(found[(first + end) / 2]);
                calls += series.compared_calls();
            }
        }
        if calls >= FEWEST_CALLS_FOR_AN_OFFSET || (calls > 0 && offset == Nanos(0)) {
            // The middle of what the series suggest is taken, or the errors of rank after rank would add up.
            best = best.max(Some((middles.len(), Reverse(offset.0.unsigned_abs()), median(middles))));
        }
    }
    best.and_then(|(.., offset)| offset)
}

fn groups<'a>(aligned: &[&'a Series], offsets: &Offsets) -> Vec<Vec<&'a Series>> {
    let mut together = Vec::<Vec<&Series>>::new();
    for &series in aligned.iter().filter(|series| series.role == Role::Collectives) {
        let mut nearest = None;
        for (index, members) in together.iter().enumerate() {
            let distance = series.distance_from(members[0], offsets[&series.rank] - offsets[&members[0].rank]);
            let Some(distance) = distance.filter(|&distance| distance <= series.tolerance) else { continue };
            if members.iter().all(|member| member.rank != series.rank) {
                nearest = nearest.max(Some((Reverse(distance), index)));
            }
        }
        match nearest {
            Some((_, index)) => together[index].push(series),
            None => together.push(vec![series]),
        }
    }
    together.into_iter().flat_map(split_by_place).filter(|members| members.len() > 1).collect()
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
        groups.resize(groups.len().max(*seen + 1), Vec::new());
        groups[*seen].push(member);
        *seen += 1;
    }
    groups
}

/// Each series of sends, with the series that receives them.
fn routes<'a>(aligned: &[&'a Series], offsets: &Offsets, parts: &[Part]) -> Vec<(&'a Series, &'a Series)> {
    let mut unpaired: Vec<_> = aligned.iter().copied().filter(|series| series.role == Role::Receives).collect();
    let mut routes = Vec::new();
    for &sends in aligned.iter().filter(|series| series.role == Role::Sends) {
        let mut candidates = Vec::new();
        for (index, receives) in unpaired.iter().enumerate().filter(|(_, receives)| sends.may_meet(receives)) {
            let lead = offsets[&sends.rank] - offsets[&receives.rank];
            // One kernel may serve two neighbours, and then it ends with only one of them.
            if sends.overlaps(receives, lead, parts) {
                candidates.extend(sends.distance_from(receives, lead).map(|distance| (index, distance)));
            }
        }
        let Some(least) = candidates.iter().map(|&(_, distance)| distance).min() else { continue };
        // The ranks of a stage work in step, so timing cannot tell them apart. They pair up in order.
        if let Some(&(index, _)) = candidates.iter().find(|&&(_, distance)| distance <= least + sends.tolerance) {
            routes.push((sends, unpaired.remove(index)));
        }
    }
    routes
}
