//! `graphs/<process>.json`: one forward pass of a model, with what each operator reads and keeps.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelGraph {
    /// What the `module` column calls the model. All paths here are relative to it.
    pub root: String,
    /// One for each call, outer ones first.
    pub modules: Vec<ModuleCall>,
    /// In the order in which they ran.
    pub operators: Vec<GraphOperator>,
    pub tensors: Vec<GraphTensor>,
    pub parameters: Vec<GraphParameter>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ModuleCall {
    pub path: String,
    /// Its operators, as a range of indices.
    pub first: usize,
    pub end: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GraphOperator {
    pub name: String,
    pub tensors: Vec<usize>,
    pub parameters: Vec<usize>,
    /// How many tensors it reads that came from outside the model.
    pub other_inputs: usize,
    /// Of the tensors among its arguments, as far as this rank holds them.
    pub shapes: Vec<Vec<u64>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GraphTensor {
    pub producer: usize,
    pub bytes: u64,
    /// Still held when the pass ended, which is for the backward pass.
    pub is_kept: bool,
    pub needs_gradient: bool,
}

/// A parameter or a buffer.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GraphParameter {
    /// Several, if it is tied.
    pub names: Vec<String>,
    /// As the operators read it: gathered if FSDP shards it, and this rank's part under tensor parallelism.
    pub bytes: u64,
    pub elements: u64,
    pub is_trained: bool,
    pub optimizer_bytes: u64,
}

impl ModelGraph {
    /// What is wrong with it, if its indices cannot be followed.
    pub(crate) fn fault(&self) -> Option<&'static str> {
        if self.operators.is_empty() {
            Some("it has no operators")
        } else if self.has_dangling_index() {
            Some("it has an index that leads nowhere")
        } else if self.has_cycle() {
            Some("it has a cycle: an operator reads what a later one makes")
        } else {
            None
        }
    }

    fn has_dangling_index(&self) -> bool {
        let operators = self.operators.len();
        let mut tensors_read = self.operators.iter().flat_map(|operator| &operator.tensors);
        let mut parameters_read = self.operators.iter().flat_map(|operator| &operator.parameters);
        self.modules.iter().any(|call| call.first > call.end || call.end > operators)
            || self.tensors.iter().any(|tensor| tensor.producer >= operators)
            || tensors_read.any(|&tensor| tensor >= self.tensors.len())
            || parameters_read.any(|&parameter| parameter >= self.parameters.len())
    }

    fn has_cycle(&self) -> bool {
        let mut operators = self.operators.iter().enumerate();
        operators.any(|(index, operator)| operator.tensors.iter().any(|&tensor| self.tensors[tensor].producer >= index))
    }
}
