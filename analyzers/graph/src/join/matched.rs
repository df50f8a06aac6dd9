//! A collective of the job: the calls of several processes that belong together.

use crate::base::{CallIndex, ProcessIndex};
use crate::load::Processes;
use crate::rank::calls::CollectiveCall;

/// Every call is in exactly one collective, alone if it could not be matched.
pub(crate) struct JobCollective {
    /// In the order of their arrival. Never empty.
    pub members: Vec<Member>,
    /// All its members were found. Only then can its waiting be told from its transfer.
    pub is_matched: bool,
}

/// One call of one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Member {
    pub process: ProcessIndex,
    pub call: CallIndex,
}

impl Member {
    #[inline]
    pub(crate) fn call_in(self, processes: &Processes) -> &CollectiveCall {
        &processes[self.process].calls[self.call]
    }
}

/// Calls that seem to be one collective, before their times have been checked.
pub(super) type Proposal = Vec<Member>;

/// Within one channel, all members make the same calls in the same order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Channel<'a> {
    pub group: Option<&'a str>,
    /// The group's first rank. Groups that were split from one may share its name.
    pub first_rank: Option<i32>,
    /// Set for messages.
    pub route: Option<Route>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Route {
    pub source: Option<i32>,
    pub destination: Option<i32>,
    pub tag: Option<i64>,
}
