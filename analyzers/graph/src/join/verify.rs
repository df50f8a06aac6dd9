//! Checks proposed collectives against the aligned clocks.

use marey_format::internal::Nanos;

use super::clocks::Clocks;
use super::matched::{Member, Proposal};
use crate::base::{JobTime, length};
use crate::load::Processes;
use crate::rank::calls::Pattern;

/// A member may seem to finish this long before another arrives, besides the error of their clocks.
const DEVICE_TOLERANCE: Nanos = Nanos(200_000);
/// A thread stamps its times far less exactly than a device.
const HOST_TOLERANCE: Nanos = Nanos::from_millis(2);

/// Splits up the proposals that cannot have happened, and orders the members of the others by their arrival.
pub(super) fn verify_collectives(proposals: Vec<Proposal>, processes: &Processes, clocks: &Clocks) -> Vec<Vec<Member>> {
    let verifier = Verifier { processes, clocks };
    let mut verified = Vec::with_capacity(proposals.len());
    for mut proposal in proposals {
        for unaligned in proposal.extract_if(.., |member| clocks.fit_of(member.process).is_none()) {
            verified.push(vec![unaligned]);
        }
        for mut members in verifier.split_by_ends(proposal) {
            members.sort_by_key(|member| clocks.align(member.process, member.call_in(processes).run.start));
            if verifier.is_possible(&members) {
                verified.push(members);
            } else {
                verified.extend(members.into_iter().map(|member| vec![member]));
            }
        }
    }
    verified
}

struct Verifier<'a> {
    processes: &'a Processes,
    clocks: &'a Clocks,
}

impl Verifier<'_> {
    /// Where the group is not known for sure, several groups may have made the same call. Those who left together were
    /// one.
    fn split_by_ends(&self, mut members: Proposal) -> Vec<Proposal> {
        let Some(first) = members.first() else { return Vec::new() };
        let call = first.call_in(self.processes);
        if call.has_sure_group() || call.pattern != Pattern::Barrier || call.is_on_host() {
            return vec![members];
        }
        members.sort_by_key(|&member| self.end(member));
        let shortest = members.iter().map(|member| length(&member.call_in(self.processes).run)).min();
        let widest_gap = self.tolerance(&members) + Nanos(shortest.unwrap_or_default().0 / 4);
        members.chunk_by(|&a, &b| self.end(b) - self.end(a) <= widest_gap).map(<[Member]>::to_vec).collect()
    }

    /// Whether all made the same call, and none finished before a member that it needed had arrived.
    fn is_possible(&self, members: &[Member]) -> bool {
        let [first, _, ..] = members else { return true };
        let first = first.call_in(self.processes);
        let tolerance = self.tolerance(members);
        let last_arrival = members.iter().map(|&member| self.arrival(member)).max().unwrap_or_default();
        members.iter().all(|&member| {
            let call = member.call_in(self.processes);
            let has_same_op = call.pattern.is_message() || call.op == first.op;
            let has_same_size = call.shared_bytes().zip(first.shared_bytes()).is_none_or(|(a, b)| a == b);
            let left_early = call.pattern.needs_all_members() && self.end(member) + tolerance < last_arrival;
            has_same_op && has_same_size && !left_early
        })
    }

    fn arrival(&self, member: Member) -> JobTime {
        let call = member.call_in(self.processes);
        // Gloo sends before it notes the start, and the receiver that it wakes may take its CPU in between.
        let is_noted_late = call.pattern == Pattern::Send && call.is_on_host();
        self.clocks.align(member.process, if is_noted_late { call.launch } else { call.run.start })
    }

    fn end(&self, member: Member) -> JobTime {
        self.clocks.align(member.process, member.call_in(self.processes).run.end)
    }

    fn tolerance(&self, members: &[Member]) -> Nanos {
        let errors = members.iter().filter_map(|member| Some(self.clocks.fit_of(member.process)?.error));
        let error = errors.max().unwrap_or_default();
        let is_on_host = members[0].call_in(self.processes).is_on_host();
        error + error + if is_on_host { HOST_TOLERANCE } else { DEVICE_TOLERANCE }
    }
}
