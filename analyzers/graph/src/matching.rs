//! Which calls on different ranks are one communication.

use std::collections::hash_map::Entry;

use marey_format::internal::Nanos;
use rustc_hash::FxHashMap;

use crate::calls::{Call, Pattern};
use crate::clocks::Clocks;
use crate::job::Part;

/// A member may seem to finish this long before another arrives, where their clocks had to be fitted.
const CLOCK_TOLERANCE: Nanos = Nanos::from_millis(2);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Member {
    pub part: usize,
    pub call: usize,
}

impl Member {
    pub(crate) fn of(self, parts: &[Part]) -> &Call {
        &parts[self.part].skeleton.calls[self.call]
    }
}

/// Every call is in exactly one meeting, alone if it could not be matched.
pub(crate) type Meeting = Vec<Member>;

/// Groups calls by their sequence numbers.
pub(crate) fn by_sequence(parts: &[Part]) -> Vec<Meeting> {
    let mut meetings = Vec::<Meeting>::new();
    let mut meeting_of = FxHashMap::default();
    // A rank that records again may count from zero again.
    let mut repeats = FxHashMap::<_, usize>::default();
    for (part, Part { rank, skeleton, .. }) in parts.iter().enumerate() {
        if part > 0 && parts[part - 1].rank != *rank {
            repeats.clear();
        }
        for (index, call) in skeleton.calls.iter().enumerate() {
            let route = match call.pattern {
                Pattern::Send => Some((Some(*rank), call.peer, call.tag)),
                Pattern::Receive => Some((call.peer, Some(*rank), call.tag)),
                Pattern::Barrier | Pattern::Rooted => None,
            };
            let key = (call.group.as_deref(), call.sequence, route);
            let repeat = repeats.entry(key).and_modify(|count| *count += 1).or_default();
            let member = Member { part, call: index };
            match meeting_of.entry((key, *repeat)) {
                Entry::Occupied(found) if call.group.is_some() => Vec::push(&mut meetings[*found.get()], member),
                entry => {
                    entry.or_insert(meetings.len());
                    meetings.push(vec![member]);
                }
            }
        }
    }
    meetings
}

/// Splits up the meetings that cannot have happened, and orders the members of the others by arrival.
pub(crate) fn verify(meetings: Vec<Meeting>, parts: &[Part], clocks: &Clocks) -> Vec<Meeting> {
    let mut verified = Vec::with_capacity(meetings.len());
    for mut meeting in meetings {
        meeting.sort_by_key(|member| clocks.align(member.part, member.of(parts).run.start));
        match is_possible(&meeting, parts, clocks) {
            true => verified.push(meeting),
            false => verified.extend(meeting.into_iter().map(|member| vec![member])),
        }
    }
    verified
}

fn is_possible(meeting: &Meeting, parts: &[Part], clocks: &Clocks) -> bool {
    let [first, .., last] = meeting[..] else { return true };
    let last_arrival = clocks.align(last.part, last.of(parts).run.start);
    meeting.iter().all(|member| {
        let call = member.of(parts);
        let needs_all = matches!(call.pattern, Pattern::Barrier | Pattern::Receive);
        let in_time = !needs_all || last_arrival <= clocks.align(member.part, call.run.end) + CLOCK_TOLERANCE;
        let same_op = call.pattern.is_message() || call.op == first.of(parts).op;
        clocks.offset(member.part).is_some() && same_op && in_time
    })
}
