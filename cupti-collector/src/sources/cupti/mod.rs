//! GPU work, from CUPTI's activity API. No other folder knows CUPTI.
//!
//! `tracer` is what the job calls, and `control` chooses what CUPTI records. CUPTI fills `buffers`, `monitor` has it
//! hand them back, and `activity` takes them to `decode` on the writer's thread.
//!
//! No CUPTI callback is used to record. They need the one subscription, which torch.profiler never gives back once it
//! has run.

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
