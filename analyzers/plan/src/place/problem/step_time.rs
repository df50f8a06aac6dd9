//! How long a step takes under a placement, and how busy each device is in it.

use marey_format::internal::Nanos;
use marey_graph::Timetable;
use typed_index_collections::{TiVec, ti_vec};

use super::device::DeviceId;
use super::goal::Goal;
use super::graph::{Assignment, GroupId, NodeId, Phase, Problem, runs};
use super::tally::tallies;
use crate::base::{Bytes, Time};
use crate::measure::Schedule;
use crate::model::{Stage, replay_schedule};

pub(crate) fn step_time(problem: &Problem, assignment: &Assignment) -> Nanos {
    match problem.goal {
        Goal::Load => loads(problem, assignment).into_iter().max().unwrap_or_default(),
        Goal::Pipeline { microbatches } => {
            replay_schedule(Schedule::OneForwardOneBackward, &stages(problem, assignment), microbatches)
        }
        Goal::Latency => latency(problem, assignment),
    }
}

/// The time that each device is busy in a step. Loads follow the same costs as the step, so none is longer than it.
pub(crate) fn loads(problem: &Problem, assignment: &Assignment) -> TiVec<DeviceId, Nanos> {
    let mut loads = ti_vec![Nanos(0); problem.devices.len()];
    match problem.goal {
        Goal::Load => {
            for (device, tally) in tallies(problem, assignment).iter_enumerated() {
                loads[device] = tally.load(&problem.devices[device]).rounded();
            }
        }
        Goal::Pipeline { microbatches } => {
            for (run, stage) in runs(&assignment.raw).zip(stages(problem, assignment)) {
                let pass = stage.forward + stage.backward;
                loads[run[0]] = Nanos(pass.0.saturating_mul(microbatches as i64)) + stage.update;
            }
        }
        // A transfer delays its reader, and occupies no device.
        Goal::Latency => {
            for node in &problem.nodes {
                let device = assignment[node.group];
                loads[device] += problem.devices[device].run_time(node.times).rounded();
            }
        }
    }
    loads
}

/// A pipeline's stage, while its costs are added up.
#[derive(Clone, Copy, Default)]
struct StageCosts {
    forward: Time,
    backward: Time,
    update: Time,
    /// To the next stage, for one microbatch.
    sent: Bytes,
}

fn stages(problem: &Problem, assignment: &Assignment) -> Vec<Stage> {
    let mut stage_of_group = TiVec::<GroupId, usize>::with_capacity(assignment.len());
    let mut devices = Vec::new();
    for (stage, run) in runs(&assignment.raw).enumerate() {
        stage_of_group.resize(stage_of_group.len() + run.len(), stage);
        devices.push(&problem.devices[run[0]]);
    }
    let stage_of = |node: NodeId| stage_of_group[problem.nodes[node].group];

    let mut costs = vec![StageCosts::default(); devices.len()];
    for node in &problem.nodes {
        let stage = stage_of_group[node.group];
        let time = devices[stage].run_time(node.times);
        match node.phase {
            Phase::Forward => costs[stage].forward += time,
            Phase::Backward => costs[stage].backward += time,
            Phase::Update => costs[stage].update += time,
        }
    }
    // An activation passes through every stage on the way to its furthest reader.
    for tensor in problem.tensors.iter().filter(|tensor| problem.nodes[tensor.source].phase == Phase::Forward) {
        let furthest = tensor.consumers.iter().map(|&node| stage_of(node)).max().unwrap_or(0);
        for passed in costs.iter_mut().take(furthest).skip(stage_of(tensor.source)) {
            passed.sent += tensor.size;
        }
    }
    // The copies of tied weights sum their gradients.
    for weights in &problem.tied {
        let holders = weights.holders(&stage_of_group);
        if let [first, .., last] = holders[..] {
            let summing = devices[first].transfer_time(devices[last], weights.gradient_size);
            for stage in holders {
                costs[stage].update += summing;
            }
        }
    }

    // PyTorch's schedules wait for each message, so a message takes the sender's time and delays the receiver.
    let mut stages = Vec::with_capacity(costs.len());
    let mut to_previous = Time::ZERO;
    for (index, stage) in costs.iter().enumerate() {
        let to_next = devices.get(index + 1).map_or(Time::ZERO, |next| devices[index].transfer_time(next, stage.sent));
        stages.push(Stage {
            forward: (stage.forward + to_next).rounded(),
            backward: (stage.backward + to_previous).rounded(),
            update: stage.update.rounded(),
            message: Nanos(0),
        });
        to_previous = to_next;
    }
    stages
}

/// A node starts once its device is free and its inputs have arrived.
fn latency(problem: &Problem, assignment: &Assignment) -> Nanos {
    let mut timetable = Timetable::default();
    let mut free_at = ti_vec![timetable.moment(); problem.devices.len()];
    let mut ends = TiVec::<NodeId, _>::with_capacity(problem.nodes.len());
    for (node, inputs) in problem.nodes.iter().zip(&problem.inputs) {
        let here = assignment[node.group];
        let run_time = problem.devices[here].run_time(node.times);
        let end = timetable.moment();
        timetable.delay(free_at[here], end, run_time.rounded());
        for &input in inputs {
            let tensor = &problem.tensors[input];
            let there = assignment[problem.nodes[tensor.source].group];
            if there != here {
                let transfer = problem.devices[here].transfer_time(&problem.devices[there], tensor.size);
                timetable.delay(ends[tensor.source], end, (run_time + transfer).rounded());
            }
        }
        free_at[here] = end;
        ends.push(end);
    }
    let Some(time_of) = timetable.replay() else { return Nanos(0) };
    free_at.into_iter().map(time_of).max().unwrap_or_default()
}
