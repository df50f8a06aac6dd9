//! Whether another member has made the call that one rank is in.

use marey_format::internal::words;

use crate::hang::records::{Call, CallIndex, Channel, Life, Record, Route};

/// One rank's call.
#[derive(Clone, Copy)]
pub(crate) struct Caller<'a> {
    pub rank: i32,
    pub index: CallIndex,
    pub call: &'a Call,
}

pub(super) enum Standing {
    /// The member's record holds its part of the call, finished or not.
    Called(CallIndex),
    Finished,
    Absent,
    AbsentOrFinished,
}

/// Where `member` stands in the call of `caller`, whose record is `record`.
pub(super) fn standing(member: &Record, record: &Record, caller: Caller) -> Standing {
    match caller.call.row.sequence {
        Some(sequence) if !caller.call.is_message() => in_collective(member, caller.call, sequence),
        _ => in_message(member, record, caller),
    }
}

fn in_collective(member: &Record, call: &Call, sequence: i64) -> Standing {
    if let Some(standing) = by_sequence(member, &call.channel, sequence) {
        return standing;
    }
    // A dump with no entry of the group has only PyTorch's counter. Messages move that too, and each rank has its own.
    let counter = member.process.last_sequences.get(call.group());
    let least_once_called = call.op_id.map_or(sequence, |op_id| op_id.saturating_sub(call.earlier_messages));
    if counter < Some(&least_once_called) {
        Standing::Absent
    } else if call.earlier_messages > 0 {
        Standing::AbsentOrFinished
    } else {
        Standing::Finished
    }
}

fn in_message(peer: &Record, record: &Record, caller: Caller) -> Standing {
    let call = caller.call;
    let answer = answering_channel(call, Some(caller.rank));
    let answer_to_anyone = answering_channel(call, None);
    let answers_anyone = peer.calls().iter().any(|call| call.channel == answer_to_anyone);
    if !answers_anyone
        && let Some(sequence) = call.row.sequence
        && let Some(standing) = by_sequence(peer, &answer, sequence)
    {
        return standing;
    }
    if call.is_finished {
        return if answers_anyone || peer.life == Life::Dumped { Standing::Finished } else { Standing::Absent };
    }
    // With no sequence numbers, the unfinished messages of both sides pair up in order.
    let earlier = &record.calls()[..caller.index.0];
    let earlier_open = earlier.iter().filter(|other| !other.is_finished && other.channel == call.channel).count();
    let mut open_answers = peer
        .indexed_calls()
        .filter(|(_, other)| !other.is_finished && (other.channel == answer || other.channel == answer_to_anyone));
    match open_answers.nth(earlier_open) {
        Some((index, _)) => Standing::Called(index),
        None => Standing::Absent,
    }
}

/// `None` if the member numbered no call on this channel.
fn by_sequence(member: &Record, channel: &Channel, sequence: i64) -> Option<Standing> {
    if let Some(index) = member.find_call(channel, sequence) {
        return Some(Standing::Called(index));
    }
    let last = *member.last_launched.get(channel)?;
    Some(if last >= sequence { Standing::Finished } else { Standing::Absent })
}

/// The channel of the receive for a send, or of the send for a receive.
fn answering_channel(call: &Call, peer: Option<i32>) -> Channel {
    let op = if call.row.op == words::SEND { words::RECV } else { words::SEND };
    Channel { group: call.channel.group.clone(), route: Some(Route { op, peer, tag: call.row.tag }) }
}
