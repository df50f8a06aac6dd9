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

mod assemble;
mod clock;
mod cupti;
mod descriptors;
mod disk;
mod host;
mod identity;
mod labels;
mod lossy_steps;
mod nccl;
mod paths;
mod record;
mod recorder;
mod retention;
mod ring;
#[cfg(test)]
mod ring_tests;
mod session;
mod stacks;
mod stalls;
mod storage;
mod tape;
mod torch;
mod walker;
mod writer;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use host::{Span, span};
pub use recorder::Recorder;

/// What marey's Python bindings use. It changes without notice.
#[doc(hidden)]
pub mod internal {
    pub use crate::cupti::{Gpu, probe_cupti};
    pub use crate::host::{
        CollectiveCall, begin, collective_returned, end, graph_event, launch_collective, now, span_since,
    };
    pub use crate::nccl::plugin_communicators;
    pub use crate::paths::shorten_paths_in;
    pub use crate::record::{Carrier, Detail, GraphPhase, Mark, Scope};
    pub use crate::recorder::Options;
    pub use crate::stacks::StackSource;
    pub use crate::tape::replay_tape;
    pub use crate::torch::{Capabilities, Probe, SelfTest, set_operator_detail};
}

/// Why a recording could not start, or is incomplete.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("this process is already recording; finish that recording first")]
    AlreadyRecording,
    #[error("cannot record into {0}; choose a folder that can be written")]
    Folder(#[from] marey_format::Error),
    #[error("cannot start a thread to record with: {0}")]
    Thread(std::io::Error),
    #[error(
        "the trace is incomplete, because its folder failed or blocked; `marey check --repair` seals what is there"
    )]
    Incomplete,
}

/// A panic on one of our threads must not spread to the job's.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<std::thread::JoinHandle<T>, Error> {
    // A thread starts with its parent's mask. With all signals blocked, it never takes one that the job waits for.
    // SAFETY: a signal set is plain data, and each call is given valid pointers to one.
    unsafe {
        let (mut all, mut before) = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let thread = std::thread::Builder::new().name(name.to_owned()).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        thread.map_err(Error::Thread)
    }
}

/// For functions that C calls, into which no panic may unwind.
#[inline]
fn contain_panic(work: impl FnOnce()) {
    drop(std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)));
}
