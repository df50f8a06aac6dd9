//! The ranks' steady steps side by side, and which ranks do the same work.

use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::{Nanos, Process};
use marey_graph::{Cost, Job, Part, Pattern, StepProfile, median};

use crate::mean;

/// A rank that recorded every steady step.
pub(crate) struct Rank<'a> {
    pub number: i32,
    /// For each steady step, its part and profile.
    pub steps: Vec<(usize, &'a StepProfile)>,
    pub process: &'a Process,
    pub has_readings: bool,
    pub has_run_queue: bool,
}

impl Rank<'_> {
    pub(crate) fn each_step(&self, measure: impl Fn(&StepProfile) -> Nanos) -> Vec<Nanos> {
        self.steps.iter().map(|(_, profile)| measure(profile)).collect()
    }
}

pub(crate) struct Peers<'a> {
    pub parts: &'a [Part],
    /// In the order of their numbers. Elsewhere a rank is an index into this.
    pub ranks: Vec<Rank<'a>>,
    /// Every rank is in one class, with its peers.
    pub classes: Vec<Vec<usize>>,
    /// The ranks at each place of the pipelines, if there are any.
    pub stages: Vec<Vec<usize>>,
    pub has_device_work: bool,
    /// Only devices were recorded, and a kernel is a whole pass.
    pub lacks_hosts: bool,
    pub mean_step: Nanos,
    pub median_step: Nanos,
}

impl<'a> Peers<'a> {
    pub(crate) fn of(job: &'a Job) -> Self {
        let mut steps_of = BTreeMap::<i32, Vec<_>>::new();
        for &(part, step) in job.steady_steps().flat_map(|step| &step.members) {
            steps_of.entry(job.parts[part].rank).or_default().push((part, &job.parts[part].profile[step]));
        }
        let durations = job.steady_durations(&job.recorded);
        let complete = steps_of.into_iter().filter(|(_, steps)| steps.len() == durations.len());
        let rank = |(number, steps): (i32, Vec<(usize, _)>)| Rank {
            number,
            process: &job.trace.processes()[job.parts[steps[0].0].process],
            has_readings: steps.iter().all(|&(part, _)| job.parts[part].has_readings()),
            has_run_queue: steps.iter().all(|&(part, _)| job.parts[part].has_run_queue()),
            steps,
        };
        let ranks: Vec<_> = complete.map(rank).collect();
        let (mean_step, median_step) = (mean(durations.iter().copied()), median(durations).unwrap_or_default());
        let ((classes, stages), lacks_hosts) = (classes(job, &ranks), job.parts.iter().all(|part| part.lacks_host()));
        Self {
            parts: &job.parts,
            classes,
            stages,
            has_device_work: job.has_device_work(),
            lacks_hosts,
            ranks,
            mean_step,
            median_step,
        }
    }

    pub(crate) fn stage_numbers(&self) -> Vec<Vec<i32>> {
        self.stages.iter().map(|stage| stage.iter().map(|&rank| self.ranks[rank].number).collect()).collect()
    }

    /// The cost that the model's computation is.
    pub(crate) fn work(&self) -> Cost {
        if self.has_device_work { Cost::Device } else { Cost::Work }
    }

    pub(crate) fn index_of(&self, rank: i32) -> Option<usize> {
        self.ranks.binary_search_by_key(&rank, |rank| rank.number).ok()
    }

    /// Elsewhere a step is an index among the steady ones.
    pub(crate) fn step_number(&self, step: usize) -> i64 {
        self.ranks[0].steps[step].1.number
    }

    pub(crate) fn step_index(&self, number: i64) -> Option<usize> {
        self.ranks[0].steps.binary_search_by_key(&number, |(_, profile)| profile.number).ok()
    }

    /// For each phase of a step, one figure from these ranks' work in it. `None` unless they have the same phases.
    pub(crate) fn phases(&self, ranks: &[usize], step: usize, pool: fn(&[Nanos]) -> Nanos) -> Option<Vec<Nanos>> {
        let all: Vec<_> = ranks.iter().map(|&rank| &self.ranks[rank].steps[step].1.phases).collect();
        let count = Some(all.first()?.len()).filter(|&count| all.iter().all(|phases| phases.len() == count))?;
        Some((0..count).map(|phase| pool(&all.iter().map(|phases| phases[phase]).collect::<Vec<_>>())).collect())
    }

    pub(crate) fn class_of(&self, rank: usize) -> &[usize] {
        self.classes.iter().find(|class| class.contains(&rank)).map_or(&[], Vec::as_slice)
    }
}

/// The groups in which every rank sends before it has received anything, as in ring attention. In a pipeline only the
/// first stage can. The first steady step tells.
fn rings<'a>(job: &'a Job) -> BTreeSet<Option<&'a str>> {
    let mut is_ring = BTreeMap::<_, bool>::new();
    for &(part, step) in job.steady_steps().take(1).flat_map(|step| &step.members) {
        let messages = job.parts[part].calls.iter().filter(|call| call.step == step && call.pattern.is_message());
        let groups: BTreeSet<_> = messages.clone().map(|call| call.group.as_deref()).collect();
        for group in groups {
            let with = |pattern| {
                messages.clone().filter(move |call| call.pattern == pattern && call.group.as_deref() == group)
            };
            let first_send = with(Pattern::Send).map(|call| call.run.start).min();
            let first_received = with(Pattern::Receive).map(|call| call.run.end).min();
            *is_ring.entry(group).or_insert(true) &=
                first_send.zip(first_received).is_some_and(|(sent, received)| sent < received);
        }
    }
    is_ring.into_iter().filter(|&(_, is_ring)| is_ring).map(|(group, _)| group).collect()
}

/// Ranks that pass messages to each other are stages of one pipeline, and no two of them are peers. Peers have the same
/// place in their pipelines, and call the same kinds of collective.
fn classes(job: &Job, ranks: &[Rank]) -> (Vec<Vec<usize>>, Vec<Vec<usize>>) {
    let mut collectives = BTreeMap::<i32, BTreeSet<&str>>::new();
    let mut partners = BTreeMap::<i32, BTreeSet<i32>>::new();
    let steady: BTreeSet<_> = job.steady_steps().map(|step| step.number).collect();
    let rings = rings(job);
    for part in &job.parts {
        for call in part.calls.iter().filter(|call| steady.contains(&part.profile[call.step].number)) {
            if !call.pattern.is_message() {
                collectives.entry(part.rank).or_default().insert(&call.op);
            } else if let Some(peer) = call.peer.filter(|_| !rings.contains(&call.group.as_deref())) {
                partners.entry(part.rank).or_default().insert(peer);
                partners.entry(peer).or_default().insert(part.rank);
            }
        }
    }
    let mut places = BTreeMap::new();
    while let Some((&first, _)) = partners.first_key_value() {
        let (mut pipeline, mut frontier) = (BTreeSet::new(), vec![first]);
        while let Some(rank) = frontier.pop() {
            pipeline.insert(rank);
            frontier.extend(partners.remove(&rank).unwrap_or_default());
        }
        places.extend(pipeline.into_iter().zip(0_usize..));
    }
    let (mut classes, mut stages) = (BTreeMap::<_, Vec<usize>>::new(), BTreeMap::<_, Vec<usize>>::new());
    for (index, rank) in ranks.iter().enumerate() {
        classes.entry((places.get(&rank.number), collectives.get(&rank.number))).or_default().push(index);
        places.get(&rank.number).into_iter().for_each(|place| stages.entry(place).or_default().push(index));
    }
    (classes.into_values().collect(), stages.into_values().collect())
}
