//! Records a process into a marey trace. Linux only.
//!
//! ```no_run
//! let recorder = marey_collector::Recorder::start("runs/a")?;
//! for _ in 0..10 {
//!     let span = marey_collector::span("load");
//!     // ...
//!     drop(span);
//!     recorder.step();
//! }
//! recorder.finish()?;
//! # Ok::<(), marey_collector::Error>(())
//! ```
//!
//! The job's threads only copy fixed-size records into their own rings. One writer thread turns those into rows,
//! and two more threads do all the disk's work.
#![cfg(target_os = "linux")]

// Each of these imports only from those before it:
// base, events, session, assemble, storage, writer, sources, gpu, and then recorder and replay.
mod assemble;
mod base;
mod events;
mod gpu;
mod recorder;
mod replay;
mod session;
mod sources;
mod storage;
#[cfg(test)]
mod tests;
mod writer;

pub use base::error::Error;
pub use recorder::Recorder;
pub use sources::annotations::{Span, span};

/// What marey's Python bindings use. It changes without notice.
#[doc(hidden)]
pub mod internal {
    pub use crate::base::descriptors::write_to_stderr;
    pub use crate::base::paths::shorten_paths_in;
    pub use crate::base::threads::{contain_panic, lock, spawn};
    pub use crate::events::host::{Carrier, Detail, GraphPhase, Scope};
    pub use crate::gpu::{CuptiAccess, GpuOptions, note_driver_starting, probe_cupti, probe_events, wait_for_driver};
    pub use crate::recorder::DeviceMemory;
    pub use crate::replay::replay_tape;
    pub use crate::session::{Level, Options, Policy};
    pub use crate::sources::allocations::{
        FrameProbe, KnownFrame, find_frames, note_failed_allocation, note_live_block,
    };
    pub use crate::sources::annotations::{begin, end, graph_event, note_hidden_waiting, now, span_since};
    pub use crate::sources::nccl::plugin_communicators;
    pub use crate::sources::stacks::WithGil;
    pub use crate::sources::torch::collectives::{
        CollectiveCall, CollectiveOperator, CollectiveProbe, DispatchKeys, GroupOnDevice, Route, collective_returned,
        forget_group, hook_collectives, launch_collective, meet_group, test_collective_hook, unhook_collectives,
    };
    pub use crate::sources::torch::{Capabilities, Probe, SelfTest, set_operator_detail};
}
