//! A recorded model as a row of units, each with its times, weights and activations, and how tensor parallelism cuts it.
//!
//! All of it is for one pass of the recorded size, on a rank that is split as the recorded ones were.

mod assemble;
mod blocks;
mod dataflow;
mod model_unit;
mod recorded_stage;

pub(super) use assemble::{Workload, read_workload};
pub(super) use model_unit::{Cut, Divided, Loss, Matrix, Unit, Weights};
