//! Matches calls that have no sequence number: the n-th of its kind in a step goes with the n-th on the other ranks.

use std::collections::BTreeMap;

use marey_format::internal::Nanos;

use super::matched::{Channel, Member, Proposal};
use crate::base::{StepNumber, median};
use crate::load::Processes;

/// How many calls a rank may lack, at the edges of its profile, for the rest still to be lined up.
const MOST_MISSING: usize = 32;
const FEWEST_TO_LINE_UP: usize = 4;

/// What all the members of a collective agree on.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Kind<'a> {
    step: StepNumber,
    channel: Channel<'a>,
    /// These three are `None` for a message, whose two ends differ in them.
    op: Option<&'a str>,
    kernel_name: Option<&'a str>,
    bytes: Option<i64>,
    is_on_device: bool,
}

/// The calls must be in the order of their ranks, and each rank's in the order of their launches.
pub(super) fn propose_by_order(processes: &Processes, calls: Vec<(Channel, Member)>) -> Vec<Proposal> {
    let mut by_kind = BTreeMap::<_, Vec<Member>>::new();
    for (channel, member) in calls {
        by_kind.entry(kind_of(processes, channel, member)).or_default().push(member);
    }
    let mut proposals = Vec::new();
    for (kind, members) in by_kind {
        let has_both_ends =
            kind.channel.route.is_none_or(|route| route.source.is_some() && route.destination.is_some());
        let by_rank: Vec<_> = members.chunk_by(|a, b| processes[a.process].rank == processes[b.process].rank).collect();
        // Of equally long lists, this takes the lowest rank's.
        let Some(&longest) = by_rank.iter().rev().max_by_key(|list| list.len()) else { continue };
        let first = proposals.len();
        proposals.resize(first + longest.len(), Vec::new());
        for list in by_rank {
            if has_both_ends && let Some(shift) = find_shift(processes, list, longest) {
                for (proposal, &member) in proposals[first + shift..].iter_mut().zip(list) {
                    proposal.push(member);
                }
            } else {
                proposals.extend(list.iter().map(|&member| vec![member]));
            }
        }
    }
    proposals.retain(|proposal| !proposal.is_empty());
    proposals
}

fn kind_of<'a>(processes: &'a Processes, channel: Channel<'a>, member: Member) -> Kind<'a> {
    let call = member.call_in(processes);
    let step = processes[member.process].profile[call.step].number;
    let mut kind = Kind { step, channel, op: None, kernel_name: None, bytes: None, is_on_device: !call.is_on_host() };
    if !call.pattern.is_message() {
        kind.op = Some(&call.op);
        kind.kernel_name = call.telling_kernel_name().map(|name| &**name);
        kind.bytes = call.shared_bytes();
    }
    kind
}

/// Where one rank's list begins within the longest, if that is clear.
fn find_shift(processes: &Processes, list: &[Member], longest: &[Member]) -> Option<usize> {
    let missing = longest.len() - list.len();
    if missing == 0 {
        return Some(0);
    }
    if missing > MOST_MISSING || list.len() < FEWEST_TO_LINE_UP {
        return None;
    }
    let mut scatters: Vec<_> =
        (0..=missing).map(|shift| (scatter(processes, list, &longest[shift..]), shift)).collect();
    scatters.sort_unstable();
    let (least, shift) = scatters[0];
    let (second_least, _) = scatters[1];
    (least.0 < second_least.0 / 3).then_some(shift)
}

/// How much the distances between two lists' ends vary. Whatever the clocks, ends that belong together are all equally
/// far apart.
fn scatter(processes: &Processes, list: &[Member], other: &[Member]) -> Nanos {
    let end = |member: &Member| member.call_in(processes).run.end;
    let distances = list.iter().zip(other).map(|(a, b)| end(a) - end(b));
    let usual = median(distances.clone()).unwrap_or_default();
    median(distances.map(|distance| Nanos((distance - usual).0.saturating_abs()))).unwrap_or_default()
}
