//! Small things that every analyzer uses: typed indices, times, intervals, statistics and errors.
//!
//! Nothing here knows what a graph or a job is.

mod cores;
mod error;
mod indices;
mod intervals;
mod per_name;
mod search;
mod statistics;
mod time;
mod time_kind;

pub use cores::Cores;
pub use error::Error;
pub(crate) use indices::index_types;
pub use indices::{
    CallIndex, CollectiveIndex, HookIndex, HostWaitIndex, JobStepIndex, KernelIndex, ProcessIndex, RankNumber,
    StepIndex, StepNumber,
};
pub use intervals::{Intervals, intersection, length};
pub(crate) use per_name::PerName;
pub(crate) use search::{Hint, partition_near, partition_near_end};
pub use statistics::{mean, mean_f64, median, median_f64, quantile, ratio, share};
pub use time::JobTime;
pub(crate) use time::scaled;
pub use time_kind::TimeKind;
