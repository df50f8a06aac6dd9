//! What each rank's own record says: what it launched, what finished, and whether it lives.
//!
//! A record is a marey recording, a Flight Recorder dump or another profiler's trace, and their differences end here as
//! far as they can. Nothing here knows who waits for whom.

mod call;
mod dump;
mod launches;
mod one_rank;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Index;
use std::sync::Arc;

use marey_format::internal::Warnings;
use marey_format::{Error, Trace};
use rayon::prelude::*;

pub(super) use call::{Call, CallIndex, Channel, Route};
use one_rank::DEFAULT_GROUP;
pub(super) use one_rank::{Life, Record};

/// A bound on the ranks that are listed, since a damaged `world_size` may hold anything.
const MOST_RANKS: i32 = 1 << 20;

/// The records of all ranks.
pub(super) struct Records<'a> {
    by_rank: BTreeMap<i32, Record<'a>>,
    /// The ranks that belong to the job and left no record.
    pub unrecorded: BTreeSet<i32>,
    /// By group, the ranks that are known to be in it. This stands in where a record does not list the members.
    inferred_members: BTreeMap<Arc<str>, Vec<i32>>,
}

impl<'a> Records<'a> {
    pub(super) fn read(trace: &'a Trace, warnings: &mut Warnings) -> Result<Self, Error> {
        // A rank's last recording is the one that can hold a hang.
        let mut last_processes = BTreeMap::new();
        for (index, process) in trace.processes().iter().enumerate() {
            last_processes.insert(process.rank, index);
        }
        let read = last_processes.into_par_iter().map(|(_, index)| {
            let recording = trace.read(index)?;
            Ok((Record::new(&trace.processes()[index], &recording), recording.damage))
        });
        let mut by_rank = BTreeMap::new();
        for (record, damage) in read.collect::<Result<Vec<_>, Error>>()? {
            warnings.extend(damage);
            by_rank.insert(record.rank(), record);
        }
        let mut records =
            Self { unrecorded: unrecorded_ranks(&by_rank), inferred_members: infer_members(&by_rank), by_rank };
        records.mark_outdated();
        Ok(records)
    }

    pub(super) fn get(&self, rank: i32) -> Option<&Record<'a>> {
        self.by_rank.get(&rank)
    }

    /// In the order of their ranks.
    pub(super) fn iter(&self) -> impl ExactSizeIterator<Item = &Record<'a>> {
        self.by_rank.values()
    }

    pub(super) fn highest_rank(&self) -> Option<i32> {
        self.by_rank.keys().next_back().copied()
    }

    pub(super) fn any_is(&self, life: Life) -> bool {
        self.iter().any(|record| record.life == life)
    }

    /// The members of a group as one rank knows it. Groups of different ranks may share a name.
    pub(super) fn members(&self, record: &Record<'a>, group: &str) -> &[i32] {
        match record.process.groups.get(group) {
            Some(listed) if !listed.ranks.is_empty() => &listed.ranks,
            _ => self.inferred_members.get(group).map_or(&[], Vec::as_slice),
        }
    }

    /// Marks the records that lack a collective which others finished, and which so cannot be the last word of their
    /// rank.
    fn mark_outdated(&mut self) {
        let mut last_finished = HashMap::new();
        for record in self.iter() {
            for call in record.calls() {
                if call.is_finished && !call.may_have_failed && call.needs_all_members() {
                    let last = last_finished.entry(self.shared_channel(record, &call.channel)).or_insert(None);
                    *last = call.row.sequence.max(*last);
                }
            }
        }
        let mut outdated = BTreeSet::new();
        // The journal of a rank that was killed always lacks its last moments, so only whole records can be outdated.
        for record in self.iter().filter(|record| matches!(record.life, Life::Dumped | Life::Closed)) {
            for (channel, &last_launched) in &record.last_launched {
                let finished = last_finished.get(&self.shared_channel(record, channel)).copied().flatten();
                if finished > Some(last_launched) {
                    outdated.insert(record.rank());
                }
            }
        }
        for (rank, record) in &mut self.by_rank {
            record.is_outdated = outdated.contains(rank);
        }
    }

    fn shared_channel(&self, record: &Record<'a>, channel: &Channel) -> SharedChannel {
        SharedChannel { channel: channel.clone(), first_member: self.members(record, &channel.group).first().copied() }
    }
}

impl<'a> Index<i32> for Records<'a> {
    type Output = Record<'a>;

    fn index(&self, rank: i32) -> &Record<'a> {
        &self.by_rank[&rank]
    }
}

/// A channel across ranks. The first member tells apart groups that share a name.
#[derive(PartialEq, Eq, Hash)]
struct SharedChannel {
    channel: Channel,
    first_member: Option<i32>,
}

fn unrecorded_ranks(records: &BTreeMap<i32, Record>) -> BTreeSet<i32> {
    let world_size = records.values().filter_map(|record| record.process.world_size).max().unwrap_or(0);
    let groups = records.values().flat_map(|record| record.process.groups.values());
    let listed = groups.flat_map(|group| group.ranks.iter().copied());
    (0..world_size.min(MOST_RANKS)).chain(listed).filter(|rank| !records.contains_key(rank)).collect()
}

/// A group holds the ranks that used it, and the default group holds all.
fn infer_members(records: &BTreeMap<i32, Record>) -> BTreeMap<Arc<str>, Vec<i32>> {
    let mut members = BTreeMap::<Arc<str>, Vec<i32>>::new();
    for (&rank, record) in records {
        let used: BTreeSet<_> = record.last_launched.keys().map(|channel| channel.group.clone()).collect();
        for group in used {
            members.entry(group).or_default().push(rank);
        }
    }
    let highest_rank = records.keys().next_back().map_or(0, |&rank| rank.min(MOST_RANKS));
    for (name, ranks) in &mut members {
        let mut descriptions = records.values().filter_map(|record| record.process.groups.get(&**name));
        if descriptions.any(|group| group.description.as_deref() == Some(DEFAULT_GROUP)) {
            *ranks = (0..=highest_rank).collect();
        }
    }
    members
}
