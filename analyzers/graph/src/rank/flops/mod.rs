//! Counts the floating-point operations of matrix products, convolutions and attention from their inputs.
//!
//! A multiplication and its addition are two operations. Nothing here knows how long an operator took.

mod counted;
mod formula;
mod inputs;

pub use counted::{CountedOperator, counted_operators};
