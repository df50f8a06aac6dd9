//! Where events come from. No source imports another, and none knows how rows are stored.
//!
//! There are two ways in. A source that is called on the job's own threads (`annotations`, `torch`, `allocations`,
//! `nccl`) copies a record into that thread's ring, and needs no registering. A source that has to be asked (`cupti`,
//! `nvml`, `stacks`, `host_memory`, `trouble`) implements [`Source`], and is either listed in [`always_on`] or added to
//! a running recording by the recorder. `cuda_events` does both.

pub(crate) mod allocations;
pub(crate) mod annotations;
pub(crate) mod cuda_events;
pub(crate) mod cupti;
pub(crate) mod host_memory;
pub(crate) mod latest_steps;
pub(crate) mod nccl;
pub(crate) mod nvml;
pub(crate) mod stacks;
pub(crate) mod torch;
pub(crate) mod trouble;

use crate::writer::Source;

/// The sources that every recording starts with.
pub(crate) fn always_on() -> Vec<Box<dyn Source>> {
    vec![Box::new(stacks::StallWatch::default())]
}
