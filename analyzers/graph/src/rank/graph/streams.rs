//! The edges of a process's kernels.

use std::collections::BTreeSet;

use marey_format::internal::Nanos;
use typed_index_collections::{TiVec, ti_vec};

use super::rank_graph::{CallNodes, Lane, NodeIndex, RankGraph};
use crate::base::KernelIndex;
use crate::rank::device::{DeviceActivity, StreamIndex};
use crate::rank::reading::Calls;

/// An idle device starts a kernel within this of its launch.
const LONGEST_WAKE_UP: Nanos = Nanos::from_millis(1);

#[derive(Clone, Copy, Default)]
pub(super) struct KernelNodes {
    pub launch: Option<NodeIndex>,
    pub start: NodeIndex,
    pub end: NodeIndex,
}

/// Something that must have happened before a kernel can start.
struct Condition {
    node: NodeIndex,
    lane: Lane,
    usual_delay: Nanos,
}

/// A kernel starts after its launch, the kernel before it on its stream, and whatever it waits for on other streams.
pub(super) fn add_stream_edges(
    graph: &mut RankGraph,
    device: &DeviceActivity,
    calls: &Calls,
    nodes: &TiVec<KernelIndex, KernelNodes>,
) {
    let mut carries_call: TiVec<KernelIndex, _> = ti_vec![false; nodes.len()];
    for (index, call) in calls.iter_enumerated() {
        let Some(kernel) = call.kernel else { continue };
        let KernelNodes { start, end, .. } = nodes[kernel];
        graph.calls[index] = CallNodes { start, ready: start, end };
        carries_call[kernel] = true;
    }

    let openings = graph.openings();
    let usual = device.usual_delays;
    let mut stream_waits = device.stream_waits.iter().peekable();
    let mut last_on_stream: TiVec<StreamIndex, _> = ti_vec![None; device.streams.len()];
    let mut windows = TiVec::<KernelIndex, usize>::with_capacity(nodes.len());
    let mut started_devices = BTreeSet::new();
    let mut conditions = Vec::new();
    for (index, kernel) in device.kernels.iter_enumerated() {
        let KernelNodes { launch, start, end } = nodes[index];
        let opened_windows = openings.partition_point(|&opening| opening < launch.unwrap_or(start));
        let opening = openings[..opened_windows].last().copied();
        // Kernels from before the first window count as its own.
        windows.push(opened_windows.saturating_sub(1));

        if let Some(node) = launch {
            conditions.push(Condition { node, lane: Lane::Launch(index), usual_delay: usual.after_launch });
        }
        let awaited = std::iter::from_fn(|| Some(stream_waits.next_if(|wait| wait.waiting == index)?.awaited));
        for earlier in awaited.chain(last_on_stream[kernel.stream].replace(index)) {
            // Nothing is known of the time between two windows, so no edge crosses it.
            if windows[earlier] == windows[index] {
                let node = nodes[earlier].end;
                conditions.push(Condition { node, lane: Lane::Gap(index), usual_delay: usual.after_kernel });
            }
        }
        let is_first_on_device = started_devices.insert((opened_windows, device.device_of(kernel)));
        if let Some(opening) = opening {
            if conditions.is_empty() {
                conditions.push(Condition { node: opening, lane: Lane::Gap(index), usual_delay: Nanos(0) });
            }
            if is_first_on_device && had_backlog(graph, opening, nodes[index]) {
                let usual_delay = graph.times[start] - graph.times[opening];
                conditions.push(Condition { node: opening, lane: Lane::Backlog(index), usual_delay });
            }
        }
        add_conditions(graph, &conditions, start);
        conditions.clear();

        if carries_call[index] {
            // A collective's length is for the job's replay to say.
            graph.add_order(start, end);
        } else {
            graph.add_recorded_delay(start, end, Lane::Run(index));
        }
    }
}

/// Whether a device's first kernel in a window queued for so long that unrecorded kernels must have been ahead of it.
fn had_backlog(graph: &RankGraph, opening: NodeIndex, kernel: KernelNodes) -> bool {
    let Some(launch) = kernel.launch else { return false };
    let queued = graph.times[kernel.start] - graph.times[launch];
    queued > LONGEST_WAKE_UP.max(graph.times[launch] - graph.times[opening])
}

/// The condition that was met last gets the recorded delay, and the others their usual one.
fn add_conditions(graph: &mut RankGraph, conditions: &[Condition], start: NodeIndex) {
    let met_at = |condition: &&Condition| (graph.times[condition.node] + condition.usual_delay, condition.node);
    let Some(last) = conditions.iter().max_by_key(met_at) else { return };
    for condition in conditions {
        let recorded = graph.times[start] - graph.times[condition.node];
        let length = if condition.node == last.node { recorded } else { condition.usual_delay.min(recorded) };
        graph.add_edge(condition.node, start, condition.lane, length);
    }
}
