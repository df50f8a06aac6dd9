//! Errors, progress and a file's bytes. Nothing here knows any tool's format.

pub(crate) mod error;
pub(crate) mod input;
pub(crate) mod progress;
