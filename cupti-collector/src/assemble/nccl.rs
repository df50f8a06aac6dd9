//! Joins an NCCL kernel to the PyTorch calls that it carries and to what NCCL's plugin said of them.

use std::collections::{BTreeMap, VecDeque};

use marey_format::internal::{Collective, Kernel, Nanos, RankTime, Table, words};
use rustc_hash::FxHashMap;

use super::Output;
use super::collectives::{InFlight, Launched, op_of_nccl};
use super::launches::Launch;
use crate::record::NcclOperation;

const REMEMBERED_PLANS: usize = 16_384;
/// NCCL reports a plan within microseconds of its launch, unless the thread loses its CPU in between.
const PLAN_DELAY: Nanos = Nanos::from_millis(100);
const NO_PLUGIN: &str = "NCCL's profiler plugin did not report some collectives (NCCL before 2.26, a communicator made \
    before recording began, or another plugin in its place); those lack algorithm and protocol";

#[derive(Default)]
pub(super) struct Plans {
    /// Each thread's plans, in order.
    by_thread: FxHashMap<i64, VecDeque<(RankTime, Vec<Collective>)>>,
    /// Those of captured kernels, which every replay runs again, by the correlation id of the capturing call.
    captured: BTreeMap<i64, Vec<Collective>>,
}

/// Where an NCCL kernel came from.
pub(super) struct Origin {
    /// The call that launched it, or captured it into a graph.
    pub call: Option<Launch>,
    /// When its graph was replayed, if the capture was seen.
    pub replay: Option<RankTime>,
}

impl Plans {
    pub(super) fn begin(&mut self, thread: i64, time: RankTime) {
        let plans = self.by_thread.entry(thread).or_default();
        if plans.len() == REMEMBERED_PLANS {
            plans.pop_front();
        }
        plans.push_back((time, Vec::new()));
    }

    pub(super) fn add(&mut self, thread: i64, operation: &NcclOperation, output: &mut Output) {
        let Some((_, operations)) = self.by_thread.get_mut(&thread).and_then(VecDeque::back_mut) else { return };
        let [function, dtype] = [operation.function, operation.dtype].map(|label| output.label(label).name);
        let op = op_of_nccl(&output.tables.names[function]);
        let (dtype, width) = element_type(&output.tables.names[dtype]);
        // NCCL counts a reduce-scatter's output, and the format its input.
        let parts = if op == words::REDUCE_SCATTER { operation.ranks.into() } else { 1 };
        operations.push(Collective {
            op,
            bytes: Some((operation.count as i64).saturating_mul(width * parts)).filter(|_| width * parts > 0),
            // Within the communicator; it only keeps the messages of different peers apart.
            peer: matches!(op, words::SEND | words::RECV).then_some(operation.peer),
            dtype: dtype.map(|dtype| output.tables.names.intern(dtype)),
            algorithm: output.name(operation.algorithm),
            protocol: output.name(operation.protocol),
            communicator: Some(output.tables.names.intern(&format!("{:016x}", operation.communicator))),
            source: Some(words::NCCL),
            ..Collective::default()
        });
    }

    /// The plan reported just after this call, and before the next PyTorch call of its thread.
    fn take(&mut self, origin: &Origin, next_call: Option<RankTime>) -> Vec<Collective> {
        let Some(call) = origin.call else { return Vec::new() };
        if let Some(known) = self.captured.get(&call.correlation) {
            return known.clone();
        }
        let Some(plans) = self.by_thread.get_mut(&call.thread) else { return Vec::new() };
        let index = plans.partition_point(|plan| plan.0 < call.time);
        let is_ours = |time: RankTime| time - call.time < PLAN_DELAY && next_call.is_none_or(|next| time < next);
        let plan = plans.get(index).is_some_and(|plan| is_ours(plan.0)).then(|| plans.remove(index)).flatten();
        let operations = plan.map(|plan| plan.1).unwrap_or_default();
        if origin.replay.is_some() {
            self.captured.insert(call.correlation, operations.clone());
            if self.captured.len() > REMEMBERED_PLANS {
                self.captured.pop_first();
            }
        }
        operations
    }

    /// Kernels must come in the order of their launches.
    pub(super) fn join(&mut self, kernel: &Kernel, origin: &Origin, in_flight: &mut InFlight, output: &mut Output) {
        let (mut carried, next_call) = carried_by(origin, in_flight);
        let mut plan = self.take(origin, next_call);
        // A captured plan that uses the network is reported from a callback thread, where it cannot be placed.
        if plan.is_empty() && origin.replay.is_none() {
            output.warnings.insert(NO_PLUGIN);
        }
        let end = kernel.start_ns.zip(kernel.duration_ns).map(|(start, duration)| start + duration);
        let on_kernel =
            |row| Collective { correlation: kernel.correlation, device: kernel.device, stream: kernel.stream, ..row };
        for call in &mut carried {
            call.cover(kernel.start_ns, end);
            if call.row.stream.is_none() {
                call.row = on_kernel(call.row);
            }
            // A barrier runs as an all-reduce, and an all-to-all as sends and receives.
            let reported = plan.iter().find(|reported| reported.op == call.row.op).or(plan.first());
            if let Some(&Collective { algorithm, protocol, communicator, source, .. }) = reported {
                call.row = Collective { algorithm, protocol, communicator, source, ..call.row };
            }
        }
        // A replay has rows from its capture, so a kernel that could not be joined must not add its own.
        if !carried.is_empty() || (origin.replay.is_some() && origin.call.is_none()) {
            return;
        }
        if plan.is_empty() {
            let op = op_of_nccl(&output.tables.names[kernel.name]);
            plan.push(Collective { op, source: Some(words::KERNEL), ..Collective::default() });
        }
        for reported in plan {
            let row = Collective { group_name: reported.communicator, ..on_kernel(reported) };
            let (sequence, launch_id) = in_flight.number(&row, output);
            output.tables.collectives.push(Collective {
                step: kernel.step,
                start_ns: kernel.start_ns,
                duration_ns: kernel.duration_ns,
                sequence,
                launch_id: Some(launch_id),
                launch_ns: origin.replay.or(origin.call.map(|call| call.time)),
                thread: origin.call.map(|call| call.thread),
                peer: None,
                ..row
            });
        }
    }
}

/// The PyTorch calls that a kernel carries, and when their thread made its next. A kernel launched inside a call
/// carries that call. One launched after it, as at the end of a batch of sends, carries the run of calls before it.
fn carried_by<'a>(origin: &Origin, in_flight: &'a mut InFlight) -> (Vec<&'a mut Launched>, Option<RankTime>) {
    let Some(launch) = origin.call else { return (Vec::new(), None) };
    let (mut carried, mut next_call) = (Vec::new(), None);
    for call in in_flight.on_device().rev().filter(|call| call.thread == launch.thread && call.replay == origin.replay)
    {
        if call.called > launch.time {
            next_call = Some(call.called);
        } else if call.returned.is_none_or(|returned| launch.time <= returned) {
            return (vec![call], next_call);
        } else if call.row.stream.is_none() && call.is_batched {
            carried.push(call);
        } else {
            break;
        }
    }
    (carried, next_call)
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
