//! What a trace shows: how the job is laid out, what its ranks spend their time and memory on, and what they exchange.
//!
//! All of it is as recorded. Nothing here knows what would happen in another configuration.

mod collectives;
mod load;
mod memory;
mod module_times;
mod operators;
mod pipeline;
mod rank_layout;
mod run;
mod work;
mod worker;

pub(crate) use collectives::Collective;
pub(crate) use load::{Load, is_own_work};
pub(crate) use memory::Memory;
pub(crate) use module_times::{ModuleTime, ModuleTimes};
pub(crate) use operators::{Gradient, Operators, Product};
pub(crate) use pipeline::{Pipeline, Schedule};
pub(crate) use rank_layout::{Cluster, Layout, Reach, Role};
pub(crate) use run::{Run, read_runs};
pub(crate) use work::{Work, WorkKind};
pub(crate) use worker::Worker;
