//! One recording's part in communications.

use std::ops::Range;
use std::sync::Arc;

use marey_format::internal::{Collective, Nanos, RankTime, Table, Tables, operation_named, words};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use crate::device::{DeviceWork, WorkKind};
use crate::marks::{Marks, extent};
use crate::nesting::Break;

/// Who must have arrived before a member can finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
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
    pub launch_id: Option<i64>,
    /// For one that a kernel carried: its device, its name, and its index among the recording's works.
    pub device: Option<i32>,
    pub kernel: Option<Arc<str>>,
    pub(crate) work: Option<usize>,
    /// The break from training in which it was launched.
    pub(crate) in_break: Option<Break>,
    /// Set if a kernel carried it and the trace does not name its group.
    pub(crate) clues: Option<Box<GroupClues>>,
}

/// What hints at the group of a call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct GroupClues {
    pub stream: Option<i64>,
    /// What this process calls the group.
    pub handle: Option<Arc<str>>,
    /// This rank's place in the group.
    pub place: Option<i32>,
    pub peer_place: Option<i32>,
}

impl Call {
    fn new(row: &Collective, tables: &Tables, step: usize, launch: RankTime, run: Range<RankTime>) -> Self {
        Self {
            op: tables.names.share(row.op),
            pattern: match row.op {
                words::ALL_REDUCE | words::ALL_GATHER | words::REDUCE_SCATTER | words::BARRIER => Pattern::Barrier,
                words::SEND => Pattern::Send,
                words::RECV => Pattern::Receive,
                _ => Pattern::Rooted,
            },
            group: row.group_name.map(|name| tables.names.share(name)),
            sequence: row.sequence,
            peer: row.peer,
            tag: row.tag,
            bytes: row.bytes,
            step,
            launch,
            run,
            wait: None,
            background: false,
            launch_id: row.launch_id,
            device: None,
            kernel: None,
            work: None,
            in_break: None,
            clues: None,
        }
    }

    /// Its size, if all members must have the same.
    pub(crate) fn shared_bytes(&self) -> Option<i64> {
        self.bytes.filter(|_| matches!(&*self.op, "all_reduce" | "reduce_scatter" | "broadcast" | "reduce"))
    }

    /// Only its kernel's name tells one unknown operation from another.
    pub(crate) fn telling_kernel(&self) -> Option<&Arc<str>> {
        self.kernel.as_ref().filter(|_| &*self.op == "unknown")
    }

    /// Its operation, or where that is not known its kernel's name, without the return type and the parameters.
    pub fn label(&self) -> &str {
        let Some(kernel) = self.telling_kernel() else { return &self.op };
        let name = kernel.trim_start_matches("void ").trim_start_matches("(anonymous namespace)::");
        name.split(['<', '(']).next().unwrap_or(name)
    }

    pub(crate) fn join_group(&mut self, name: &Arc<str>, place: Option<i32>) {
        self.group = Some(name.clone());
        if let Some(clues) = &mut self.clues {
            clues.place = place;
        }
    }

    /// Whether the trace names its group, or gives the places that tell an inferred one from its neighbours.
    pub(crate) fn has_sure_group(&self) -> bool {
        self.group.is_some() && self.clues.as_ref().is_none_or(|clues| clues.place.is_some())
    }

    pub(crate) fn end(&self) -> RankTime {
        self.wait.as_ref().map_or(self.run.end, |wait| wait.end)
    }
}

/// With nothing to exchange, these return without meeting the other members.
fn is_empty_collective(row: &Collective) -> bool {
    let needs_data = matches!(
        row.op,
        words::ALL_REDUCE | words::ALL_GATHER | words::REDUCE_SCATTER | words::BROADCAST | words::REDUCE
    );
    needs_data && row.bytes == Some(0)
}

/// The finished calls that were launched in a step and ran on the host, in the order of their launches.
pub(crate) fn on_host(tables: &Tables, marks: &Marks, feeding: &FxHashSet<i64>) -> Vec<Call> {
    let on_host = tables.collectives.rows().filter(|row| row.device.is_none() && !is_empty_collective(row));
    let mut calls: Vec<_> = on_host
        .filter_map(|row| {
            let run = extent(row.start_ns?, row.duration_ns)?;
            let launch = row.launch_ns.map_or(run.start, |launch| launch.min(run.start));
            let background = row.thread.is_some_and(|it| Some(it) != marks.thread && !feeding.contains(&it));
            let run = run.start..run.end.max(run.start + Nanos(1));
            Some(Call { background, ..Call::new(&row, tables, marks.step_at(launch)?, launch, run) })
        })
        .collect();
    calls.sort_by_key(|call| (call.launch, call.sequence));
    calls
}

/// Those that kernels of a step carried. A communication kernel with no row gets a call that its name suggests.
pub(crate) fn on_device(tables: &Tables, device: &DeviceWork) -> Vec<Call> {
    let mut rows = FxHashMap::<_, Vec<Collective>>::default();
    for row in tables.collectives.rows().filter(|row| row.device.is_some()) {
        rows.entry((row.stream, row.start_ns)).or_default().push(row);
    }
    let mut calls = Vec::new();
    for (index, work) in device.works.iter().enumerate().filter(|(_, work)| work.kind == WorkKind::Communication) {
        let (Some(step), stream) = (work.step, &device.streams[work.stream]) else { continue };
        let carried = rows.remove(&(stream.id, Some(work.recorded_start))).unwrap_or_else(|| {
            vec![Collective { op: operation_named(&tables.names[work.name]), ..Collective::default() }]
        });
        calls.extend(carried.iter().map(|row| Call {
            background: work.is_background,
            device: Some(stream.device),
            kernel: Some(tables.names.share(work.name)),
            work: Some(index),
            clues: row.group_name.is_none().then(|| {
                Box::new(GroupClues {
                    stream: stream.id,
                    handle: row.communicator.map(|handle| tables.names.share(handle)),
                    place: row.group_rank,
                    peer_place: row.peer_group_rank,
                })
            }),
            ..Call::new(row, tables, step, work.asked_at(), work.time.clone())
        }));
    }
    calls
}
