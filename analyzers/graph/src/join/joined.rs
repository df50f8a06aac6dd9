//! The processes of a job, joined.

use marey_format::Trace;
use marey_format::internal::{Group, RankTime};
use typed_index_collections::TiVec;

use super::clocks::Clocks;
use super::groups::infer_groups;
use super::matched::{JobCollective, Member};
use super::propose::propose_collectives;
use super::steps::{JobSteps, StepMember, collect_steps};
use super::verify::verify_collectives;
use crate::base::{CollectiveIndex, Error, JobStepIndex, JobTime, ProcessIndex, RankNumber, StepNumber};
use crate::load::{Processes, Selection};
use crate::rank::calls::CollectiveCall;
use crate::rank::profile::StepProfile;

/// All that a replay needs, besides its edits.
pub(crate) struct JoinedRanks<'a> {
    pub trace: &'a Trace,
    /// In the order of their ranks, and each rank's in order of time.
    pub processes: Processes,
    pub steps: JobSteps,
    pub collectives: TiVec<CollectiveIndex, JobCollective>,
    pub clocks: Clocks,
}

/// How many ranks the job had, whether or not they were recorded.
pub(crate) fn world_size(trace: &Trace) -> usize {
    let stated = trace.processes().iter().filter_map(|process| process.world_size).max().unwrap_or(0);
    trace.ranks().len().max(stated.max(0) as usize)
}

impl<'a> JoinedRanks<'a> {
    pub(crate) fn new(trace: &'a Trace, selection: &Selection, mut processes: Processes) -> Result<Self, Error> {
        // Beside processes that mark steps, one that marks none has no step to join.
        if processes.iter().any(|process| process.marks.is_marked) {
            processes.retain(|process| process.marks.is_marked);
        }
        let steps = collect_steps(&processes, selection);
        let (Some(first), Some(last)) = (steps.first(), steps.last()) else { return Err(Error::Empty) };
        if !steps.iter().any(|step| step.selected) {
            return Err(Error::NoSuchStep { first: first.number.0, last: last.number.0 });
        }
        infer_groups(&mut processes);
        let proposals = propose_collectives(trace, &processes);
        let clocks = Clocks::fit(trace, &processes, &proposals);
        let verified = verify_collectives(proposals, &processes, &clocks);

        let mut joined = Self { trace, processes, steps, collectives: TiVec::with_capacity(verified.len()), clocks };
        let has_all_ranks = joined.ranks().len() >= world_size(trace);
        for members in verified {
            let is_matched = joined.are_all_members(&members, has_all_ranks);
            joined.collectives.push(JobCollective { members, is_matched });
        }
        Ok(joined)
    }

    fn are_all_members(&self, members: &[Member], has_all_ranks: bool) -> bool {
        if self.call(members[0]).pattern.is_message() {
            return members.len() > 1;
        }
        match self.group_of(members[0]) {
            Some(group) if !group.ranks.is_empty() => members.len() >= group.ranks.len(),
            _ => members.len() > 1 && has_all_ranks,
        }
    }

    pub(crate) fn ranks(&self) -> Vec<RankNumber> {
        let mut ranks: Vec<_> = self.processes.iter().map(|process| process.rank).collect();
        ranks.dedup();
        ranks
    }

    #[inline]
    pub(crate) fn call(&self, member: Member) -> &CollectiveCall {
        member.call_in(&self.processes)
    }

    /// The group of a call, if the trace describes it.
    pub(crate) fn group_of(&self, member: Member) -> Option<&'a Group> {
        let description = &self.trace.processes()[self.processes[member.process].index_in_trace];
        description.groups.get(self.call(member).group.as_deref()?)
    }

    /// The step that launched a call.
    pub(crate) fn step_of(&self, member: Member) -> StepMember {
        StepMember { process: member.process, step: self.call(member).step }
    }

    pub(crate) fn profile(&self, member: StepMember) -> &StepProfile {
        member.profile_in(&self.processes)
    }

    pub(crate) fn step_numbered(&self, number: StepNumber) -> Option<JobStepIndex> {
        self.steps.binary_search_by_key(&number, |step| step.number).ok()
    }

    pub(crate) fn is_steady(&self, member: StepMember) -> bool {
        self.step_numbered(self.profile(member).number).is_some_and(|index| self.steps[index].steady)
    }

    #[inline]
    pub(crate) fn align(&self, process: ProcessIndex, time: RankTime) -> JobTime {
        self.clocks.align(process, time)
    }

    /// When a process began to record, if that was with this step. What it did before is not known.
    pub(crate) fn recording_start(&self, member: StepMember) -> Option<JobTime> {
        let process = &self.processes[member.process];
        let step = &process.marks.steps[member.step];
        (step.opens_window && !process.lacks_host).then(|| self.align(member.process, step.time.start))
    }
}
