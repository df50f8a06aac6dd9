//! PyTorch's operators, through its RecordFunction callbacks, with no torch headers.
//!
//! The few fields that move between versions are found by [`SelfTest`], and whatever it cannot confirm is not read.

mod abi;
mod arguments;
mod callbacks;
mod collectives;
mod self_test;

pub(crate) use callbacks::let_gloo_spans_end;
pub use callbacks::set_operator_detail;
pub use collectives::{CollectiveCall, collective_returned, launch_collective};
pub use self_test::{Capabilities, Probe, SelfTest};
