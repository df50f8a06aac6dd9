//! One rank's call of a collective, a send or a receive.

use std::sync::Arc;

use marey_format::internal::{Collective, NameId, RankTime, words};

pub(crate) struct Call {
    /// The row's names index a table that is gone, so only the format's own words mean anything in it.
    pub row: Collective,
    pub op: Arc<str>,
    pub dtype: Option<Arc<str>>,
    pub channel: Channel,
    pub is_finished: bool,
    /// On the host, a call that times out or loses its peer ends like one that succeeds.
    pub may_have_failed: bool,
    /// The call's backend shows no ends, so the call is unfinished only if some member has not made it.
    pub backend_hides_ends: bool,
    /// In a dump, how many messages the rank had passed in the group before this call.
    pub earlier_messages: i64,
    /// In a dump, what the rank's entry in `last_sequences` became with this call, unless that is `sequence`.
    pub op_id: Option<i64>,
    /// A receive that returned at once, so its rank may not be waiting for it.
    pub is_only_posted: bool,
    /// The line of the job's own code that made the call.
    pub place: Option<String>,
}

/// The position of a call among those of its rank, in the order of their launches.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct CallIndex(pub usize);

/// What sequence numbers count in: a group's collectives, or its messages on one route.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Channel {
    pub group: Arc<str>,
    /// `None` for collectives.
    pub route: Option<Route>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Route {
    /// `send` or `recv`.
    pub op: NameId,
    /// `None` for a receive from anyone.
    pub peer: Option<i32>,
    pub tag: Option<i64>,
}

impl Call {
    /// Whether no member can finish the call before all have begun it.
    pub(crate) fn needs_all_members(&self) -> bool {
        matches!(self.row.op, words::ALL_REDUCE | words::ALL_GATHER | words::REDUCE_SCATTER | words::BARRIER)
    }

    /// Whether it is a send or a receive.
    pub(crate) fn is_message(&self) -> bool {
        self.channel.route.is_some()
    }

    pub(crate) fn group(&self) -> &str {
        &self.channel.group
    }

    pub(crate) fn launch(&self) -> Option<RankTime> {
        self.row.launch_ns.or(self.row.start_ns)
    }

    pub(crate) fn end(&self) -> Option<RankTime> {
        Some(self.row.start_ns? + self.row.duration_ns?)
    }

    /// Such as `all_reduce 12 of group 0` or `recv from rank 3`.
    pub(crate) fn describe(&self) -> String {
        let op = &self.op;
        let number = self.row.sequence.map_or(String::new(), |sequence| format!(" {sequence}"));
        match (self.row.op, self.row.peer) {
            (words::SEND, Some(peer)) => format!("send to rank {peer}"),
            (words::RECV, Some(peer)) => format!("recv from rank {peer}"),
            _ if self.group().is_empty() => format!("{op}{number}"),
            _ => format!("{op}{number} of group {}", self.group()),
        }
    }

    /// Such as ` (train at job.py:12)`, to follow a description. Empty if the place is unknown.
    pub(crate) fn place_in_brackets(&self) -> String {
        self.place.as_ref().map_or(String::new(), |place| format!(" ({place})"))
    }
}
