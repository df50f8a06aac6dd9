//! Makes one job of many processes: matches their calls into collectives, aligns their clocks and lines up their steps.
//!
//! This sees only what is always kept of a process, never its detail, and knows nothing of edits or replays.

mod by_order;
mod clocks;
mod groups;
mod joined;
mod matched;
mod propose;
mod sampling;
mod series;
mod steps;
mod verify;

pub use clocks::ClockFit;
pub(crate) use joined::{JoinedRanks, world_size};
pub(crate) use matched::Member;
pub(crate) use sampling::flag_sampled;
pub(crate) use steps::classify_steps;
pub use steps::{JobStep, StepMember, slow_start};
