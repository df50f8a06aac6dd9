//! The memory that a placement takes on each device.

use typed_index_collections::{TiVec, ti_vec};

use super::device::{BARRED, DeviceId};
use super::graph::{Assignment, Problem, runs};
use crate::base::Bytes;

/// At each device's peak.
pub(crate) fn used_memory(problem: &Problem, assignment: &Assignment) -> TiVec<DeviceId, Bytes> {
    let device_count = problem.devices.len();
    let mut in_flight: TiVec<DeviceId, f64> = ti_vec![1.0; device_count];
    if problem.goal.is_pipeline() {
        for (stage, depth) in runs(&assignment.raw).rev().zip(1..) {
            in_flight[stage[0]] = problem.goal.in_flight(depth);
        }
    }

    let mut used = ti_vec![Bytes::ZERO; device_count];
    let mut working = ti_vec![Bytes::ZERO; device_count];
    for (group, &device) in problem.groups.iter().zip(assignment) {
        used[device] += group.resting + group.activations * in_flight[device];
        working[device] = group.working.max(working[device]);
    }
    for device in problem.devices.keys() {
        used[device] += working[device];
    }
    for weights in &problem.tied {
        for device in weights.holders(assignment) {
            used[device] += weights.size;
        }
    }
    used
}

/// The used memory, with each node that its device cannot run counted as [`BARRED`].
pub(crate) fn claimed_memory(problem: &Problem, assignment: &Assignment) -> TiVec<DeviceId, Bytes> {
    let mut claimed = used_memory(problem, assignment);
    for (group, &device) in problem.groups.iter().zip(assignment) {
        if !problem.devices[device].is_cpu {
            claimed[device] += BARRED * group.cpu_only_nodes;
        }
    }
    claimed
}
