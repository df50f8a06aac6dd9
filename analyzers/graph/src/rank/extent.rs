//! The time that rows cover.

use std::ops::Range;

use marey_format::internal::{Nanos, RankTime, Table, Tables};

/// The time that a row covers, unless it is unfinished or no clock could have given it.
#[inline]
pub fn extent(start: RankTime, duration: Option<Nanos>) -> Option<Range<RankTime>> {
    const YEAR_2116: u64 = 1 << 62;
    const HUNDRED_DAYS: i64 = 1 << 53;
    let duration = duration?;
    let is_possible = (0..HUNDRED_DAYS).contains(&duration.0) && start.0.unsigned_abs() < YEAR_2116;
    is_possible.then(|| start..start + duration)
}

/// The extent of a single moment.
pub(super) fn instant(time: RankTime) -> Option<Range<RankTime>> {
    extent(time, Some(Nanos(0)))
}

/// The time from a recording's first row to the end of its last.
pub fn whole_extent(tables: &Tables) -> Option<Range<RankTime>> {
    let spans = tables.spans.rows().filter_map(|row| extent(row.start_ns, row.duration_ns));
    let kernels = tables.kernels.rows().filter_map(|row| extent(row.start_ns?, row.duration_ns));
    let collectives = tables.collectives.rows().filter_map(|row| extent(row.start_ns?, row.duration_ns));
    let launches = tables.collectives.launch_ns.iter().flatten().filter_map(instant);
    let times = spans.chain(kernels).chain(collectives).chain(launches);
    let whole = times.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))?;
    (!whole.is_empty()).then_some(whole)
}
