//! What a diagnosis says, as plain data. The fields are the keys of the JSON.
//!
//! Nothing here knows how any of it is found.

mod bottleneck;
mod card;
mod error;
mod finding;
mod place;
mod stragglers;

use std::collections::BTreeSet;

pub use bottleneck::{Bottleneck, Efficiency, Together};
pub(crate) use card::write_cards;
pub use card::{Card, Topic};
pub use error::Error;
pub(crate) use finding::is_most;
pub use finding::{Evidence, Finding, Gpu, Persistence};
pub use place::Place;
pub use stragglers::{CollectiveKind, RankWaiting, Stragglers, Verdict};

/// The items in order, each once.
pub(crate) fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    items.into_iter().collect::<BTreeSet<_>>().into_iter().collect()
}
