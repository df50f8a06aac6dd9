//! A rank's peak memory, and how it grows with the samples that it holds at once.

use marey_format::internal::{Table, Tables};

use crate::measure::run::Worker;
use crate::model::batch::{History, Line};

/// The rest goes to the CUDA context, to NCCL and to fragments.
pub(crate) const USABLE_SHARE: f64 = 0.93;

/// Bytes in tensors.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Memory {
    /// What stays between steps: parameters and the optimizer's state.
    pub resting: f64,
    pub peak: f64,
}

impl Memory {
    pub(crate) fn of(tables: &Tables) -> Option<Self> {
        let at_marks = marey_graph::median(tables.steps.memory_allocated_bytes.iter().flatten());
        let is_counted = |device: Option<i32>| device.is_some() != tables.kernels.is_empty();
        let levels =
            || tables.allocations.rows().filter(|row| is_counted(row.device)).filter_map(|row| row.allocated_bytes);
        let (resting, peak) = at_marks
            .zip(tables.steps.memory_peak_bytes.iter().flatten().max())
            .or(levels().min().zip(levels().max()))?;
        Some(Self { resting: resting.min(peak).max(0) as f64, peak: peak.max(0) as f64 })
    }
}

/// What a worker holds beyond its resting memory, by the samples in a pass.
pub(crate) fn activations(history: &History, worker: &Worker, size: f64) -> Line {
    let line = history.line(worker, size, |other| other.memory.map(|memory| memory.peak - memory.resting));
    if line.second.is_some() || size >= line.anchor {
        return line;
    }
    // Gradients and the optimizer's scratch do not shrink with the batch, and may be as large as all that rests.
    let base = worker.memory.map_or(0.0, |memory| memory.resting).min(line.at(line.anchor));
    Line { base, slope: (line.at(line.anchor) - base) / line.anchor, ..line }
}
