//! GPU work, from CUPTI's activity API. No other folder knows CUPTI.
//!
//! `tracer` is what the job calls, and `control` chooses what CUPTI records. CUPTI fills `buffers`, `monitor` has it
//! hand them back, and `activity` takes them to `decode` on the writer's thread.
//!
//! No CUPTI callback is used to record. They need the one subscription, which torch.profiler never gives back once it
//! has run.
//!
//! - The host may be many steps ahead, and a launch's record may come late. So one idle driver call follows each mark
//!   of a full step, and its correlation id divides one step's kernels from the next's.
//! - Calls are chosen by turning the others off. CUPTI's header says that listing the wanted ones is enough, but 13.0
//!   then records none. Before CUPTI 12.5 there is no choosing, so every call is recorded, at a higher cost.
//! - After full steps, CUPTI stays on until an event shows that the device has finished them, or for 30 seconds at
//!   most. A graph replayed with CUPTI off would overwrite the times of the replay before it.
//! - CUPTI then records nothing, but stays attached. Detaching it has crashed jobs with CUDA graphs, so that is done
//!   only for the releases for which `tests/gpu` has shown it to be safe.
//! - CUPTI before 13.1 Update 1 can tie a replay's kernels to the wrong launch once tracing has been restarted, as
//!   after torch.profiler. Each replay is checked from then on. Kernels that cannot have come from their launch go to
//!   the step in which they began, with no operator and with a warning.
//! - A running kernel holds back its buffer, so a job that stands still gets one forced flush. The kernels that are
//!   unfinished then keep a null duration. CUPTI 13.0 gives them no start either, so the first unfinished kernel on a
//!   stream is the one that runs.

mod activity;
mod buffers;
mod calls;
mod clock;
mod control;
mod correlation;
mod decode;
#[cfg(test)]
mod layout_test;
mod libraries;
mod monitor;
mod naming;
mod other_clients;
mod tape;
mod tracer;

pub(crate) use tape::Player;
pub(crate) use tracer::{Tracer, TracerOptions, probe};
