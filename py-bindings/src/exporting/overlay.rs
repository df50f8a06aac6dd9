//! What the analysis adds to a Perfetto file: aligned clocks, the critical path, and who waited for whom.

use std::collections::BTreeMap;

use marey_convert::{ClockMap, CollectiveId, ExtraFlow, ExtraSlice, ExtraTrack, Overlay};
use marey_diagnose::{CollectiveResult, Results};
use marey_format::internal::Nanos;

pub(super) fn overlay(results: &Results) -> Overlay {
    let clocks = results.clocks.iter().map(|&(process, fit)| {
        (process, ClockMap { anchor: fit.at, offset: Nanos(0) - fit.offset, rate: 1.0 - fit.drift })
    });
    Overlay { clocks: clocks.collect(), tracks: path_tracks(results), flows: flows(&results.collectives) }
}

/// A track for each rank that the critical path crosses.
fn path_tracks(results: &Results) -> Vec<ExtraTrack> {
    let mut slices_by_rank = BTreeMap::<_, Vec<_>>::new();
    for path in &results.paths {
        for segment in &path.segments {
            let label = &segment.label;
            let kind = label.kind.in_words();
            slices_by_rank.entry(label.rank.0).or_default().push(ExtraSlice {
                name: if label.name.is_empty() { kind.to_owned() } else { label.name.clone() },
                category: format!("critical path: {kind}"),
                step: Some(path.step.0),
                start_ns: results.rank_time(segment.start_ns).0,
                end_ns: results.rank_time(segment.end_ns).0,
            });
        }
    }
    let track = |(rank, slices)| ExtraTrack { rank, name: "Critical path".to_owned(), slices };
    slices_by_rank.into_iter().map(track).collect()
}

/// An arrow from the last rank to arrive at each collective to each of the others.
fn flows(collectives: &[CollectiveResult]) -> Vec<ExtraFlow> {
    let id = |member: &CollectiveResult| Some(CollectiveId { process: member.process, launch_id: member.launch_id? });
    let mut flows = Vec::new();
    for members in collectives.chunk_by(|a, b| a.collective == b.collective) {
        let Some((last, others)) = members.split_last() else { continue };
        flows.extend(others.iter().filter_map(|other| Some(ExtraFlow { from: id(last)?, to: id(other)? })));
    }
    flows
}
