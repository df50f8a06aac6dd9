//! Python's stacks: samples of them while the job runs, and all threads' when it stands still.

mod interpreter;
mod on_request;
mod sampler;
mod stalls;

pub(crate) use on_request::StackSource;
pub use on_request::WithGil;
pub(crate) use sampler::{LoaderWorkers, Sampler};
pub(crate) use stalls::StallWatch;
