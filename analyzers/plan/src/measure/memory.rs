//! The memory that a rank's tensors took.

use marey_format::internal::{Table, Tables};
use marey_graph::median;

use crate::base::Bytes;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Memory {
    /// What stays between steps: parameters and the optimizer's state.
    pub resting: Bytes,
    pub peak: Bytes,
}

impl Memory {
    /// `None` if the recording has no readings.
    pub(super) fn measure(tables: &Tables) -> Option<Self> {
        Self::from_steps(tables).or_else(|| Self::from_allocations(tables))
    }

    /// marey reads the allocator's counters at the end of each step.
    fn from_steps(tables: &Tables) -> Option<Self> {
        let resting = median(tables.steps.memory_allocated_bytes.iter().flatten())?;
        let peak = tables.steps.memory_peak_bytes.iter().flatten().max()?;
        Some(Self::new(resting, peak))
    }

    /// torch.profiler notes the total at each allocation. The host's count only in a job with no GPU.
    fn from_allocations(tables: &Tables) -> Option<Self> {
        let is_on_gpu = !tables.kernels.is_empty();
        let levels = || {
            let counted = tables.allocations.rows().filter(|allocation| allocation.device.is_some() == is_on_gpu);
            counted.filter_map(|allocation| allocation.allocated_bytes)
        };
        Some(Self::new(levels().min()?, levels().max()?))
    }

    fn new(resting: i64, peak: i64) -> Self {
        Self { resting: resting.min(peak).max(0).into(), peak: peak.max(0).into() }
    }
}
