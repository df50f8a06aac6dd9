//! What a run shows of its machine, and how much of a slowdown the machine cannot explain.
//!
//! A busy machine shows as time in the run queue, which a replay takes out. A slower one shows in the work that both
//! sides do alike: it slows every operator, where a change of code slows some or adds others.

use std::collections::BTreeMap;
use std::sync::Arc;

use marey_format::internal::Nanos;
use marey_graph::{Cost, Edits, Job, OperatorTotal, StepProfile, median};

use super::interval::{Comparison, Figure, Sample, Series, average, compare};
use super::run::{FEWEST_STEPS, Run};
use crate::{ratio, share};

/// A resource's part in a step is found by making it faster by this share, and seeing what the step gains.
const NUDGE: f64 = 0.1;
/// An operator with less than this share of its resource's time is too brief to measure a speed with.
const SMALLEST_PROBE: f64 = 0.001;
/// Machines slow operators unevenly. Where the typical operator's time changed by a factor f, the machine may have
/// slowed the longest ones by `LEEWAY * f ^ UNEVENNESS`, and anything beyond that is the code's.
const LEEWAY: f64 = 1.1;
const UNEVENNESS: i32 = 3;
/// The host's work outside operators is measured like one more operator, under this name.
const BETWEEN_OPERATORS: &str = "";

/// One step, replayed with no time in the run queue.
#[derive(Clone, Copy, Default)]
pub(super) struct QuietStep {
    pub duration: Nanos,
    /// The parts of `duration` that go to computing on each resource, and to loading and sleep.
    host: Nanos,
    device: Nanos,
    pauses: Nanos,
    /// The remainder: transfers, latencies, and waiting for ranks that are not in the trace.
    network: Nanos,
}

/// In the order of [`Job::steps`].
pub(super) fn quiet_steps(job: &Job) -> Vec<QuietStep> {
    let quiet = Edits { removed: vec![Cost::RunQueue], ..Edits::default() };
    let durations: Vec<Nanos> = job.replay(&quiet).durations().collect();
    let part_of = |costs: &[Cost]| -> Vec<Nanos> {
        let faster = job.replay(&nudged(job, &quiet, costs));
        durations.iter().zip(faster.durations()).map(|(&usual, faster)| share(usual - faster, 1.0 / NUDGE)).collect()
    };
    let host = part_of(&[Cost::Work, Cost::Gc]);
    let device = part_of(&[Cost::Device]);
    let pauses = part_of(&[Cost::Loading, Cost::Stall]);

    let mut steps = Vec::new();
    for (index, &duration) in durations.iter().enumerate() {
        let (host, device, pauses) = (host[index], device[index], pauses[index]);
        steps.push(QuietStep { duration, host, device, pauses, network: duration - host - device - pauses });
    }
    steps
}

fn nudged(job: &Job, edits: &Edits, costs: &[Cost]) -> Edits {
    let mut edits = edits.clone();
    for (index, part) in job.parts.iter().enumerate() {
        let edit = edits.parts.entry(index).or_default();
        for step in &part.profile {
            for &cost in costs {
                edit.scale(step.number, cost, 1.0 - NUDGE);
            }
        }
    }
    edits
}

/// The work of a run's steps, from which its machine's speed is judged.
#[derive(Default)]
pub(super) struct Workload {
    /// By rank.
    hosts: BTreeMap<i32, Probes>,
    devices: BTreeMap<i32, Probes>,
    /// Totals over all ranks and steps.
    host_work: Nanos,
    run_queue: Nanos,
    communications: f64,
    communicated_bytes: f64,
    rank_steps: usize,
}

/// The operators of one host or device, in the steps that name them.
#[derive(Default)]
struct Probes {
    steps: usize,
    by_name: BTreeMap<Arc<str>, Probe>,
}

/// One operator. The lists have the mean call of each step that calls it.
#[derive(Default)]
struct Probe {
    calls: Vec<Nanos>,
    /// Less their share of the step's time in the run queue, which long calls cannot escape.
    calls_on_cpu: Vec<Nanos>,
    input_elements: Vec<i64>,
    total: Nanos,
}

impl Workload {
    /// Adds the job's steady steps.
    pub(super) fn add(&mut self, job: &Job) {
        for step in job.steady_steps() {
            for &(part, step) in &step.members {
                self.add_step(job.parts[part].rank, &job.parts[part].profile[step]);
            }
        }
        for (index, part) in job.parts.iter().enumerate() {
            for call in part.calls.iter().filter(|call| job.is_steady(index, call.step)) {
                self.communications += 1.0;
                self.communicated_bytes += call.bytes.unwrap_or(0) as f64;
            }
        }
    }

    fn add_step(&mut self, rank: i32, step: &StepProfile) {
        let work = step.costs[Cost::Work];
        let run_queue = step.costs[Cost::RunQueue];
        self.host_work += work;
        self.run_queue += run_queue;
        self.rank_steps += 1;
        if !step.operators.is_empty() {
            let in_operators: Nanos = step.operators.iter().map(|(_, total)| total.time).sum();
            let between = OperatorTotal { time: work + run_queue - in_operators, calls: 1, input_elements: 0 };
            let mut operators = step.operators.clone();
            operators.push((BETWEEN_OPERATORS.into(), between));
            self.hosts.entry(rank).or_default().add_step(&operators, ratio(work, work + run_queue));
        }
        if step.has_operators && !step.kernels.is_empty() {
            self.devices.entry(rank).or_default().add_step(&step.kernels, 1.0);
        }
    }

    /// How many times as long the host's work took for sharing its CPU.
    fn contention(&self) -> f64 {
        ratio(self.host_work + self.run_queue, self.host_work).max(1.0)
    }
}

impl Probes {
    fn add_step(&mut self, operators: &[(Arc<str>, OperatorTotal)], share_on_cpu: f64) {
        self.steps += 1;
        for (name, total) in operators {
            let calls = total.calls.max(1);
            let call = Nanos(total.time.0 / calls);
            let probe = self.by_name.entry(name.clone()).or_default();
            probe.calls.push(call);
            probe.calls_on_cpu.push(share(call, share_on_cpu));
            probe.input_elements.push(total.input_elements / calls);
            probe.total += total.time;
        }
    }

    /// Compares this machine with the reference's. `None` if too few steps name their operators.
    fn slowness(&self, reference: &Self) -> Option<Slowness> {
        if self.steps.min(reference.steps) < FEWEST_STEPS {
            return None;
        }
        let whole: Nanos = reference.by_name.values().map(|probe| probe.total).sum();
        let mut factors = Vec::new();
        let (mut time, mut time_on_reference) = (0.0, 0.0);
        for (name, own) in &self.by_name {
            let Some(other) = reference.by_name.get(name) else { continue };
            if ratio(other.total, whole) < SMALLEST_PROBE || own.total <= Nanos(0) {
                continue;
            }
            let larger = ratio_of_medians(&own.input_elements, &other.input_elements, |elements| elements);
            let beyond_size = |own: &[Nanos], other: &[Nanos]| {
                let longer = ratio_of_medians(own, other, |call| call.0);
                longer / explained(longer, larger)
            };
            factors.push(beyond_size(&own.calls, &other.calls));
            // What lies between operators has no name or size to show that it is the same work.
            if &**name != BETWEEN_OPERATORS {
                time += own.total.0 as f64;
                time_on_reference += own.total.0 as f64 / beyond_size(&own.calls_on_cpu, &other.calls_on_cpu);
            }
        }
        if time == 0.0 {
            return Some(Slowness::NONE);
        }
        factors.sort_by(f64::total_cmp);
        // Of two in the middle, the one that changed less speaks for the machine.
        let typical = 1.0_f64.max(factors[(factors.len() - 1) / 2]).min(factors[factors.len() / 2]);
        let overall = time / time_on_reference;
        let limit = LEEWAY * typical.max(typical.recip()).powi(UNEVENNESS);
        Some(Slowness { likely: overall.min(limit), at_most: overall.max(typical).min(limit) })
    }
}

fn ratio_of_medians<T: Ord + Copy>(own: &[T], other: &[T], number: fn(T) -> i64) -> f64 {
    let middle = |values: &[T]| median(values.iter().copied()).map_or(0, number).max(1) as f64;
    middle(own) / middle(other)
}

/// The part of a factor on time that a factor on the amount of work accounts for.
fn explained(longer: f64, more_work: f64) -> f64 {
    longer.max(more_work.min(1.0)).min(more_work.max(1.0))
}

/// How many times as long one machine takes as another for the same work.
#[derive(Clone, Copy)]
struct Slowness {
    /// By the operators that take the time.
    likely: f64,
    /// By those or by the typical operator, whichever slowed more.
    at_most: f64,
}

impl Slowness {
    const NONE: Self = Self { likely: 1.0, at_most: 1.0 };
}

#[derive(Clone, Copy)]
enum Resource {
    Host,
    Device,
}

impl Resource {
    fn probes(self, run: &Run) -> &BTreeMap<i32, Probes> {
        match self {
            Self::Host => &run.workload.hosts,
            Self::Device => &run.workload.devices,
        }
    }

    /// That of the slowest rank, since it sets the pace.
    fn slowness(self, run: &Run, reference: &Run) -> Slowness {
        let mut slowest: Option<Slowness> = None;
        for (rank, own) in self.probes(run) {
            let Some(other) = self.probes(reference).get(rank) else { continue };
            if let Some(slowness) = own.slowness(other)
                && slowest.is_none_or(|slowest| slowness.at_most > slowest.at_most)
            {
                slowest = Some(slowness);
            }
        }
        slowest.unwrap_or_else(|| {
            // With no operators to go by, all of this resource's further time in the usual step may be the machine's.
            let time =
                |run: &Run| Figure::Median.over(&run.quiet_series(Figure::Median, |step| self.part(step))).max(1.0);
            Slowness { likely: 1.0, at_most: (time(run) / time(reference)).max(1.0) }
        })
    }

    fn part(self, step: &QuietStep) -> Nanos {
        match self {
            Self::Host => step.host,
            Self::Device => step.device,
        }
    }
}

/// What each part of a run's steps is multiplied by, to leave what is the code's.
struct Discount {
    host: f64,
    device: f64,
    pauses: f64,
    network: f64,
}

impl Discount {
    /// Brings a run of the side before to the mean speed of that side's machines.
    fn before(run: &Run, before: &[Run]) -> Self {
        let likely = |resource: Resource| mean_over(before, |other| resource.slowness(run, other).likely);
        Self {
            host: likely(Resource::Host).recip(),
            device: likely(Resource::Device).recip(),
            pauses: 1.0,
            network: 0.0,
        }
    }

    /// Gives a run of the side after the benefit of every doubt about its machine.
    fn after(run: &Run, before: &[Run]) -> Self {
        let at_most = |resource: Resource| mean_over(before, |other| resource.slowness(run, other).at_most);
        let host = at_most(Resource::Host);
        // A loader's workers share the CPUs, and their time in the run queue is not recorded.
        let contention = run.workload.contention() / mean_over(before, |other| other.workload.contention());
        Self {
            host: host.recip(),
            device: at_most(Resource::Device).recip(),
            pauses: (host.max(1.0) * contention.max(1.0)).recip(),
            network: 1.0 - network_growth(run, before).recip(),
        }
    }

    fn series(&self, run: &Run, figure: Figure) -> Series {
        run.quiet_series(figure, |step| {
            share(step.host, self.host)
                + share(step.device, self.device)
                + share(step.network, self.network)
                + share(step.pauses, self.pauses)
        })
    }
}

/// The factor on the time of transfers that more calls or more bytes account for. The rest may be the network's.
fn network_growth(run: &Run, before: &[Run]) -> f64 {
    let growth =
        |amount: &dyn Fn(&Run) -> f64| amount(run).max(f64::EPSILON) / mean_over(before, amount).max(f64::EPSILON);
    let per_step = |run: &Run, total: f64| total / run.workload.rank_steps.max(1) as f64;
    let calls = growth(&|run| per_step(run, run.workload.communications));
    let bytes = growth(&|run| per_step(run, run.workload.communicated_bytes));
    let longer = growth(&|run| Figure::Mean.over(&run.quiet_series(Figure::Mean, |step| step.network)).max(1.0));
    explained(longer, calls.max(bytes))
}

fn mean_over(runs: &[Run], figure: impl Fn(&Run) -> f64) -> f64 {
    average(&runs.iter().map(figure).collect::<Vec<_>>())
}

/// The steps of both sides as they would have been with CPUs to themselves.
pub(super) fn without_run_queue(before: &[Run], after: &[Run], figure: Figure) -> Comparison {
    let side = |runs: &[Run]| -> Vec<Series> {
        runs.iter().map(|run| run.quiet_series(figure, |step| step.duration)).collect()
    };
    compare(&side(before), &side(after), figure)
}

/// The step before, and that step with only as much added as the machine cannot explain.
pub(super) fn without_machine(before: &[Run], after: &[Run], figure: Figure) -> Comparison {
    let earlier: Vec<_> = before.iter().map(|run| Discount::before(run, before).series(run, figure)).collect();
    let later: Vec<_> = after.iter().map(|run| Discount::after(run, before).series(run, figure)).collect();
    let own = compare(&earlier, &later, figure);
    let step = without_run_queue(before, after, figure).before;
    Comparison { before: step, after: step + own.change(), margin: own.margin }
}

impl Run {
    fn quiet_series(&self, figure: Figure, time: impl Fn(&QuietStep) -> Nanos) -> Series {
        let steps = self.listed_steps().filter(|step| step.counts_for(figure));
        steps.map(|step| Sample { position: step.position, time: time(&step.quiet) }).collect()
    }
}
