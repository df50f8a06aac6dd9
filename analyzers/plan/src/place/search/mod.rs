//! The search for the best placement: starts by dynamic programming or list scheduling, then annealing from them.
//!
//! It sees only a `Problem`, and knows no trace, file or module's name. The same seed gives the same answer on any
//! machine.
//!
//! For throughput, dynamic programming finds the best cut of a topological order for every way of using the devices.
//! That is the model's own order, or up to 64 random ones of a benchmark's graph. A long order is cut among some
//! hundreds of places, and then among places ever nearer to those cuts, so the time grows linearly with the graph. For
//! latency, list scheduling puts each node where it finishes first and fits. Annealing then moves runs of nodes for a
//! fixed number of steps, with the replay as its score for pipelines and latency.

mod balance;
mod best_cut;
mod cut_points;
mod list_schedule;
mod moves;
mod orders;
mod walks;

pub(super) use orders::{in_order_of_use, random_order};
pub(super) use walks::search;
