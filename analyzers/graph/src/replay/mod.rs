//! The one replay: the processes' skeletons become one graph, in which each moment happens as early as its edges allow.
//!
//! It is given the joined ranks, their skeletons and the edits. It reads no files and does not know the `Job`.

mod assemble;
mod job_graph;
mod outcome;
mod timetable;
mod transfers;

pub(crate) use assemble::replay;
pub(crate) use job_graph::{Decisions, JobEdge, JobNode};
pub use outcome::{Replay, Rerun};
pub use timetable::{Moment, Timetable};
