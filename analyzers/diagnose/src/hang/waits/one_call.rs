//! One unfinished collective, send or receive, with where every member of it stands.

use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::{NameId, words};

use super::standing::{Caller, Standing, standing};
use crate::hang::records::{Call, Records};

pub(crate) struct Wait<'a> {
    /// The call of the first rank in `waiting`.
    pub call: &'a Call,
    pub waiting: Vec<Caller<'a>>,
    /// The members that have not made the call.
    pub absent: Vec<i32>,
    /// Those of `absent` whose dumps leave open that they have finished it.
    pub maybe_finished: Vec<i32>,
    pub finished: Vec<i32>,
    /// The members that left no record, or one that is out of date.
    pub unknown: Vec<i32>,
    /// If the members called different things: those outside the largest party, or all if there is none.
    pub mismatched: Vec<i32>,
}

impl<'a> Wait<'a> {
    /// Looks up the other members of one rank's call. All that made the call are `waiting` until [`Self::settle`].
    pub(super) fn around(records: &'a Records, caller: Caller<'a>) -> Self {
        let call = caller.call;
        let record = &records[caller.rank];
        let mut wait = Self {
            call,
            waiting: vec![caller],
            absent: Vec::new(),
            maybe_finished: Vec::new(),
            finished: Vec::new(),
            unknown: Vec::new(),
            mismatched: Vec::new(),
        };
        let members = if call.is_message() {
            call.row.peer.as_slice()
        } else if call.row.sequence.is_some() {
            records.members(record, call.group())
        } else {
            &[]
        };
        for &rank in members.iter().filter(|&&rank| rank != caller.rank) {
            let Some(member) = records.get(rank).filter(|member| !member.is_outdated) else {
                wait.unknown.push(rank);
                continue;
            };
            match standing(member, record, caller) {
                Standing::Called(index) => wait.waiting.push(Caller { rank, index, call: member.call(index) }),
                Standing::Finished => wait.finished.push(rank),
                Standing::Absent => wait.absent.push(rank),
                Standing::AbsentOrFinished => {
                    wait.absent.push(rank);
                    wait.maybe_finished.push(rank);
                }
            }
        }
        wait
    }

    /// Moves the ranks that really finished out of `waiting`. `None` if nobody is held up here.
    pub(super) fn settle(mut self) -> Option<Self> {
        self.mismatched = mismatched_ranks(&self.waiting);
        for caller in std::mem::take(&mut self.waiting) {
            if caller.call.is_finished && !self.has_failed(&caller) {
                self.finished.push(caller.rank);
            } else {
                self.waiting.push(caller);
            }
        }
        self.absent.sort_unstable();
        self.finished.sort_unstable();
        self.call = self.waiting.first()?.call;

        // The end of a message shows only when it is waited for, which a job may put off.
        let is_delivered = self.call.is_message() && !self.finished.is_empty();
        let is_over_unseen = self.call.backend_hides_ends && self.all_called_alike();
        if is_delivered || is_over_unseen { None } else { Some(self) }
    }

    /// Whether no member is known to be absent, or to have called something else.
    pub(crate) fn all_called_alike(&self) -> bool {
        self.absent.is_empty() && self.mismatched.is_empty()
    }

    /// In rising order.
    pub(crate) fn waiting_ranks(&self) -> Vec<i32> {
        let ranks: BTreeSet<i32> = self.waiting.iter().map(|caller| caller.rank).collect();
        ranks.into_iter().collect()
    }

    /// The members that have not made the call, as far as is known.
    pub(crate) fn missing_ranks(&self) -> impl Iterator<Item = i32> {
        self.absent.iter().chain(&self.unknown).copied()
    }

    /// Whether a call that ended cannot have succeeded.
    fn has_failed(&self, caller: &Caller) -> bool {
        let root = caller.call.row.peer;
        let is_root = root == Some(caller.rank);
        let lacks_somebody = match caller.call.row.op {
            words::BROADCAST | words::SCATTER if !is_root => root.is_some_and(|root| self.absent.contains(&root)),
            words::REDUCE | words::GATHER if !is_root => false,
            _ => !self.absent.is_empty(),
        };
        caller.call.may_have_failed && (lacks_somebody || !self.mismatched.is_empty())
    }
}

/// What all members of a collective must agree on. A field that cannot be compared is `None` for all.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Signature<'a> {
    op: &'a str,
    bytes: Option<i64>,
    dtype: Option<&'a str>,
    root: Option<i32>,
}

fn mismatched_ranks(callers: &[Caller]) -> Vec<i32> {
    let known = || callers.iter().filter(|caller| !caller.call.is_message() && caller.call.row.op != words::UNKNOWN);
    // Sizes, types and roots are compared only where every member gives them.
    let all_have_sizes = known().all(|caller| !has_one_size(caller.call.row.op) || caller.call.row.bytes.is_some());
    let all_have_roots = known().all(|caller| caller.call.row.peer.is_some());

    let mut parties = BTreeMap::<Signature, Vec<i32>>::new();
    for Caller { rank, call, .. } in known() {
        let mut signature = Signature { op: &call.op, bytes: None, dtype: None, root: None };
        if all_have_sizes && has_one_size(call.row.op) {
            signature.bytes = call.row.bytes;
            signature.dtype = call.dtype.as_deref();
        }
        if all_have_roots {
            signature.root = call.row.peer;
        }
        parties.entry(signature).or_default().push(*rank);
    }
    let mut parties: Vec<Vec<i32>> = parties.into_values().collect();
    parties.sort_by_key(Vec::len);
    let is_tied = matches!(&parties[..], [.., second, largest] if second.len() == largest.len());
    if !is_tied {
        parties.pop();
    }
    parties.concat()
}

/// In the other operations, members may pass different sizes.
fn has_one_size(op: NameId) -> bool {
    matches!(op, words::ALL_REDUCE | words::BROADCAST | words::REDUCE | words::REDUCE_SCATTER)
}
