//! What one candidate takes: each unit's pass on one rank, then each rank's memory, and the step.
//!
//! Nothing here knows the other candidates.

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
