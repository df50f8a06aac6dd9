//! What every planner needs: units, the limits on a question, notes on an answer, statistics and annealing.
//!
//! Nothing here knows a trace, or any one planner.

mod anneal;
mod config;
pub(crate) mod error;
mod limits;
mod notes;
mod statistics;
mod units;

pub(crate) use anneal::{Cooling, Score, Scored, anneal, best_of};
pub use config::Config;
pub(crate) use config::Strategy;
pub use error::Error;
pub(crate) use error::refuse;
pub(crate) use limits::{LONGEST, MOST_RANKS, MOST_SAMPLES, check_count, check_length};
pub(crate) use notes::{Notes, write_assumptions};
pub(crate) use statistics::{Bounds, NINE_IN_TEN, Side, log_distance, mean, median, robust_deviation};
pub(crate) use units::{Bytes, Quantity, Rate, Time, TimePerByte};
