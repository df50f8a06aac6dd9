//! One recorded process, with all that the planners ask of it.

use std::sync::Arc;

use marey_format::internal::Device;
use marey_graph::{Job, KernelInfo, ProcessDetail, ProcessIndex, RankNumber, StepIndex, StepMember};
use typed_index_collections::{TiVec, ti_vec};

use super::load::Load;
use super::memory::Memory;
use super::operators::Operators;
use super::rank_layout::Layout;
use crate::base::{Bytes, Error, Time};

pub(crate) struct Worker {
    pub process: ProcessIndex,
    pub rank: RankNumber,
    pub batch_size: Option<i64>,
    /// A worker with none says nothing of speed.
    pub steady_steps: Vec<StepIndex>,
    pub operators: Operators,
    pub load: Load,
    pub memory: Option<Memory>,
    pub device: Option<Device>,
    pub detail: Arc<ProcessDetail>,
    step_count: usize,
}

/// What is taken from a recording's rows while they are in memory.
pub(super) struct Extract {
    pub operators: Operators,
    pub memory: Option<Memory>,
}

impl Worker {
    /// A `batch_size` overrides the recorded one.
    pub(super) fn measure(
        job: &Job,
        layout: &Layout,
        index: ProcessIndex,
        Extract { operators, memory }: Extract,
        batch_size: Option<i64>,
    ) -> Result<Self, Error> {
        let process = job.process(index);
        let description = job.description(index);
        let is_steady = |&step: &StepIndex| job.is_steady(StepMember { process: index, step });
        let steady_steps: Vec<_> = process.profile.keys().filter(is_steady).collect();
        Ok(Self {
            process: index,
            rank: process.rank,
            batch_size: batch_size.or(description.batch_size).filter(|&size| size > 0),
            load: Load::measure(job, layout, index, &steady_steps, &operators)?,
            device: description.devices.iter().find(|device| process.devices.contains(&device.index)).cloned(),
            detail: process.load_detail()?.clone(),
            step_count: process.profile.len(),
            steady_steps,
            operators,
            memory,
        })
    }

    pub(crate) fn is_steady(&self) -> bool {
        !self.steady_steps.is_empty()
    }

    /// The samples in a pass. With no known batch size, the whole batch counts as one.
    pub(crate) fn pass_size(&self) -> f64 {
        self.batch_size.unwrap_or(1) as f64 / self.load.passes as f64
    }

    pub(crate) fn gpu_name(&self) -> Option<&str> {
        self.device.as_ref()?.name.as_deref()
    }

    pub(crate) fn device_memory(&self) -> Option<Bytes> {
        self.device.as_ref()?.memory_bytes.map(Bytes::from)
    }

    /// For each step, the lengths of its kernels, each multiplied by its `weight`.
    pub(crate) fn kernel_time(&self, weight: impl Fn(&KernelInfo) -> f64) -> TiVec<StepIndex, Time> {
        let mut totals = ti_vec![Time::ZERO; self.step_count];
        for kernel in self.detail.kernels() {
            if let Some(step) = kernel.step {
                totals[step] += Time::from(kernel.busy) * weight(&kernel);
            }
        }
        totals
    }
}
