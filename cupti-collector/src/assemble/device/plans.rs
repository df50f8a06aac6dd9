//! What NCCL's plugin said of each kernel. A plan is the operations that one kernel carries.
//!
//! NCCL usually reports a plan straight after its launch, on the same thread. One that uses the network in or just
//! after a CUDA graph is reported from a callback thread instead, before or after its launch, and again at each
//! replay. Only version 5 of the plugin can place such a plan: by its group of calls, its communicator and its order.

use std::collections::{BTreeMap, VecDeque};

use marey_format::internal::{Collective, NameId, Nanos, RankTime, words};
use rustc_hash::FxHashMap;

use super::launches::Launch;
use crate::assemble::output::Output;
use crate::events::host::NcclOperation;

const REMEMBERED: usize = 16_384;
/// NCCL reports a plan within microseconds of its launch, unless the thread loses its CPU in between.
const PLAN_DELAY: Nanos = Nanos::from_millis(100);
const NOT_ENDED: RankTime = RankTime(i64::MIN);

#[derive(Default)]
pub(crate) struct Plans {
    threads: FxHashMap<i64, Thread>,
    /// The calls whose operations have yet to be reported, each with its group.
    calls: BTreeMap<u64, (Caller, u64)>,
    groups: BTreeMap<GroupKey, Group>,
    /// The plans of captured kernels, which every replay runs again, by the correlation id of the capturing call.
    captured: BTreeMap<i64, Vec<Operation>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Operation {
    pub row: Collective,
    pub caller: Option<Caller>,
}

/// Where and when NCCL was asked for an operation.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub thread: i64,
    pub time: RankTime,
}

/// A group of calls, and one of the communicators that they use.
type GroupKey = (u64, u64);

#[derive(Default)]
struct Group {
    /// How many of its kernels were launched with no report after them.
    unreported: usize,
    /// The plans of those kernels, in the same order. Each is emptied when its kernel takes it.
    deferred: Vec<Vec<Operation>>,
}

#[derive(Default)]
struct Thread {
    /// In the order of their times.
    plans: VecDeque<Plan>,
    /// When its latest launch or report began.
    active: RankTime,
    report: Report,
    /// The sequence number of the operation that the thread lists next.
    sequence: Option<i64>,
}

/// Where the operations that a thread lists go.
#[derive(Clone, Copy, Default)]
enum Report {
    #[default]
    Nowhere,
    /// The first operation will tell.
    Undecided,
    LatestPlan,
    Deferred(GroupKey),
}

struct Plan {
    /// When its launch began, or else its report.
    time: RankTime,
    launch: Option<KernelLaunch>,
    /// No `Option`: optimised code compared its value before its tag, which valgrind takes for an uninitialised read.
    launch_end: RankTime,
    operations: Vec<Operation>,
}

#[derive(Clone, Copy)]
struct KernelLaunch {
    group: GroupKey,
    /// Its place among the group's deferred plans, should it be one.
    place: usize,
}

impl Plans {
    pub(crate) fn called(&mut self, thread: i64, time: RankTime, call: u64, group: u64) {
        self.calls.insert(call, (Caller { thread, time }, group));
        forget_oldest(&mut self.calls);
    }

    pub(crate) fn launching(&mut self, thread: i64, time: RankTime, group: u64, communicator: u64) {
        let unreported = &mut self.groups.entry((group, communicator)).or_default().unreported;
        let launch = Some(KernelLaunch { group: (group, communicator), place: *unreported });
        *unreported += 1;
        forget_oldest(&mut self.groups);
        self.activate(thread, time).push(Plan::new(time, launch));
    }

    pub(crate) fn launched(&mut self, thread: i64, time: RankTime) {
        let latest = self.threads.get_mut(&thread).and_then(|thread| thread.plans.back_mut());
        if let Some(plan) = latest.filter(|plan| plan.launch.is_some() && plan.launch_end == NOT_ENDED) {
            plan.launch_end = time;
        }
    }

    pub(crate) fn begin(&mut self, thread: i64, time: RankTime) {
        self.activate(thread, time).report = Report::Undecided;
    }

    fn activate(&mut self, thread: i64, time: RankTime) -> &mut Thread {
        // A non-blocking communicator launches each group from a new thread.
        if self.threads.len() > 2 * REMEMBERED {
            let mut times: Vec<_> = self.threads.values().map(|thread| thread.active).collect();
            let oldest_kept = *times.select_nth_unstable(REMEMBERED).1;
            self.threads.retain(|_, thread| thread.active >= oldest_kept);
        }
        let thread = self.threads.entry(thread).or_default();
        thread.active = time;
        thread
    }

    /// Whether NCCL has told the plugin anything during this recording.
    pub(crate) fn has_heard_from_nccl(&self) -> bool {
        !self.threads.is_empty() || !self.calls.is_empty()
    }

    pub(crate) fn number_next(&mut self, thread: i64, sequence: Option<i64>) {
        if let Some(thread) = self.threads.get_mut(&thread) {
            thread.sequence = sequence;
        }
    }

    pub(crate) fn add(&mut self, thread_id: i64, operation: &NcclOperation, output: &mut Output) {
        let Some(thread) = self.threads.get_mut(&thread_id) else { return };
        let sequence = thread.sequence.take();
        // Each call is placed once, so the reports of a graph's later replays are not taken for further plans.
        let call = self.calls.remove(&operation.call);
        if let Report::Undecided = thread.report {
            let launched = thread.plans.back().and_then(|plan| plan.launch).map(|launch| launch.group);
            thread.report = match call.map(|(caller, group)| (caller, (group, operation.communicator))) {
                Some((_, key)) if launched == Some(key) => {
                    change_group(&mut self.groups, key, |group| group.unreported = group.unreported.saturating_sub(1));
                    Report::LatestPlan
                }
                Some((caller, key)) if caller.thread != thread_id => {
                    self.groups.entry(key).or_default().deferred.push(Vec::new());
                    forget_oldest(&mut self.groups);
                    Report::Deferred(key)
                }
                _ => {
                    thread.push(Plan::new(thread.active, None));
                    Report::LatestPlan
                }
            };
        }
        let operations = match thread.report {
            Report::LatestPlan => thread.plans.back_mut().map(|plan| &mut plan.operations),
            Report::Deferred(key) => self.groups.get_mut(&key).and_then(|group| group.deferred.last_mut()),
            Report::Nowhere | Report::Undecided => None,
        };
        if let Some(operations) = operations {
            let row = Collective { sequence, ..describe(operation, output) };
            operations.push(Operation { row, caller: call.map(|(caller, _)| caller) });
        }
    }

    /// The plan of the kernel that this call launched or captured, or nothing. `is_still_ours` says whether a report
    /// at some time after the call could not be of a later kernel.
    pub(crate) fn take(
        &mut self,
        call: &Launch,
        is_captured: bool,
        is_still_ours: impl Fn(RankTime) -> bool,
    ) -> Vec<Operation> {
        if let Some(known) = self.captured.get(&call.correlation) {
            return known.clone();
        }
        let Some(thread) = self.threads.get_mut(&call.thread) else { return Vec::new() };
        let mut operations = Vec::new();
        if let Some(Plan { launch: Some(launch), operations: reported, .. }) = thread.take_around(call.time) {
            operations = reported;
            if operations.is_empty() {
                change_group(&mut self.groups, launch.group, |group| {
                    operations = group.deferred.get_mut(launch.place).map(std::mem::take).unwrap_or_default();
                });
            }
        }
        if operations.is_empty() {
            let is_ours = |time: RankTime| time - call.time < PLAN_DELAY && is_still_ours(time);
            operations = thread.take_after(call.time, is_ours).map(|plan| plan.operations).unwrap_or_default();
        }
        if is_captured && !operations.is_empty() {
            self.captured.insert(call.correlation, operations.clone());
            forget_oldest(&mut self.captured);
        }
        operations
    }
}

impl Plan {
    fn new(time: RankTime, launch: Option<KernelLaunch>) -> Self {
        Self { time, launch, launch_end: NOT_ENDED, operations: Vec::new() }
    }
}

impl Thread {
    fn push(&mut self, plan: Plan) {
        if self.plans.len() == REMEMBERED {
            self.plans.pop_front();
        }
        self.plans.push_back(plan);
    }

    /// The plan whose launch was under way at this time.
    fn take_around(&mut self, time: RankTime) -> Option<Plan> {
        let index = self.plans.partition_point(|plan| plan.time <= time).checked_sub(1)?;
        if time > self.plans[index].launch_end {
            return None;
        }
        self.remove(index)
    }

    /// The next plan, if only its report was seen.
    fn take_after(&mut self, time: RankTime, is_ours: impl Fn(RankTime) -> bool) -> Option<Plan> {
        let index = self.plans.partition_point(|plan| plan.time < time);
        let plan = self.plans.get(index)?;
        if plan.launch.is_some() || !is_ours(plan.time) {
            return None;
        }
        self.remove(index)
    }

    fn remove(&mut self, index: usize) -> Option<Plan> {
        // The rest of its report must not go to the plan before it.
        if index + 1 == self.plans.len() && matches!(self.report, Report::LatestPlan) {
            self.report = Report::Nowhere;
        }
        self.plans.remove(index)
    }
}

/// Forgets the group if all its kernels then have their plans.
fn change_group(groups: &mut BTreeMap<GroupKey, Group>, key: GroupKey, change: impl FnOnce(&mut Group)) {
    let Some(group) = groups.get_mut(&key) else { return };
    change(group);
    if group.deferred.len() == group.unreported && group.deferred.iter().all(Vec::is_empty) {
        groups.remove(&key);
    }
}

fn forget_oldest<K: Ord, V>(map: &mut BTreeMap<K, V>) {
    if map.len() > REMEMBERED {
        map.pop_first();
    }
}

fn describe(operation: &NcclOperation, output: &mut Output) -> Collective {
    let [function, dtype] = [operation.function, operation.dtype].map(|label| output.label(label).name);
    let op = op_of_nccl(&output.tables.names[function]);
    let (dtype, width) = element_type(&output.tables.names[dtype]);
    // NCCL counts a reduce-scatter's output, and the format its input.
    let parts = if op == words::REDUCE_SCATTER { operation.ranks.into() } else { 1 };
    let bytes_per_count: i64 = width * parts;
    Collective {
        op,
        bytes: (bytes_per_count > 0).then(|| (operation.count as i64).saturating_mul(bytes_per_count)),
        dtype: dtype.map(|dtype| output.tables.names.intern(dtype)),
        algorithm: output.name(operation.algorithm),
        protocol: output.name(operation.protocol),
        communicator: Some(output.tables.names.intern(&format!("{:016x}", operation.communicator))),
        source: Some(words::NCCL),
        ..Collective::default()
    }
}

/// The format's name for an NCCL function, found anywhere in `text`.
pub(crate) fn op_of_nccl(text: &str) -> NameId {
    let functions = [
        ("AllReduce", words::ALL_REDUCE),
        // From 2.29, NCCL runs a group of broadcasts in a kernel of this name.
        ("AllGatherV", words::BROADCAST),
        ("AllGather", words::ALL_GATHER),
        ("ReduceScatter", words::REDUCE_SCATTER),
        ("Broadcast", words::BROADCAST),
        ("Reduce", words::REDUCE),
        ("SendRecv", words::UNKNOWN),
        ("Send", words::SEND),
        ("Recv", words::RECV),
    ];
    functions.into_iter().find(|(name, _)| text.contains(name)).map_or(words::UNKNOWN, |(_, op)| op)
}

/// PyTorch's name for one of NCCL's types, and its width or 0.
fn element_type(nccl: &str) -> (Option<&'static str>, i64) {
    let (name, width) = match nccl.strip_prefix("nccl").unwrap_or(nccl) {
        "Int8" => ("int8", 1),
        // NCCL has no name of its own for this one.
        "Uint8" | "Unknown" => ("uint8", 1),
        "Float8e4m3" => ("float8_e4m3fn", 1),
        "Float8e5m2" => ("float8_e5m2", 1),
        "Float16" => ("float16", 2),
        "Bfloat16" => ("bfloat16", 2),
        "Int32" => ("int32", 4),
        "Uint32" => ("uint32", 4),
        "Float32" => ("float32", 4),
        "Int64" => ("int64", 8),
        "Uint64" => ("uint64", 8),
        "Float64" => ("float64", 8),
        _ => return (None, 0),
    };
    (Some(name), width)
}
