//! The comparisons between ranks, and the edits, that several rules share.
//!
//! They say who spends more on what, and how surely. They know no rule, and never replay the job.

mod devices;
mod excess;
mod lags;
pub(crate) mod levelling;
mod starvation;
pub(crate) mod thresholds;
mod work;

pub(crate) use devices::{DeviceLag, find_device_lags};
pub(crate) use lags::{Lag, find_lags, spent_on, usual_stall_span};
pub(crate) use starvation::{Starvation, is_starved};
pub(crate) use work::{Explanation, ProfilePair, WorkComparison};
