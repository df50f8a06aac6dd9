//! What all threads of a recording share, and each job thread's ring. Nothing here makes rows or touches the trace.

pub(crate) mod identity;
mod lossy_steps;
mod options;
pub(crate) mod ring;
mod state;

pub use options::Options;
pub(crate) use state::{RingReader, Session};
