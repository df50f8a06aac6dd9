//! NCCL's profiler plugin, in its versions 3, 4 and 5.
//!
//! For each kernel, NCCL starts a group event and then each operation that the kernel carries. Version 5 also reports
//! the calls and the launch, and hands our handles back as parents, which ties the three together across threads.
//! Only those events are asked for: the others instrument the kernel, or fire for each channel.

mod counts;
mod plugin;

pub use plugin::plugin_communicators;
pub(crate) use plugin::report_events;
