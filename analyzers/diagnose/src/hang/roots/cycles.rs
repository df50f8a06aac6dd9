//! Deadlocks: ranks that wait for each other.

use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::words;
use marey_text::numbered;

use super::found::Root;
use super::search::Search;
use crate::hang::result::State;
use crate::hang::waits::{WaitIndex, Waits};

/// If most ranks of a cycle are in one collective, the others are at fault.
pub(super) fn find_cycles(search: &mut Search) {
    let waits = search.waits;
    let ranks = ranks_in_cycles(search);
    let majority = wait_of_majority(waits, &ranks);
    // With several calls open, a rank may be held up by any of them, or by none.
    let is_clear = majority.is_some() || ranks.iter().all(|&rank| waits.queue(rank).len() == 1);
    // A send that is left open holds nobody up, so its rank may have stopped for reasons of its own.
    let senders: Vec<i32> = ranks.iter().copied().filter(|&rank| has_only_sends(waits, rank)).collect();
    let senders_stand_out = !senders.is_empty() && senders.len() < ranks.len();
    // Nor does a receive that was only posted. But a rank may be waiting for that one, so nobody is sure.
    let may_be_stuck_on_host = ranks.iter().any(|&rank| has_only_posted(waits, rank));

    for &rank in &ranks {
        let first = waits.queue(rank)[0];
        let call = first.call.describe() + &first.call.place_in_brackets();
        if has_only_posted(waits, rank) {
            let text = format!("posted {call}, and is waiting for it or is held up on the host.");
            search.add(rank, Root::suspect(State::Deadlock, text));
        } else if Some(first.wait) != majority {
            let absent = &waits[first.wait].absent;
            let others = if absent.is_empty() { "others".to_owned() } else { numbered("rank", absent) };
            let text = format!("waits in {call} for {others}, and is waited for in turn.");
            let is_singled_out = if senders_stand_out { senders == [rank] } else { is_clear };
            search.add(rank, Root { state: State::Deadlock, is_sure: is_singled_out && !may_be_stuck_on_host, text });
        }
    }
}

/// Starts from the unexplained ranks, and peels off those that none of the rest waits for.
fn ranks_in_cycles(search: &Search) -> BTreeSet<i32> {
    let waits = search.waits;
    let mut ranks: BTreeSet<i32> = waits.waiting_ranks().filter(|rank| !search.explained.contains(rank)).collect();
    loop {
        let first_waits: BTreeSet<WaitIndex> = ranks.iter().map(|&rank| waits.queue(rank)[0].wait).collect();
        let mut waited_for = BTreeSet::new();
        for index in first_waits {
            let wait = &waits[index];
            let held_up_earlier = wait.waiting.iter().filter(|caller| !waits.is_first_in_queue(caller));
            waited_for.extend(held_up_earlier.map(|caller| caller.rank));
            waited_for.extend(&wait.absent);
        }
        if ranks.is_subset(&waited_for) {
            return ranks;
        }
        ranks.retain(|rank| waited_for.contains(rank));
    }
}

/// The wait that is the first of over half of these ranks.
fn wait_of_majority(waits: &Waits, ranks: &BTreeSet<i32>) -> Option<WaitIndex> {
    let mut counts = BTreeMap::<WaitIndex, usize>::new();
    for &rank in ranks {
        *counts.entry(waits.queue(rank)[0].wait).or_default() += 1;
    }
    counts.into_iter().find(|&(_, count)| 2 * count > ranks.len()).map(|(wait, _)| wait)
}

fn has_only_sends(waits: &Waits, rank: i32) -> bool {
    waits.queue(rank).iter().all(|open| open.call.row.op == words::SEND)
}

fn has_only_posted(waits: &Waits, rank: i32) -> bool {
    waits.queue(rank).iter().all(|open| open.call.is_only_posted)
}
