//! Puts the verdict, the state of each rank and the waits that matter into the result.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::Warnings;

use super::records::Records;
use super::result::{Hang, Outcome, Pending, RankState, State};
use super::roots::Roots;
use super::timing::Timing;
use super::verdict::Verdict;
use super::waits::{OpenCall, Wait, WaitIndex, Waits};

const MOST_RANKS_WITH_STACKS: usize = 64;

pub(super) fn assemble(
    records: &Records,
    waits: &Waits,
    timing: &Timing,
    verdict: Verdict,
    warnings: Warnings,
) -> Hang {
    let Verdict { outcome, text, roots } = verdict;
    let culprits = roots.culprits();
    let suspects = roots.suspects();
    let mut ranks: BTreeSet<i32> = records.iter().map(|record| record.rank()).collect();
    ranks.extend(roots.by_rank.keys());

    let mut held_up = BTreeMap::new();
    let mut with_stacks = BTreeSet::<i32>::new();
    if outcome != Outcome::NotHung {
        held_up = most_telling_calls(waits, &culprits);
        with_stacks.extend(culprits.iter().chain(&suspects).chain(&ranks).take(MOST_RANKS_WITH_STACKS));
    }
    let ranks = ranks
        .into_iter()
        .map(|rank| rank_state(rank, records, &roots, held_up.get(&rank), with_stacks.contains(&rank)))
        .collect();

    let listed: BTreeSet<WaitIndex> = held_up.values().map(|open| open.wait).collect();
    let mut listed: Vec<&Wait> = listed.into_iter().map(|index| &waits[index]).collect();
    listed.sort_by_cached_key(|wait| (!lacks_culprit(wait, &culprits), Reverse(wait.waiting.len())));
    let collectives = listed.into_iter().map(pending).collect();
    Hang { verdict: outcome, text, culprits, suspects, waited_ns: timing.still_for, collectives, ranks, warnings }
}

/// One of each rank's open calls: the first that lacks a culprit, else the first that lacks anybody, else the first.
fn most_telling_calls<'a>(waits: &Waits<'a>, culprits: &[i32]) -> BTreeMap<i32, OpenCall<'a>> {
    // Each wait is looked through once, however many ranks are in it.
    let mut is_at_root = BTreeMap::new();
    let mut calls = BTreeMap::new();
    for rank in waits.waiting_ranks() {
        let most_telling = waits.queue(rank).iter().min_by_key(|open| {
            let wait = &waits[open.wait];
            let is_at_root = *is_at_root.entry(open.wait).or_insert_with(|| lacks_culprit(wait, culprits));
            (!is_at_root, wait.absent.is_empty(), open.index)
        });
        if let Some(&open) = most_telling {
            calls.insert(rank, open);
        }
    }
    calls
}

fn lacks_culprit(wait: &Wait, culprits: &[i32]) -> bool {
    wait.missing_ranks().any(|rank| culprits.binary_search(&rank).is_ok())
}

fn rank_state(rank: i32, records: &Records, roots: &Roots, open: Option<&OpenCall>, with_stacks: bool) -> RankState {
    let (state, text) = match (roots.by_rank.get(&rank), open) {
        (Some(root), _) => (root.state, root.text.clone()),
        (None, Some(open)) => (State::Waiting, format!("waits in {}.", open.call.describe())),
        (None, None) => (State::NotWaiting, "waits for no other rank.".to_owned()),
    };
    let mut result = RankState { rank, host: None, state, text, last: None, stacks: Vec::new(), is_gil_held: false };
    let Some(record) = records.get(rank) else { return result };
    result.host = record.process.host.clone();
    result.last = record.last_activity.clone();
    if with_stacks && let Some(stall) = &record.process.stall {
        result.stacks = stall.stacks.clone();
        result.is_gil_held = stall.is_gil_held;
    }
    result
}

fn pending(wait: &Wait) -> Pending {
    let absent: BTreeSet<i32> = wait.missing_ranks().collect();
    let has_group = wait.call.row.group_name.is_some();
    Pending {
        op: wait.call.op.to_string(),
        group_name: has_group.then(|| wait.call.group().to_owned()),
        sequence: wait.call.row.sequence,
        waiting: wait.waiting_ranks(),
        absent: absent.into_iter().collect(),
    }
}
