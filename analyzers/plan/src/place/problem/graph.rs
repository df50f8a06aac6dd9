//! The nodes to place and the tensors between them, and the coarser graph of groups and nets that the searches move.

use std::collections::BTreeSet;

use marey_graph::index_types;
use rustc_hash::FxHashMap;
use typed_index_collections::{TiVec, ti_vec};

use super::device::{DeviceId, Devices, RunTimes};
use super::goal::Goal;
use crate::base::Bytes;

pub(crate) struct Problem {
    /// Each node comes after all those whose results it reads.
    pub nodes: TiVec<NodeId, Node>,
    pub tensors: TiVec<TensorId, Tensor>,
    pub tied: Vec<TiedWeights>,
    pub devices: Devices,
    pub goal: Goal,
    /// The tensors that each node reads.
    pub inputs: TiVec<NodeId, Vec<TensorId>>,
    pub groups: TiVec<GroupId, Group>,
    pub nets: TiVec<NetId, Net>,
}

index_types! {
    pub(crate) struct NodeId;
    pub(crate) struct TensorId;
    pub(crate) struct GroupId;
    pub(crate) struct NetId;
}

/// A solution to a [`Problem`].
pub(crate) type Assignment = TiVec<GroupId, DeviceId>;

#[derive(Clone, Debug)]
pub(crate) struct Node {
    /// Nodes of a group share a device.
    pub group: GroupId,
    pub phase: Phase,
    /// For one microbatch. The time on a GPU is zero if the node `needs_cpu`.
    pub times: RunTimes,
    pub needs_cpu: bool,
    /// Parameters, gradients and the optimizer's state.
    pub resting: Bytes,
    /// For each microbatch in flight.
    pub activations: Bytes,
    /// Held only while the node runs, so a device needs room for the largest of its nodes'.
    pub working: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Forward,
    Backward,
    /// Once a step, however many microbatches there are.
    Update,
}

#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    pub source: NodeId,
    pub consumers: Vec<NodeId>,
    pub size: Bytes,
}

/// Weights that several groups use. Each device that has one of the groups has a copy.
#[derive(Clone, Debug)]
pub(crate) struct TiedWeights {
    pub groups: Vec<GroupId>,
    pub size: Bytes,
    pub gradient_size: Bytes,
}

/// The totals of the nodes that share a device.
#[derive(Clone, Debug, Default)]
pub(crate) struct Group {
    /// For a whole step.
    pub times: RunTimes,
    pub resting: Bytes,
    pub activations: Bytes,
    pub working: Bytes,
    /// How many of the nodes no GPU can run.
    pub cpu_only_nodes: f64,
    /// Set where a pipeline cannot be cut, so that the group stays in the stage of the one before it.
    pub continues_stage: bool,
    pub nets: Vec<NetId>,
}

/// What ties some groups together: tensors that pass between them, or weights that they share.
#[derive(Clone, Debug, Default)]
pub(crate) struct Net {
    pub groups: Vec<GroupId>,
    /// By each device that has any of the groups.
    pub held: Bytes,
    /// In a step, by each device that has some of the groups and not all.
    pub sent: Bytes,
    pub messages: f64,
}

impl Problem {
    pub(crate) fn new(
        nodes: TiVec<NodeId, Node>,
        tensors: TiVec<TensorId, Tensor>,
        tied: Vec<TiedWeights>,
        devices: Devices,
        goal: Goal,
    ) -> Self {
        let mut inputs = ti_vec![Vec::new(); nodes.len()];
        for (id, tensor) in tensors.iter_enumerated() {
            for &consumer in &tensor.consumers {
                inputs[consumer].push(id);
            }
        }

        let group_count = nodes.iter().map(|node| node.group.get() + 1).max().unwrap_or(0);
        let mut groups = ti_vec![Group::default(); group_count];
        for node in &nodes {
            groups[node.group].add_node(node, goal);
        }

        let mut nets = tensor_nets(&nodes, &tensors, goal);
        for weights in &tied {
            nets.push(Net { groups: weights.groups.clone(), held: weights.size, ..Net::default() });
        }
        for (id, net) in nets.iter_enumerated() {
            for &group in &net.groups {
                groups[group].nets.push(id);
            }
        }
        Self { nodes, tensors, tied, devices, goal, inputs, groups, nets }
    }

    /// Whether a device's run of groups may begin with this one.
    pub(crate) fn can_begin(&self, group: GroupId) -> bool {
        group == GroupId::FIRST || !self.groups[group].continues_stage
    }

    /// Whether an assignment from elsewhere places every group, and keeps to the rules of a pipeline.
    pub(crate) fn allows(&self, assignment: &Assignment) -> bool {
        if assignment.len() != self.groups.len() {
            return false;
        }
        if !self.goal.is_pipeline() {
            return true;
        }
        is_contiguous(&assignment.raw) && run_starts(assignment).all(|group| self.can_begin(group))
    }
}

/// Tensors between the same groups are cut together, so they are one net.
fn tensor_nets(nodes: &TiVec<NodeId, Node>, tensors: &TiVec<TensorId, Tensor>, goal: Goal) -> TiVec<NetId, Net> {
    let passes = goal.microbatches() as f64;
    let mut nets = TiVec::<NetId, Net>::new();
    let mut net_between = FxHashMap::default();
    for tensor in tensors {
        let ends = tensor.consumers.iter().chain([&tensor.source]);
        let groups = distinct(ends.map(|&node| nodes[node].group));
        if groups.len() < 2 {
            continue;
        }
        let id = *net_between
            .entry(groups.clone())
            .or_insert_with(|| nets.push_and_get_key(Net { groups, ..Net::default() }));
        nets[id].sent += tensor.size * passes;
        nets[id].messages += passes;
    }
    nets
}

impl Group {
    pub(crate) fn add_node(&mut self, node: &Node, goal: Goal) {
        let passes = if node.phase == Phase::Update { 1 } else { goal.microbatches() };
        self.times.add_multiple(node.times, passes as f64);
        self.resting += node.resting;
        self.activations += node.activations;
        self.working = self.working.max(node.working);
        if node.needs_cpu {
            self.cpu_only_nodes += 1.0;
        }
    }
}

impl TiedWeights {
    /// The devices or stages that have a copy, in order.
    pub(crate) fn holders<T: Ord + Copy>(&self, place_of: &TiVec<GroupId, T>) -> Vec<T> {
        distinct(self.groups.iter().map(|&group| place_of[group]))
    }
}

fn distinct<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut items: Vec<_> = items.collect();
    items.sort_unstable();
    items.dedup();
    items
}

/// Each stretch of neighbours that are on one device. In a pipeline these are the stages.
pub(crate) fn runs(devices: &[DeviceId]) -> impl DoubleEndedIterator<Item = &[DeviceId]> {
    devices.chunk_by(PartialEq::eq)
}

/// The groups or layers that are on another device than the one before them.
pub(crate) fn run_starts<K: From<usize>>(devices: &TiVec<K, DeviceId>) -> impl Iterator<Item = K> {
    (1..devices.len()).filter(|&index| devices.raw[index] != devices.raw[index - 1]).map(K::from)
}

/// Whether no device comes back after another.
pub(crate) fn is_contiguous(devices: &[DeviceId]) -> bool {
    let mut seen = BTreeSet::new();
    runs(devices).all(|run| seen.insert(run[0]))
}
