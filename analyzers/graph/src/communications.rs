//! The job's communications as they happened, on the aligned clock.

use marey_format::internal::Nanos;

use crate::calls::{Call, Pattern};
use crate::clocks::JobTime;
use crate::job::Job;
use crate::median;

pub struct Communication<'a> {
    /// In the order of their arrival. There is only one if it could not be matched.
    pub members: Vec<Attendance<'a>>,
    /// The median over the members that receive.
    pub transfer: Nanos,
    pub is_steady: bool,
    /// All its members were found, so its waiting can be told from its transfer.
    pub is_matched: bool,
}

pub struct Attendance<'a> {
    /// Index into [`Job::parts`].
    pub part: usize,
    pub rank: i32,
    pub step: i64,
    pub call: &'a Call,
    /// Among its part's calls.
    pub index: usize,
    pub launch: JobTime,
    pub start: JobTime,
    /// When the last of those whom it needed arrived.
    pub transfer_start: JobTime,
    pub end: JobTime,
    /// From its start to that of the transfer, less any time in which the last to arrive was not yet recording.
    pub wait: Nanos,
}

impl Job<'_> {
    pub fn communications(&self) -> impl ExactSizeIterator<Item = Communication<'_>> {
        self.meetings.iter().enumerate().map(|(index, meeting)| {
            let is_matched = self.is_matched(index);
            let starts = meeting.iter().map(|member| self.clocks.align(member.part, member.of(&self.parts).run.start));
            let starts: Vec<_> = starts.collect();
            let attend = |(member, &start): (&crate::matching::Member, &JobTime)| {
                let (part, call) = (&self.parts[member.part], member.of(&self.parts));
                let end = self.clocks.align(member.part, call.end());
                let needed = match call.pattern {
                    Pattern::Barrier | Pattern::Receive => starts.len(),
                    Pattern::Rooted | Pattern::Send => starts.partition_point(|&other| other <= end).max(1),
                };
                // A message on the host ends when it is waited for, however long ago it came.
                let asked = call.wait.as_ref().filter(|_| call.pattern.is_message());
                let ready = asked.map_or(start, |wait| self.clocks.align(member.part, wait.start));
                let transfer_start = starts[needed - 1].max(ready).min(end);
                let late = meeting[needed - 1];
                let seen_since = self.recording_start(late.part, late.of(&self.parts).step);
                let wait = transfer_start - start.max(seen_since.unwrap_or(start)).min(transfer_start);
                let step = part.profile[call.step].number;
                let (index, launch) = (member.call, self.align(member.part, call.launch));
                Attendance {
                    part: member.part,
                    rank: part.rank,
                    step,
                    call,
                    index,
                    launch,
                    start,
                    transfer_start,
                    end,
                    wait,
                }
            };
            let members: Vec<_> = meeting.iter().zip(&starts).map(attend).collect();
            let receiving = members.iter().filter(|it| it.call.pattern != Pattern::Send || members.len() == 1);
            let transfer = median(receiving.map(|it| it.end - it.transfer_start)).unwrap_or_default();
            Communication {
                is_steady: self.is_steady(members[0].part, members[0].call.step),
                is_matched,
                transfer,
                members,
            }
        })
    }
}
