//! How a cost changes when the job does.

pub(crate) mod batch;
pub(crate) mod buckets;
pub(crate) mod gpus;
pub(crate) mod link;
pub(crate) mod memory;
pub(crate) mod pipeline;
