//! One recording's part in communications that ran on the host.

use std::ops::Range;
use std::sync::Arc;

use marey_format::internal::{Nanos, RankTime, Table, Tables, words};
use serde::{Deserialize, Serialize};

use crate::marks::{Marks, extent};

/// Who must have arrived before a member can finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pattern {
    /// Everyone.
    Barrier,
    /// Only some, as in a broadcast.
    Rooted,
    Send,
    Receive,
}

impl Pattern {
    pub fn is_message(self) -> bool {
        matches!(self, Self::Send | Self::Receive)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub op: Arc<str>,
    pub pattern: Pattern,
    pub group: Option<Arc<str>>,
    pub sequence: Option<i64>,
    pub peer: Option<i32>,
    pub tag: Option<i64>,
    pub bytes: Option<i64>,
    /// Index of the step that launched it, among its recording's.
    pub step: usize,
    pub launch: RankTime,
    /// As recorded, waiting for peers included. Never empty.
    pub run: Range<RankTime>,
    /// When the training thread slept for it. The end of that is when it finished, whatever `run` says.
    pub wait: Option<Range<RankTime>>,
    /// Another thread than the training thread launched it.
    pub background: bool,
}

impl Call {
    pub(crate) fn end(&self) -> RankTime {
        self.wait.as_ref().map_or(self.run.end, |wait| wait.end)
    }
}

/// The finished calls that were launched in a step, in the order of their launches.
pub(crate) fn calls(tables: &Tables, marks: &Marks) -> Vec<Call> {
    let on_host = tables.collectives.rows().filter(|row| row.device.is_none());
    let mut calls: Vec<_> = on_host
        .filter_map(|row| {
            let run = extent(row.start_ns?, row.duration_ns)?;
            let launch = row.launch_ns.map_or(run.start, |launch| launch.min(run.start));
            let pattern = match row.op {
                words::ALL_REDUCE | words::ALL_GATHER | words::REDUCE_SCATTER | words::BARRIER => Pattern::Barrier,
                words::SEND => Pattern::Send,
                words::RECV => Pattern::Receive,
                _ => Pattern::Rooted,
            };
            Some(Call {
                op: tables.names.share(row.op),
                pattern,
                group: row.group_name.map(|name| tables.names.share(name)),
                sequence: row.sequence,
                peer: row.peer,
                tag: row.tag,
                bytes: row.bytes,
                step: marks.step_at(launch)?,
                launch,
                run: run.start..run.end.max(run.start + Nanos(1)),
                wait: None,
                background: row.thread.is_some_and(|thread| Some(thread) != marks.thread),
            })
        })
        .collect();
    calls.sort_by_key(|call| (call.launch, call.sequence));
    calls
}
