//! The parts of an export that its files do not show. Whole exports are in `tests/integration/exports.rs`.

use std::collections::BTreeSet;

use marey_format::internal::{
    Allocation, Collective, DeviceSample, Kernel, LiveBlock, Span, StackSample, Step, Synchronization, TABLES,
    ThreadTime,
};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::canvas::{End, Extent};
use super::lanes;
use crate::round_trip::columns::Row;

#[test]
fn every_column_of_the_format_is_exported() {
    fn of<R: Row>(in_fields: &[&'static str]) -> (&'static str, BTreeSet<&'static str>) {
        (R::TABLE, R::COLUMNS.iter().chain(in_fields).copied().chain(["start_ns", "duration_ns"]).collect())
    }
    let exported = [
        of::<Step>(&[]),
        of::<Span>(&["name", "kind"]),
        of::<Kernel>(&["name", "kind"]),
        of::<Collective>(&["op"]),
        of::<ThreadTime>(&[]),
        of::<Synchronization>(&["kind"]),
        of::<DeviceSample>(&[]),
        of::<Allocation>(&[]),
        of::<StackSample>(&[]),
        of::<LiveBlock>(&[]),
    ];
    let declared = TABLES.iter().map(|table| (table.name, table.columns.iter().map(|column| column.name).collect()));
    assert_eq!(declared.collect::<Vec<_>>(), exported);
}

#[test]
fn slices_that_never_end_take_a_bounded_number_of_lanes() {
    let lanes = lanes::spread((0..1000).map(|start| (Extent { start, end: End::Never }, ())).collect(), false);
    assert_eq!((lanes.len(), lanes.iter().map(Vec::len).sum()), (32, 1000));
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_slices_of_a_lane_nest(
        times in prop::collection::vec((0..40_i64, prop::option::weighted(0.9, 0..20_i64)), 0..40),
        may_nest: bool,
    ) {
        let extent = |&(start, length): &(i64, Option<i64>)| {
            Extent { start, end: length.map_or(End::Never, |length| End::At(start + length)) }
        };
        let lanes = lanes::spread(times.iter().map(extent).zip(0..).collect(), may_nest);
        let mut kept = lanes.concat();
        kept.sort_by_key(|&(_, index)| index);
        prop_assert_eq!(kept, times.iter().map(extent).zip(0..).collect::<Vec<_>>());
        for lane in lanes {
            for (index, (earlier, _)) in lane.iter().enumerate() {
                for (later, _) in &lane[index + 1..] {
                    let is_inside = later.last() <= earlier.last() && (may_nest || later.last() == later.start);
                    prop_assert!(earlier.start <= later.start && (earlier.last() <= later.start || is_inside));
                }
            }
        }
    }
}
