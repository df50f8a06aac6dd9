//! Collectives that do not finish although every member with a record has called them.

use std::collections::BTreeMap;

use marey_text::numbered;

use super::found::Root;
use super::search::Search;
use crate::hang::result::State;
use crate::hang::waits::{Caller, Wait, Waits};

/// A rank whose GPU fails has already called the collective that then hangs. But its host stops too, while those of its
/// peers go on to later collectives.
pub(super) fn find_stopped_short(search: &mut Search) {
    let waits = search.waits;
    let mut first_missed = BTreeMap::new();
    for wait in waits.iter().filter(|wait| !wait.call.is_message()) {
        for &rank in &wait.absent {
            first_missed.entry((wait.call.group(), rank)).or_insert(wait);
        }
    }
    for wait in search.unexplained_waits() {
        let has_all_members = wait.missing_ranks().next().is_none();
        if !has_all_members || !wait.waiting.iter().all(|caller| is_first_collective(waits, caller)) {
            continue;
        }
        let mut stopped = Vec::new();
        for caller in &wait.waiting {
            if let Some(&missed) = first_missed.get(&(wait.call.group(), caller.rank)) {
                stopped.push((caller.rank, missed));
            }
        }
        // The first and the last rank often stop early to log a loss.
        let may_be_logging = stopped.iter().any(|&(rank, _)| rank == 0 || Some(rank) == search.records.highest_rank());
        if 2 * stopped.len() > wait.waiting.len() || may_be_logging {
            continue;
        }
        for (rank, missed) in stopped {
            let text = format!(
                "called {}, which never finished, and stopped before {}, which its peers went on to call. A GPU \
                 error looks like this.",
                wait.call.describe(),
                missed.call.describe()
            );
            search.add_cause(rank, Root::culprit(State::NeverCalled, text));
        }
    }
}

/// Whether the caller's rank has at most sends and receives open before this call.
fn is_first_collective(waits: &Waits, caller: &Caller) -> bool {
    let Some(first) = waits.entered_by(caller.rank).find(|wait| !wait.call.is_message()) else { return false };
    first.call.channel == caller.call.channel && first.call.row.sequence == caller.call.row.sequence
}

/// Looks at the collectives that no member is absent from, and before which no member has anything open.
pub(super) fn find_stuck_collectives(search: &mut Search) {
    for wait in search.unexplained_waits() {
        if !wait.absent.is_empty() || !wait.waiting.iter().all(|caller| search.waits.is_first_in_queue(caller)) {
            continue;
        }
        if !wait.unknown.is_empty() {
            blame_unrecorded(search, wait);
            continue;
        }
        let not_started = ranks_not_started(search, wait);
        if not_started.is_empty() {
            suspect_all_members(search, wait);
        }
        for rank in not_started {
            let name = wait.call.describe();
            let text = format!("called {name}, but its device never began it, so earlier work there is stuck.");
            search.add_cause(rank, Root::culprit(State::StuckInKernel, text));
        }
    }
}

/// The ranks whose device has not begun the collective, if the records show that others' have.
fn ranks_not_started(search: &Search, wait: &Wait) -> Vec<i32> {
    let has_started = |caller: &Caller| caller.call.row.start_ns.is_some();
    // A recording may know a start from the host's side alone, so only dumps can tell.
    let are_dumps = search.records[wait.waiting[0].rank].is_foreign();
    if !are_dumps || !wait.waiting.iter().any(has_started) {
        return Vec::new();
    }
    wait.waiting.iter().filter(|caller| !has_started(caller)).map(|caller| caller.rank).collect()
}

fn suspect_all_members(search: &mut Search, wait: &Wait) {
    let name = wait.call.describe();
    let text = if !wait.finished.is_empty() {
        format!("never finished {name}, though {} did.", numbered("rank", &wait.finished))
    } else if wait.waiting.len() == 1 {
        format!("never finished {name}, and the record does not say whom that needs.")
    } else {
        format!(
            "called {name}, as all its members did, and none finished it. Look at the network, or at a GPU that never \
             began it."
        )
    };
    for caller in &wait.waiting {
        search.add_cause(caller.rank, Root::suspect(State::AllArrived, &text));
    }
}

/// Blames the members with no record wherever no other member is absent.
pub(super) fn find_unrecorded(search: &mut Search) {
    for wait in search.unexplained_waits() {
        if wait.absent.is_empty() {
            blame_unrecorded(search, wait);
        }
    }
}

fn blame_unrecorded(search: &mut Search, wait: &Wait) {
    let unrecorded = &search.records.unrecorded;
    for &rank in &wait.unknown {
        // Of several ranks with no record, some may only be waiting for the others.
        let is_sure = unrecorded.len() == 1 && unrecorded.contains(&rank);
        let text = format!("left no record, and all others have called {}.", wait.call.describe());
        search.add_cause(rank, Root { state: State::NoRecord, is_sure, text });
    }
}
