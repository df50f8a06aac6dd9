//! What all views look up about a job, and which of its ranks share a row. Nothing here knows any one picture.

mod folding;
mod host;
mod lookup;
mod stacks;
mod waits;

pub(crate) use folding::{chunks_of_hosts, marey_rows, members_with_own_rows, ranks_in_words};
pub(crate) use host::{has_host_lane, host_activity};
pub(crate) use lookup::{Call, Member, Scene};
pub(crate) use stacks::{HostCall, frame_in_words, frames_worth_drawing, python_calls, span_calls};
pub(crate) use waits::{StepWaits, Wait, own_waits};
