//! What one candidate takes: each unit's pass on one rank, then each rank's memory, and the step.
//!
//! Nothing here knows the other candidates.
//!
//! - **Work.** Each block's recorded time is divided into linear layers, attention and the rest. A linear layer's time
//!   follows its arithmetic, the memory that it moves and the tiles that it leaves idle, so small ones cost more for
//!   their size. A pass takes at least as long as its host needs to launch it.
//! - **Waiting** for the other ranks costs 4.5% of the computing for each doubling of the tensor degree, and as much
//!   once for a pipeline.
//! - **Transfers** are priced as in `predict`, and the groups of a node share its link. DDP's buckets and FSDP's
//!   gathers overlap with the blocks' passes. Tensor-parallel sums and a pipeline's messages overlap with nothing.
//! - **Memory** is the weights, their gradients, the optimizer's state, and the tensors that the recorded pass kept,
//!   for each microbatch in flight. The loss is taken to hold four copies of the logits, or more if the recorded peak
//!   says so. A pipeline's activations get a fifth more, for fragments.

mod device;
mod memory;
mod passes;
mod stages;
mod step;
mod transfers;

pub(super) use device::Device;
pub(super) use memory::{Memory, peak_memory};
pub(super) use stages::Stages;
pub(super) use step::{Breakdown, Step, replay_step, rough_step};
