//! Runs a rule's look over a job. A few steps are tried first, so a rule that does not apply costs next to nothing.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use marey_format::internal::Nanos;
use marey_graph::{
    Edits, Error, Job, JobStep, Peers, Price, ProcessIndex, StepIndex, TiVec, length, query, ratio, share, ti_vec,
};
use rayon::prelude::*;

use super::found::{CallFate, Found};
use super::locating::find_places;
use super::sample::typical_step;
use super::step::Step;
use crate::model::{Place, sorted};

/// A cause that takes less than this share of every step that is tried is not looked for further.
const LEAST_SHARE: f64 = 0.01;
/// One rank of each class of peers is tried, up to this many.
const MOST_TRIED_RANKS: usize = 4;

/// Which of the steps after warm-up a rule looks at.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Steps {
    All,
    WithOperators,
}

/// What a rule found. The figures are means for a step, on the rank where the cause takes most time.
pub(crate) struct Survey {
    pub edits: Edits,
    pub steps: Steps,
    pub process: ProcessIndex,
    pub time: Nanos,
    pub count: f64,
    pub amount: f64,
    pub steps_with_it: usize,
    pub step_count: usize,
    pub places: Vec<Place>,
    pub has_stacks: bool,
    tallies: BTreeMap<&'static str, Nanos>,
}

impl Survey {
    /// For a cause whose fix is simpler to say for the whole job.
    pub(crate) fn with_edits(self, edits: Edits) -> Self {
        Self { edits, ..self }
    }

    pub(crate) fn time_in_a_step_with_it(&self) -> Nanos {
        share(self.time, self.step_count as f64 / self.steps_with_it.max(1) as f64)
    }

    /// Such as `3 barriers`, for a step.
    pub(crate) fn count_of(&self, noun: &str) -> String {
        marey_text::count(self.count.round().max(1.0) as usize, noun)
    }

    /// The label with the most time, or an empty one.
    pub(crate) fn main_label(&self) -> &'static str {
        self.tallies.iter().max_by_key(|(_, time)| **time).map_or("", |(label, _)| label)
    }

    /// The mean for a step.
    pub(crate) fn tally(&self, label: &str) -> Nanos {
        Nanos(self.tallies.get(label).map_or(0, |time| time.0) / self.step_count as i64)
    }
}

pub(crate) struct Surveyor<'a> {
    job: &'a Job<'a>,
    /// Each process's steps after warm-up.
    settled: TiVec<ProcessIndex, Vec<StepIndex>>,
    /// Those of them that have operators, and together stand for all.
    sampled: TiVec<ProcessIndex, Vec<StepIndex>>,
    /// Of a few processes: the longest step, the longest with operators, and a typical one with operators.
    tried: Vec<Step<'a>>,
    tried_processes: Vec<ProcessIndex>,
    /// The `settled` steps of a job that has one process, which are read once for all rules.
    of_lone_process: OnceLock<Vec<Step<'a>>>,
}

impl<'a> Surveyor<'a> {
    pub(crate) fn new(peers: &Peers<'a>) -> Result<Self, Error> {
        let job = peers.job;
        let by_process = |counts: fn(&JobStep) -> bool| {
            let mut steps = ti_vec![Vec::new(); job.processes().len()];
            for member in job.steps().iter().filter(|step| counts(step)).flat_map(|step| &step.members) {
                steps[member.process].push(member.step);
            }
            steps
        };
        let settled: TiVec<ProcessIndex, _> = by_process(|step| step.settled);
        let sampled = by_process(|step| step.settled && step.is_sampled);
        let mut tried = Vec::new();
        let mut tried_processes = Vec::new();
        for class in peers.classes.iter().take(MOST_TRIED_RANKS) {
            let index = peers[class[0]].first_process();
            tried_processes.push(index);
            let process = job.process(index);
            let step_length = |step: &StepIndex| length(&process.step_time(*step));
            let full = sampled[index].iter().copied();
            let chosen = [
                settled[index].iter().copied().max_by_key(step_length),
                full.max_by_key(step_length),
                typical_step(&peers[class[0]]).and_then(|step| process.step_numbered(step.profile.number)),
            ];
            tried.extend(Step::read_all(job, index, process.load_detail()?, &sorted(chosen.into_iter().flatten())));
        }
        Ok(Self { job, settled, sampled, tried, tried_processes, of_lone_process: OnceLock::new() })
    }

    pub(crate) fn settled_steps(&self, process: ProcessIndex) -> &[StepIndex] {
        &self.settled[process]
    }

    /// Steps that a rule may take to be typical.
    pub(crate) fn tried_steps(&self) -> impl Iterator<Item = &Step<'a>> {
        self.tried.iter().filter(|step| step.profile.has_operators)
    }

    /// `None` if `look` charges next to no time.
    pub(crate) fn survey(
        &self,
        steps: Steps,
        look: impl Sync + Fn(&Step, &mut Found),
    ) -> Result<Option<Survey>, Error> {
        if !self.shows_in_tried_steps(steps, &look) {
            return Ok(None);
        }
        let mut all = self.look_at_each(self.job.processes().keys().collect(), steps, &look)?;
        let edits = self.take_edits(&mut all);
        self.sum_up(all, steps, edits)
    }

    /// A survey of the few processes that are tried, with no edits. It is for a rule whose edit covers the whole job
    /// anyway, since the ranks of a large job have to be read again to be looked at.
    pub(crate) fn glance(&self, look: impl Sync + Fn(&Step, &mut Found)) -> Result<Option<Survey>, Error> {
        if !self.shows_in_tried_steps(Steps::All, &look) {
            return Ok(None);
        }
        let tried = self.look_at_each(self.tried_processes.clone(), Steps::All, &look)?;
        self.sum_up(tried, Steps::All, Edits::default())
    }

    fn shows_in_tried_steps(&self, steps: Steps, look: &(impl Sync + Fn(&Step, &mut Found))) -> bool {
        self.tried.par_iter().any(|step| {
            let mut found = Found::default();
            if steps == Steps::All || step.profile.has_operators {
                look(step, &mut found);
            }
            found.time > share(length(&step.time), LEAST_SHARE)
        })
    }

    fn look_at_each(
        &self,
        processes: Vec<ProcessIndex>,
        steps: Steps,
        look: &(impl Sync + Fn(&Step, &mut Found)),
    ) -> Result<Vec<Looked>, Error> {
        processes.into_par_iter().map(|index| self.look_at(index, steps, look)).collect()
    }

    fn sum_up(&self, all: Vec<Looked>, steps: Steps, edits: Edits) -> Result<Option<Survey>, Error> {
        // A rank may have recorded several times. Of equals the lowest rank is taken, which comes first.
        let ranks = all.chunk_by(|a, b| self.job.process(a.process).rank == self.job.process(b.process).rank);
        let Some(of_rank) = ranks.rev().max_by_key(|of_rank| mean_time(of_rank)) else { return Ok(None) };
        let mean_of_one = |looked: &Looked| mean_time(std::slice::from_ref(looked));
        let Some(worst) = of_rank.iter().rev().max_by_key(|looked| mean_of_one(looked)) else { return Ok(None) };
        let time = mean_time(of_rank);
        let step_count = count_steps(of_rank);
        let found = || of_rank.iter().map(|looked| &looked.found);

        // The places are those of the worst recording, with their shares of the rank's time.
        let detail = self.job.process(worst.process).load_detail()?;
        let mut places = find_places(detail, &worst.found.charges, worst.step_count);
        if time != mean_of_one(worst) {
            for place in &mut places {
                place.duration_ns = share(place.duration_ns, ratio(time, mean_of_one(worst)));
            }
        }
        let mut tallies = BTreeMap::<_, Nanos>::new();
        for (&label, &time) in found().flat_map(|found| &found.tallies) {
            *tallies.entry(label).or_default() += time;
        }
        Ok(Some(Survey {
            edits,
            steps,
            process: worst.process,
            amount: found().map(|found| found.amount).sum::<f64>() / step_count as f64,
            time,
            count: found().map(|found| found.count as f64).sum::<f64>() / step_count as f64,
            steps_with_it: found().map(|found| found.steps_with_it).sum(),
            step_count,
            places,
            has_stacks: detail.has_stacks(),
            tallies,
        }))
    }

    fn look_at(&self, index: ProcessIndex, steps: Steps, look: &impl Fn(&Step, &mut Found)) -> Result<Looked, Error> {
        let process = self.job.process(index);
        let indices = if steps == Steps::All { &self.settled[index] } else { &self.sampled[index] };
        let mut found = Found::default();
        let mut look_at_step = |step: &Step| {
            let time_before = found.time;
            look(step, &mut found);
            found.steps_with_it += usize::from(found.time > time_before);
        };
        if self.job.processes().len() == 1 {
            let detail = process.load_detail()?;
            let settled =
                self.of_lone_process.get_or_init(|| Step::read_all(self.job, index, detail, &self.settled[index]));
            settled.iter().filter(|step| indices.binary_search(&step.index).is_ok()).for_each(look_at_step);
        } else if !indices.is_empty() {
            let detail = process.load_detail_briefly()?;
            Step::read_all(self.job, index, &detail, indices).iter().for_each(&mut look_at_step);
        }
        Ok(Looked { process: index, step_count: indices.len(), found })
    }

    /// `all` has every process, in order.
    fn take_edits(&self, all: &mut [Looked]) -> Edits {
        let mut edits = Edits::default();
        for looked in all.iter_mut().filter(|looked| looked.found.time > Nanos(0)) {
            edits.processes.insert(looked.process, std::mem::take(&mut looked.found.edit));
        }
        if all.iter().all(|looked| looked.found.calls.is_empty()) {
            return edits;
        }
        for collective in query::collectives(self.job).filter(|collective| collective.is_matched) {
            let fates =
                collective.members.iter().map(|member| all[member.process.get()].found.calls.get(&member.index));
            let Some(fates) = fates.collect::<Option<Vec<_>>>() else { continue };
            match *fates[0] {
                CallFate::Dropped => _ = edits.dropped.insert(collective.index),
                CallFate::Longer(wire) => {
                    edits.prices.insert(collective.index, Price { latency: collective.transfer, wire });
                }
            }
        }
        edits
    }
}

struct Looked {
    process: ProcessIndex,
    step_count: usize,
    found: Found,
}

fn mean_time(recordings: &[Looked]) -> Nanos {
    let total: Nanos = recordings.iter().map(|looked| looked.found.time).sum();
    Nanos(total.0 / count_steps(recordings) as i64)
}

/// At least 1, since it divides.
fn count_steps(recordings: &[Looked]) -> usize {
    recordings.iter().map(|looked| looked.step_count).sum::<usize>().max(1)
}
