//! The recent CUDA calls, by correlation id, each with the step and the operator that made it.

use std::collections::VecDeque;

use marey_format::internal::RankTime;

use crate::assemble::host::spans::Context;
use crate::assemble::host::steps::Stretch;
use crate::events::device::CallRole;

/// Far more than a host can enqueue ahead of its device.
const REMEMBERED: usize = 1 << 17;

#[derive(Clone, Copy)]
pub(crate) struct Launch {
    pub correlation: i64,
    pub role: CallRole,
    pub thread: i64,
    /// The middle of the call, which stays inside its operator even if CUPTI's clock is a little off.
    pub time: RankTime,
    pub stretch: Stretch,
    pub context: Context,
}

#[derive(Default)]
pub(crate) struct Launches {
    calls: VecDeque<Launch>,
    /// Calls that arrived out of order, to be merged in one go.
    late: Vec<Launch>,
    pub fences: CallTimes,
}

/// When the calls of one role were made, in the order of their correlation ids.
#[derive(Default)]
pub(crate) struct CallTimes(VecDeque<CallTime>);

struct CallTime {
    correlation: i64,
    time: RankTime,
}

impl CallTimes {
    fn insert(&mut self, correlation: i64, time: RankTime) {
        if self.0.len() == REMEMBERED {
            self.0.pop_front();
        }
        self.0.insert(self.0.partition_point(|call| call.correlation < correlation), CallTime { correlation, time });
    }

    /// The times of the calls just before and just after this id.
    #[inline]
    pub(crate) fn around(&self, correlation: i64) -> (Option<RankTime>, Option<RankTime>) {
        let next = self.0.partition_point(|call| call.correlation < correlation);
        (next.checked_sub(1).map(|before| self.0[before].time), self.0.get(next).map(|call| call.time))
    }
}

impl Launches {
    #[inline]
    pub(crate) fn add(&mut self, launch: Launch) {
        if launch.role == CallRole::Fence {
            return self.fences.insert(launch.correlation, launch.time);
        }
        match self.calls.back() {
            Some(last) if last.correlation > launch.correlation => self.late.push(launch),
            _ => self.calls.push_back(launch),
        }
    }

    /// To be called before lookups.
    pub(crate) fn put_in_order(&mut self) {
        if let Some(first) = self.late.iter().map(|launch| launch.correlation).min() {
            self.late.extend(self.calls.drain(self.calls.partition_point(|launch| launch.correlation < first)..));
            self.late.sort_by_key(|launch| launch.correlation);
            self.calls.extend(self.late.drain(..));
        }
    }

    pub(crate) fn forget_old(&mut self) {
        self.calls.drain(..self.calls.len().saturating_sub(REMEMBERED));
    }

    /// Whether the thread of this call is known to have launched another kernel by `time`.
    pub(crate) fn has_launched_again(&self, call: &Launch, time: RankTime) -> bool {
        let later = self.calls.range(self.calls.partition_point(|other| other.correlation <= call.correlation)..);
        let mut in_between = later.filter(|other| other.thread == call.thread).take_while(|other| other.time < time);
        in_between.any(|other| other.role == CallRole::Launch)
    }

    #[inline]
    pub(crate) fn get(&self, correlation: i64) -> Option<&Launch> {
        self.calls.binary_search_by_key(&correlation, |launch| launch.correlation).ok().map(|index| &self.calls[index])
    }
}
