//! Changes to a job's communications: other lengths, other links, and transfers that it never made.

use marey_format::internal::Nanos;
use rustc_hash::FxHashMap;

use crate::clocks::JobTime;
use crate::costs::{Edits, scaled};
use crate::job::Job;
use crate::median;
use crate::replay::{CallInMeeting, Edge, Replay, Transfer};
use crate::skeleton::Skeleton;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Price {
    pub latency: Nanos,
    /// The time for which it has its link to itself. Transfers of one group take turns at that.
    pub wire: Nanos,
}

impl Price {
    pub fn total(self) -> Nanos {
        self.latency + self.wire
    }
}

#[derive(Clone, Debug)]
pub struct AddedTransfer {
    /// Each is a part and two indices into its edit's hooks: what the transfer follows, and what follows it.
    pub members: Vec<(usize, usize, usize)>,
    pub price: Price,
}

pub(crate) fn change_lengths(job: &Job, edits: &Edits, transfers: &mut [Transfer]) {
    if edits.median_transfers {
        let mut alike = FxHashMap::<_, Vec<&mut Nanos>>::default();
        for Transfer { meeting, member, length, .. } in &mut *transfers {
            let (call, is_alone) = (member.of(&job.parts), job.meetings[*meeting].len() == 1);
            alike.entry((&call.op, &call.kernel, call.bytes, is_alone)).or_default().push(length);
        }
        for lengths in alike.into_values() {
            let usual = median(lengths.iter().map(|length| **length)).unwrap_or_default();
            lengths.into_iter().for_each(|length| *length = usual);
        }
    }
    if !edits.prices.is_empty() || !edits.dropped.is_empty() {
        for Transfer { meeting, after, length, .. } in &mut *transfers {
            if edits.dropped.contains(meeting) {
                (after[1], *length) = (after[0], Nanos(0));
            } else if let Some(price) = edits.prices.get(meeting) {
                *length = price.total();
            }
        }
    }
    // What is left of a clock's error can make one negative, and that is no time to save.
    for Transfer { meeting, member, length, .. } in transfers.iter_mut().filter(|transfer| transfer.length > Nanos(0)) {
        let call = member.of(&job.parts);
        if call.in_break.is_some_and(|kind| edits.removed_breaks.contains(&kind)) {
            *length = Nanos(0);
            continue;
        }
        // Much of an unmatched call may be waiting, which no faster link shortens.
        if !job.is_matched(*meeting) && !edits.prices.contains_key(meeting) {
            continue;
        }
        let scale = edits.scale_of([Some(&*call.op), call.kernel.as_deref()].into_iter().flatten());
        let limited = edits.transfer_limits.get(meeting).map_or(*length, |&limit| limit.min(*length));
        *length = scaled(limited, scale * edits.transfer_factor.unwrap_or(1.0));
    }
}

impl Replay {
    /// Recorded transfers shared their links as their lengths show. Priced ones have to be made to.
    pub(crate) fn take_turns(&mut self, job: &Job, edits: &Edits, transfers: &mut [Transfer]) {
        let priced = transfers.iter_mut().filter(|transfer| !edits.dropped.contains(&transfer.meeting));
        let mut priced: Vec<_> = priced.filter_map(|it| Some((edits.prices.get(&it.meeting)?.wire, it))).collect();
        priced.sort_by_key(|(_, transfer)| (transfer.member.part, transfer.member.call));
        // By link: the end before the latest, the latest, and the time on the wire of all that share that end.
        let mut links = FxHashMap::<_, (Option<usize>, usize, Nanos)>::default();
        for (wire, Transfer { meeting, member, end, length, .. }) in priced {
            let (call, wire) = (member.of(&job.parts), scaled(wire, edits.transfer_factor.unwrap_or(1.0)));
            // The host may wait for messages in any order.
            if call.pattern.is_message() && call.work.is_none() {
                continue;
            }
            let link = (member.part, &call.group, call.pattern, job.window_of(member.part, call.step));
            let (before, latest, shared) = links.entry(link).or_insert((None, *end, Nanos(0)));
            if latest != end {
                (*before, *latest, *shared) = (Some(*latest), *end, Nanos(0));
            }
            *length += *shared;
            *shared += wire;
            // A stream keeps its own order.
            if let Some(from) = before.filter(|_| call.work.is_none()) {
                let call = Some(CallInMeeting::new(member.call, *meeting));
                self.edges.push(Edge { from, to: *end, length: *shared, part: member.part, call });
            }
        }
    }

    pub(crate) fn add_transfers(&mut self, skeletons: &[&Skeleton], edits: &Edits) {
        let (mut latest, factor) = (FxHashMap::default(), edits.transfer_factor.unwrap_or(1.0));
        for AddedTransfer { members, price } in &edits.added {
            let end = self.times.len();
            self.times.push(JobTime(i64::MIN));
            for &(part, after, before) in members {
                let hook = |at: usize| skeletons[part].hooks[at].map(|(node, rest)| (self.firsts[part] + node, rest));
                let Some(((ready, lead), (needing, rest))) = hook(after).zip(hook(before)) else { continue };
                let mut add = |from, to, length| self.edges.push(Edge { from, to, length, part, call: None });
                add(ready, end, lead + scaled(price.total(), factor));
                add(end, needing, rest);
                if let Some((previous, _)) = latest.insert(part, (end, needing)).filter(|it| it.1 == needing) {
                    add(previous, end, scaled(price.wire, factor));
                }
            }
        }
    }
}
