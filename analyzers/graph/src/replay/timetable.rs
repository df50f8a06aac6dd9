//! The replay, for work that was planned and never recorded.

use marey_format::internal::Nanos;

use super::job_graph::{JobGraph, JobNode};
use crate::base::{JobTime, ProcessIndex};

/// Moments and the least delays between them. A moment that follows no other is at time zero.
#[derive(Default)]
pub struct Timetable(JobGraph);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moment(JobNode);

impl Timetable {
    /// Adds a moment.
    pub fn moment(&mut self) -> Moment {
        Moment(self.0.add_node(JobTime(0)))
    }

    /// Makes `to` happen at least `length` after `from`.
    pub fn delay(&mut self, from: Moment, to: Moment, length: Nanos) {
        self.0.add_delay(from.0, to.0, length, ProcessIndex::FIRST);
    }

    /// Gives the time of each moment, or `None` if some wait for each other in a circle.
    pub fn replay(self) -> Option<impl Fn(Moment) -> Nanos> {
        let (times, decisions) = self.0.propagate();
        if decisions.broken_cycles > 0 {
            return None;
        }
        Some(move |moment: Moment| Nanos(times[moment.0].0))
    }
}
