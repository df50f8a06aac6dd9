//! From what the rules propose to what marey says: each proposal is priced by the replay, and the job is judged.
//!
//! This knows no single rule. It sees one job at a time, and `blocks` merges the verdicts on the blocks of a long run.

mod bandwidth;
mod blocks;
mod bottlenecks;
mod judge;
mod lateness;
mod layout;
mod machines;
mod priced_faults;
mod slowdown;

pub use bandwidth::Bandwidth;
pub(crate) use blocks::{Block, merge_blocks};
pub(crate) use bottlenecks::{PricedCandidate, price_candidates, worthwhile_bottlenecks};
pub(crate) use judge::judge;
pub use lateness::late_ranks;
pub(crate) use layout::{bottleneck_cards, change_card, straggler_card, verdict_cards};
