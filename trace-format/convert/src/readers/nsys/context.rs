//! What the readers of the tables share.

use marey_format::internal::{Nanos, RankTime};

use super::database::Row;
use super::processes::Processes;
use super::strings::Strings;
use crate::stage::Stage;

/// One export, while it is being read.
pub(super) struct Export<'a> {
    pub processes: Processes,
    pub strings: Strings<'a>,
    pub stage: &'a mut Stage,
}

/// The start and the duration of a row that was asked for its `start` and `end`.
pub(super) fn times(row: &Row) -> Option<(RankTime, Option<Nanos>)> {
    let start = RankTime(row.integer("start")?);
    Some((start, row.integer("end").map(|end| RankTime(end) - start)))
}
