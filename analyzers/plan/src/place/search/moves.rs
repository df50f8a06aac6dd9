//! The random changes that a walk tries.

use std::ops::Range;

use fastrand::Rng;

use crate::place::problem::{Assignment, DeviceId, GroupId, Problem};

/// In a graph with more groups than this, two devices trade all their groups more rarely, since that moves so many.
const ALWAYS_TRADED_GROUPS: usize = 1000;

#[derive(Clone, Copy)]
pub(super) struct Move {
    pub group: GroupId,
    pub to: DeviceId,
}

/// A change to a placement in which any group may be anywhere. Of twenty:
///
/// - twelve move a run of the order to a neighbour's device, and two to any device;
/// - five swap the devices of two runs;
/// - one has two unequal devices trade all their groups.
pub(super) fn propose_moves(
    problem: &Problem,
    assignment: &Assignment,
    order: &[GroupId],
    random: &mut Rng,
) -> Vec<Move> {
    let run = random_run(order, random);
    let draw = random.usize(..20);
    let from = assignment[run[0]];
    let to = match neighbours_device(problem, assignment, run, random) {
        Some(device) if draw < 12 => device,
        _ => random_device(problem, random),
    };
    if draw == 19 && problem.devices[from] != problem.devices[to] && is_trade_due(order.len(), random) {
        let moves = assignment.iter_enumerated().filter_map(|(group, &device)| {
            let to = traded(device, from, to)?;
            Some(Move { group, to })
        });
        return moves.collect();
    }
    if draw >= 14 {
        let other = random_run(order, random);
        return move_all(run, assignment[other[0]]).chain(move_all(other, from)).collect();
    }
    move_all(run, to).collect()
}

fn move_all(groups: &[GroupId], to: DeviceId) -> impl Iterator<Item = Move> {
    groups.iter().map(move |&group| Move { group, to })
}

/// Mostly a single group.
fn random_run<'a>(order: &'a [GroupId], random: &mut Rng) -> &'a [GroupId] {
    let start = random.usize(..order.len());
    let longest = [1, 1, 4, 16][random.usize(..4)];
    let end = start + random.usize(1..=longest);
    &order[start..end.min(order.len())]
}

fn random_device(problem: &Problem, random: &mut Rng) -> DeviceId {
    DeviceId::from(random.usize(..problem.devices.len()))
}

/// Another device that has a group with which the run shares a net. One group of each net is tried.
fn neighbours_device(
    problem: &Problem,
    assignment: &Assignment,
    run: &[GroupId],
    random: &mut Rng,
) -> Option<DeviceId> {
    for &group in run {
        for &net in &problem.groups[group].nets {
            let neighbours = &problem.nets[net].groups;
            let device = assignment[neighbours[random.usize(..neighbours.len())]];
            if device != assignment[run[0]] {
                return Some(device);
            }
        }
    }
    None
}

fn is_trade_due(groups: usize, random: &mut Rng) -> bool {
    groups <= ALWAYS_TRADED_GROUPS || random.usize(..groups) < ALWAYS_TRADED_GROUPS
}

/// Where the groups of `device` go when two devices trade. `None` if it is neither of them.
fn traded(device: DeviceId, one: DeviceId, other: DeviceId) -> Option<DeviceId> {
    if device == one {
        Some(other)
    } else if device == other {
        Some(one)
    } else {
        None
    }
}

/// A change to a pipeline: one end of a stage goes to its neighbour or becomes a new stage, or two devices trade.
pub(super) fn move_stage_edge(problem: &Problem, assignment: &mut Assignment, random: &mut Rng) {
    let devices = &mut assignment.raw;
    let inside = random.usize(..devices.len());
    let other_device = random_device(problem, random);
    let stage_device = devices[inside];
    let stage = stage_around(devices, inside);

    let mut cuts: Vec<_> = stage.clone().filter(|&group| problem.can_begin(GroupId::from(group))).collect();
    cuts.push(stage.end);
    let reach = if random.bool() { cuts.len() } else { cuts.len().min(3) };
    let is_front = random.bool();
    let distance = random.usize(1..reach);
    let given_away = if is_front { stage.start..cuts[distance] } else { cuts[cuts.len() - 1 - distance]..stage.end };
    let neighbour = if is_front { devices[..stage.start].last() } else { devices.get(stage.end) }.copied();

    let draw = random.usize(..4);
    if draw == 0 {
        for device in devices {
            *device = traded(*device, stage_device, other_device).unwrap_or(*device);
        }
    } else if (draw == 1 || neighbour.is_none()) && !devices.contains(&other_device) {
        devices[given_away].fill(other_device);
    } else if let Some(neighbour) = neighbour {
        devices[given_away].fill(neighbour);
    }
}

fn stage_around(devices: &[DeviceId], inside: usize) -> Range<usize> {
    let is_same = |device: &&DeviceId| **device == devices[inside];
    let before = devices[..inside].iter().rev().take_while(is_same).count();
    let after = devices[inside..].iter().take_while(is_same).count();
    inside - before..inside + after
}
