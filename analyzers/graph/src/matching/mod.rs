//! Which calls on different ranks are one communication.

mod by_order;
pub(crate) mod groups;
mod series;

use std::collections::hash_map::Entry;

use marey_format::internal::{Nanos, Process};
use rustc_hash::FxHashMap;

use crate::calls::{Call, Pattern};
use crate::clocks::Clocks;
use crate::part::Part;

/// A member may seem to finish this long before another arrives, besides the error of their clocks. A thread stamps
/// its times far less exactly than a device.
const HOST_TOLERANCE: Nanos = Nanos::from_millis(2);
const DEVICE_TOLERANCE: Nanos = Nanos(200_000);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Member {
    pub part: usize,
    pub call: usize,
}

impl Member {
    pub(crate) fn of(self, parts: &[Part]) -> &Call {
        &parts[self.part].calls[self.call]
    }
}

/// Every call is in exactly one meeting, alone if it could not be matched.
pub(crate) type Meeting = Vec<Member>;

/// Within one of these, all members make the same calls in the same order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Channel<'a> {
    group: Option<&'a str>,
    /// Groups that were split from one may share its name.
    first_member: Option<i32>,
    /// For messages: the source, the destination and the tag.
    route: Option<(Option<i32>, Option<i32>, Option<i64>)>,
}

/// Groups calls by their sequence numbers, and those that have none by their order. No clock is compared yet.
pub(crate) fn propose(parts: &[Part], processes: &[Process]) -> Vec<Meeting> {
    let (mut meetings, mut unnumbered) = (Vec::<Meeting>::new(), Vec::new());
    let mut meeting_of = FxHashMap::default();
    // A rank that records again may count from zero again.
    let mut repeats = FxHashMap::<_, usize>::default();
    for (part, Part { rank, calls, process, .. }) in parts.iter().enumerate() {
        if part > 0 && parts[part - 1].rank != *rank {
            repeats.clear();
        }
        let process = &processes[*process];
        for (index, call) in calls.iter().enumerate() {
            let group = call.group.as_deref();
            let ranks = group.and_then(|name| process.groups.get(name)).map_or(&[][..], |group| &group.ranks);
            // Of two ranks, each can only mean the other.
            let peer = call.peer.or((process.world_size == Some(2)).then_some(rank ^ 1));
            let route = match call.pattern {
                Pattern::Send => Some((Some(*rank), peer, call.tag)),
                Pattern::Receive => Some((peer, Some(*rank), call.tag)),
                Pattern::Barrier | Pattern::Rooted => None,
            };
            let (channel, member) =
                (Channel { group, first_member: ranks.first().copied(), route }, Member { part, call: index });
            if group.is_none() || call.sequence.is_none() {
                unnumbered.push((channel, member));
                continue;
            }
            let key = (channel, call.sequence);
            let repeat = repeats.entry(key).and_modify(|count| *count += 1).or_default();
            match meeting_of.entry((key, *repeat)) {
                Entry::Occupied(found) => Vec::push(&mut meetings[*found.get()], member),
                Entry::Vacant(place) => {
                    place.insert(meetings.len());
                    meetings.push(vec![member]);
                }
            }
        }
    }
    meetings.extend(by_order::propose(parts, unnumbered));
    meetings
}

/// Splits up the meetings that cannot have happened, and orders the members of the others by arrival.
pub(crate) fn verify(meetings: Vec<Meeting>, parts: &[Part], clocks: &Clocks) -> Vec<Meeting> {
    let mut verified = Vec::with_capacity(meetings.len());
    for mut meeting in meetings {
        verified.extend(meeting.extract_if(.., |member| clocks.of(member.part).is_none()).map(|member| vec![member]));
        for mut meeting in split_by_ends(meeting, parts, clocks) {
            meeting.sort_by_key(|member| clocks.align(member.part, member.of(parts).run.start));
            match is_possible(&meeting, parts, clocks) {
                true => verified.push(meeting),
                false => verified.extend(meeting.into_iter().map(|member| vec![member])),
            }
        }
    }
    verified
}

fn tolerance(meeting: &[Member], parts: &[Part], clocks: &Clocks) -> Nanos {
    let error = meeting.iter().filter_map(|member| Some(clocks.of(member.part)?.error)).max().unwrap_or_default();
    error + error + if meeting[0].of(parts).work.is_some() { DEVICE_TOLERANCE } else { HOST_TOLERANCE }
}

/// Where the group is not known for sure, several groups may have made the same call. Those who left together were one.
fn split_by_ends(mut meeting: Meeting, parts: &[Part], clocks: &Clocks) -> Vec<Meeting> {
    let Some(call) = meeting.first().map(|member| member.of(parts)) else { return Vec::new() };
    if call.has_sure_group() || call.pattern != Pattern::Barrier || call.work.is_none() {
        return vec![meeting];
    }
    let end = |member: &Member| clocks.align(member.part, member.of(parts).run.end);
    meeting.sort_by_key(end);
    let shortest = meeting.iter().map(|member| &member.of(parts).run).map(|run| run.end - run.start).min();
    let apart = tolerance(&meeting, parts, clocks) + Nanos(shortest.unwrap_or_default().0 / 4);
    meeting.chunk_by(|a, b| end(b) - end(a) <= apart).map(<[Member]>::to_vec).collect()
}

fn is_possible(meeting: &Meeting, parts: &[Part], clocks: &Clocks) -> bool {
    let [first, .., _] = meeting[..] else { return true };
    let (first, tolerance) = (first.of(parts), tolerance(meeting, parts, clocks));
    let arrival = |member: &Member| {
        let call = member.of(parts);
        // Gloo sends before it notes the start, and the receiver that it wakes may take its CPU in between.
        let is_noted_late = call.pattern == Pattern::Send && call.work.is_none();
        clocks.align(member.part, if is_noted_late { call.launch } else { call.run.start })
    };
    let Some(last_arrival) = meeting.iter().map(arrival).max() else { return true };
    meeting.iter().all(|member| {
        let call = member.of(parts);
        let needs_all = matches!(call.pattern, Pattern::Barrier | Pattern::Receive);
        let in_time = !needs_all || last_arrival <= clocks.align(member.part, call.run.end) + tolerance;
        let same_size = call.shared_bytes().zip(first.shared_bytes()).is_none_or(|(own, theirs)| own == theirs);
        (call.pattern.is_message() || call.op == first.op) && same_size && in_time
    })
}
