//! The job's collectives as they happened, each divided into waiting and transfer.

use marey_format::internal::Nanos;
use rustc_hash::FxHashMap;

use crate::base::{CallIndex, CollectiveIndex, JobTime, ProcessIndex, RankNumber, StepNumber, median};
use crate::job::Job;
use crate::join::{JoinedRanks, Member};
use crate::rank::calls::{CollectiveCall, Pattern};

pub struct TimedCollective<'a> {
    /// What edits call it.
    pub index: CollectiveIndex,
    /// In the order of their arrival. There is only one if it could not be matched.
    pub members: Vec<TimedCall<'a>>,
    /// The median transfer of the members that receive.
    pub transfer: Nanos,
    pub is_steady: bool,
    /// All its members were found, so its waiting can be told from its transfer.
    pub is_matched: bool,
}

impl<'a> TimedCollective<'a> {
    /// The call of the first member to arrive.
    pub fn first_call(&self) -> &'a CollectiveCall {
        self.members[0].call
    }

    /// Its operation. Both ends of a message count as `send`.
    pub fn op(&self) -> &'a str {
        let call = self.first_call();
        if call.pattern.is_message() { "send" } else { &call.op }
    }

    pub fn last_to_arrive(&self) -> RankNumber {
        self.members[self.members.len() - 1].rank
    }

    /// How many ranks take part, with those that were not recorded.
    pub fn group_size(&self, job: &Job) -> usize {
        let call = self.first_call();
        let groups = &job.description(self.members[0].process).groups;
        match call.group.as_deref().and_then(|name| groups.get(name)) {
            Some(group) if !call.pattern.is_message() => group.ranks.len().max(self.members.len()),
            _ => self.members.len(),
        }
    }
}

/// One member's call, on the job's clock.
pub struct TimedCall<'a> {
    pub process: ProcessIndex,
    pub rank: RankNumber,
    pub step: StepNumber,
    pub call: &'a CollectiveCall,
    pub index: CallIndex,
    pub launch: JobTime,
    pub start: JobTime,
    /// When the last of the members that it needed arrived.
    pub transfer_start: JobTime,
    pub end: JobTime,
    /// The time from its start to that of the transfer, less any in which the last to arrive was not yet recording.
    pub wait: Nanos,
}

/// All the job's collectives, in the order of their indices.
pub fn collectives<'a>(job: &'a Job) -> impl ExactSizeIterator<Item = TimedCollective<'a>> {
    let ranks: &'a JoinedRanks<'a> = job.joined();
    ranks.collectives.keys().map(move |index| time_collective(ranks, index))
}

/// How long each of a process's calls took once the members that it needed had arrived.
pub fn transfers_of(job: &Job, process: ProcessIndex) -> FxHashMap<CallIndex, Nanos> {
    let ranks = job.joined();
    let mut transfers = FxHashMap::default();
    for collective in &ranks.collectives {
        let Some(own) = collective.members.iter().position(|member| member.process == process) else { continue };
        let arrivals = arrivals(ranks, &collective.members);
        let call = time_call(ranks, &arrivals[own], &arrivals);
        transfers.insert(call.index, call.end - call.transfer_start);
    }
    transfers
}

struct Arrival {
    member: Member,
    time: JobTime,
}

fn arrivals(ranks: &JoinedRanks, members: &[Member]) -> Vec<Arrival> {
    let arrival =
        |&member: &Member| Arrival { member, time: ranks.align(member.process, ranks.call(member).run.start) };
    members.iter().map(arrival).collect()
}

fn time_collective<'a>(ranks: &'a JoinedRanks, index: CollectiveIndex) -> TimedCollective<'a> {
    let collective = &ranks.collectives[index];
    let arrivals = arrivals(ranks, &collective.members);
    let members: Vec<_> = arrivals.iter().map(|arrival| time_call(ranks, arrival, &arrivals)).collect();
    let receiving = members.iter().filter(|member| member.call.pattern != Pattern::Send || members.len() == 1);
    TimedCollective {
        index,
        transfer: median(receiving.map(|member| member.end - member.transfer_start)).unwrap_or_default(),
        is_steady: ranks.is_steady(ranks.step_of(collective.members[0])),
        is_matched: collective.is_matched,
        members,
    }
}

fn time_call<'a>(ranks: &'a JoinedRanks, arrival: &Arrival, arrivals: &[Arrival]) -> TimedCall<'a> {
    let Arrival { member, time: start } = *arrival;
    let call = ranks.call(member);
    let end = ranks.align(member.process, call.end());
    let last_needed = &arrivals[call.pattern.last_needed(arrivals, |other| other.time <= end)];
    let ready = match &call.wait {
        // A message on the host ends when it is waited for, however long ago it came.
        Some(wait) if call.pattern.is_message() => ranks.align(member.process, wait.start),
        _ => start,
    };
    let transfer_start = last_needed.time.max(ready).min(end);
    let seen_since = ranks.recording_start(ranks.step_of(last_needed.member));
    let wait_start = seen_since.map_or(start, |seen_since| seen_since.max(start)).min(transfer_start);
    TimedCall {
        process: member.process,
        rank: ranks.processes[member.process].rank,
        step: ranks.profile(ranks.step_of(member)).number,
        call,
        index: member.call,
        launch: ranks.align(member.process, call.launch),
        start,
        transfer_start,
        end,
        wait: transfer_start - wait_start,
    }
}
