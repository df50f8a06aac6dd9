//! The execution graph of a traced job, and the one replay that every reported step time comes from.
//!
//! Each recording is turned into a graph from its own rows alone (`marks`, `timeline`, `device`, `calls`,
//! `blocking`, `rank_graph`), and that into a [`Skeleton`]. A [`Job`] joins the skeletons at matched communications on aligned
//! clocks. Waiting is never a cost in these graphs: it is what a replay finds.
//!
//! This crate serves marey's analyzers, and changes without notice.
#![forbid(unsafe_code)]

mod bars;
mod blocking;
mod calls;
mod clocks;
mod communications;
mod costs;
mod device;
mod doubts;
mod hooks;
mod job;
mod job_steps;
mod marks;
mod matching;
mod nesting;
mod observed;
mod part;
mod path;
mod profile;
mod rank_graph;
mod reduction;
mod replay;
mod scopes;
mod selection;
mod skeleton;
#[cfg(feature = "sketch")]
pub mod sketch;
mod slack;
mod timeline;
mod timetable;
mod transfer_edits;
mod unseen;
mod waiting;

pub use bars::{Bar, BarKind, Scope};
pub use calls::{Call, Pattern};
pub use clocks::{ClockFit, JobTime};
pub use communications::{Attendance, Communication};
pub use costs::{Cost, Costs, Edit, Edits};
pub use hooks::Hook;
pub use job::{Error, Job};
pub use job_steps::{JobStep, slow_start};
pub use marks::{extent, whole_extent};
pub use nesting::Break;
pub use part::{Part, Task};
pub use path::{Segment, SegmentKind};
pub use profile::{DeviceProfile, OperatorTotal, StepProfile, Throttling};
pub use reduction::{guarded, run_task};
pub use replay::{Replay, Rerun};
pub use selection::Selection;
pub use skeleton::Skeleton;
pub use timetable::{Moment, Timetable};
pub use transfer_edits::{AddedTransfer, Price};
pub use unseen::{UnseenWork, unseen_work};
pub use waiting::Waiting;

/// `partition_point`, for a walk that finds its next place near the end of what is left.
pub(crate) fn partition_near_end<T>(items: &[T], is_before: impl Fn(&T) -> bool) -> usize {
    let mut reach = 4;
    while reach < items.len() && !is_before(&items[items.len() - reach]) {
        reach *= 4;
    }
    let first = items.len().saturating_sub(reach);
    first + items[first..].partition_point(is_before)
}

/// `partition_point`, for a place that is likely to be near `guess`.
#[inline]
pub(crate) fn partition_near<T>(items: &[T], guess: usize, is_before: impl Fn(&T) -> bool) -> usize {
    let guess = guess.min(items.len());
    if items.get(guess).is_none_or(|item| !is_before(item)) {
        return partition_near_end(&items[..guess], is_before);
    }
    let (later, mut reach) = (&items[guess..], 4);
    while later.get(reach).is_some_and(&is_before) {
        reach *= 4;
    }
    guess + later[..reach.min(later.len())].partition_point(is_before)
}

/// The middle value, or the lower of the two in the middle.
pub fn median<T: Ord + Copy>(values: impl IntoIterator<Item = T>) -> Option<T> {
    let mut values: Vec<_> = values.into_iter().collect();
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable(middle).1)
}
