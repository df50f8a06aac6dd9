//! Which jobs may share a GPU.
//!
//! `solo` reads each job's trace, and `roster` lists the jobs. `pairs` gives every pair a speed: measured, estimated
//! from the traces, or learned by `interference`. `problem` says what sharing costs on the GPUs at hand, and `search`
//! finds the best assignment. Nothing here knows the other planners.
//!
//! Two jobs that keep the GPU busy for the shares `a` and `b` of their steps are estimated to run at `1 / (1 + ab)`
//! each under time slicing, with a like term for copies over the bus. The search gives each job a node and then its
//! GPUs, and anneals at both levels. The pair to measure next is the least certain of those that would be assigned if
//! every doubt turned out well.

mod interference;
mod pairs;
mod plan;
mod problem;
mod request;
mod result;
mod roster;
mod search;
mod solo;
mod text;

pub use plan::colocate;
pub use request::ColocateRequest;
pub use result::Colocation;
