//! The replay, for work that was planned and never recorded.

use marey_format::internal::Nanos;

use crate::clocks::JobTime;
use crate::replay::{Edge, Replay};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moment(usize);

/// Moments and the least delays between them. One that follows no other is at time zero.
#[derive(Default)]
pub struct Timetable(Replay);

impl Timetable {
    pub fn moment(&mut self) -> Moment {
        self.0.times.push(JobTime(0));
        Moment(self.0.times.len() - 1)
    }

    pub fn delay(&mut self, from: Moment, to: Moment, length: Nanos) {
        self.0.edges.push(Edge { from: from.0, to: to.0, length, part: 0, call: None });
    }

    /// When each moment happens. `None` if they wait for each other in a circle.
    pub fn replay(mut self) -> Option<impl Fn(Moment) -> Nanos> {
        self.0.propagate();
        (self.0.broken_cycles == 0).then_some(move |moment: Moment| Nanos(self.0.times[moment.0].0))
    }
}
