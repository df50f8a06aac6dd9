//! Traces that released versions stored. They are never regenerated: every later release must open them whole.

use marey_format::Trace;
use marey_format::internal::check;

/// Two ranks of DDP on Gloo. Rank 1 was killed inside an all-reduce, so it has journals and no parts.
const VERSION_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/version-1");

#[test]
fn version_1_opens_whole() {
    let report = check(VERSION_1.as_ref()).unwrap();
    assert_eq!((report.valid, report.rows), (true, 634));
    let trace = Trace::open(VERSION_1).unwrap();
    assert_eq!(trace.ranks(), [0, 1]);
    assert_eq!(*trace.processes()[1].groups["0"].ranks, [0, 1]);
    assert_eq!(["steps", "spans"].map(|table| trace.events(table).unwrap().rows.len()), [6, 556]);

    let collectives = trace.events("collectives").unwrap().rows;
    let of_rank_1 = collectives.iter().filter(|row| row.rank == 1);
    assert_eq!(
        of_rank_1.map(|row| (row.step, row.name.as_deref().unwrap(), row.duration_ns)).collect::<Vec<_>>(),
        [
            (Some(0), "all_reduce", Some(23_641_401)),
            (Some(1), "broadcast", Some(570_531)),
            (Some(1), "broadcast", Some(202_322)),
            (Some(1), "all_reduce", Some(6_672_292)),
            (Some(2), "all_reduce", Some(1_041_123)),
            (None, "all_reduce", None),
        ]
    );
}

/// Two ranks of NCCL that shared an H200.
#[test]
fn version_1_from_a_gpu_opens_whole() {
    let folder = format!("{VERSION_1}-gpu");
    let report = check(folder.as_ref()).unwrap();
    assert_eq!((report.valid, report.rows), (true, 757));
    let trace = Trace::open(folder).unwrap();
    assert_eq!(["kernels", "collectives", "syncs"].map(|table| trace.events(table).unwrap().rows.len()), [70, 16, 120]);
}
