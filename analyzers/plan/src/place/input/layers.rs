//! A captured model, cut into the runs of operators that can be given a device.
//!
//! Operators, module calls, tensors and parameters are known by their indices in the [`ModelGraph`].

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use marey_format::internal::{GraphOperator, ModelGraph, ModuleCall};
use marey_graph::index_types;
use typed_index_collections::TiVec;

pub(crate) struct Model {
    pub graph: ModelGraph,
    pub layers: TiVec<LayerId, Layer>,
    /// For each operator: the innermost call that it ran in, and its layer.
    pub call_of: Vec<Option<usize>>,
    pub layer_of: Vec<LayerId>,
    /// For each parameter, the layers that read it.
    pub readers: Vec<BTreeSet<LayerId>>,
}

index_types! {
    pub(crate) struct LayerId;
}

/// A module that stays whole, or *glue*: what a container does between its children.
pub(crate) struct Layer {
    pub path: String,
    pub operators: Range<usize>,
    pub is_glue: bool,
    pub has_parameters: bool,
    /// `None` if no stage can begin with this layer.
    pub split_point: Option<SplitPoint>,
}

/// An entry of the `split_spec` of `torch.distributed.pipelining`.
#[derive(Clone)]
pub(crate) struct SplitPoint {
    pub path: String,
    /// `BEGINNING` or `END`.
    pub side: &'static str,
}

impl Model {
    pub(super) fn new(graph: ModelGraph) -> Self {
        let mut call_of = vec![None; graph.operators.len()];
        for (index, call) in calls_with_operators(&graph) {
            call_of[call.first..call.end].fill(Some(index));
        }
        let mut layers = cut_into_layers(&graph, &call_of);
        add_split_points(&graph, &mut layers);
        let mut layer_of = Vec::new();
        for (id, layer) in layers.iter_enumerated() {
            layer_of.resize(layer.operators.end, id);
        }
        let readers = parameter_readers(&graph, &layers, &layer_of);
        for &layer in readers.iter().flatten() {
            layers[layer].has_parameters = true;
        }
        Self { graph, layers, call_of, layer_of, readers }
    }

    /// The layer whose operator makes a tensor.
    pub(super) fn producer(&self, tensor: usize) -> LayerId {
        self.layer_of[self.graph.tensors[tensor].producer]
    }

    /// Pairs of layers that one process must keep on one device: glue runs where its inputs are, and a module has one
    /// place.
    pub(super) fn bonds(&self) -> Vec<[LayerId; 2]> {
        let mut first_calls = BTreeMap::new();
        let mut bonds = Vec::new();
        for (id, layer) in self.layers.iter_enumerated() {
            if layer.is_glue {
                for operator in &self.graph.operators[layer.operators.clone()] {
                    bonds.extend(operator.tensors.iter().map(|&tensor| [self.producer(tensor), id]));
                }
            } else if layer.has_parameters {
                let first_call = *first_calls.entry(&layer.path).or_insert(id);
                bonds.push([first_call, id]);
            }
        }
        bonds
    }
}

/// Outer calls come before those inside them.
fn calls_with_operators(graph: &ModelGraph) -> impl Iterator<Item = (usize, &ModuleCall)> {
    graph.modules.iter().enumerate().filter(|(_, call)| call.first < call.end)
}

/// An operator belongs to the outermost module around it that stays whole, or else to its own container.
fn cut_into_layers(graph: &ModelGraph, call_of: &[Option<usize>]) -> TiVec<LayerId, Layer> {
    let mut whole_call_of = vec![None; call_of.len()];
    for (index, call) in calls_with_operators(graph) {
        if whole_call_of[call.first].is_none() && stays_whole(graph, call_of, index) {
            whole_call_of[call.first..call.end].fill(Some(index));
        }
    }
    let owners: Vec<_> = whole_call_of.iter().zip(call_of).map(|(whole, &innermost)| whole.or(innermost)).collect();
    let mut layers = TiVec::new();
    let mut first = 0;
    for run in owners.chunk_by(PartialEq::eq) {
        layers.push(Layer {
            path: run[0].map(|call| graph.modules[call].path.clone()).unwrap_or_default(),
            operators: first..first + run.len(),
            is_glue: whole_call_of[first].is_none(),
            has_parameters: false,
            split_point: None,
        });
        first += run.len();
    }
    layers
}

/// Inputs are moved to a device only at a module's door. So besides a module with no children, a block that combines
/// its children's results itself, as a residual block does, must stay whole.
fn stays_whole(graph: &ModelGraph, call_of: &[Option<usize>], index: usize) -> bool {
    let call = &graph.modules[index];
    if call.path.is_empty() {
        return false;
    }
    let mut own_operators = (call.first..call.end).filter(|&operator| call_of[operator] == Some(index));
    let is_leaf = own_operators.clone().count() == call.end - call.first;
    is_leaf || (is_a_block(graph, index) && own_operators.any(|operator| combines(&graph.operators[operator])))
}

fn combines(operator: &GraphOperator) -> bool {
    operator.tensors.len().saturating_add(operator.other_inputs) > 1 || !operator.parameters.is_empty()
}

/// Tells a block from a container of blocks, which is to be split.
fn is_a_block(graph: &ModelGraph, index: usize) -> bool {
    let call = &graph.modules[index];
    let mut listed_blocks = 0;
    let mut holds_a_list = false;
    for inner_index in index + 1..graph.modules.len() {
        let inner = &graph.modules[inner_index];
        if inner.first >= call.end {
            break;
        }
        let has_children = graph.modules.get(inner_index + 1).is_some_and(|next| next.first < inner.end);
        let is_list_item = inner.path.rsplit('.').next().is_some_and(is_in_a_list);
        if has_children && is_list_item {
            listed_blocks += 1;
        }
        holds_a_list |= is_in_a_list(&inner.path);
    }
    listed_blocks <= 1 && (is_in_a_list(&call.path) || !holds_a_list)
}

/// As are `layers.3` and `layers.3.attention`.
fn is_in_a_list(path: &str) -> bool {
    path.split('.').any(|name| name.parse::<usize>().is_ok())
}

/// A stage can begin where a module that is called only once begins or ends.
fn add_split_points(graph: &ModelGraph, layers: &mut TiVec<LayerId, Layer>) {
    let mut call_counts = BTreeMap::<&str, usize>::new();
    for call in &graph.modules {
        *call_counts.entry(&call.path).or_default() += 1;
    }
    let mut beginning_at = BTreeMap::new();
    let mut ending_at = BTreeMap::new();
    for (_, call) in calls_with_operators(graph) {
        if !call.path.is_empty() && call_counts[call.path.as_str()] == 1 {
            beginning_at.entry(call.first).or_insert(&call.path);
            ending_at.entry(call.end).or_insert(&call.path);
        }
    }
    // A module takes one split point, and an end is used only where nothing else could begin.
    let mut taken = BTreeSet::new();
    for layer in layers.iter_mut().skip(1) {
        let first = layer.operators.start;
        let (path, side) = match (beginning_at.get(&first), ending_at.get(&first)) {
            (Some(&path), _) => (path, "BEGINNING"),
            (None, Some(&path)) if !taken.contains(path) => (path, "END"),
            _ => continue,
        };
        taken.insert(path);
        layer.split_point = Some(SplitPoint { path: path.clone(), side });
    }
}

fn parameter_readers(
    graph: &ModelGraph,
    layers: &TiVec<LayerId, Layer>,
    layer_of: &[LayerId],
) -> Vec<BTreeSet<LayerId>> {
    let mut readers = vec![BTreeSet::new(); graph.parameters.len()];
    for (operator, &layer) in graph.operators.iter().zip(layer_of) {
        for &parameter in &operator.parameters {
            readers[parameter].insert(layer);
        }
    }
    // A parameter that nothing read still takes memory, beside its nearest relative.
    let mut first_layer_within = BTreeMap::new();
    for (id, layer) in layers.iter_enumerated() {
        for prefix in prefixes(&layer.path) {
            first_layer_within.entry(prefix).or_insert(id);
        }
    }
    for (parameter, readers) in graph.parameters.iter().zip(&mut readers) {
        if readers.is_empty() {
            let name = parameter.names.first().map_or("", String::as_str);
            readers.extend(prefixes(name).rev().find_map(|prefix| first_layer_within.get(prefix)));
        }
    }
    readers
}

/// `a.b` has the empty path, `a` and `a.b`.
pub(super) fn prefixes(path: &str) -> impl DoubleEndedIterator<Item = &str> {
    let dots = path.match_indices('.').map(|(at, _)| at);
    [0].into_iter().chain(dots).chain([path.len()]).map(|end| &path[..end])
}
