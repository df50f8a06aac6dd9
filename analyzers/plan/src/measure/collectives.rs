//! A job's collectives, with what decides their price in another job: their size, their ranks and what those are for.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use marey_format::internal::Nanos;
use marey_graph::{
    CollectiveIndex, Job, JobTime, ProcessIndex, RankNumber, StepMember, TimedCall, TimedCollective, query,
};
use typed_index_collections::TiVec;

use super::rank_layout::{Layout, Reach, Role};
use crate::base::Bytes;

pub(crate) type Collectives = TiVec<CollectiveIndex, Collective>;

pub(crate) struct Collective {
    pub op: Arc<str>,
    /// How many ranks take part, with those that were not recorded.
    pub ranks: i64,
    pub role: Role,
    pub reach: Reach,
    /// The whole buffer, gathered.
    pub size: Option<Bytes>,
    /// The lowest rank, in the step in which it made its call.
    pub leader: StepMember,
    pub processes: Vec<ProcessIndex>,
    pub is_steady: bool,
    pub is_message: bool,
    pub transfer: Range<JobTime>,
}

impl Collective {
    pub(crate) fn length(&self) -> Nanos {
        self.transfer.end - self.transfer.start
    }

    pub(crate) fn is_all_reduce(&self) -> bool {
        &*self.op == "all_reduce"
    }
}

/// What all the collectives among the same ranks have in common.
#[derive(Clone, Copy)]
struct Group {
    ranks: i64,
    role: Role,
    reach: Reach,
}

pub(super) fn measure_collectives(job: &Job, layout: &Layout) -> Collectives {
    let mut groups = BTreeMap::new();
    let mut collectives = Collectives::new();
    for timed in query::collectives(job) {
        let members = &timed.members;
        let leader = members.iter().min_by_key(|member| member.rank).unwrap_or(&members[0]);
        let call = leader.call;
        let is_message = call.pattern.is_message();

        let group_key = (leader.process, call.group.clone(), call.peer.filter(|_| is_message), members.len());
        let group = *groups.entry(group_key).or_insert_with(|| {
            let ranks = ranks_taking_part(job, layout, leader, members);
            let role = if is_message { Role::Model } else { layout.role_of(&ranks) };
            Group { ranks: ranks.len() as i64, role, reach: layout.reach_of(&ranks) }
        });

        let start = members.iter().map(|member| member.transfer_start).max().unwrap_or(leader.start);
        collectives.push(Collective {
            op: call.op.clone(),
            ranks: group.ranks,
            role: group.role,
            reach: group.reach,
            size: gathered_size(&timed, &call.op, group.ranks),
            leader: StepMember { process: leader.process, step: call.step },
            processes: members.iter().map(|member| member.process).collect(),
            is_steady: timed.is_steady,
            is_message,
            transfer: start..start + timed.transfer,
        });
    }
    collectives
}

/// In order, with those that were not recorded.
fn ranks_taking_part(job: &Job, layout: &Layout, leader: &TimedCall, members: &[TimedCall]) -> Vec<RankNumber> {
    let recorded = members.iter().map(|member| member.rank);
    let groups = &job.description(leader.process).groups;
    let named_group = leader.call.group.as_deref().and_then(|name| groups.get(name));

    let mut ranks: Vec<RankNumber> = if leader.call.pattern.is_message() {
        let peer = leader.call.peer.map(RankNumber).or(recorded.max());
        [leader.rank].into_iter().chain(peer).collect()
    } else if let Some(group) = named_group.filter(|group| !group.ranks.is_empty()) {
        group.ranks.iter().copied().map(RankNumber).collect()
    } else if members.len() == job.ranks().len() {
        (0..layout.cluster.ranks as i32).map(RankNumber).collect()
    } else {
        recorded.collect()
    };
    ranks.sort_unstable();
    ranks
}

/// A call gives the size of its own input, of which a gather makes a copy for each rank.
fn gathered_size(collective: &TimedCollective, op: &str, ranks: i64) -> Option<Bytes> {
    let Some(largest_input) = collective.members.iter().filter_map(|member| member.call.bytes).max() else {
        return (op == "barrier").then_some(Bytes::ZERO);
    };
    let copies = if matches!(op, "all_gather" | "gather") { ranks } else { 1 };
    Some(Bytes::from(largest_input.max(0)) * copies as f64)
}
