//! A rank's own time in a usual step, with waiting left out, divided by how it depends on the batch.

use std::collections::BTreeMap;

use marey_graph::{
    Cost, Intervals, Job, JobProcess, KernelInfo, Pattern, ProcessDetail, ProcessIndex, StepIndex, TimeKind, query,
};
use typed_index_collections::{TiVec, ti_vec};

use super::operators::Operators;
use super::rank_layout::Layout;
use crate::base::{Error, Time, median};

/// Work is on the device if there is one.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Load {
    /// Forward and backward passes: accumulated, or a pipeline's microbatches.
    pub passes: i64,
    /// Work that is the same for any batch.
    pub fixed: Time,
    /// The optimizer's share of that.
    pub update: Time,
    /// All other work.
    pub variable: Time,
    pub loading: Time,
    /// Garbage collection and stalls.
    pub pauses: Time,
    /// What a host does to feed its device.
    pub feeding: Time,
    /// The wait for a core. It is part of the host's work above.
    pub queueing: Time,
}

/// Whether a kernel's length is the rank's own doing. A collective's depends on the others.
pub(crate) fn is_own_work(kernel: &KernelInfo) -> bool {
    kernel.kind != TimeKind::Transfer
}

impl Load {
    /// Each time is a median over `steps`.
    pub(super) fn measure(
        job: &Job,
        layout: &Layout,
        index: ProcessIndex,
        steps: &[StepIndex],
        operators: &Operators,
    ) -> Result<Self, Error> {
        let process = job.process(index);
        let detail = process.load_detail()?;
        let fixed = work_within(&operators.fixed, process, detail);
        let update = work_within(&operators.updates, process, detail);

        let time_in = |step: StepIndex, costs: &[Cost]| -> Time {
            costs.iter().map(|&cost| Time::from(process.profile[step].costs[cost])).sum()
        };
        let usual = |time: &dyn Fn(StepIndex) -> Time| median(steps.iter().copied().map(time));
        let host_work = [Cost::Cpu, Cost::RunQueue];
        let work: &[Cost] = if process.has_kernels() { &[Cost::Device] } else { &host_work };
        let feeding: &[Cost] = if process.has_kernels() { &host_work } else { &[] };

        Ok(Self {
            passes: count_passes(job, layout, index, operators)?,
            fixed: usual(&|step| fixed[step]),
            update: usual(&|step| update[step]),
            variable: usual(&|step| (time_in(step, work) - fixed[step]).max(Time::ZERO)),
            loading: usual(&|step| time_in(step, &[Cost::DataLoading])),
            pauses: usual(&|step| time_in(step, &[Cost::Gc, Cost::Stall])),
            feeding: usual(&|step| time_in(step, feeding)),
            queueing: usual(&|step| time_in(step, &[Cost::RunQueue])),
        })
    }
}

/// For each step, the work that the host did or launched at these times.
fn work_within(times: &Intervals, process: &JobProcess, detail: &ProcessDetail) -> TiVec<StepIndex, Time> {
    let mut work = ti_vec![Time::ZERO; process.profile.len()];
    if process.has_kernels() {
        for kernel in detail.kernels().filter(|kernel| is_own_work(kernel) && !kernel.is_merged) {
            if let Some(step) = kernel.step
                && times.position_at(kernel.asked_at).is_some()
            {
                work[step] += kernel.busy.into();
            }
        }
    } else {
        for time in times.iter() {
            if let Some(step) = process.step_at(time.start) {
                work[step] += detail.host_work(time).into();
            }
        }
    }
    work
}

/// A pipeline may announce its microbatches. Otherwise it sends one message for each, and any other job runs one
/// backward pass for each.
fn count_passes(job: &Job, layout: &Layout, index: ProcessIndex, operators: &Operators) -> Result<i64, Error> {
    let process = job.process(index);
    let announced = operators.microbatch_starts.iter().filter_map(|&time| process.step_at(time));
    if let Some(count) = usual_count(announced) {
        return Ok(count);
    }
    let mut step_of_each_pass = Vec::new();
    if layout.stages.is_empty() {
        let timeline = query::load_timeline(job, index)?;
        for step in process.profile.keys() {
            step_of_each_pass.extend(timeline.scopes(step).iter().filter(|scope| scope.is_backward).map(|_| step));
        }
    } else {
        let sends = process.calls.iter().filter(|call| call.pattern == Pattern::Send);
        let first_peer = sends.clone().next().and_then(|call| call.peer);
        step_of_each_pass.extend(sends.filter(|call| call.peer == first_peer).map(|call| call.step));
    }
    Ok(usual_count(step_of_each_pass).unwrap_or(1))
}

/// How often a step occurs, as the median over those that occur at all.
fn usual_count(steps: impl IntoIterator<Item = StepIndex>) -> Option<i64> {
    let mut counts = BTreeMap::<_, i64>::new();
    for step in steps {
        *counts.entry(step).or_default() += 1;
    }
    marey_graph::median(counts.into_values())
}
