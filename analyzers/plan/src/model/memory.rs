//! How a rank's peak memory grows with the samples that it holds at once.

use super::batch::History;
use super::batch_line::Line;
use crate::base::Bytes;
use crate::measure::Worker;

/// The share of a GPU's memory that tensors can fill. The rest goes to the CUDA context, to NCCL and to fragments.
pub(crate) const USABLE_SHARE: f64 = 0.93;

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
