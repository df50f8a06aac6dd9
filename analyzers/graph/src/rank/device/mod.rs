//! What a process's devices did: their kernels, what each kernel waited for, and when the host waited for them.
//!
//! This knows the host's API calls, but not its operators or its timeline.

mod activity;
mod api_calls;
mod between_events;
mod finished;
mod host_waits;
mod kernels;
mod merged;
mod rows;
mod stream_waits;

pub(crate) use activity::{DeviceActivity, LaunchedKernels};
pub use finished::{FinishedIndex, FinishedKernel, finished_kernels};
pub use kernels::KernelKind;
pub(crate) use kernels::{Kernel, StreamIndex};
