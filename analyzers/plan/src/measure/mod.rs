//! What a trace shows.

pub(crate) mod collectives;
pub(crate) mod layout;
pub(crate) mod operators;
pub(crate) mod run;
