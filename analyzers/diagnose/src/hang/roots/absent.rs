//! Ranks that others wait for, and that are themselves held up by nobody.

use std::collections::{BTreeMap, BTreeSet};

use super::found::Root;
use super::search::Search;
use crate::hang::result::State;
use crate::hang::timing::Timing;
use crate::hang::waits::{Caller, Wait, Waits};

/// Also returns the ranks that were *outrun*: their only waits are messages, with which a peer still went further.
pub(super) fn find_absent(search: &mut Search, timing: &Timing) -> BTreeSet<i32> {
    let records = search.records;
    let waits = search.waits;
    let mut missed_by_rank = BTreeMap::<i32, Vec<&Wait>>::new();
    for wait in waits.iter() {
        for &rank in &wait.absent {
            missed_by_rank.entry(rank).or_default().push(wait);
        }
    }
    let is_dead = |&rank: &i32| timing.state_of_absent(&records[rank]) == State::Dead;

    let mut outrun = BTreeSet::new();
    for record in records.iter() {
        let rank = record.rank();
        let missed = missed_by_rank.remove(&rank).unwrap_or_default();
        let outrun_in = outrun_in(waits, rank, &missed);
        let first_missed = missed.iter().copied().min_by_key(|wait| (wait.call.is_message(), wait.call.launch()));
        let Some(omission) = describe_omission(waits, rank, outrun_in.or(first_missed)) else { continue };

        let state = timing.state_of_absent(record);
        let has_left = state == State::Dead || (state == State::Exited && !missed.is_empty());
        let waits_only_for_dead = waits.entered_by(rank).all(|wait| wait.absent.iter().all(is_dead));
        let is_free = waits.queue(rank).is_empty() || (has_left && waits_only_for_dead);
        let may_be_done = !missed.is_empty() && missed.iter().all(|wait| wait.maybe_finished.contains(&rank));
        if is_free && may_be_done {
            let text = format!("either {omission} or has finished it. A dump with finished entries would tell.");
            search.add_cause(rank, Root::suspect(state, text));
        } else if is_free {
            search.add_cause(rank, Root::culprit(state, describe_fate(state, &omission)));
        } else if outrun_in.is_some() {
            search.add(rank, Root::suspect(state, describe_fate(state, &omission)));
            outrun.insert(rank);
        }
    }
    outrun
}

/// Peers run the same code, so what did not stop one hardly stops another. But it may, if only one synchronises, so the
/// outrun ranks are blamed only if nothing else explains them.
pub(super) fn blame_outrun(search: &mut Search, outrun: &BTreeSet<i32>) {
    let unexplained: Vec<i32> = outrun.difference(&search.explained).copied().collect();
    for &rank in &unexplained {
        if let Some(root) = search.roots.by_rank.get_mut(&rank) {
            root.is_sure = unexplained.len() == 1 && !search.records[rank].may_lack_rows;
        }
    }
    search.explained.extend(unexplained);
}

/// The first of the waits that the rank missed in which a peer has outrun it.
fn outrun_in<'a>(waits: &Waits, rank: i32, missed: &[&'a Wait<'a>]) -> Option<&'a Wait<'a>> {
    let has_only_messages = !waits.queue(rank).is_empty() && waits.entered_by(rank).all(|wait| wait.call.is_message());
    if !has_only_messages {
        return None;
    }
    missed.iter().copied().find(|wait| wait.waiting.iter().any(|peer| outruns(waits, peer, rank)))
}

/// Whether the peer had the same messages open as `rank` has, when it called the collective that `rank` lacks.
fn outruns(waits: &Waits, peer: &Caller, rank: i32) -> bool {
    let open_on_rank: Vec<_> = waits.queue(rank).iter().map(|open| open.call.row.op).collect();
    let earlier_on_peer = waits.queue(peer.rank).iter().take_while(|open| open.index < peer.index);
    let open_on_peer: Vec<_> = earlier_on_peer.map(|open| open.call.row.op).collect();
    !peer.call.is_message() && open_on_peer.starts_with(&open_on_rank)
}

/// What the rank failed to do, or else what it was in. `None` if the rank has no part in any wait.
fn describe_omission(waits: &Waits, rank: i32, missed: Option<&Wait>) -> Option<String> {
    match missed {
        Some(wait) if wait.call.is_message() => {
            Some(format!("never answered rank {}'s {}", wait.waiting[0].rank, wait.call.op))
        }
        Some(wait) => Some(format!("never called {}", wait.call.describe())),
        None => waits.entered_by(rank).next().map(|wait| format!("was in {}", wait.call.describe())),
    }
}

fn describe_fate(state: State, omission: &str) -> String {
    match state {
        State::Dead => format!("died, and as far as its journal goes {omission}."),
        State::Exited => format!("closed its recording, as on an exception or an early return, and {omission}."),
        State::StuckOnHost => format!("{omission}. Its process lived on, so it was held up on the host."),
        _ => format!("{omission}, so it is stuck on the host or behind a kernel, or it died."),
    }
}
