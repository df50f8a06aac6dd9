//! Noticing that the job stands still, and taking Python's stacks when it does.

mod python;
mod stalls;
mod walker;

pub use python::StackSource;
pub(crate) use stalls::StallWatch;
