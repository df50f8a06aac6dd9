//! GPUs as their makers rate them: memory, bandwidth and peak arithmetic, found by the name that a driver or a user
//! gives.
//!
//! This crate knows no trace, and nothing of what a GPU reaches in practice. It serves marey's analyzers, and changes
//! without notice.
#![forbid(unsafe_code)]

mod built_in;
mod gpu;
mod kernel_names;
mod table;

pub use built_in::built_in_gpus;
pub use gpu::{Gpu, Precision};
pub use kernel_names::KernelName;
pub use table::{Error, check_gpus, find_gpu};
