//! A run of a model that stays on one stage: a block, or all that comes before or after the blocks.

use std::ops::{Add, AddAssign};

use crate::base::{Bytes, Quantity};
use crate::measure::Work;

#[derive(Clone, Debug, Default)]
pub(crate) struct Unit {
    pub forward: Work,
    pub backward: Work,
    pub forward_flops: f64,
    /// Its products with a matrix of weights.
    pub matrices: Vec<Matrix>,
    /// What its other operators read and write of activations, and of weights, which no batch size changes.
    pub streamed: Divided<Bytes>,
    pub streamed_weights: Bytes,
    pub weights: Divided<Weights>,
    /// The activations that wait for the backward pass.
    pub kept: Divided<Bytes>,
    /// The size of those that are inputs of products which are split by columns. Every rank needs them whole.
    pub kept_inputs: Bytes,
    /// The copies of weights in another type that wait for it too.
    pub cast_weights: Bytes,
    /// What the next unit reads of this one and of those before it.
    pub output: Bytes,
    /// The partial results that the ranks of a tensor-parallel group must sum.
    pub forward_sums: Vec<Bytes>,
    pub backward_sums: Vec<Bytes>,
}

/// What follows the model. Its sizes are a guess from the model's result, since the graph ends there.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Loss {
    pub forward: Work,
    pub backward: Work,
    pub input: Bytes,
    /// At the start of the backward pass.
    pub peak: Bytes,
}

/// An input of `rows` by `inner`, times weights of `inner` by `columns`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Matrix {
    pub rows: f64,
    pub inner: f64,
    pub columns: f64,
    pub cut: Cut,
}

/// How tensor parallelism divides a matrix of weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cut {
    /// Each rank makes some of the output's columns.
    Columns,
    /// Each rank reads some of the input's columns, and the outputs are summed.
    Inner,
}

/// What tensor parallelism splits among its ranks, and what it leaves whole on each.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Divided<T> {
    pub split: T,
    pub whole: T,
}

impl<T> Divided<T> {
    pub(super) fn side(&mut self, is_split: bool) -> &mut T {
        if is_split { &mut self.split } else { &mut self.whole }
    }
}

impl<Q: Quantity> Divided<Q> {
    pub(crate) fn total(self) -> Q {
        self.split + self.whole
    }

    pub(crate) fn scaled(self, factors: Divided<f64>) -> Q {
        self.split * factors.split + self.whole * factors.whole
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Weights {
    pub bytes: Bytes,
    pub gradient_bytes: Bytes,
    pub optimizer_bytes: Bytes,
    pub trained_elements: f64,
}

impl Weights {
    pub(crate) fn times(self, factor: f64) -> Self {
        Self {
            bytes: self.bytes * factor,
            gradient_bytes: self.gradient_bytes * factor,
            optimizer_bytes: self.optimizer_bytes * factor,
            trained_elements: self.trained_elements * factor,
        }
    }
}

impl Divided<Weights> {
    /// What one rank holds, with this factor on the matrices that are split.
    pub(crate) fn held(self, split_factor: f64) -> Weights {
        self.split.times(split_factor) + self.whole
    }
}

impl Add for Weights {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            bytes: self.bytes + other.bytes,
            gradient_bytes: self.gradient_bytes + other.gradient_bytes,
            optimizer_bytes: self.optimizer_bytes + other.optimizer_bytes,
            trained_elements: self.trained_elements + other.trained_elements,
        }
    }
}

impl AddAssign for Weights {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}
