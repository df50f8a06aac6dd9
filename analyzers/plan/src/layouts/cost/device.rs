//! How a device's speed depends on the size of its work.

use crate::base::{Bytes, Time};
use crate::layouts::workload::{Cut, Matrix, Workload};
use crate::model::REACHED_BANDWIDTH;

/// The multiplications that a device does while it moves one element: a CPU core, and a GPU that the table lacks.
const BALANCE_OF_A_CPU: f64 = 8.0;
const BALANCE_OF_A_GPU: f64 = 150.0;
/// A copy reads and writes.
pub(super) const MOVES_OF_A_COPY: f64 = 2.0;
/// A GPU computes a product in tiles, and some multiprocessors idle in the last wave of them. That costs about as much
/// as this many more elements in the output.
const IDLE_ELEMENTS_OF_A_GPU: f64 = 30.0 * 128.0 * 128.0;

#[derive(Clone, Copy)]
pub(crate) struct Device {
    balance: f64,
    is_a_gpu: bool,
    /// To read or to write a byte of memory, in nanoseconds.
    ns_per_byte: f64,
    /// On all its computing.
    pub(super) pace: f64,
}

impl Device {
    pub(crate) fn new(workload: &Workload) -> Self {
        let element_bytes = workload.precision.element_bytes();
        let is_a_gpu = workload.is_on_gpus;
        if let Some(gpu) = &workload.gpu {
            let ns_per_byte = 1.0 / (REACHED_BANDWIDTH * gpu.bandwidth_gb_per_second);
            let balance = gpu.peak_flops_per_ns(workload.precision) / 2.0 * ns_per_byte * element_bytes;
            return Self { balance, is_a_gpu, ns_per_byte, pace: workload.pace };
        }
        // With no ratings, the speed of memory follows from that of the recorded products.
        let balance = if is_a_gpu { BALANCE_OF_A_GPU } else { BALANCE_OF_A_CPU };
        let flops: f64 = workload.recorded_units().map(|unit| unit.forward_flops).sum();
        let products = workload.recorded_units().map(|unit| unit.forward.weight_products + unit.forward.other_products);
        let ns_per_multiplication = products.sum::<Time>().0 / (flops / 2.0).max(1.0);
        Self { balance, is_a_gpu, ns_per_byte: balance * ns_per_multiplication / element_bytes, pace: workload.pace }
    }

    pub(crate) fn slower_by(self, factor: f64) -> Self {
        Self { pace: self.pace * factor, ..self }
    }

    pub(super) fn time_to_move(&self, bytes: Bytes) -> Time {
        Time(bytes.0 * self.ns_per_byte * self.pace)
    }

    /// The factor on the time of some products, when their rows and the sides that are cut change by these factors.
    pub(super) fn product_factor(&self, matrices: &[Matrix], rows_factor: f64, cut_factor: f64) -> f64 {
        if matrices.is_empty() {
            return rows_factor;
        }
        let resized = |matrix: &Matrix| {
            let rows = matrix.rows * rows_factor;
            match matrix.cut {
                Cut::Columns => Matrix { rows, columns: matrix.columns * cut_factor, ..*matrix },
                Cut::Inner => Matrix { rows, inner: matrix.inner * cut_factor, ..*matrix },
            }
        };
        let recorded: f64 = matrices.iter().map(|&matrix| self.effort(matrix)).sum();
        matrices.iter().map(|matrix| self.effort(resized(matrix))).sum::<f64>() / recorded
    }

    /// In multiplications.
    fn effort(&self, Matrix { rows, inner, columns, .. }: Matrix) -> f64 {
        if !self.is_a_gpu {
            // A CPU first copies the weights from memory into tiles, and then multiplies.
            return (MOVES_OF_A_COPY * self.balance + rows) * inner * columns;
        }
        // A GPU moves the three matrices while it multiplies, as in the model of another GPU.
        let multiplications = (rows * columns + IDLE_ELEMENTS_OF_A_GPU) * inner;
        let moved = rows * inner + inner * columns + rows * columns;
        multiplications.hypot(self.balance * moved)
    }
}
