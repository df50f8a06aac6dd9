//! The recent CUDA calls, by correlation id, each with the step and the operator that made it.

use std::collections::VecDeque;

use marey_format::internal::RankTime;

use super::spans::Context;
use super::steps::Stretch;
use crate::cupti::Role;

/// Far more than a host can enqueue ahead of its device.
const REMEMBERED: usize = 1 << 17;

#[derive(Clone, Copy)]
pub(super) struct Launch {
    pub correlation: i64,
    pub role: Role,
    pub thread: i64,
    /// The middle of the call, which stays inside its operator even if CUPTI's clock is a little off.
    pub time: RankTime,
    pub stretch: Stretch,
    pub context: Context,
}

#[derive(Default)]
pub(super) struct Launches {
    calls: VecDeque<Launch>,
    /// Calls that arrived out of order, to be merged in one go.
    late: Vec<Launch>,
    /// The correlation ids and times of the fences, and of the calls that block the host.
    pub fences: Marks,
    pub waits: Marks,
}

#[derive(Default)]
pub(super) struct Marks(VecDeque<(i64, RankTime)>);

impl Marks {
    fn insert(&mut self, correlation: i64, time: RankTime) {
        if self.0.len() == REMEMBERED {
            self.0.pop_front();
        }
        self.0.insert(self.0.partition_point(|mark| mark.0 < correlation), (correlation, time));
    }

    /// The times of the marks just before and just after this id.
    #[inline]
    pub(super) fn around(&self, correlation: i64) -> (Option<RankTime>, Option<RankTime>) {
        let next = self.0.partition_point(|mark| mark.0 < correlation);
        (next.checked_sub(1).map(|before| self.0[before].1), self.0.get(next).map(|mark| mark.1))
    }
}

impl Launches {
    #[inline]
    pub(super) fn add(&mut self, launch: Launch) {
        match launch.role {
            Role::Fence => return self.fences.insert(launch.correlation, launch.time),
            Role::Wait => self.waits.insert(launch.correlation, launch.time),
            _ => {}
        }
        match self.calls.back() {
            Some(last) if last.correlation > launch.correlation => self.late.push(launch),
            _ => self.calls.push_back(launch),
        }
    }

    /// To be called before lookups.
    pub(super) fn put_in_order(&mut self) {
        if let Some(first) = self.late.iter().map(|launch| launch.correlation).min() {
            self.late.extend(self.calls.drain(self.calls.partition_point(|launch| launch.correlation < first)..));
            self.late.sort_by_key(|launch| launch.correlation);
            self.calls.extend(self.late.drain(..));
        }
    }

    pub(super) fn forget_old(&mut self) {
        self.calls.drain(..self.calls.len().saturating_sub(REMEMBERED));
    }

    /// Whether the thread of this call is known to have launched another kernel by `time`.
    pub(super) fn has_launched_again(&self, call: &Launch, time: RankTime) -> bool {
        let later = self.calls.range(self.calls.partition_point(|other| other.correlation <= call.correlation)..);
        let mut in_between = later.filter(|other| other.thread == call.thread).take_while(|other| other.time < time);
        in_between.any(|other| other.role == Role::Launch)
    }

    #[inline]
    pub(super) fn get(&self, correlation: i64) -> Option<&Launch> {
        self.calls.binary_search_by_key(&correlation, |launch| launch.correlation).ok().map(|index| &self.calls[index])
    }
}
