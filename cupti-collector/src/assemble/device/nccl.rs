//! Joins an NCCL kernel to the PyTorch calls that it carries and to what NCCL's plugin said of them.

use marey_format::internal::{Collective, Kernel, RankTime, Table, words};

use super::launches::{Launch, Launches};
use super::plans::{Operation, Plans, op_of_nccl};
use crate::assemble::collectives::{InFlight, Launched};
use crate::assemble::output::Output;

const NO_PLUGIN: &str = "NCCL's profiler plugin did not report, so collectives lack algorithm and protocol. NCCL is \
    older than 2.26, or another plugin has marey's place, or a communicator was made before recording began: NCCL looks \
    for a plugin only once, so that costs all later communicators too. Begin recording before `init_process_group`";
const UNREPORTED: &str = "NCCL's profiler plugin did not report some collectives, which lack algorithm and protocol. \
    NCCL leaves out its kernels for symmetric memory up to 2.30, broadcasts in 2.29 to 2.31, and, before 2.28, use of \
    the network in or just after a CUDA graph";
const OTHER_THREAD: &str = "NCCL launched some kernels from a thread of its own, as a non-blocking communicator does, and \
    did not say for which calls; such a collective has two rows, its call's without times and its kernel's";

/// Where an NCCL kernel came from.
pub(crate) struct Origin {
    /// The call that launched it, or captured it into a graph.
    pub call: Option<Launch>,
    /// When its graph was replayed, if the capture was seen.
    pub replay: Option<RankTime>,
}

/// Kernels must come in the order of their launches.
pub(crate) fn join(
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
    let next_call = carried_by(origin, in_flight).next_call;
    let plan = origin.call.map_or_else(Vec::new, |call| {
        let is_still_ours =
            |time| next_call.is_none_or(|next| time < next) && !launches.has_launched_again(&call, time);
        plans.take(&call, origin.replay.is_some(), is_still_ours)
    });
    if plan.is_empty() {
        output.warnings.insert(if plans.has_heard_from_nccl() { UNREPORTED } else { NO_PLUGIN });
    }
    let mut carried = callers_of(&plan, origin, in_flight);
    if carried.is_empty() {
        carried = carried_by(origin, in_flight).calls;
    }
    let has_no_caller = plan.iter().all(|operation| operation.caller.is_none());
    if carried.is_empty() && has_no_caller {
        carried = callers_on_another_thread(&plan, origin, in_flight);
    }
    if !carried.is_empty() {
        for call in carried {
            complete(call, kernel, &plan);
        }
        return;
    }
    if has_no_caller && !waiting_on_other_threads(origin, in_flight).is_empty() {
        output.warnings.insert(OTHER_THREAD);
    }
    write_without_call(kernel, origin, plan, in_flight, output);
}

/// Writes the collectives of a kernel that carries no call of PyTorch's: NCCL's plan or, failing that, what the
/// kernel's name says.
fn write_without_call(
    kernel: &Kernel,
    origin: &Origin,
    mut plan: Vec<Operation>,
    in_flight: &mut InFlight,
    output: &mut Output,
) {
    if plan.is_empty() {
        let op = op_of_nccl(&output.tables.names[kernel.name]);
        plan.push(Operation {
            row: Collective { op, source: Some(words::KERNEL), ..Collective::default() },
            caller: None,
        });
    }
    for Operation { row, caller } in plan {
        let row = Collective { group_name: row.communicator, ..row };
        // Replays have no numbers from NCCL. A count of their kernels would be off for good after one loss, so they
        // get none, and are matched by their order within a step.
        let sequence = if origin.replay.is_some() { None } else { row.sequence };
        output.tables.collectives.push(Collective {
            step: kernel.step,
            start_ns: kernel.start_ns,
            duration_ns: kernel.duration_ns,
            correlation: kernel.correlation,
            device: kernel.device,
            stream: kernel.stream,
            sequence,
            launch_id: Some(in_flight.next_launch_id()),
            launch_ns: origin.replay.or(caller.map(|caller| caller.time)).or(origin.call.map(|call| call.time)),
            thread: caller.map(|caller| caller.thread).or(origin.call.map(|call| call.thread)),
            ..row
        });
    }
}

fn complete(call: &mut Launched, kernel: &Kernel, plan: &[Operation]) {
    call.run_in(kernel);
    // A barrier runs as an all-reduce, and an all-to-all as sends and receives.
    let asked = plan.iter().find(|operation| asked_for(call, operation));
    let reported = asked.or_else(|| plan.iter().find(|operation| operation.row.op == call.row.op)).or(plan.first());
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

/// The PyTorch calls of other threads that were still waiting for their kernels at the launch.
fn waiting_on_other_threads<'a>(origin: &Origin, in_flight: &'a mut InFlight) -> Vec<&'a mut Launched> {
    let Some(launch) = origin.call else { return Vec::new() };
    let is_waiting = |call: &&mut Launched| {
        let is_pending = call.was_open_at(launch.time) || (call.is_batched && call.called <= launch.time);
        is_pending && call.thread != launch.thread && call.replay == origin.replay && call.row.stream.is_none()
    };
    in_flight.on_device().filter(is_waiting).collect()
}

/// A non-blocking communicator launches from a thread of its own while PyTorch waits, and before 2.28 NCCL does not
/// say for which calls. They are known if only one thread was waiting, and for what the plan holds.
fn callers_on_another_thread<'a>(
    plan: &[Operation],
    origin: &Origin,
    in_flight: &'a mut InFlight,
) -> Vec<&'a mut Launched> {
    let is_in_plan = |call: &Launched| {
        plan.iter().any(|operation| match call.row.op {
            words::BARRIER => operation.row.op == words::ALL_REDUCE,
            words::ALL_TO_ALL | words::GATHER | words::SCATTER => matches!(operation.row.op, words::SEND | words::RECV),
            op => operation.row.op == op && operation.row.bytes.is_none_or(|bytes| Some(bytes) == call.row.bytes),
        })
    };
    let waiting = waiting_on_other_threads(origin, in_flight);
    let are_its_callers = waiting.iter().all(|call| call.thread == waiting[0].thread && is_in_plan(call));
    if are_its_callers { waiting } else { Vec::new() }
}

#[derive(Default)]
struct Carried<'a> {
    calls: Vec<&'a mut Launched>,
    /// When their thread made its next call.
    next_call: Option<RankTime>,
}

/// The PyTorch calls that a kernel carries, going by its launch alone. A kernel launched inside a call carries that
/// call. One launched after it, as at the end of a batch of sends, carries the run of calls before it.
fn carried_by<'a>(origin: &Origin, in_flight: &'a mut InFlight) -> Carried<'a> {
    let mut carried = Carried::default();
    let Some(launch) = origin.call else { return carried };
    for call in in_flight.on_device().rev().filter(|call| call.thread == launch.thread && call.replay == origin.replay)
    {
        if call.called > launch.time {
            carried.next_call = Some(call.called);
        } else if call.was_open_at(launch.time) {
            carried.calls = vec![call];
            break;
        } else if call.row.stream.is_none() && call.is_batched {
            carried.calls.push(call);
        } else {
            break;
        }
    }
    carried
}
