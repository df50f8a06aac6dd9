//! What the operating system provides: threads, descriptors, clocks and paths. Nothing here knows of a recording.

pub(crate) mod clock;
pub(crate) mod descriptors;
pub(crate) mod error;
pub(crate) mod imports;
pub(crate) mod own_memory;
pub(crate) mod paths;
pub(crate) mod quick_clock;
pub(crate) mod threads;
