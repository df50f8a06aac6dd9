//! The ranks' steady steps side by side, and which ranks do the same work.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use marey_format::internal::{Nanos, Process};
use typed_index_collections::TiVec;

use super::pipelines::{pipeline_places, steady_calls};
use crate::base::{ProcessIndex, RankNumber, StepNumber, index_types, mean, median};
use crate::edit::Cost;
use crate::job::Job;
use crate::rank::profile::StepProfile;

index_types! {
    /// One of [`Peers::ranks`].
    pub struct PeerIndex;
    /// One of a job's steady steps, counted from 0.
    pub struct SteadyIndex;
}

/// A value for each steady step.
pub type PerStep<T = Nanos> = TiVec<SteadyIndex, T>;

pub struct Peers<'a> {
    pub job: &'a Job<'a>,
    /// The ranks that recorded every steady step, in the order of their numbers.
    pub ranks: TiVec<PeerIndex, Peer<'a>>,
    /// Every rank is in one class, with its peers: the ranks that have the same place in their pipelines, and call the
    /// same kinds of collective.
    pub classes: Vec<Vec<PeerIndex>>,
    /// The ranks at each place of the pipelines. Empty if there is no pipeline.
    pub stages: Vec<Vec<PeerIndex>>,
    pub step_numbers: PerStep<StepNumber>,
    pub has_kernels: bool,
    /// Only devices were recorded, and a kernel is a whole pass.
    pub lacks_hosts: bool,
    pub mean_step: Nanos,
    pub median_step: Nanos,
}

pub struct Peer<'a> {
    pub number: RankNumber,
    pub steps: PerStep<PeerStep<'a>>,
    /// What the trace says about the process that recorded its first steady step.
    pub description: &'a Process,
    /// These two are as in [`crate::JobProcess`], and hold for all its processes.
    pub has_cpu_times: bool,
    pub has_run_queue: bool,
}

#[derive(Clone, Copy)]
pub struct PeerStep<'a> {
    pub process: ProcessIndex,
    pub profile: &'a StepProfile,
}

impl<'a> Peer<'a> {
    pub fn first_process(&self) -> ProcessIndex {
        self.steps[SteadyIndex::FIRST].process
    }

    pub fn profile(&self, step: SteadyIndex) -> &'a StepProfile {
        self.steps[step].profile
    }

    pub fn per_step(&self, measure: impl Fn(&StepProfile) -> Nanos) -> PerStep {
        self.steps.iter().map(|step| measure(step.profile)).collect()
    }

    pub fn costs(&self, cost: Cost) -> PerStep {
        self.per_step(|profile| profile.costs[cost])
    }
}

impl<'a> Peers<'a> {
    pub fn new(job: &'a Job) -> Self {
        let ranks = complete_ranks(job);
        let places = pipeline_places(job);
        let mut operations = BTreeMap::<RankNumber, BTreeSet<&str>>::new();
        for (rank, call) in steady_calls(job).filter(|(_, call)| !call.pattern.is_message()) {
            operations.entry(rank).or_default().insert(&call.op);
        }

        let mut classes = BTreeMap::<_, Vec<PeerIndex>>::new();
        let mut stages = BTreeMap::<_, Vec<PeerIndex>>::new();
        for (index, rank) in ranks.iter_enumerated() {
            let place = places.get(&rank.number);
            classes.entry((place, operations.get(&rank.number))).or_default().push(index);
            if let Some(place) = place {
                stages.entry(place).or_default().push(index);
            }
        }
        let durations = job.steady_durations(job.baseline());
        Self {
            job,
            classes: classes.into_values().collect(),
            stages: stages.into_values().collect(),
            ranks,
            step_numbers: job.steady_steps().map(|step| step.number).collect(),
            has_kernels: job.has_kernels(),
            lacks_hosts: job.processes().iter().all(|process| process.lacks_host),
            mean_step: mean(durations.iter().copied()),
            median_step: median(durations).unwrap_or_default(),
        }
    }

    /// The cost that the model's computation is.
    pub fn model_cost(&self) -> Cost {
        if self.has_kernels { Cost::Device } else { Cost::Cpu }
    }

    pub fn all(&self) -> Vec<PeerIndex> {
        self.ranks.keys().collect()
    }

    /// The profile of every rank in every steady step.
    pub fn profiles(&self) -> impl Iterator<Item = &'a StepProfile> {
        self.ranks.iter().flat_map(|rank| &rank.steps).map(|step| step.profile)
    }

    pub fn index_of(&self, rank: RankNumber) -> Option<PeerIndex> {
        self.ranks.binary_search_by_key(&rank, |rank| rank.number).ok()
    }

    pub fn numbers(&self, ranks: impl IntoIterator<Item = PeerIndex>) -> Vec<RankNumber> {
        ranks.into_iter().map(|rank| self[rank].number).collect()
    }

    /// The rank and its peers.
    pub fn class_of(&self, rank: PeerIndex) -> &[PeerIndex] {
        self.classes.iter().find(|class| class.contains(&rank)).map_or(&[], Vec::as_slice)
    }

    /// [`Self::stages`], by the ranks' numbers.
    pub fn stage_numbers(&self) -> Vec<Vec<RankNumber>> {
        self.stages.iter().map(|stage| self.numbers(stage.iter().copied())).collect()
    }

    pub fn step_count(&self) -> usize {
        self.step_numbers.len()
    }

    pub fn steps(&self) -> impl Iterator<Item = SteadyIndex> + Clone + use<> {
        (0..self.step_count()).map(SteadyIndex::from)
    }

    /// `None` if that step is not steady.
    pub fn step_numbered(&self, number: StepNumber) -> Option<SteadyIndex> {
        self.step_numbers.binary_search(&number).ok()
    }

    /// In each step, the median of a measure over these ranks.
    pub fn step_medians(&self, ranks: &[PeerIndex], measure: impl Fn(&StepProfile) -> Nanos) -> PerStep {
        let in_step = |step| median(ranks.iter().map(|&rank| measure(self[rank].profile(step))));
        self.steps().map(|step| in_step(step).unwrap_or_default()).collect()
    }
}

impl<'a> Index<PeerIndex> for Peers<'a> {
    type Output = Peer<'a>;

    fn index(&self, rank: PeerIndex) -> &Peer<'a> {
        &self.ranks[rank]
    }
}

fn complete_ranks<'a>(job: &'a Job) -> TiVec<PeerIndex, Peer<'a>> {
    let mut steps_by_rank = BTreeMap::<RankNumber, PerStep<PeerStep>>::new();
    for &member in job.steady_steps().flat_map(|step| &step.members) {
        let step = PeerStep { process: member.process, profile: job.profile(member) };
        steps_by_rank.entry(job.process(member.process).rank).or_default().push(step);
    }
    let step_count = job.steady_steps().count();
    let mut ranks = TiVec::new();
    for (number, steps) in steps_by_rank.into_iter().filter(|(_, steps)| steps.len() == step_count) {
        ranks.push(Peer {
            number,
            description: job.description(steps[SteadyIndex::FIRST].process),
            has_cpu_times: steps.iter().all(|step| job.process(step.process).has_cpu_times),
            has_run_queue: steps.iter().all(|step| job.process(step.process).has_run_queue),
            steps,
        });
    }
    ranks
}
