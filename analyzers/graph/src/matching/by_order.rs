//! Matches calls that have no sequence number: the n-th of its kind in a step meets the n-th on the other ranks.

use std::collections::BTreeMap;

use marey_format::internal::Nanos;

use super::{Channel, Meeting, Member};
use crate::median;
use crate::part::Part;

/// How many calls a rank may lack, at the edges of its profile, for the rest still to be lined up.
const MOST_MISSING: usize = 32;
const FEWEST_TO_LINE_UP: usize = 4;

pub(super) fn propose(parts: &[Part], calls: Vec<(Channel, Member)>) -> Vec<Meeting> {
    let mut alike = BTreeMap::<_, Vec<Member>>::new();
    for (channel, member) in calls {
        let call = member.of(parts);
        let step = parts[member.part].profile[call.step].number;
        let what = (!call.pattern.is_message()).then(|| (&call.op, call.telling_kernel()));
        let size = call.shared_bytes().filter(|_| !call.pattern.is_message());
        alike.entry((step, channel, what, size, call.work.is_some())).or_default().push(member);
    }
    let mut meetings = Vec::new();
    for ((_, channel, ..), members) in alike {
        let is_routed = channel.route.is_none_or(|(source, destination, _)| source.is_some() && destination.is_some());
        let lists: Vec<_> = members.chunk_by(|a, b| parts[a.part].rank == parts[b.part].rank).collect();
        let Some(&longest) = lists.iter().rev().max_by_key(|list| list.len()) else { continue };
        let first = meetings.len();
        meetings.resize(first + longest.len(), Vec::new());
        for list in lists {
            match shift(list, longest, parts).filter(|_| is_routed) {
                Some(shift) => {
                    meetings[first + shift..].iter_mut().zip(list).for_each(|(meeting, &it)| meeting.push(it))
                }
                None => meetings.extend(list.iter().map(|&member| vec![member])),
            }
        }
    }
    meetings.retain(|meeting| !meeting.is_empty());
    meetings
}

/// Where a list begins within the longest. Whatever the clocks, ends that belong together are all equally far apart.
fn shift(list: &[Member], longest: &[Member], parts: &[Part]) -> Option<usize> {
    let missing = longest.len() - list.len();
    if missing == 0 || missing > MOST_MISSING || list.len() < FEWEST_TO_LINE_UP {
        return (missing == 0).then_some(0);
    }
    let scatter = |shift: usize| {
        let apart =
            list.iter().zip(&longest[shift..]).map(|(own, other)| own.of(parts).run.end - other.of(parts).run.end);
        let usual = median(apart.clone()).unwrap_or_default();
        median(apart.map(|length| Nanos((length - usual).0.saturating_abs()))).unwrap_or_default()
    };
    let mut scatters: Vec<_> = (0..=missing).map(|shift| (scatter(shift), shift)).collect();
    scatters.sort_unstable();
    (scatters[0].0.0 < scatters[1].0.0 / 3).then_some(scatters[0].1)
}
