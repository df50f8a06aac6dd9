//! One recording as the tables see it: its rows, and what several tables work out from them.
//!
//! Its steps, its main thread, its kernels and the tree of its spans are read by `marey-graph`, so that the tables and
//! the diagnosis agree on them. Nothing here knows a table's keys or figures.

mod claims;
mod labels;
mod launches;
mod operator_times;
mod periods;
mod read;
mod recording;

pub(crate) use claims::{Claims, Part, claim_pauses, waits_for_device};
pub(crate) use labels::{Labels, kernel_labels, span_labels};
pub(crate) use launches::launches;
pub(crate) use operator_times::{operator_time, uses_a_gpu};
pub(crate) use periods::{Period, device_periods, host_periods};
pub(crate) use read::{check_steps_exist, read_each};
pub(crate) use recording::Input;
