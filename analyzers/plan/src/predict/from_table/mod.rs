//! Step times from a table of measured ones, for a data-parallel job that was never traced.
//!
//! Nothing here knows a trace or the replay: a closed form is fitted to the table.

mod answers;
mod coverage;
mod curve;
mod measurement;

pub use answers::predict_from_table;
pub use measurement::Measurement;
