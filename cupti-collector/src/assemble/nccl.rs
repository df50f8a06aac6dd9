//! Joins an NCCL kernel to the PyTorch calls that it carries and to what NCCL's plugin said of them.

use marey_format::internal::{Collective, Kernel, RankTime, Table, words};

use super::Output;
use super::collectives::{InFlight, Launched, op_of_nccl};
use super::launches::{Launch, Launches};
use super::plans::{Operation, Plans};

const NO_PLUGIN: &str = "NCCL's profiler plugin did not report some collectives with their kernels (NCCL before 2.26, a \
    communicator made before recording began, another plugin in its place, a broadcast in NCCL 2.29 to 2.31, or, before \
    2.28, use of the network in or just after a CUDA graph); those lack algorithm and protocol";
const OTHER_THREAD: &str = "NCCL launched some kernels from a thread of its own, as a non-blocking communicator does, and \
    did not say for which calls; such a collective has two rows, its call's without times and its kernel's";

/// Where an NCCL kernel came from.
pub(super) struct Origin {
    /// The call that launched it, or captured it into a graph.
    pub call: Option<Launch>,
    /// When its graph was replayed, if the capture was seen.
    pub replay: Option<RankTime>,
}

/// Kernels must come in the order of their launches.
pub(super) fn join(
    kernel: &Kernel,
    origin: &Origin,
    plans: &mut Plans,
    launches: &Launches,
    in_flight: &mut InFlight,
    output: &mut Output,
) {
    // A replay has rows from its capture, so a kernel that could not be joined must not add its own.
    if origin.replay.is_some() && origin.call.is_none() {
        return;
    }
    let next_call = carried_by(origin, in_flight).1;
    let mut plan = origin.call.map_or_else(Vec::new, |call| {
        let is_still_ours =
            |time| next_call.is_none_or(|next| time < next) && !launches.has_launched_again(&call, time);
        plans.take(&call, origin.replay.is_some(), is_still_ours)
    });
    if plan.is_empty() {
        output.warnings.insert(NO_PLUGIN);
    }
    let mut carried = callers_of(&plan, origin, in_flight);
    if carried.is_empty() {
        carried = carried_by(origin, in_flight).0;
    }
    if !carried.is_empty() {
        return carried.into_iter().for_each(|call| complete(call, kernel, &plan));
    }
    if plan.iter().all(|operation| operation.caller.is_none()) && may_be_for_another_thread(origin, in_flight) {
        output.warnings.insert(OTHER_THREAD);
    }
    if plan.is_empty() {
        let op = op_of_nccl(&output.tables.names[kernel.name]);
        plan.push(Operation {
            row: Collective { op, source: Some(words::KERNEL), ..Collective::default() },
            caller: None,
        });
    }
    for Operation { row, caller } in plan {
        let row = Collective { group_name: row.communicator, ..on_kernel(row, kernel) };
        let (sequence, launch_id) = in_flight.number(&row, output);
        output.tables.collectives.push(Collective {
            step: kernel.step,
            start_ns: kernel.start_ns,
            duration_ns: kernel.duration_ns,
            sequence,
            launch_id: Some(launch_id),
            launch_ns: origin.replay.or(caller.map(|caller| caller.time)).or(origin.call.map(|call| call.time)),
            thread: caller.map(|caller| caller.thread).or(origin.call.map(|call| call.thread)),
            peer: None,
            ..row
        });
    }
}

fn on_kernel(row: Collective, kernel: &Kernel) -> Collective {
    Collective { correlation: kernel.correlation, device: kernel.device, stream: kernel.stream, ..row }
}

fn complete(call: &mut Launched, kernel: &Kernel, plan: &[Operation]) {
    call.cover(kernel.start_ns, kernel.start_ns.zip(kernel.duration_ns).map(|(start, duration)| start + duration));
    if call.row.stream.is_none() {
        call.row = on_kernel(call.row, kernel);
    }
    // A barrier runs as an all-reduce, and an all-to-all as sends and receives.
    let own = plan.iter().find(|operation| asked_for(call, operation));
    let reported = own.or_else(|| plan.iter().find(|operation| operation.row.op == call.row.op)).or(plan.first());
    if let Some(Collective { algorithm, protocol, communicator, source, .. }) = reported.map(|operation| operation.row)
    {
        call.row = Collective { algorithm, protocol, communicator, source, ..call.row };
    }
}

fn asked_for(call: &Launched, operation: &Operation) -> bool {
    operation.caller.is_some_and(|caller| caller.thread == call.thread && call.was_open_at(caller.time))
}

/// The PyTorch calls inside which NCCL was asked for these operations. Those of one plan come from one thread.
fn callers_of<'a>(plan: &[Operation], origin: &Origin, in_flight: &'a mut InFlight) -> Vec<&'a mut Launched> {
    let Some(first) = plan.iter().filter_map(|operation| operation.caller).min_by_key(|caller| caller.time) else {
        return Vec::new();
    };
    let calls = in_flight.on_device().rev().filter(|call| call.thread == first.thread && call.replay == origin.replay);
    let recent = calls.take_while(|call| call.returned.is_none_or(|returned| first.time <= returned));
    recent.filter(|call| plan.iter().any(|operation| asked_for(call, operation))).collect()
}

/// Whether, at the launch, another thread had a PyTorch call that was still waiting for its kernel.
fn may_be_for_another_thread(origin: &Origin, in_flight: &mut InFlight) -> bool {
    let Some(launch) = origin.call else { return false };
    in_flight.on_device().any(|call| {
        let is_waiting = call.was_open_at(launch.time) || (call.is_batched && call.called <= launch.time);
        is_waiting && call.thread != launch.thread && call.replay == origin.replay && call.row.stream.is_none()
    })
}

/// The PyTorch calls that a kernel carries, going by its launch alone, and when their thread made its next. A kernel
/// launched inside a call carries that call. One launched after it, as at the end of a batch of sends, carries the
/// run of calls before it.
fn carried_by<'a>(origin: &Origin, in_flight: &'a mut InFlight) -> (Vec<&'a mut Launched>, Option<RankTime>) {
    let Some(launch) = origin.call else { return (Vec::new(), None) };
    let (mut carried, mut next_call) = (Vec::new(), None);
    for call in in_flight.on_device().rev().filter(|call| call.thread == launch.thread && call.replay == origin.replay)
    {
        if call.called > launch.time {
            next_call = Some(call.called);
        } else if call.was_open_at(launch.time) {
            return (vec![call], next_call);
        } else if call.row.stream.is_none() && call.is_batched {
            carried.push(call);
        } else {
            break;
        }
    }
    (carried, next_call)
}
