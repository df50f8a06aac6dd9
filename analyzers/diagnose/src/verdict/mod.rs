//! From what the rules propose to what marey says: each proposal is priced by the replay, and the job is judged.
//!
//! This knows no single rule. It sees one job at a time, and `blocks` merges the verdicts on the blocks of a long run.

mod bandwidth;
mod blocks;
mod efficiency;
mod fix_replays;
mod judge;
mod lateness;
mod layout;
mod machines;
mod priced_candidates;
mod priced_faults;
mod slowdown;

pub use bandwidth::Bandwidth;
pub(crate) use blocks::{Block, merge_blocks};
pub(crate) use efficiency::Arithmetic;
pub(crate) use judge::judge;
pub use lateness::late_ranks;
pub(crate) use layout::{Diagnosis, NOTHING_TO_CHANGE, change_card, straggler_card, verdict_cards};
pub(crate) use priced_candidates::{LEADING_FIXES, PricedCandidate, price_candidates, worthwhile_bottlenecks};
