//! How a rank's peak memory grows with the samples that it holds at once.

use super::batch::History;
use super::batch_line::Line;
use crate::base::Bytes;
use crate::measure::Worker;

/// The share of a GPU's memory that tensors can fill. The rest goes to the CUDA context, to NCCL and to fragments.
pub(crate) const USABLE_SHARE: f64 = 0.93;
/// Of that rest, these do not depend on the job's tensors: the driver's share, and the CUDA context with NCCL's buffers.
const DRIVERS_SHARE: f64 = 0.02;
const CONTEXT_AND_NCCL: Bytes = Bytes((1 << 30) as f64);

/// The memory that PyTorch's allocator can get of a GPU, for a plan that counts the fragments itself.
pub(crate) fn allocatable(gpu_memory: Bytes) -> Bytes {
    (gpu_memory * (1.0 - DRIVERS_SHARE) - CONTEXT_AND_NCCL).max(Bytes::ZERO)
}

/// What a worker holds beyond its resting memory, for passes of about so many samples.
pub(crate) fn activations(history: &History, worker: &Worker, samples: f64) -> Line<Bytes> {
    let line = history.line(worker, samples, |recorded| recorded.memory.map(|memory| memory.peak - memory.resting));
    if line.second.is_some() || samples >= line.anchor {
        return line;
    }
    // Gradients and the optimizer's scratch do not shrink with the batch, and may be as large as all that rests.
    let resting = worker.memory.map_or(Bytes::ZERO, |memory| memory.resting);
    line.with_base(resting.min(line.at(line.anchor)))
}
