//! Questions about a job as it was recorded. Each is a function of the `Job`, and changes nothing in it.
//!
//! The answers are facts. Whether they are a problem is for the analyzers above this crate to say.

pub(crate) mod bars;
pub(crate) mod collectives;
pub(crate) mod critical_path;
pub(crate) mod parallelism;
pub(crate) mod peers;
mod pipelines;
mod slack;
pub(crate) mod waiting;

pub use bars::{load_timeline, marked_time};
pub use collectives::{collectives, transfers_of};
pub use critical_path::critical_path;
pub use parallelism::splits;
pub use slack::slack;
pub use waiting::{waiting, waiting_by_step};
