//! Matches the unfinished calls across ranks, so that each rank has a queue of the waits that it is in.
//!
//! Nothing here knows how long anything has waited, or whose fault it is.
//!
//! A collective is matched by group and sequence number, and a message with its other side by number or else by order.
//! On Gloo a call that fails ends like one that succeeds, so one that ended without a member it needs counts as
//! unfinished.

mod one_call;
mod standing;

use std::collections::{BTreeMap, HashSet};
use std::ops::Index;

use marey_format::internal::words;

use super::records::{Call, CallIndex, Life, Records};
pub(super) use one_call::Wait;
pub(super) use standing::Caller;

/// Every collective, send and receive that holds a rank up.
pub(super) struct Waits<'a> {
    waits: Vec<Wait<'a>>,
    /// By rank, in the order of launch. No queue is empty.
    queues: BTreeMap<i32, Vec<OpenCall<'a>>>,
    /// The ranks that never saw the end of a collective which others finished, each with the first such wait.
    pub left_behind: BTreeMap<i32, WaitIndex>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct WaitIndex(usize);

/// A rank's own call in a wait.
#[derive(Clone, Copy)]
pub(super) struct OpenCall<'a> {
    pub index: CallIndex,
    pub call: &'a Call,
    pub wait: WaitIndex,
}

impl<'a> Waits<'a> {
    pub(super) fn find(records: &'a Records) -> Self {
        let waits = match_calls(records);
        let mut queues = BTreeMap::<i32, Vec<OpenCall>>::new();
        for (index, wait) in waits.iter().enumerate() {
            for caller in &wait.waiting {
                let open = OpenCall { index: caller.index, call: caller.call, wait: WaitIndex(index) };
                queues.entry(caller.rank).or_default().push(open);
            }
        }
        for queue in queues.values_mut() {
            queue.sort_unstable_by_key(|open| (open.index, open.wait));
        }

        let mut waits = Self { waits, queues, left_behind: BTreeMap::new() };
        // Only dumps can tell, since the ends in a recording may just be held back by CUPTI.
        for record in records.iter().filter(|record| record.life == Life::Dumped) {
            if let Some(wait) = waits.first_left_behind_in(record.rank()) {
                waits.left_behind.insert(record.rank(), wait);
            }
        }
        waits
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waits.is_empty()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Wait<'a>> {
        self.waits.iter()
    }

    /// In rising order.
    pub(super) fn waiting_ranks(&self) -> impl Iterator<Item = i32> {
        self.queues.keys().copied()
    }

    /// The rank's calls that are in a wait, in the order of their launches.
    pub(super) fn queue(&self, rank: i32) -> &[OpenCall<'a>] {
        self.queues.get(&rank).map_or(&[], Vec::as_slice)
    }

    /// The waits of the rank's queue.
    pub(super) fn entered_by(&self, rank: i32) -> impl Iterator<Item = &Wait<'a>> {
        self.queue(rank).iter().map(|open| &self[open.wait])
    }

    /// Whether the caller's rank is in no earlier wait.
    pub(super) fn is_first_in_queue(&self, caller: &Caller) -> bool {
        self.queue(caller.rank)[0].index == caller.index
    }

    /// A rank that dies in a collective may leave some of the others in it. So it takes more to single one out: that
    /// all the others finished, or that another finished two.
    fn first_left_behind_in(&self, rank: i32) -> Option<WaitIndex> {
        let mut first_by_group = BTreeMap::new();
        let mut has_waited = false;
        for open in self.queue(rank) {
            let wait = &self[open.wait];
            // An all-to-all can do without a rank that has nothing to exchange, which may be waiting elsewhere.
            let needs_rank = wait.call.needs_all_members() || (wait.call.row.op == words::ALL_TO_ALL && !has_waited);
            has_waited |= wait.finished.is_empty();
            // Aborting a communicator ends all its calls, so only a rank that still waits is a witness.
            let has_witness = wait.finished.iter().any(|rank| self.queues.contains_key(rank));
            if needs_rank && wait.absent.is_empty() && has_witness {
                let first = *first_by_group.entry(wait.call.group()).or_insert(open.wait);
                let all_others_finished = wait.waiting.len() == 1 && wait.unknown.is_empty();
                if first != open.wait || all_others_finished {
                    return Some(first);
                }
            }
        }
        None
    }
}

impl<'a> Index<WaitIndex> for Waits<'a> {
    type Output = Wait<'a>;

    fn index(&self, index: WaitIndex) -> &Wait<'a> {
        &self.waits[index.0]
    }
}

fn match_calls<'a>(records: &'a Records) -> Vec<Wait<'a>> {
    let mut waits = Vec::new();
    let mut matched = HashSet::new();
    for record in records.iter().filter(|record| !record.is_outdated) {
        let rank = record.rank();
        for (index, call) in record.indexed_calls() {
            let succeeded = call.is_finished && !call.may_have_failed;
            if succeeded || matched.contains(&(rank, index)) {
                continue;
            }
            let wait = Wait::around(records, Caller { rank, index, call });
            matched.extend(wait.waiting.iter().map(|caller| (caller.rank, caller.index)));
            waits.extend(wait.settle());
        }
    }
    waits
}
