//! A whole run, step by step and across its attempts: its wall time, its restarts, and the changes in its step time.
//!
//! This works from the `steps` table, which is small and is the last to be deleted. It knows no rule and no verdict.

mod attempts;
mod marked_step;
mod onsets;
mod recording_cost;
mod restarts;
mod step_time;
mod wall_time;

pub(crate) use attempts::{Attempt, read_history};
pub(crate) use marked_step::MarkedStep;
pub(crate) use onsets::find_onsets;
pub use onsets::{Onset, OnsetCause};
pub(crate) use recording_cost::cost_of_full_steps;
pub use restarts::Restart;
pub use step_time::StepTime;
pub(crate) use step_time::after_warm_up;
pub(crate) use step_time::timing_steps;
pub use wall_time::WallTime;
