//! Which device each part of a model should be on.
//!
//! `input` makes a `problem` from a trace or from a graph of costs, `search` solves it, and `placement` reports the
//! solution beside an even split. Nothing here knows the other planners.

mod input;
mod placement;
mod problem;
mod request;
mod search;
mod solver;
mod text;

pub use placement::Placement;
pub use request::PlaceRequest;
pub use solver::{Features, Placer};
