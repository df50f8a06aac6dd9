//! What another configuration would give, and which one to choose. Closed forms guide the searches, and every step time
//! that is reported for a trace comes from the replay.
//!
//! Each line imports only from those above it:
//!
//! ```text
//! base/                                             units, limits, notes, annealing
//! measure/                                          what a trace shows
//! model/                                            how a cost changes when the job does
//! predict/  layouts/  elastic/  place/  colocate/   the planners, which never import each other
//! ```
//!
//! This crate serves marey's command line and Python API, and changes without notice.
#![forbid(unsafe_code)]

mod base;
mod colocate;
mod elastic;
mod layouts;
mod measure;
mod model;
mod place;
mod predict;

pub use base::{Config, Error};
pub use colocate::{ColocateRequest, Colocation, colocate};
pub use elastic::{Elastic, ElasticRequest, elastic};
pub use layouts::{Layouts, LayoutsRequest, layouts};
pub use marey_gpus::built_in_gpus;
pub use place::{Features, PlaceRequest, Placement, Placer};
pub use predict::{Measurement, PredictRequest, Predictions, predict, predict_from_table};
