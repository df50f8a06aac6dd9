//! Which jobs may share a GPU.
//!
//! `solo` reads each job's trace, and `roster` lists the jobs. `pairs` gives every pair a speed: measured, estimated
//! from the traces, or learned by `interference`. `problem` says what sharing costs on the GPUs at hand, and `search`
//! finds the best assignment. Nothing here knows the other planners.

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
