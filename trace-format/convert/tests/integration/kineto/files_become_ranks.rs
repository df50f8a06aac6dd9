use expect_test::{Expect, expect};
use serde_json::json;

use super::common::try_import;

/// A profile of one step, 100 us long, if it has a number.
fn profile(rank: Option<i32>, pid: i32, second: i64, step: Option<i64>) -> Vec<u8> {
    let event = |name: String, offset: i64| json!({"ph": "X", "cat": "cpu_op", "name": name, "pid": pid, "tid": 1, "ts": second * 1_000_000 + offset, "dur": 100 - offset});
    let steps = step.map(|step| event(format!("ProfilerStep#{step}"), 0));
    let events: Vec<_> = steps.into_iter().chain([event("a".into(), 1), event("b".into(), 50)]).collect();
    json!({"distributedInfo": {"rank": rank}, "traceEvents": events}).to_string().into_bytes()
}

#[track_caller]
fn check(files: &[(&str, Vec<u8>)], expected: Expect) {
    let files: Vec<_> = files.iter().map(|(name, bytes)| (*name, &bytes[..])).collect();
    let lines = match try_import(&files) {
        Ok(imported) => {
            let ranks = imported.recordings.iter().map(|recording| {
                let steps: Vec<_> = recording.tables.steps.step.iter().flatten().collect();
                format!("{} {} {steps:?}", recording.process.rank, recording.process.source.as_ref().unwrap().file)
            });
            ranks.chain(imported.warnings).collect()
        }
        Err(error) => {
            let file_name = |word: &str| word.rsplit('/').next().unwrap().to_owned();
            vec![error.to_string().split(' ').map(file_name).collect::<Vec<_>>().join(" ")]
        }
    };
    expected.assert_eq(&(lines.join("\n") + "\n"));
}

#[test]
fn the_files_of_one_rank_are_its_windows() {
    let files = [
        ("late/r1.json", profile(Some(1), 8, 20, Some(8))),
        ("early/r1.json", profile(Some(1), 8, 10, Some(3))),
        ("early/r0.json", profile(Some(0), 7, 10, Some(3))),
        ("notes.txt", b"not a trace".to_vec()),
        ("graph.json", br#"{"schema": "1", "nodes": []}"#.to_vec()),
    ];
    check(
        &files,
        expect![[r#"
        0 r0.json [3]
        1 r1.json [3]
        1 r1.json [8]
    "#]],
    );
}

#[test]
fn two_runs_of_one_rank_do_not_share_step_numbers() {
    check(
        &[("a", profile(Some(0), 7, 10, Some(3))), ("b", profile(Some(0), 8, 20, Some(3)))],
        expect![[r#"
        0 a [3]
        0 b [4]
        rank 0: its files repeat step numbers, as two runs would; the later steps were numbered onwards
    "#]],
    );
    check(
        &[("a", profile(Some(0), 7, 10, None)), ("b", profile(Some(0), 7, 20, None))],
        expect![[r#"
        0 a [0]
        0 b [1]
    "#]],
    );
}

#[test]
fn files_without_a_rank_are_never_merged_in_silence() {
    let same_process_id = profile(None, 7, 10, Some(3));
    check(
        &[("node10.json", same_process_id.clone()), ("node9.json", same_process_id.clone())],
        expect![[r#"
        0 node9.json [3]
        1 node10.json [3]
        ranks 0, 1: its file does not say which rank it is, so the number is a guess from its name or order
    "#]],
    );
    check(
        &[("rank-5.json", same_process_id), ("other.json", profile(Some(0), 8, 10, Some(3)))],
        expect![[r#"
        0 other.json [3]
        5 rank-5.json [3]
        rank 5: its file does not say which rank it is, so the number is a guess from its name or order
    "#]],
    );
    check(
        &[("a.json", profile(None, 7, 10, Some(3))), ("b.json", profile(None, 7, 20, Some(8)))],
        expect![[r#"
        0 a.json [3]
        0 b.json [8]
        rank 0: its file does not say which rank it is, so the number is a guess from its name or order
    "#]],
    );
    check(
        &[("a.json", profile(None, 7, 10, Some(3))), ("b.json", profile(None, 7, 20, Some(3)))],
        expect![[r#"
        0 a.json [3]
        1 b.json [3]
        ranks 0, 1: its file does not say which rank it is, so the number is a guess from its name or order
    "#]],
    );
}

#[test]
fn a_copy_is_skipped_and_a_rival_is_refused() {
    let original = profile(Some(0), 7, 10, Some(3));
    check(
        &[("a.json", original.clone()), ("a.json.bak", original.clone())],
        expect![[r#"
        0 a.json [3]
        rank 0: a.json.bak was skipped, because it is a copy of a.json
    "#]],
    );
    check(
        &[("a.json", original), ("b.json", profile(Some(0), 8, 10, Some(3)))],
        expect![[r#"
        a.json and b.json both cover rank 0 at the same time; import one run at a time
    "#]],
    );
}

#[test]
fn a_rank_that_wrote_nothing_is_mentioned() {
    check(
        &[("rank0.json", profile(Some(0), 7, 10, Some(3))), ("rank1.json", Vec::new())],
        expect![[r#"
        0 rank0.json [3]
        rank 0: rank1.json was skipped, because it is empty
    "#]],
    );
}

#[test]
fn a_file_that_lost_its_base_time_takes_its_neighbours() {
    let ending = |rank| {
        let mut bytes = profile(Some(rank), 7, 10, Some(3));
        bytes.splice(bytes.len() - 1.., *b",\"baseTimeNanoseconds\":1700000000000000000}");
        bytes
    };
    let cut = ending(1);
    let imported = try_import(&[("a", &ending(0)), ("b", &cut[..cut.len() - 35])]).unwrap();
    let starts: Vec<_> = imported.recordings.iter().map(|recording| recording.tables.steps.start_ns.get(0).0).collect();
    assert_eq!(starts, [1_700_000_010_000_000_000; 2]);
}
