//! The search for the best placement: starts by dynamic programming or list scheduling, then annealing from them.
//!
//! It sees only a `Problem`, and knows no trace, file or module's name. The same seed gives the same answer on any
//! machine.

mod balance;
mod best_cut;
mod cut_points;
mod list_schedule;
mod moves;
mod orders;
mod walks;

pub(super) use orders::{in_order_of_use, random_order};
pub(super) use walks::search;
