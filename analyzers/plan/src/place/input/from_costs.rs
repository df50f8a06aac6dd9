//! A problem from a graph whose costs are given.
//!
//! Such a graph gives each transfer's time and not its size. A tensor therefore has one byte for each nanosecond, and a
//! GPU's link moves one byte a nanosecond. A CPU's link is free.

use std::collections::BTreeMap;

use fastrand::Rng;
use marey_format::internal::CostGraph;
use typed_index_collections::{TiVec, ti_vec};

use super::device_defaults::{DeviceDefaults, MOST_DEVICES, TimedOn, note_unlimited};
use super::labelled::{Label, LabelledProblem, MOST_NODES};
use super::node_order::node_order;
use crate::base::{Bytes, Error, Notes, Time, TimePerByte, refuse};
use crate::place::problem::{
    Device, Devices, Goal, GroupId, MOST_BYTES, Node, NodeId, Phase, Problem, RunTimes, Tensor, TensorId,
};
use crate::place::request::{DeviceSpec, Objective, PlaceRequest};
use crate::place::search::random_order;

pub(crate) fn problem_from_costs(graph: &CostGraph, request: &PlaceRequest) -> Result<LabelledProblem, Error> {
    check(graph, request)?;
    let mut notes = Notes::with_warnings(&request.warnings);
    notes.warnings.extend_from_slice(&graph.warnings);
    let devices = choose_devices(graph, request, &mut notes)?;
    let goal = match request.objective {
        Objective::Latency => Goal::Latency,
        Objective::Throughput => {
            notes.assume(
                "samples stream through, so that each takes the busiest device's time; a device may hold several parts",
            );
            Goal::Load
        }
    };

    let order = node_order(graph, request.objective)?;
    let problem = Problem::new(nodes(graph, &order), tensors(graph, &order), Vec::new(), devices, goal);
    let problem = with_groups_in_running_order(problem);

    let mut labels = Vec::new();
    for (id, node) in problem.nodes.iter_enumerated() {
        let name = graph.nodes[order[id]].id.clone();
        labels.push(Label { id: name, group: node.group, nodes: vec![id], is_counted: true });
    }
    labels.sort_by_key(|label| label.group);
    Ok(LabelledProblem { problem, labels, model: None, notes })
}

fn check(graph: &CostGraph, request: &PlaceRequest) -> Result<(), Error> {
    if !(1..=MOST_NODES).contains(&graph.nodes.len()) {
        refuse!("the graph has {} nodes; it must have from 1 to {MOST_NODES}", graph.nodes.len());
    }
    let has_bandwidth = request.devices.iter().any(|spec| spec.bandwidth_bytes_per_second.is_some());
    if request.microbatches.is_some() || has_bandwidth {
        refuse!(
            "this graph gives each transfer's time and has no schedule, so a bandwidth and microbatches do not apply"
        );
    }
    if graph.nodes.iter().map(|node| Bytes(node.bytes)).sum::<Bytes>() > MOST_BYTES {
        refuse!("the nodes' sizes come to over {}; they must be in bytes", MOST_BYTES.in_words());
    }
    Ok(())
}

fn choose_devices(graph: &CostGraph, request: &PlaceRequest, notes: &mut Notes) -> Result<Devices, Error> {
    let gpu = Device {
        is_cpu: false,
        speed: 1.0,
        memory: graph.gpu_bytes.map_or(Bytes::UNLIMITED, Bytes),
        per_byte: TimePerByte(1.0),
        hop: Time::ZERO,
    };
    let cpu = Device { is_cpu: true, memory: Bytes::UNLIMITED, per_byte: TimePerByte::ZERO, ..gpu };
    let defaults = DeviceDefaults { gpu, cpu, timed_on: TimedOn::Both, speed_of: &|_| None };
    let specs = if request.devices.is_empty() { &devices_in_file(graph)? } else { &request.devices };
    let devices = defaults.complete(specs, &request.gpus, notes)?;
    note_unlimited(&devices, |device| !device.is_cpu, notes);

    let has_cpu = devices.iter().any(|device| device.is_cpu);
    if !has_cpu && let Some(node) = graph.nodes.iter().find(|node| node.gpu_ns.is_none()) {
        refuse!("node {} runs on no GPU, and the devices have no CPU", node.id);
    }
    Ok(devices)
}

/// A file that does not count its GPUs has no devices at all.
fn devices_in_file(graph: &CostGraph) -> Result<Vec<DeviceSpec>, Error> {
    let Some(gpus) = graph.gpus else { return Ok(Vec::new()) };
    let count = gpus.saturating_add(graph.cpus);
    if count > MOST_DEVICES {
        refuse!("`maxFPGAs` and `maxCPUs` come to {count} devices, and the limit is {MOST_DEVICES}; give --devices");
    }
    let spec = |kind: &str| DeviceSpec { device: Some(kind.to_owned()), ..DeviceSpec::default() };
    Ok([vec![spec("gpu"); gpus], vec![spec("cpu"); graph.cpus]].concat())
}

/// `order` has each node's index in the file. Nodes of one colour are a group, and any other node is one by itself.
fn nodes(graph: &CostGraph, order: &TiVec<NodeId, usize>) -> TiVec<NodeId, Node> {
    let mut group_of_colour = BTreeMap::new();
    let mut group_count = 0;
    let mut nodes = TiVec::new();
    for node in order.iter().map(|&index| &graph.nodes[index]) {
        let new_group = GroupId::from(group_count);
        let group = match &node.colour {
            Some(colour) => *group_of_colour.entry(colour).or_insert(new_group),
            None => new_group,
        };
        if group == new_group {
            group_count += 1;
        }
        nodes.push(Node {
            group,
            phase: if node.is_backward { Phase::Backward } else { Phase::Forward },
            times: RunTimes { on_gpu: node.gpu_ns.map_or(Time::ZERO, Time), on_cpu: Time(node.cpu_ns) },
            needs_cpu: node.gpu_ns.is_none(),
            resting: Bytes(node.bytes),
            activations: Bytes::ZERO,
            working: Bytes::ZERO,
        });
    }
    nodes
}

/// All edges from one node carry the same tensor, which costs as much as the dearest of them.
fn tensors(graph: &CostGraph, order: &TiVec<NodeId, usize>) -> TiVec<TensorId, Tensor> {
    let mut ids = vec![NodeId::FIRST; order.len()];
    for (id, &index) in order.iter_enumerated() {
        ids[index] = id;
    }
    let mut by_source = BTreeMap::new();
    for edge in &graph.edges {
        let unread = Tensor { source: ids[edge.source], consumers: Vec::new(), size: Bytes::ZERO };
        let tensor = by_source.entry(edge.source).or_insert(unread);
        tensor.consumers.push(ids[edge.target]);
        tensor.size = tensor.size.max(Bytes(edge.cost_ns));
    }
    by_source.into_values().collect()
}

/// A file may list all its weights first, which is no order to split evenly or to learn from.
fn with_groups_in_running_order(mut problem: Problem) -> Problem {
    let mut renumbered: TiVec<GroupId, GroupId> = ti_vec![GroupId::FIRST; problem.groups.len()];
    for (position, group) in random_order(&problem, &mut Rng::with_seed(0)).into_iter().enumerate() {
        renumbered[group] = GroupId::from(position);
    }
    for node in &mut problem.nodes {
        node.group = renumbered[node.group];
    }
    Problem::new(problem.nodes, problem.tensors, problem.tied, problem.devices, problem.goal)
}
