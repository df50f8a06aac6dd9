//! One process's calls of collectives. Here, as in the trace format, a send or a receive is a collective too.

use std::ops::Range;
use std::sync::Arc;

use marey_format::internal::{Collective, Nanos, RankTime, Table, Tables, operation_named, words};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::device::{DeviceActivity, KernelKind};
use super::extent::extent;
use super::marks::Marks;
use crate::base::{KernelIndex, StepIndex};
use crate::edit::Break;

/// One process's part in one collective.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CollectiveCall {
    pub op: Arc<str>,
    pub pattern: Pattern,
    pub group: Option<Arc<str>>,
    pub sequence: Option<i64>,
    /// The global rank at the other end of a message.
    pub peer: Option<i32>,
    pub tag: Option<i64>,
    pub bytes: Option<i64>,
    /// The step that launched it.
    pub step: StepIndex,
    pub launch: RankTime,
    /// When it ran as recorded, waiting for peers included. Never empty.
    pub run: Range<RankTime>,
    /// When the training thread slept for it. The end of that is when it finished, whatever `run` says.
    pub wait: Option<Range<RankTime>>,
    /// A thread that does not train launched it.
    pub is_background: bool,
    pub launch_id: Option<i64>,
    /// The device of the kernel that carried it. `None` if it ran on the host.
    pub device: Option<i32>,
    pub kernel_name: Option<Arc<str>>,
    pub(crate) kernel: Option<KernelIndex>,
    /// The break from training in which it was launched.
    pub(crate) in_break: Option<Break>,
    /// Set if a kernel carried it and the trace does not name its group.
    pub(crate) clues: Option<Box<GroupClues>>,
}

/// Who must have arrived before a member of a collective can finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Pattern {
    /// All members.
    Barrier,
    /// Only some members, as in a broadcast.
    Rooted,
    Send,
    Receive,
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

impl Pattern {
    pub fn is_message(self) -> bool {
        matches!(self, Self::Send | Self::Receive)
    }

    /// Whether a member can finish only after all members have arrived.
    pub(crate) fn needs_all_members(self) -> bool {
        matches!(self, Self::Barrier | Self::Receive)
    }

    /// Of a collective's arrivals in order, the position of the last that a member with this pattern waited for. Unless
    /// it needs all members, that is taken to be the last to come before it left.
    pub(crate) fn last_needed<T>(self, arrivals: &[T], came_before_it_left: impl FnMut(&T) -> bool) -> usize {
        let needed =
            if self.needs_all_members() { arrivals.len() } else { arrivals.partition_point(came_before_it_left) };
        needed.saturating_sub(1)
    }
}

impl CollectiveCall {
    fn new(row: &Collective, tables: &Tables, step: StepIndex, launch: RankTime, run: Range<RankTime>) -> Self {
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
            is_background: false,
            launch_id: row.launch_id,
            device: None,
            kernel_name: None,
            kernel: None,
            in_break: None,
            clues: None,
        }
    }

    /// Its operation, or where that is not known its kernel's name, without the return type and the parameters.
    pub fn label(&self) -> &str {
        let Some(kernel) = self.telling_kernel_name() else { return &self.op };
        let name = kernel.trim_start_matches("void ").trim_start_matches("(anonymous namespace)::");
        name.split(['<', '(']).next().unwrap_or(name)
    }

    pub fn is_on_host(&self) -> bool {
        self.kernel.is_none()
    }

    pub(crate) fn end(&self) -> RankTime {
        self.wait.as_ref().map_or(self.run.end, |wait| wait.end)
    }

    /// Its size, if the operation is one in which all members have the same.
    pub(crate) fn shared_bytes(&self) -> Option<i64> {
        match &*self.op {
            "all_reduce" | "reduce_scatter" | "broadcast" | "reduce" => self.bytes,
            _ => None,
        }
    }

    /// Its kernel's name, if nothing else tells its operation from others.
    pub(crate) fn telling_kernel_name(&self) -> Option<&Arc<str>> {
        if &*self.op == "unknown" { self.kernel_name.as_ref() } else { None }
    }

    pub(crate) fn join_group(&mut self, name: &Arc<str>, place: Option<i32>) {
        self.group = Some(name.clone());
        if let Some(clues) = &mut self.clues {
            clues.place = place;
        }
    }

    /// Whether the trace names its group, or gives the places that tell an inferred group from its neighbours.
    pub(crate) fn has_sure_group(&self) -> bool {
        self.group.is_some() && self.clues.as_ref().is_none_or(|clues| clues.place.is_some())
    }
}

/// The finished calls that were launched in a step and ran on the host, in the order of their launches.
pub(super) fn calls_on_host(tables: &Tables, marks: &Marks, training_threads: &FxHashSet<i64>) -> Vec<CollectiveCall> {
    let trains = |thread: i64| Some(thread) == marks.main_thread || training_threads.contains(&thread);
    let mut calls = Vec::new();
    for row in tables.collectives.rows() {
        if row.device.is_some() || has_nothing_to_exchange(&row) {
            continue;
        }
        let Some(run) = row.start_ns.and_then(|start| extent(start, row.duration_ns)) else { continue };
        let launch = row.launch_ns.map_or(run.start, |launch| launch.min(run.start));
        let Some(step) = marks.step_at(launch) else { continue };
        let run = run.start..run.end.max(run.start + Nanos(1));
        let is_background = row.thread.is_some_and(|thread| !trains(thread));
        calls.push(CollectiveCall { is_background, ..CollectiveCall::new(&row, tables, step, launch, run) });
    }
    calls.sort_by_key(|call| (call.launch, call.sequence));
    calls
}

/// Such a call returns without waiting for the other members.
fn has_nothing_to_exchange(row: &Collective) -> bool {
    let needs_data = matches!(
        row.op,
        words::ALL_REDUCE | words::ALL_GATHER | words::REDUCE_SCATTER | words::BROADCAST | words::REDUCE
    );
    needs_data && row.bytes == Some(0)
}

/// The calls that the kernels of a step carried. A communication kernel with no row gets the call that its name
/// suggests.
pub(super) fn calls_on_device(tables: &Tables, device: &DeviceActivity) -> Vec<CollectiveCall> {
    let mut rows_by_kernel = FxHashMap::<_, Vec<Collective>>::default();
    for row in tables.collectives.rows().filter(|row| row.device.is_some()) {
        rows_by_kernel.entry((row.stream, row.start_ns)).or_default().push(row);
    }
    let mut calls = Vec::new();
    for (index, kernel) in device.kernels.iter_enumerated() {
        let (KernelKind::Communication, Some(step)) = (kernel.kind, kernel.step) else { continue };
        let stream = &device.streams[kernel.stream];
        let rows = match rows_by_kernel.remove(&(stream.id, Some(kernel.recorded_start))) {
            Some(rows) => rows,
            None => vec![Collective { op: operation_named(&tables.names[kernel.name]), ..Collective::default() }],
        };
        for row in rows {
            let mut call = CollectiveCall::new(&row, tables, step, kernel.asked_at(), kernel.time.clone());
            call.is_background = kernel.is_background;
            call.device = Some(stream.device);
            call.kernel_name = Some(tables.names.share(kernel.name));
            call.kernel = Some(index);
            if row.group_name.is_none() {
                call.clues = Some(Box::new(GroupClues {
                    stream: stream.id,
                    handle: row.communicator.map(|handle| tables.names.share(handle)),
                    place: row.group_rank,
                    peer_place: row.peer_group_rank,
                }));
            }
            calls.push(call);
        }
    }
    calls
}
