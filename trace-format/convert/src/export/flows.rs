//! Arrows between slices.

use marey_format::internal::{Span, Spans, Table, words};
use rustc_hash::FxHashMap;

use super::canvas::{End, Extent, FlowEnd};

/// The ends for `from` and for `to`. Viewers drop a flow that runs back in time, which a skewed clock can ask for.
pub(super) fn link(id: u64, name: &'static str, from: Extent, to: Extent) -> [FlowEnd; 2] {
    let end = |is_arrival, time| FlowEnd { id, name, is_arrival, time };
    let just_after = from.start.saturating_add(1);
    match to.end {
        End::At(last) if to.start <= from.start && just_after < last => [end(false, from.start), end(true, just_after)],
        _ if to.start < from.start => [end(true, from.start), end(false, to.start)],
        _ => [end(false, from.start), end(true, to.start)],
    }
}

/// The row of the API call with each correlation id. An id that separate calls share identifies none.
pub(super) fn launches(spans: &Spans) -> FxHashMap<i64, usize> {
    let is_call = |&at: &usize| spans.kind.get(at) == words::API;
    let mut calls: Vec<_> =
        (0..spans.len()).filter(is_call).filter_map(|at| Some((spans.correlation.get(at)?, at))).collect();
    calls.sort_unstable();
    let end = |span: &Span| span.duration_ns.map_or(i64::MAX, |duration| (span.start_ns + duration).0);
    let outermost = |sharing: &[(i64, usize)]| {
        // The runtime's call and the driver's inside it are one launch.
        let rows = || sharing.iter().map(|&(_, at)| (at, spans.row(at)));
        let (at, outer) = rows().min_by_key(|(_, span)| (span.start_ns, std::cmp::Reverse(end(span))))?;
        rows().all(|(_, span)| span.start_ns.0 <= end(&outer)).then_some((sharing[0].0, at))
    };
    calls.chunk_by(|a, b| a.0 == b.0).filter_map(outermost).collect()
}
