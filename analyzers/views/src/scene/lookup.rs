//! The diagnosis, and each rank's stage, calls and waiting.

use std::collections::{BTreeMap, BTreeSet};

use marey_diagnose::{Analysis, Finding};
use marey_format::internal::Nanos;
use marey_graph::{
    CollectiveIndex, Job, JobStepIndex, JobTime, Pattern, ProcessIndex, RankNumber, StepIndex, TiVec, TimedCall,
    TimedCollective, Waiting, length, query, ti_vec,
};

type ByProcessAndStep<T> = TiVec<ProcessIndex, TiVec<StepIndex, T>>;

pub(crate) struct Scene<'a> {
    pub job: &'a Job<'a>,
    pub analysis: Analysis,
    /// In order. Never empty.
    pub selected: Vec<JobStepIndex>,
    collectives: TiVec<CollectiveIndex, TimedCollective<'a>>,
    /// When each member of a collective arrived, with its position, in order of time.
    arrivals: TiVec<CollectiveIndex, Vec<(JobTime, usize)>>,
    /// Each call's collective and its position among the members, in the order of the launches.
    calls: ByProcessAndStep<Vec<(CollectiveIndex, usize)>>,
    waiting: ByProcessAndStep<Waiting>,
    stages: BTreeMap<RankNumber, usize>,
}

/// One rank in one step.
#[derive(Clone, Copy)]
pub(crate) struct Member {
    pub rank: RankNumber,
    pub stage: usize,
    pub process: ProcessIndex,
    pub step: StepIndex,
    pub waiting: Waiting,
}

/// One rank's call, with the collective that it is part of.
#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub own: &'a TimedCall<'a>,
    pub collective: &'a TimedCollective<'a>,
}

impl<'a> Scene<'a> {
    pub(crate) fn new(job: &'a Job<'a>, analysis: Analysis) -> Self {
        let collectives: TiVec<CollectiveIndex, _> = query::collectives(job).collect();
        let mut calls: ByProcessAndStep<Vec<_>> =
            job.processes().iter().map(|process| ti_vec![Vec::new(); process.profile.len()]).collect();
        for collective in &collectives {
            for (position, member) in collective.members.iter().enumerate() {
                calls[member.process][member.call.step].push((collective.index, position));
            }
        }
        for in_step in calls.iter_mut().flatten() {
            in_step.sort_by_key(|&(collective, position)| collectives[collective].members[position].index);
        }
        let mut stages = BTreeMap::new();
        for (stage, ranks) in analysis.stages.iter().enumerate() {
            stages.extend(ranks.iter().map(|&rank| (rank, stage)));
        }
        let selected = job.steps().keys().filter(|&step| job.step(step).selected).collect();
        let arrivals = collectives.iter().map(arrivals).collect();
        Self { job, analysis, selected, collectives, arrivals, calls, waiting: query::waiting_by_step(job), stages }
    }

    /// A job with no pipeline is one stage.
    pub(crate) fn stage(&self, rank: RankNumber) -> usize {
        self.stages.get(&rank).copied().unwrap_or(0)
    }

    pub(crate) fn has_stages(&self) -> bool {
        self.analysis.stages.len() > 1
    }

    pub(crate) fn host(&self, process: ProcessIndex) -> Option<&'a str> {
        self.job.description(process).host.as_deref()
    }

    /// By stage, and then by rank.
    pub(crate) fn members(&self, step: JobStepIndex) -> Vec<Member> {
        let mut members = Vec::new();
        for member in &self.job.step(step).members {
            let rank = self.job.process(member.process).rank;
            let waiting = self.waiting[member.process][member.step];
            members.push(Member { rank, stage: self.stage(rank), process: member.process, step: member.step, waiting });
        }
        members.sort_by_key(|member| (member.stage, member.rank));
        members
    }

    /// The calls that a process launched in one of its steps, in order.
    pub(crate) fn calls(
        &'a self,
        process: ProcessIndex,
        step: StepIndex,
    ) -> impl DoubleEndedIterator<Item = Call<'a>> + use<'a> {
        self.calls[process][step].iter().map(|&(index, position)| {
            let collective = &self.collectives[index];
            Call { own: &collective.members[position], collective }
        })
    }

    /// The calls of a member's step and of those on either side, since ranks are ahead of or behind the job.
    pub(crate) fn calls_around(&'a self, member: &Member) -> impl Iterator<Item = Call<'a>> + use<'a> {
        let Member { process, step, .. } = *member;
        let steps = step.get().saturating_sub(1)..(step.get() + 2).min(self.calls[process].len());
        steps.flat_map(move |step| self.calls(process, step.into()))
    }

    /// The last member that a call needed before it could end at `released`, and when that one arrived.
    pub(crate) fn last_needed<'c>(
        &self,
        collective: &'c TimedCollective<'c>,
        call: &TimedCall,
        released: JobTime,
    ) -> (JobTime, &'c TimedCall<'c>) {
        let arrivals = &self.arrivals[collective.index];
        let needed = match call.call.pattern {
            Pattern::Barrier | Pattern::Receive => arrivals.len(),
            Pattern::Rooted | Pattern::Send => arrivals.partition_point(|&(time, _)| time <= released),
        };
        let (time, position) = arrivals[needed.saturating_sub(1)];
        (time, &collective.members[position])
    }

    pub(crate) fn duration(&self, step: JobStepIndex) -> Nanos {
        length(&self.job.baseline().step_time(step))
    }

    /// Of these steps, the slowest in which the finding's ranks are behind.
    pub(crate) fn worst_step_of(&self, finding: &Finding, among: &[JobStepIndex]) -> Option<JobStepIndex> {
        let is_behind = |&step: &JobStepIndex| finding.steps.binary_search(&self.job.step(step).number).is_ok();
        among.iter().copied().filter(is_behind).max_by_key(|&step| (self.duration(step), step))
    }

    /// The ranks of all the findings.
    pub(crate) fn culprits(&self) -> BTreeSet<RankNumber> {
        self.analysis.stragglers.findings.iter().flat_map(|finding| finding.ranks.iter().copied()).collect()
    }
}

/// A thread is there once it has launched, and a device once its kernel runs.
fn arrivals(collective: &TimedCollective) -> Vec<(JobTime, usize)> {
    let times =
        collective.members.iter().map(|member| if member.call.is_on_host() { member.launch } else { member.start });
    let mut arrivals: Vec<_> = times.zip(0..).collect();
    arrivals.sort_unstable();
    arrivals
}
