//! Jobs whose steps change in mid-run, and what is said of that.

use expect_test::{Expect, expect};
use marey_diagnose::{Selection, analyze};
use marey_format::Trace;
use marey_format::internal::Recording;
use marey_sketch::gpu::{self, Witness};
use marey_sketch::record;

fn check(recordings: Vec<Recording>, expected: Expect) {
    let analysis = analyze(&Trace::from_recordings(recordings), &Selection::default()).unwrap();
    let lines = analysis.changes.iter().map(|it| format!("{:?} {:?}: {}\n", it.cause, it.ranks, it.text));
    expected.assert_eq(&lines.collect::<String>());
    assert_eq!(analysis.to_string().contains("Changed: since"), !analysis.changes.is_empty());
}

/// From step 60 on, these ranks run another program.
fn job(ranks: &[usize], later: &str) -> Vec<Recording> {
    let usual = "load 3, work 40, all_reduce 7";
    record(3, 100, false, |rank, step| if step >= 60 && ranks.contains(&rank) { later } else { usual }.to_owned())
}

#[test]
fn a_change_on_all_ranks_has_a_cause_and_no_straggler() {
    check(
        job(&[0, 1, 2], "load 41, work 40, all_reduce 7"),
        expect![[r#"
        DataLoading [0, 1, 2]: since step 60 (2023-11-14 22:13 UTC), steps take 76% longer, from 50 to 88 ms, because data loading went from 3.0 to 41 ms on all ranks
    "#]],
    );
    check(
        job(&[0, 1, 2], "load 3, work 40, all_reduce 2, all_reduce 20"),
        expect![[r#"
        Transfer [0, 1, 2]: since step 60 (2023-11-14 22:13 UTC), steps take 30% longer, from 50 to 65 ms, because transfers went from 7.0 to 22 ms on all ranks
    "#]],
    );
    check(
        job(&[0, 1, 2], "load 3, work 25, all_reduce 7"),
        expect![[r#"
        Compute [0, 1, 2]: since step 60 (2023-11-14 22:13 UTC), steps take 30% less, from 50 to 35 ms, because computing went from 40 to 25 ms on all ranks
    "#]],
    );
}

#[test]
fn a_change_on_one_rank_names_it_and_not_the_waiting_of_the_others() {
    check(
        job(&[1], "load 3, contended 40, all_reduce 7"),
        expect![[r#"
        CpuContention [1]: since step 60 (2023-11-14 22:13 UTC), steps take 80% longer, from 50 to 90 ms, because waiting for a CPU went from 0 to 40 ms on rank 1
    "#]],
    );
    let program =
        |rank, step| format!("kernels 4 {}, all_reduce 1, wait, sync", if rank == 2 && step >= 30 { 8 } else { 5 });
    check(
        gpu::record(4, 80, Witness::Light, program),
        expect![[r#"
        Compute [2]: since step 30 (2023-11-14 22:13 UTC), steps take 57% longer, from 21 to 33 ms, because computing went from 20 to 32 ms on rank 2
    "#]],
    );
}

#[test]
fn no_cause_is_named_where_none_accounts_for_the_change() {
    check(
        job(&[0, 1, 2], "load 7, gc 4, work 44, all_reduce 7"),
        expect![[r#"
        Unknown []: since step 60 (2023-11-14 22:13 UTC), steps take 24% longer, from 50 to 62 ms; no one cost accounts for half of that
    "#]],
    );
}

#[test]
fn a_small_change_is_not_reported() {
    check(job(&[0, 1, 2], "load 6, work 40, all_reduce 7"), expect![""]);
}
