//! The step time of a job in another configuration.
//!
//! From traces, `scenario` turns a configuration into edits of the nearest recorded run, `trial` replays them, and
//! `estimate` makes a prediction of several trials.
//! `from_table` needs no trace. Nothing here knows the other planners.

mod estimate;
mod from_table;
mod from_traces;
mod prediction;
mod request;
mod scenario;
mod text;
mod trial;
mod worker_change;

pub use from_table::{Measurement, predict_from_table};
pub use from_traces::predict;
pub use prediction::Predictions;
pub use request::PredictRequest;
