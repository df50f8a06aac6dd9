//! What every planner needs.

pub(crate) mod anneal;
pub(crate) mod config;
