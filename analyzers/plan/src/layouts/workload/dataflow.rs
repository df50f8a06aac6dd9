//! Follows a unit's tensors as Megatron's tensor parallelism would divide them.
//!
//! A linear layer that reads a whole tensor is cut by columns, and its output stays split through attention or an
//! activation. The next linear layer is cut along its input, and a sum over the ranks makes its output whole again.

use std::collections::BTreeSet;
use std::ops::Range;

use marey_format::internal::{GraphOperator, GraphParameter, ModelGraph};

use super::model_unit::{Cut, Matrix, Unit, Weights};
use crate::base::Bytes;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Whole,
    Split,
    /// Made from this parameter alone, as autocast's copies are.
    Weight(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Block,
    /// An embedding or a head, which is split by its vocabulary.
    Edge,
}

/// Walks over a graph's units in order.
pub(super) struct Dataflow<'a> {
    graph: &'a ModelGraph,
    states: Vec<State>,
    /// For each operator, the tensors that it makes.
    outputs: Vec<Vec<usize>>,
    last_readers: Vec<Option<usize>>,
    pub facts: Facts,
}

/// What holds for the whole model.
#[derive(Clone, Debug, Default)]
pub(crate) struct Facts {
    /// Why the blocks cannot be split by tensor.
    pub obstacle: Option<String>,
    /// Sizes that a tensor degree must divide, with what they count.
    pub divided_sizes: BTreeSet<(&'static str, u64)>,
    /// Known if the model has attention.
    pub sequence_length: Option<u64>,
}

/// One unit, while its operators are added.
#[derive(Default)]
struct Walk {
    unit: Unit,
    read_parameters: BTreeSet<usize>,
    split_parameters: BTreeSet<usize>,
    /// The input of the first layer that is cut by columns, until a sum closes that pair.
    open_input: Option<Input>,
    narrowest_columns: Option<u64>,
}

#[derive(Clone, Copy)]
struct Input {
    bytes: Bytes,
    needs_gradient: bool,
}

impl<'a> Dataflow<'a> {
    pub(super) fn new(graph: &'a ModelGraph) -> Self {
        let mut outputs = vec![Vec::new(); graph.operators.len()];
        for (index, tensor) in graph.tensors.iter().enumerate() {
            outputs[tensor.producer].push(index);
        }
        let mut last_readers = vec![None; graph.tensors.len()];
        for (index, operator) in graph.operators.iter().enumerate() {
            for &tensor in &operator.tensors {
                last_readers[tensor] = Some(index);
            }
        }
        Self { graph, states: vec![State::Whole; graph.tensors.len()], outputs, last_readers, facts: Facts::default() }
    }

    /// A unit with no times yet, and the parameters that it reads.
    pub(super) fn walk(&mut self, operators: Range<usize>, role: Role, name: &str) -> (Unit, BTreeSet<usize>) {
        let mut walk = Walk::default();
        for index in operators.clone() {
            self.add_operator(&mut walk, index, role, name);
        }
        if let Some(input) = walk.open_input {
            match role {
                Role::Block => self.obstruct(format!("{name} has a linear layer whose output no second one reads")),
                Role::Edge => walk.unit.backward_sums.push(input.bytes),
            }
        }
        if role == Role::Block && walk.unit.forward_sums.is_empty() {
            self.obstruct(format!("{name} has no pair of linear layers"));
        }
        for &index in &walk.read_parameters {
            let is_split = walk.split_parameters.contains(&index);
            *walk.unit.weights.side(is_split) += weights_of(&self.graph.parameters[index]);
        }
        walk.unit.output = self.crossing(operators.end);
        for index in operators.flat_map(|operator| &self.outputs[operator]) {
            if self.states[*index] == State::Split {
                self.states[*index] = State::Whole;
            }
        }
        (walk.unit, walk.read_parameters)
    }

    fn add_operator(&mut self, walk: &mut Walk, index: usize, role: Role, name: &str) {
        let operator = &self.graph.operators[index];
        // A view moves nothing, and a framework's buffers are neither the model's work nor its activations.
        if self.outputs[index].is_empty() || is_framework_work(operator) {
            return;
        }
        walk.read_parameters.extend(&operator.parameters);
        let parameters = self.parameters_behind(operator);
        let reads_split = operator.tensors.iter().any(|&tensor| self.states[tensor] == State::Split);
        let reads_activations = operator.other_inputs > 0 || self.activations(operator).next().is_some();
        let written: Bytes = self.outputs[index].iter().map(|&tensor| self.size(tensor)).sum();

        let state = if let (Some(&parameter), false) = (parameters.first(), reads_activations) {
            walk.unit.streamed_weights += written * 2.0;
            State::Weight(parameter)
        } else if let Some(shape) = product_shape(operator).filter(|_| !parameters.is_empty()) {
            walk.split_parameters.extend(&parameters);
            self.add_matrix(walk, operator, shape, reads_split, written, role)
        } else if kind_of(operator) == "embedding" && !parameters.is_empty() {
            // Its backward pass fills a gradient as large as the table.
            walk.unit.streamed_weights +=
                parameters.iter().map(|&at| Bytes::from(self.graph.parameters[at].bytes)).sum();
            walk.unit.streamed.whole += written;
            walk.split_parameters.extend(&parameters);
            walk.unit.forward_sums.push(written);
            State::Whole
        } else {
            let is_whole_result = |&tensor: &usize| self.states[tensor] == State::Whole && self.is_trained(tensor);
            if role == Role::Block && reads_split && operator.tensors.iter().any(is_whole_result) {
                self.obstruct(format!("in {name}, {} joins a split tensor and a whole one", operator.name));
            }
            self.note_attention(walk, operator);
            if !is_arithmetic(operator) {
                let read: Bytes = self.activations(operator).map(|tensor| self.size(tensor).min(written * 2.0)).sum();
                *walk.unit.streamed.side(reads_split) += read + written;
            }
            if reads_split { State::Split } else { State::Whole }
        };

        for &tensor in &self.outputs[index] {
            self.states[tensor] = state;
            if self.graph.tensors[tensor].is_kept {
                match state {
                    State::Weight(_) => walk.unit.cast_weights += self.size(tensor),
                    _ => *walk.unit.kept.side(state == State::Split) += self.size(tensor),
                }
            }
        }
    }

    fn add_matrix(
        &mut self,
        walk: &mut Walk,
        operator: &GraphOperator,
        [rows, inner, columns]: [u64; 3],
        reads_split: bool,
        written: Bytes,
        role: Role,
    ) -> State {
        let cut = if reads_split { Cut::Inner } else { Cut::Columns };
        walk.unit.matrices.push(Matrix { rows: rows as f64, inner: inner as f64, columns: columns as f64, cut });
        if reads_split {
            walk.unit.forward_sums.push(written);
            let input = walk.open_input.take().filter(|input| input.needs_gradient);
            walk.unit.backward_sums.extend(input.map(|input| input.bytes));
            walk.narrowest_columns = None;
            return State::Whole;
        }
        // A vocabulary is padded to fit.
        if role == Role::Block {
            self.facts.divided_sizes.insert(("columns of a linear layer", columns));
        }
        walk.narrowest_columns = Some(walk.narrowest_columns.map_or(columns, |narrowest| narrowest.min(columns)));
        if walk.open_input.is_none() {
            let bytes = written * (inner as f64 / columns as f64);
            let needs_gradient = self.activations(operator).any(|tensor| self.is_trained(tensor));
            walk.open_input = Some(Input { bytes, needs_gradient });
            if self.activations(operator).any(|tensor| self.graph.tensors[tensor].is_kept) {
                walk.unit.kept_inputs += bytes;
            }
        }
        State::Split
    }

    /// Attention is split by heads. Keys may have fewer than queries, and be repeated before the operator sees them.
    fn note_attention(&mut self, walk: &Walk, operator: &GraphOperator) {
        let kind = kind_of(operator);
        let Some(&[_, heads, queries, width]) = operator.shapes.first().map(Vec::as_slice) else { return };
        let is_fused = kind.starts_with("_scaled_dot_product");
        if !is_fused && !kind.contains("softmax") {
            return;
        }
        self.facts.sequence_length = Some(queries);
        self.facts.divided_sizes.insert(("attention heads", heads));
        let head_width =
            if is_fused { Some(width) } else { walk.unit.matrices.first().map(|it| it.inner as u64 / heads.max(1)) };
        if let (Some(columns), Some(head_width @ 1..)) = (walk.narrowest_columns, head_width)
            && columns.is_multiple_of(head_width)
            && columns / head_width < heads
        {
            self.facts.divided_sizes.insert(("heads of keys and values", columns / head_width));
        }
    }

    /// The activations that are made before an operator, and read by it or by a later one.
    fn crossing(&self, operator: usize) -> Bytes {
        let made_before = self.outputs[..operator].iter().flatten().copied();
        let crosses = |&tensor: &usize| self.last_readers[tensor] >= Some(operator) && self.is_trained(tensor);
        let crossing: Bytes = made_before.clone().filter(crosses).map(|tensor| self.size(tensor)).sum();
        // Nothing reads the model's own result, and a frozen part's has no gradient.
        if crossing > Bytes::ZERO { crossing } else { made_before.last().map_or(Bytes::ZERO, |last| self.size(last)) }
    }

    fn parameters_behind(&self, operator: &GraphOperator) -> Vec<usize> {
        let mut parameters = operator.parameters.clone();
        for &tensor in &operator.tensors {
            if let State::Weight(parameter) = self.states[tensor] {
                parameters.push(parameter);
            }
        }
        parameters
    }

    fn activations<'b>(&'b self, operator: &'b GraphOperator) -> impl Iterator<Item = usize> + 'b {
        operator.tensors.iter().copied().filter(|&tensor| !matches!(self.states[tensor], State::Weight(_)))
    }

    fn is_trained(&self, tensor: usize) -> bool {
        self.graph.tensors[tensor].needs_gradient && !matches!(self.states[tensor], State::Weight(_))
    }

    fn size(&self, tensor: usize) -> Bytes {
        self.graph.tensors[tensor].bytes.into()
    }

    fn obstruct(&mut self, reason: String) {
        self.facts.obstacle.get_or_insert(reason);
    }
}

pub(super) fn weights_of(parameter: &GraphParameter) -> Weights {
    let bytes = Bytes::from(parameter.bytes);
    if !parameter.is_trained {
        return Weights { bytes, ..Weights::default() };
    }
    Weights {
        bytes,
        gradient_bytes: bytes,
        optimizer_bytes: parameter.optimizer_bytes.into(),
        trained_elements: parameter.elements as f64,
    }
}

/// `addmm` for `aten.addmm.default`.
fn kind_of(operator: &GraphOperator) -> &str {
    operator.name.split('.').nth(1).unwrap_or_default()
}

fn is_framework_work(operator: &GraphOperator) -> bool {
    let has_no_input = operator.tensors.is_empty() && operator.parameters.is_empty() && operator.other_inputs == 0;
    has_no_input || operator.name.starts_with("fsdp.") || operator.name.starts_with("c10d.")
}

fn is_arithmetic(operator: &GraphOperator) -> bool {
    let kind = kind_of(operator);
    kind.ends_with("mm") || kind.contains("convolution") || kind.contains("attention") || kind.contains("attn")
}

/// The rows, the inner size and the columns.
fn product_shape(operator: &GraphOperator) -> Option<[u64; 3]> {
    let factors = match kind_of(operator) {
        "mm" | "_scaled_mm" => operator.shapes.get(..2)?,
        "addmm" | "_addmm_activation" => operator.shapes.get(1..3)?,
        _ => return None,
    };
    match (&factors[0][..], &factors[1][..]) {
        (&[rows, inner], &[_, columns]) if rows.min(inner).min(columns) > 0 => Some([rows, inner, columns]),
        _ => None,
    }
}
