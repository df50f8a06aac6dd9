//! What all views look up about a job, and which of its ranks share a row. Nothing here knows any one picture.

mod folding;
mod lookup;

pub(crate) use folding::{chunks_of_hosts, marey_rows, ranks_in_words};
pub(crate) use lookup::{Call, Member, Scene};
