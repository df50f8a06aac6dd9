//! Where a trace's files lie, and the bytes of one of them. Nothing here knows what a process or an attempt is.

pub(crate) mod checksums;
pub(crate) mod decoding;
pub(crate) mod journal;
pub(crate) mod json;
pub(crate) mod layout;
pub(crate) mod part;
pub(crate) mod remote;
pub(crate) mod replace;
