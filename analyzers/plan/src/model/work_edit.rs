//! Factors on a worker's load, and the edit that has the replay apply them.

use marey_format::internal::RankTime;
use marey_graph::{Cost, JobProcess, KernelInfo, ProcessEdit};

use super::batch::Curves;
use super::batch_line::Line;
use crate::base::{Time, median};
use crate::measure::{Load, Operators, Worker, is_own_work};

/// On the parts of a [`Load`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Factors {
    pub variable: f64,
    pub update: f64,
    pub loading: f64,
    pub feeding: f64,
    /// On all of its work, besides the others.
    pub pace: f64,
}

impl Factors {
    pub(crate) const UNCHANGED: Self = Self { variable: 1.0, update: 1.0, loading: 1.0, feeding: 1.0, pace: 1.0 };

    /// For a step of so many passes, with so many samples in each.
    pub(crate) fn for_batch(load: &Load, curves: Curves, samples: f64, passes: i64) -> Self {
        let factor = |line: Line<Time>, recorded: Time| {
            if recorded > Time::ZERO { line.at(samples) * passes as f64 / recorded } else { 1.0 }
        };
        Self {
            variable: factor(curves.variable, load.variable),
            loading: factor(curves.loading, load.loading),
            feeding: passes as f64 / load.passes as f64,
            ..Self::UNCHANGED
        }
    }

    /// On the fixed work that is done or launched at this moment.
    fn on_fixed_work(self, operators: &Operators, moment: RankTime) -> f64 {
        if operators.updates.position_at(moment).is_some() { self.update } else { 1.0 }
    }

    fn on_kernel(self, operators: &Operators, kernel: &KernelInfo) -> f64 {
        let is_fixed = !kernel.is_merged && operators.fixed.position_at(kernel.asked_at).is_some();
        if is_fixed { self.on_fixed_work(operators, kernel.asked_at) } else { self.variable }
    }
}

pub(crate) fn work_edit(worker: &Worker, process: &JobProcess, factors: Factors) -> ProcessEdit {
    let operators = &worker.operators;
    let has_kernels = process.has_kernels();
    let mut edit = ProcessEdit::default();

    let on_host = if has_kernels { factors.feeding } else { factors.variable };
    if on_host != 1.0 || factors.update != 1.0 {
        edit.host_factors.push((RankTime(i64::MIN), on_host));
        for fixed in operators.fixed.iter() {
            // Launching an update takes as long whatever its size.
            let inside = if has_kernels { 1.0 } else { factors.on_fixed_work(operators, fixed.end) };
            edit.host_factors.extend([(fixed.start, inside), (fixed.end, on_host)]);
        }
    }
    edit.kernel_factors = worker.detail.kernels().map(|kernel| factors.on_kernel(operators, &kernel)).collect();

    let work = if has_kernels { Cost::Device } else { Cost::Cpu };
    for step in &process.profile {
        edit.scale(step.number, work, factors.pace);
        edit.scale(step.number, Cost::DataLoading, factors.loading);
    }
    edit
}

/// The time that a worker computes in a usual step, under an edit that was made from these factors.
pub(crate) fn busy_time(worker: &Worker, process: &JobProcess, factors: Factors, edit: &ProcessEdit) -> Time {
    let work = if process.has_kernels() {
        let totals =
            worker.kernel_time(|kernel| if is_own_work(kernel) { edit.kernel_factors[kernel.index] } else { 0.0 });
        median(worker.steady_steps.iter().map(|&step| totals[step]))
    } else {
        let Load { fixed, update, variable, .. } = worker.load;
        fixed + update * (factors.update - 1.0) + variable * factors.variable
    };
    work * factors.pace
}
