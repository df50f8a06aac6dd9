//! How to split one model and one global batch over many devices: by data, tensor and pipeline, sharded or not.
//!
//! `workload` reads the model from a recording, and `machines` says what it is to run on. `options` lists the ways to
//! split it, `cost` prices one, and `search` keeps the best of each set of degrees.

mod candidate;
mod cost;
mod machines;
mod options;
mod plan;
mod request;
mod result;
mod search;
mod settings;
mod text;
mod workload;

pub use plan::layouts;
pub use request::LayoutsRequest;
pub use result::Layouts;
