//! What all views look up: the diagnosis, and each rank's stage, communications and waiting.

use std::collections::BTreeMap;

use marey_diagnose::{Analysis, Finding};
use marey_format::internal::Nanos;
use marey_graph::{Attendance, Communication, Job, Waiting};

pub(crate) struct Scene<'a> {
    pub job: &'a Job<'a>,
    pub analysis: Analysis,
    /// Indices into [`Job::steps`], in order. Never empty.
    pub selected: Vec<usize>,
    pub communications: Vec<Communication<'a>>,
    /// By part and step: indices of a communication and of its member, in the order of their launches.
    attended: Vec<Vec<Vec<(usize, usize)>>>,
    waiting: Vec<Vec<Waiting>>,
    stages: BTreeMap<i32, usize>,
}

/// One rank in one step.
#[derive(Clone, Copy)]
pub(crate) struct Member {
    pub rank: i32,
    pub stage: usize,
    pub part: usize,
    /// Index into the part's profile.
    pub step: usize,
    pub waiting: Waiting,
}

impl<'a> Scene<'a> {
    pub(crate) fn of(job: &'a Job<'a>, analysis: Analysis) -> Self {
        let communications: Vec<_> = job.communications().collect();
        let mut attended: Vec<_> = job.parts.iter().map(|part| vec![Vec::new(); part.profile.len()]).collect();
        for (index, communication) in communications.iter().enumerate() {
            for (place, member) in communication.members.iter().enumerate() {
                attended[member.part][member.call.step].push((index, place));
            }
        }
        for calls in attended.iter_mut().flatten() {
            calls.sort_by_key(|&(index, place)| communications[index].members[place].index);
        }
        let stages = analysis.stages.iter().enumerate();
        Self {
            stages: stages.flat_map(|(stage, ranks)| ranks.iter().map(move |&rank| (rank, stage))).collect(),
            selected: (0..job.steps.len()).filter(|&step| job.steps[step].selected).collect(),
            waiting: job.waiting_by_step(),
            job,
            analysis,
            communications,
            attended,
        }
    }

    /// A job with no pipeline is one stage.
    pub(crate) fn stage(&self, rank: i32) -> usize {
        self.stages.get(&rank).copied().unwrap_or(0)
    }

    pub(crate) fn has_stages(&self) -> bool {
        self.analysis.stages.len() > 1
    }

    pub(crate) fn host(&self, part: usize) -> Option<&'a str> {
        self.job.trace.processes()[self.job.parts[part].process].host.as_deref()
    }

    /// By stage, then by rank.
    pub(crate) fn members(&self, step: usize) -> Vec<Member> {
        let member = |&(part, step): &(usize, usize)| {
            let rank = self.job.parts[part].rank;
            Member { rank, stage: self.stage(rank), part, step, waiting: self.waiting[part][step] }
        };
        let mut members: Vec<_> = self.job.steps[step].members.iter().map(member).collect();
        members.sort_by_key(|member| (member.stage, member.rank));
        members
    }

    /// Each with the index of its communication.
    pub(crate) fn calls(&self, member: &Member) -> impl Iterator<Item = (usize, &Attendance<'a>)> + Clone {
        let calls = self.attended[member.part][member.step].iter();
        calls.map(|&(index, place)| (index, &self.communications[index].members[place]))
    }

    pub(crate) fn duration(&self, step: usize) -> Nanos {
        let time = self.job.recorded.step_time(step);
        time.end - time.start
    }

    pub(crate) fn has_operators(&self, step: usize) -> bool {
        self.job.steps[step].members.iter().all(|&(part, step)| self.job.parts[part].profile[step].has_operators)
    }

    pub(crate) fn worst_step_of(&self, finding: &Finding, among: &[usize]) -> Option<usize> {
        let is_behind = |&step: &usize| finding.steps.binary_search(&self.job.steps[step].number).is_ok();
        among.iter().copied().filter(is_behind).max_by_key(|&step| (self.duration(step), step))
    }

    /// The ranks of the findings, the largest gain first.
    pub(crate) fn culprits(&self) -> impl Iterator<Item = i32> + '_ {
        self.analysis.stragglers.findings.iter().flat_map(|finding| finding.ranks.iter().copied())
    }
}
