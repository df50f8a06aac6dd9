//! What all threads of a recording share, and each job thread's ring. Nothing here makes rows or touches the trace.

pub(crate) mod identity;
mod lossy_steps;
mod options;
mod policy;
pub(crate) mod ring;
mod state;

pub use options::Options;
pub(crate) use policy::{Choice, Chooser};
pub use policy::{Level, Policy};
pub(crate) use state::{RingReader, Session};
