//! A model's layers and their measured times, as the nodes and tensors of a problem.
//!
//! Each layer has three nodes: the forward ones come in order, the backward ones in reverse, and then the updates.

use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::{GraphParameter, GraphTensor};
use typed_index_collections::{TiVec, ti_vec};

use super::labelled::Label;
use super::layers::{LayerId, Model};
use crate::base::{Bytes, Time};
use crate::measure::ModuleTimes;
use crate::place::problem::{
    Devices, Goal, GroupId, Node, NodeId, Phase, Problem, RunTimes, Tensor, TensorId, TiedWeights,
};

const PHASES: [Phase; 3] = [Phase::Forward, Phase::Backward, Phase::Update];

pub(super) struct LayerGraph<'a> {
    model: &'a Model,
    times: &'a ModuleTimes,
    goal: Goal,
    groups: TiVec<LayerId, GroupId>,
    is_training: bool,
}

#[derive(Clone, Copy, Default)]
struct LayerCosts {
    forward: Time,
    backward: Time,
    update: Time,
    resting: Bytes,
    activations: Bytes,
    working: Bytes,
}

impl<'a> LayerGraph<'a> {
    pub(super) fn new(model: &'a Model, times: &'a ModuleTimes, goal: Goal) -> Self {
        let groups = match goal {
            Goal::Latency => bonded_groups(model),
            Goal::Load | Goal::Pipeline { .. } => (0..model.layers.len()).map(GroupId::from).collect(),
        };
        let is_training = times.modules.values().any(|module| module.backward.total() > Time::ZERO);
        Self { model, times, goal, groups, is_training }
    }

    pub(super) fn problem(&self, devices: Devices) -> Problem {
        let mut costs = ti_vec![LayerCosts::default(); self.model.layers.len()];
        self.add_pass_times(&mut costs);
        let tied = self.add_parameters(&mut costs);
        self.add_tensor_memory(&mut costs);
        let mut problem = Problem::new(self.nodes(&costs), self.tensors(), tied, devices, self.goal);
        if self.goal.is_pipeline() {
            for (layer, &group) in self.model.layers.iter().zip(&self.groups) {
                problem.groups[group].continues_stage = layer.split_point.is_none();
            }
        }
        problem
    }

    /// A layer is called by its module's path. Glue, and each call after the first, is numbered.
    pub(super) fn labels(&self) -> Vec<Label> {
        let mut counts = BTreeMap::<&str, usize>::new();
        let mut labels = Vec::new();
        for (id, layer) in self.model.layers.iter_enumerated() {
            let path = if layer.path.is_empty() { &self.model.graph.root } else { &layer.path };
            let count = counts.entry(path).or_default();
            *count += 1;
            labels.push(Label {
                id: if *count > 1 || layer.is_glue { format!("{path}#{count}") } else { path.clone() },
                group: self.groups[id],
                nodes: PHASES.map(|phase| self.node(id, phase)).into(),
                is_counted: layer.has_parameters,
            });
        }
        labels
    }

    fn node(&self, layer: LayerId, phase: Phase) -> NodeId {
        let count = self.model.layers.len();
        NodeId::from(match phase {
            Phase::Forward => layer.get(),
            Phase::Backward => 2 * count - 1 - layer.get(),
            Phase::Update => 2 * count + layer.get(),
        })
    }

    /// A module that runs in several places shares its time by the bytes that each writes.
    fn add_pass_times(&self, costs: &mut TiVec<LayerId, LayerCosts>) {
        let Model { graph, call_of, layer_of, .. } = self.model;
        let path_of = |operator: usize| call_of[operator].map_or("", |call| graph.modules[call].path.as_str());
        let mut weights = vec![1.0; graph.operators.len()];
        for tensor in &graph.tensors {
            weights[tensor.producer] += tensor.bytes as f64;
        }
        let mut module_weights = BTreeMap::<&str, f64>::new();
        for (operator, weight) in weights.iter().enumerate() {
            *module_weights.entry(path_of(operator)).or_default() += weight;
        }
        for (operator, &weight) in weights.iter().enumerate() {
            let path = path_of(operator);
            let module = self.times.modules.get(path).copied().unwrap_or_default();
            let layer = &mut costs[layer_of[operator]];
            layer.forward += module.forward.total() * weight / module_weights[path];
            layer.backward += module.backward.total() * weight / module_weights[path];
        }

        // Containers have time of their own and no operators, so the layers are scaled up to all modules' time.
        let modules = || self.times.modules.values();
        let factor = |measured: Time, shared_out: Time| measured / shared_out.max(Time::NANOSECOND);
        let forward = factor(modules().map(|it| it.forward.total()).sum(), costs.iter().map(|it| it.forward).sum());
        let backward = factor(modules().map(|it| it.backward.total()).sum(), costs.iter().map(|it| it.backward).sum());
        for layer in costs.iter_mut() {
            layer.forward *= forward;
            layer.backward *= backward;
        }
        if let Some(last) = costs.last_mut() {
            last.forward += self.times.outside.forward.total();
            last.backward += self.times.outside.backward.total();
        }
    }

    /// A parameter's memory, and its share of the work on gradients, go to its first reader. Those that several groups
    /// read are returned.
    fn add_parameters(&self, costs: &mut TiVec<LayerId, LayerCosts>) -> Vec<TiedWeights> {
        let parameters = &self.model.graph.parameters;
        let gradient_size = |parameter: &GraphParameter| {
            if parameter.is_trained && self.is_training { Bytes::from(parameter.bytes) } else { Bytes::ZERO }
        };
        let all_gradients = parameters.iter().map(gradient_size).sum::<Bytes>().max(Bytes::ONE);
        let mut tied = Vec::new();
        for (parameter, readers) in parameters.iter().zip(&self.model.readers) {
            let Some(&first) = readers.first() else { continue };
            let gradient_size = gradient_size(parameter);
            costs[first].backward += self.times.gradients * gradient_size.0 / all_gradients.0;
            costs[first].update += self.times.update * gradient_size.0 / all_gradients.0;

            let size = Bytes::from(parameter.bytes) + Bytes::from(parameter.optimizer_bytes) + gradient_size;
            let groups: BTreeSet<_> = readers.iter().map(|&layer| self.groups[layer]).collect();
            if groups.len() == 1 {
                costs[first].resting += size;
            } else {
                tied.push(TiedWeights { groups: groups.into_iter().collect(), size, gradient_size });
            }
        }
        tied
    }

    /// Activations are what is kept for the backward pass. Working memory is the most that one operator needs beside
    /// them: in the forward pass the inputs and results that are not kept, and in the backward pass their gradients.
    fn add_tensor_memory(&self, costs: &mut TiVec<LayerId, LayerCosts>) {
        let graph = &self.model.graph;
        let size = |tensor: &GraphTensor| Bytes::from(tensor.bytes);
        let mut touched: Vec<_> = graph.operators.iter().map(|operator| operator.tensors.clone()).collect();
        for (index, tensor) in graph.tensors.iter().enumerate() {
            touched[tensor.producer].push(index);
            if tensor.is_kept {
                costs[self.model.producer(index)].activations += size(tensor);
            }
        }
        for (index, operator) in graph.operators.iter().enumerate() {
            let tensors = || touched[index].iter().map(|&tensor| &graph.tensors[tensor]);
            let has_gradients = tensors().any(|tensor| tensor.needs_gradient)
                || operator.parameters.iter().any(|&parameter| graph.parameters[parameter].is_trained);
            let forward: Bytes = tensors().filter(|tensor| !tensor.is_kept).map(size).sum();
            let backward = if self.is_training && has_gradients { tensors().map(size).sum() } else { Bytes::ZERO };
            let layer = &mut costs[self.model.layer_of[index]];
            layer.working = forward.max(backward).max(layer.working);
        }
    }

    fn nodes(&self, costs: &TiVec<LayerId, LayerCosts>) -> TiVec<NodeId, Node> {
        let node = |layer: LayerId, phase: Phase, time: Time| Node {
            group: self.groups[layer],
            phase,
            times: RunTimes::on_either(time),
            needs_cpu: false,
            resting: Bytes::ZERO,
            activations: Bytes::ZERO,
            working: costs[layer].working,
        };
        let mut nodes = TiVec::new();
        for (layer, &LayerCosts { forward, resting, activations, .. }) in costs.iter_enumerated() {
            nodes.push(Node { resting, activations, ..node(layer, Phase::Forward, forward) });
        }
        for layer in costs.keys().rev() {
            nodes.push(node(layer, Phase::Backward, costs[layer].backward));
        }
        for layer in costs.keys() {
            nodes.push(node(layer, Phase::Update, costs[layer].update));
        }
        nodes
    }

    /// The tensors that pass between layers, and the gradient that each of their readers sends back.
    fn tensors(&self) -> TiVec<TensorId, Tensor> {
        let graph = &self.model.graph;
        let mut readers = vec![BTreeSet::new(); graph.tensors.len()];
        for (operator, &layer) in graph.operators.iter().zip(&self.model.layer_of) {
            for &tensor in &operator.tensors {
                if self.model.producer(tensor) != layer {
                    readers[tensor].insert(layer);
                }
            }
        }
        let mut tensors = TiVec::new();
        for (index, readers) in readers.iter().enumerate().filter(|(_, readers)| !readers.is_empty()) {
            let producer = self.model.producer(index);
            let size = Bytes::from(graph.tensors[index].bytes);
            if self.is_training && graph.tensors[index].needs_gradient {
                for &reader in readers {
                    let consumers = vec![self.node(producer, Phase::Backward)];
                    tensors.push(Tensor { source: self.node(reader, Phase::Backward), consumers, size });
                }
            }
            let consumers = readers.iter().map(|&reader| self.node(reader, Phase::Forward)).collect();
            tensors.push(Tensor { source: self.node(producer, Phase::Forward), consumers, size });
        }
        tensors
    }
}

/// The groups for a model that runs in one process: layers that are bonded, or that share weights, since tied weights
/// are one tensor there.
fn bonded_groups(model: &Model) -> TiVec<LayerId, GroupId> {
    let mut pairs = model.bonds();
    for readers in &model.readers {
        pairs.extend(readers.iter().zip(readers.iter().skip(1)).map(|(&one, &next)| [one, next]));
    }
    let mut neighbours: TiVec<LayerId, Vec<LayerId>> = ti_vec![Vec::new(); model.layers.len()];
    for [one, other] in pairs {
        neighbours[one].push(other);
        neighbours[other].push(one);
    }

    let mut groups: TiVec<LayerId, Option<GroupId>> = ti_vec![None; model.layers.len()];
    let mut group = GroupId::FIRST;
    for first in model.layers.keys() {
        if groups[first].is_some() {
            continue;
        }
        let mut reached = vec![first];
        while let Some(layer) = reached.pop() {
            groups[layer] = Some(group);
            reached.append(&mut neighbours[layer]);
        }
        group = group.next();
    }
    groups.into_iter().flatten().collect()
}
