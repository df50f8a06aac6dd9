//! PyTorch's operators, through its RecordFunction callbacks, and its collectives, through its dispatcher, with no
//! torch headers.
//!
//! The few fields that move between versions are found by [`SelfTest`], and whatever it cannot confirm is not read.

mod abi;
mod arguments;
mod callbacks;
pub(crate) mod collectives;
mod searching;
mod self_test;

pub(crate) use callbacks::let_gloo_spans_end;
pub use callbacks::set_operator_detail;
pub use self_test::{Capabilities, Probe, SelfTest};
