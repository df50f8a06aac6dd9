//! A captured model, cut into the runs of operators that can be given a device.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use marey_format::internal::{ModelGraph, ModuleCall};

use super::problem::is_contiguous;

/// A module that stays whole, or what a container does between its children.
pub(super) struct Layer {
    pub path: String,
    pub operators: Range<usize>,
    pub is_glue: bool,
    pub has_parameters: bool,
    /// How `torch.distributed.pipelining` can be told to begin a stage here.
    pub split_point: Option<(String, &'static str)>,
}

pub(super) struct Model {
    pub graph: ModelGraph,
    pub layers: Vec<Layer>,
    /// For each operator: the call that it ran in, and its layer.
    pub call_of: Vec<Option<usize>>,
    pub layer_of: Vec<usize>,
    /// For each parameter, the layers that read it.
    pub readers: Vec<BTreeSet<usize>>,
}

fn is_within(path: &str, outer: &str) -> bool {
    outer.is_empty() || path.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// `a.b` has the empty path, `a` and `a.b`.
fn prefixes(path: &str) -> impl DoubleEndedIterator<Item = &str> {
    let ends = [0].into_iter().chain(path.match_indices('.').map(|(at, _)| at)).chain([path.len()]);
    ends.map(|end| &path[..end])
}

fn is_in_a_list(path: &str) -> bool {
    path.split('.').any(|name| name.parse::<usize>().is_ok())
}

impl Model {
    pub(super) fn of(graph: ModelGraph) -> Self {
        let calls = || graph.modules.iter().enumerate().filter(|(_, call)| call.first < call.end);
        let mut call_of = vec![None; graph.operators.len()];
        calls().for_each(|(index, call)| call_of[call.first..call.end].fill(Some(index)));
        // Inputs are moved at a module's door, so one that adds its children's results, as a residual block does, stays whole.
        let is_whole = |index: usize| {
            let call = &graph.modules[index];
            let mut own =
                (call.first..call.end).filter(|&at| call_of[at] == Some(index)).map(|at| &graph.operators[at]);
            let mut inner = graph.modules[index + 1..].iter().take_while(|other| other.first < call.end);
            let is_leaf = own.clone().count() == call.end - call.first;
            let is_listed_block = |(at, other): (usize, &ModuleCall)| {
                let has_children = graph.modules.get(index + at + 2).is_some_and(|next| next.first < other.end);
                has_children && other.path.rsplit('.').next().is_some_and(is_in_a_list)
            };
            let holds_blocks = inner.clone().enumerate().filter(|&it| is_listed_block(it)).count() > 1;
            let is_a_block =
                !holds_blocks && (is_in_a_list(&call.path) || !inner.any(|other| is_in_a_list(&other.path)));
            !call.path.is_empty()
                && (is_leaf
                    || (is_a_block
                        && own.any(|it| {
                            it.tensors.len().saturating_add(it.other_inputs) > 1 || !it.parameters.is_empty()
                        })))
        };
        let mut whole_of = vec![None; call_of.len()];
        for (index, call) in calls() {
            if whole_of[call.first].is_none() && is_whole(index) {
                whole_of[call.first..call.end].fill(Some(index));
            }
        }
        let mut counts = BTreeMap::<&str, usize>::new();
        graph.modules.iter().for_each(|call| *counts.entry(&call.path).or_default() += 1);
        let (mut beginning, mut ending) = (BTreeMap::new(), BTreeMap::new());
        for (_, call) in calls().filter(|(_, call)| !call.path.is_empty() && counts[call.path.as_str()] == 1) {
            beginning.entry(call.first).or_insert((call.path.clone(), "BEGINNING"));
            ending.entry(call.end).or_insert((call.path.clone(), "END"));
        }
        let (mut layers, mut layer_of) = (Vec::<Layer>::new(), Vec::new());
        let mut split_paths = BTreeSet::new();
        let owner = |at: usize| whole_of[at].or(call_of[at]);
        for (at, whole) in whole_of.iter().enumerate() {
            match layers.last_mut().filter(|_| owner(at) == owner(at - 1)) {
                Some(layer) => layer.operators.end = at + 1,
                None => {
                    // A module takes one split point, and an end is used only where nothing else could begin.
                    let is_free = |point: &(String, &str)| !split_paths.contains(&point.0);
                    let split_point =
                        beginning.remove(&at).or_else(|| ending.remove(&at).filter(is_free)).filter(|_| at > 0);
                    split_paths.extend(split_point.as_ref().map(|point| point.0.clone()));
                    let path = owner(at).map(|call| graph.modules[call].path.clone()).unwrap_or_default();
                    layers.push(Layer {
                        path,
                        operators: at..at + 1,
                        is_glue: whole.is_none(),
                        has_parameters: false,
                        split_point,
                    });
                }
            }
            layer_of.push(layers.len() - 1);
        }
        let mut readers = vec![BTreeSet::new(); graph.parameters.len()];
        for (operator, &layer) in graph.operators.iter().zip(&layer_of) {
            operator.parameters.iter().for_each(|&parameter| _ = readers[parameter].insert(layer));
        }
        // One that nothing read still takes memory, beside its nearest relative.
        let mut first_within = BTreeMap::new();
        for (index, layer) in layers.iter().enumerate() {
            for prefix in prefixes(&layer.path) {
                first_within.entry(prefix).or_insert(index);
            }
        }
        for (parameter, readers) in graph.parameters.iter().zip(&mut readers) {
            if readers.is_empty() {
                let name = parameter.names.first().map_or("", String::as_str);
                readers.extend(prefixes(name).rev().find_map(|prefix| first_within.get(prefix)));
            }
        }
        for &layer in readers.iter().flatten() {
            layers[layer].has_parameters = true;
        }
        Self { graph, layers, call_of, layer_of, readers }
    }

    /// Pairs of layers that one process must keep on one device: glue runs where its inputs are, and a module has one place.
    pub(super) fn bonds(&self) -> Vec<(usize, usize)> {
        let mut first_calls = BTreeMap::new();
        let mut bonds = Vec::new();
        for (index, layer) in self.layers.iter().enumerate() {
            if layer.is_glue {
                let read = self.graph.operators[layer.operators.clone()].iter().flat_map(|operator| &operator.tensors);
                bonds.extend(read.map(|&tensor| (self.layer_of[self.graph.tensors[tensor].producer], index)));
            } else if layer.has_parameters {
                bonds.push((*first_calls.entry(&layer.path).or_insert(index), index));
            }
        }
        bonds
    }

    /// From each layer's device. `None` unless the devices take runs of them.
    pub(super) fn split_spec(&self, devices: &[usize]) -> Option<Vec<(String, &'static str)>> {
        let cuts = (1..devices.len()).filter(|&at| devices[at] != devices[at - 1]);
        cuts.map(|at| self.layers[at].split_point.clone()).collect::<Option<_>>().filter(|_| is_contiguous(devices))
    }

    /// The outermost modules that lie on one device, and any parameter that those leave out.
    pub(super) fn device_map(&self, devices: &[usize]) -> Option<BTreeMap<String, usize>> {
        if self.bonds().into_iter().any(|(a, b)| devices[a] != devices[b]) {
            return None;
        }
        let named = self.graph.parameters.iter().zip(&self.readers).flat_map(|(parameter, readers)| {
            parameter.names.iter().filter_map(|name| {
                let own = readers
                    .iter()
                    .find(|&&layer| !self.layers[layer].is_glue && is_within(name, &self.layers[layer].path));
                Some((name.as_str(), devices[*own.or(readers.first())?]))
            })
        });
        let mut counts = BTreeMap::<&str, usize>::new();
        self.layers.iter().for_each(|layer| *counts.entry(&layer.path).or_default() += 1);
        // A module with no weights that is called in several places runs wherever its input is.
        let placed =
            self.layers.iter().zip(devices).filter(|(layer, _)| !layer.is_glue && counts[layer.path.as_str()] == 1);
        let leaves: Vec<_> = placed.map(|(layer, &device)| (layer.path.as_str(), device)).chain(named).collect();
        let mut below = BTreeMap::<&str, BTreeSet<usize>>::new();
        for &(path, device) in &leaves {
            prefixes(path).for_each(|prefix| _ = below.entry(prefix).or_default().insert(device));
        }
        let outermost = |&(path, device): &(&str, usize)| {
            let prefix = prefixes(path).find(|prefix| below[prefix].len() == 1)?;
            Some((prefix.to_owned(), device))
        };
        leaves.iter().map(outermost).collect()
    }
}
