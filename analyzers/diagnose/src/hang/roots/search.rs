//! The state of the search: the roots so far, and the ranks whose waiting they explain.

use std::collections::BTreeSet;

use super::found::{Root, Roots};
use crate::hang::records::Records;
use crate::hang::waits::{Wait, Waits};

pub(super) struct Search<'a> {
    pub records: &'a Records<'a>,
    pub waits: &'a Waits<'a>,
    pub roots: Roots,
    /// The causes, and the ranks that wait for one.
    pub explained: BTreeSet<i32>,
}

impl<'a> Search<'a> {
    pub(super) fn new(records: &'a Records<'a>, waits: &'a Waits<'a>) -> Self {
        Self { records, waits, roots: Roots::default(), explained: BTreeSet::new() }
    }

    /// A rank keeps its first root, unless a later one is sure and the first is not.
    pub(super) fn add(&mut self, rank: i32, mut root: Root) {
        if self.records.get(rank).is_some_and(|record| record.may_lack_rows) {
            root.is_sure = false;
        }
        if self.roots.by_rank.get(&rank).is_none_or(|earlier| root.is_sure && !earlier.is_sure) {
            self.roots.by_rank.insert(rank, root);
        }
    }

    /// Adds a root that also explains the ranks which wait for it.
    pub(super) fn add_cause(&mut self, rank: i32, root: Root) {
        self.add(rank, root);
        self.explained.insert(rank);
    }

    /// Marks as explained every rank that waits for an explained one, however indirectly.
    pub(super) fn explain_waiters(&mut self) {
        loop {
            let count_before = self.explained.len();
            for wait in self.waits.iter() {
                if self.is_held_up_by_explained(wait) {
                    self.explained.extend(wait.waiting.iter().map(|caller| caller.rank));
                }
            }
            if self.explained.len() == count_before {
                return;
            }
        }
    }

    /// The waits in which no rank is explained yet.
    pub(super) fn unexplained_waits(&self) -> Vec<&'a Wait<'a>> {
        let is_unexplained = |wait: &&Wait| wait.waiting.iter().all(|caller| !self.explained.contains(&caller.rank));
        self.waits.iter().filter(is_unexplained).collect()
    }

    fn is_held_up_by_explained(&self, wait: &Wait) -> bool {
        // A rank that has made the call still holds it up if the rank is at fault, or is in an earlier wait.
        let holding_up = wait
            .waiting
            .iter()
            .filter(|caller| self.roots.by_rank.contains_key(&caller.rank) || !self.waits.is_first_in_queue(caller))
            .map(|caller| caller.rank);
        holding_up.chain(wait.missing_ranks()).any(|rank| self.explained.contains(&rank))
    }
}
