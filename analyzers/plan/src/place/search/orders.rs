//! Orders of a problem's groups, and of its devices.

use fastrand::Rng;
use typed_index_collections::{TiVec, ti_vec};

use crate::base::Time;
use crate::place::problem::{Assignment, DeviceId, GroupId, NetId, NodeId, Phase, Problem};

/// The groups by a depth-first topological order of the forward pass, which keeps each branch together.
pub(crate) fn random_order(problem: &Problem, random: &mut Rng) -> Vec<GroupId> {
    let mut positions = forward_positions(problem, random);
    position_beside_neighbours(problem, &mut positions);
    let mut order: Vec<_> = problem.groups.keys().collect();
    order.sort_by_key(|&group| positions[group].unwrap_or(usize::MAX));
    order
}

/// Where each group that has a forward node stands in a random depth-first walk, back from the graph's results.
fn forward_positions(problem: &Problem, random: &mut Rng) -> TiVec<GroupId, Option<usize>> {
    let forward_nodes = || problem.nodes.keys().filter(|&node| problem.nodes[node].phase == Phase::Forward);
    let computes = |node: NodeId| !problem.inputs[node].is_empty();

    let mut unvisited_sources: TiVec<NodeId, Vec<NodeId>> = ti_vec![Vec::new(); problem.nodes.len()];
    let mut is_read: TiVec<NodeId, bool> = ti_vec![false; problem.nodes.len()];
    for node in forward_nodes() {
        let mut sources: Vec<_> = problem.inputs[node].iter().map(|&tensor| problem.tensors[tensor].source).collect();
        random.shuffle(&mut sources);
        // Sources are taken from the back, so weights are visited last, and come just before their reader.
        sources.sort_by_key(|&source| computes(source));
        for &source in &sources {
            is_read[source] = true;
        }
        unvisited_sources[node] = sources;
    }

    let mut stack: Vec<_> = forward_nodes().filter(|&node| !is_read[node]).collect();
    random.shuffle(&mut stack);
    let mut is_seen: TiVec<NodeId, bool> = ti_vec![false; problem.nodes.len()];
    let mut is_settled: TiVec<GroupId, bool> = ti_vec![false; problem.groups.len()];
    let mut positions = ti_vec![None; problem.groups.len()];
    let mut position = 0;
    while let Some(&node) = stack.last() {
        if let Some(source) = unvisited_sources[node].pop() {
            if !is_seen[source] {
                is_seen[source] = true;
                stack.push(source);
            }
            continue;
        }
        // A group stands where it first computes. Its weights and its side results may be met at any time.
        let group = problem.nodes[node].group;
        if !is_settled[group] {
            positions[group] = Some(position);
            is_settled[group] = computes(node);
        }
        position += 1;
        stack.pop();
    }
    positions
}

/// A group with no forward node takes the position of a neighbour.
fn position_beside_neighbours(problem: &Problem, positions: &mut TiVec<GroupId, Option<usize>>) {
    let mut net_positions: TiVec<NetId, Option<usize>> =
        problem.nets.iter().map(|net| net.groups.iter().find_map(|&group| positions[group])).collect();
    let mut is_tried: TiVec<GroupId, bool> = ti_vec![false; positions.len()];
    for group in problem.nodes.iter().map(|node| node.group) {
        if positions[group].is_some() || is_tried[group] {
            continue;
        }
        is_tried[group] = true;
        let nets = &problem.groups[group].nets;
        positions[group] = nets.iter().find_map(|&net| net_positions[net]);
        for &net in nets {
            net_positions[net] = net_positions[net].or(positions[group]);
        }
    }
}

pub(super) fn fastest_first(problem: &Problem) -> Vec<DeviceId> {
    let mut devices: Vec<_> = problem.devices.keys().collect();
    let times: TiVec<DeviceId, Time> = devices.iter().map(|&device| time_alone(problem, device)).collect();
    devices.sort_by(|&a, &b| times[a].total_cmp(&times[b]));
    devices
}

/// How long a device would compute if it had the whole graph.
pub(super) fn time_alone(problem: &Problem, device: DeviceId) -> Time {
    problem.groups.iter().map(|group| problem.devices[device].run_time(group.times)).sum()
}

/// The same placement, in which the first to be used of equal devices has the lowest number.
pub(crate) fn in_order_of_use(problem: &Problem, assignment: &Assignment) -> Assignment {
    let mut unused: Vec<_> = problem.devices.keys().collect();
    let mut renamed: TiVec<DeviceId, Option<DeviceId>> = ti_vec![None; problem.devices.len()];
    let mut ordered = Assignment::with_capacity(assignment.len());
    for &device in assignment {
        let new_name = renamed[device].get_or_insert_with(|| {
            let first_equal = unused.iter().position(|&other| problem.devices[other] == problem.devices[device]);
            unused.remove(first_equal.unwrap_or(0))
        });
        ordered.push(*new_name);
    }
    ordered
}
