//! A problem from what the user has: a trace with its model's graph, or a graph whose costs are given.
//!
//! Nothing here knows how good a placement is, or how one is reported.

mod device_defaults;
mod from_costs;
mod from_recording;
mod labelled;
mod layer_graph;
mod layers;
mod node_order;
mod torch_settings;

pub(super) use from_costs::problem_from_costs;
pub(super) use from_recording::problem_from_trace;
pub(super) use labelled::{Label, LabelledProblem};
pub(super) use layers::LayerId;
pub(super) use torch_settings::{device_map, split_spec};
