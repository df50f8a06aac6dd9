//! NCCL's profiler plugin, in its versions 3, 4 and 5.
//!
//! For each kernel, NCCL starts a group event and then each operation that the kernel carries. Version 5 also reports
//! the calls and the launch, and hands our handles back as parents, which ties the three together across threads.
//! Only those events are asked for: the others instrument the kernel, or fire for each channel.
//!
//! NCCL does not report kernels on symmetric memory up to 2.30, nor broadcasts in 2.29 to 2.31. Before 2.28, the
//! collectives of a CUDA graph that cross the network are reported from another thread, and cannot be placed. Nor does
//! NCCL then say for which call a non-blocking communicator launched a kernel: if two threads were waiting for one at
//! once, the collective gets two rows, the call's without times and the kernel's, and a warning.
//!
//! An empty collective, which NCCL drops, lasts as long as its call. One that is made by calling NCCL directly has the
//! communicator as its group, and its sequence number comes from NCCL's own counts, so ranks agree whatever each has
//! missed. Replays of a graph have no such number, and are matched by their order in a step.

mod counts;
mod plugin;

pub use plugin::plugin_communicators;
pub(crate) use plugin::report_events;
