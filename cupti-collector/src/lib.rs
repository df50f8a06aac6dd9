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
// base, events, session, assemble, storage, writer, sources, and then recorder and replay.
mod assemble;
mod base;
mod events;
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
    pub use crate::base::paths::shorten_paths_in;
    pub use crate::events::host::{Carrier, Detail, GraphPhase, Mark, Scope};
    pub use crate::replay::replay_tape;
    pub use crate::session::Options;
    pub use crate::sources::annotations::{begin, end, graph_event, now, span_since};
    pub use crate::sources::cupti::{Gpu, probe_cupti};
    pub use crate::sources::nccl::plugin_communicators;
    pub use crate::sources::stacks::{LoaderWorkers, WithGil};
    pub use crate::sources::torch::{
        Capabilities, CollectiveCall, Probe, SelfTest, collective_returned, launch_collective, set_operator_detail,
    };
}
