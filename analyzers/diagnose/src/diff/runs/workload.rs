//! The work of a run's steady steps, from which the speed of its machine is judged.

use std::collections::BTreeMap;
use std::sync::Arc;

use marey_format::internal::Nanos;
use marey_graph::{Cost, Job, OperatorTotal, RankNumber, StepMember, StepProfile, ratio, share};

/// The host's work outside operators is measured like one more operator, under this name.
pub(crate) const BETWEEN_OPERATORS: &str = "";

#[derive(Default)]
pub(crate) struct Workload {
    /// By rank.
    pub hosts: BTreeMap<RankNumber, Probes>,
    pub devices: BTreeMap<RankNumber, Probes>,
    /// This and the rest are totals over all ranks and steps.
    host_work: Nanos,
    run_queue: Nanos,
    collectives: f64,
    collective_bytes: f64,
    rank_steps: usize,
}

/// The operators of one host or the kernels of one device, in the steps that name them.
#[derive(Default)]
pub(crate) struct Probes {
    pub step_count: usize,
    pub by_name: BTreeMap<Arc<str>, Probe>,
}

/// One operator, whose time tells the machine's speed. The lists have the mean call of each step that calls it.
#[derive(Default)]
pub(crate) struct Probe {
    pub calls: Vec<Nanos>,
    /// The calls less their share of the step's time in the run queue, which long calls cannot escape.
    pub calls_on_cpu: Vec<Nanos>,
    pub input_elements: Vec<i64>,
    pub total: Nanos,
}

impl Workload {
    pub(super) fn add(&mut self, job: &Job) {
        for step in job.steady_steps() {
            for &member in &step.members {
                self.add_step(job.process(member.process).rank, job.profile(member));
            }
        }
        for (index, process) in job.processes().iter_enumerated() {
            let is_steady = |step| job.is_steady(StepMember { process: index, step });
            for call in process.calls.iter().filter(|call| is_steady(call.step)) {
                self.collectives += 1.0;
                self.collective_bytes += call.bytes.unwrap_or(0) as f64;
            }
        }
    }

    /// How many times as long the host's work took for sharing its CPU.
    pub(crate) fn contention(&self) -> f64 {
        ratio(self.host_work + self.run_queue, self.host_work).max(1.0)
    }

    /// On one rank.
    pub(crate) fn collectives_per_step(&self) -> f64 {
        self.collectives / self.rank_steps.max(1) as f64
    }

    /// On one rank.
    pub(crate) fn bytes_per_step(&self) -> f64 {
        self.collective_bytes / self.rank_steps.max(1) as f64
    }

    fn add_step(&mut self, rank: RankNumber, step: &StepProfile) {
        let work = step.costs[Cost::Cpu];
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
}

impl Probes {
    fn add_step(&mut self, operators: &[(Arc<str>, OperatorTotal)], share_on_cpu: f64) {
        self.step_count += 1;
        for (name, total) in operators {
            let calls = total.calls.max(1);
            let mean_call = Nanos(total.time.0 / calls);
            let probe = self.by_name.entry(name.clone()).or_default();
            probe.calls.push(mean_call);
            probe.calls_on_cpu.push(share(mean_call, share_on_cpu));
            probe.input_elements.push(total.input_elements / calls);
            probe.total += total.time;
        }
    }
}
