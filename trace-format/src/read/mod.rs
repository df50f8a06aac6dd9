//! One process's rows on their way back, here or on another machine. Nothing here knows of other processes.

pub(crate) mod engine;
pub(crate) mod held;
pub(crate) mod reader;
