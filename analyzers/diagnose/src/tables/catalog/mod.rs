//! The tables, one in each file. Each has a `Spec`, a type for its figures, and a function that measures one recording.

pub(crate) mod collectives;
mod copies;
mod flops;
mod functions;
pub(crate) mod host;
pub(crate) mod idle;
pub(crate) mod kernels;
mod launches;
mod memory;
mod modules;
mod queue;
mod sequences;
pub(crate) mod spans;
pub(crate) mod time;

use super::summing::Spec;

/// In the order in which users see them listed.
pub(super) const TABLES: &[Spec] = &[
    time::SPEC,
    idle::SPEC,
    host::SPEC,
    kernels::SPEC,
    spans::OPERATORS,
    spans::ANNOTATIONS,
    spans::API_CALLS,
    functions::SPEC,
    modules::SPEC,
    collectives::SPEC,
    launches::SPEC,
    queue::SPEC,
    sequences::SPEC,
    copies::SPEC,
    memory::SPEC,
    flops::SPEC,
];
