//! Times, errors and warnings, which every crate uses. Nothing here knows of tables or files.

pub(crate) mod error;
pub(crate) mod interrupt;
pub(crate) mod pattern;
pub(crate) mod time;
pub(crate) mod version;
pub(crate) mod warning;
