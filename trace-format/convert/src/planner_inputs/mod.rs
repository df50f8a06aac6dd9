//! The small files that the planners take instead of a trace. They have no part in an import.

pub(crate) mod cost_graph;
pub(crate) mod sheet;
