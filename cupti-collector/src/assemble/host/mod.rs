//! Steps and spans, from the rings' records alone. Nothing here knows of collectives or devices.

pub(super) mod blocks;
mod forward_operators;
mod shapes;
pub(crate) mod spans;
pub(crate) mod stack_samples;
pub(crate) mod steps;
