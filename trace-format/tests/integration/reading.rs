use std::fs;
use std::path::Path;
use std::sync::Arc;

use arrow_array::{ArrayRef, Float64Array, Int64Array, LargeStringArray, RecordBatch, UInt8Array};
use marey_format::Trace;
use marey_format::internal::*;

use crate::common::*;

fn two_ranks() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, rank) in [("a", 0), ("b", 1)] {
        write_closed(folder.path(), Process { world_size: Some(2), ..process(name, rank, (0, 9)) }, 3);
    }
    folder
}

fn write_parquet(path: &Path, columns: Vec<(&str, ArrayRef)>) {
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let mut writer =
        parquet::arrow::ArrowWriter::try_new(fs::File::create(path).unwrap(), batch.schema(), None).unwrap();
    writer.write(&batch).unwrap();
    writer.close().unwrap();
}

/// The ranks of each attempt.
fn attempts(processes: Vec<Process>) -> Vec<Vec<i32>> {
    let folder = tempfile::tempdir().unwrap();
    processes.into_iter().for_each(|process| write_closed(folder.path(), process, 1));
    let opened = (0..).map_while(|attempt| Trace::open_attempt(folder.path(), attempt).ok());
    opened.map(|trace| trace.processes().iter().map(|process| process.rank).collect()).collect()
}

#[test]
fn processes_are_one_attempt_only_if_nothing_speaks_against_it() {
    let [a, b] = [process("a", 0, (0, 100)), process("b", 1, (1, 100))];
    assert_eq!(attempts(vec![a.clone(), b.clone()]), [[0, 1]]);
    assert_eq!(attempts(vec![a.clone(), process("b", 1, (200, 300))]), [[0], [1]]);
    assert_eq!(attempts(vec![a.clone(), process("b", 0, (1, 100))]), [[0], [0]]);
    let restarted = |process: &Process, count| Process { restart_count: Some(count), ..process.clone() };
    assert_eq!(attempts(vec![restarted(&a, 0), restarted(&b, 1)]), [[0], [1]]);
    assert_eq!(attempts(vec![restarted(&a, 0), b.clone()]), [[0, 1]]);
    let of_job =
        |name: &str, rank, job: &str| Process { job_id: Some(job.into()), ..process(name, rank, (rank.into(), 100)) };
    assert_eq!(
        attempts(vec![of_job("a", 0, "x"), of_job("b", 0, "y"), of_job("c", 1, "x"), of_job("d", 1, "y")]),
        [[0, 1], [0, 1]]
    );
}

#[test]
fn a_process_that_records_again_stays_in_its_attempt() {
    let again = |name, lifetime| Process { os_process: Some(OsProcess::default()), ..process(name, 0, lifetime) };
    assert_eq!(attempts(vec![again("a", (0, 1)), again("b", (500, 501))]), [[0, 0]]);
}

#[test]
fn the_latest_attempt_with_a_finished_step_is_opened_and_named() {
    let folder = tempfile::tempdir().unwrap();
    for (index, step_count) in [1, 2, 0].into_iter().enumerate() {
        write_closed(
            folder.path(),
            process(&format!("p{index}"), 0, (index as i64 * 100, index as i64 * 100)),
            step_count,
        );
    }
    let trace = Trace::open(folder.path()).unwrap();
    assert_eq!(step_numbers(&trace), [0, 1]);
    assert!(trace.warnings()[0].contains("this is attempt 1"));
    assert!(Trace::open_attempt(folder.path(), 3).unwrap_err().to_string().ends_with("its attempts are 0 to 2"));
}

#[test]
fn a_part_with_any_byte_changed_never_costs_another_rank_its_rows() {
    let folder = two_ranks();
    let path = folder.path().join("steps/b-00000.parquet");
    let whole = fs::read(&path).unwrap();
    for index in (0..whole.len()).step_by(3) {
        let mut damaged = whole.clone();
        damaged[index] ^= 0x55;
        fs::write(&path, damaged).unwrap();
        let rows = Trace::open(folder.path()).unwrap().events("steps").unwrap().rows;
        assert_eq!(rows.iter().filter(|row| row.rank == 0).count(), 3);
    }
    fs::write(&path, &whole[..whole.len() / 2]).unwrap();
    assert!(check(folder.path()).unwrap().problems[0].contains("b-00000.parquet is damaged"));
}

#[test]
fn what_is_missing_is_named() {
    let folder = two_ranks();
    fs::remove_file(folder.path().join("spans/a-00000.parquet")).unwrap();
    assert_eq!(check(folder.path()).unwrap().problems, ["rank 0: 1 part(s) of `spans` are missing"]);
    fs::write(folder.path().join("processes/b.json"), "{").unwrap();
    let trace = Trace::open(folder.path()).unwrap();
    assert_eq!(trace.ranks(), [0]);
    assert!(trace.warnings()[0].contains("b.json is damaged"));
    assert_eq!(trace.warnings()[1], "rank 1 of 2 left no recording");
}

#[test]
fn a_higher_version_is_refused_by_name() {
    let folder = two_ranks();
    fs::write(folder.path().join("processes/b.json"), r#"{"format_version": 2, "rank": "new"}"#).unwrap();
    assert!(Trace::open(folder.path()).unwrap_err().to_string().contains("b.json has format version 2"));
}

#[test]
fn a_folder_that_is_no_trace_gives_one_message() {
    let folder = tempfile::tempdir().unwrap();
    assert!(Trace::open(folder.path()).unwrap_err().to_string().contains("it has no processes/*.json"));
    assert!(Trace::open(folder.path().join("absent")).unwrap_err().to_string().contains("it does not exist"));
}

#[test]
fn another_tools_types_and_extra_files_read_like_our_own() {
    let folder = two_ranks();
    let columns: Vec<(_, ArrayRef)> = vec![
        ("colour", Arc::new(UInt8Array::from(vec![1, 2, 3]))),
        ("name", Arc::new(LargeStringArray::from(vec![Some("mm"), Some("add"), None]))),
        ("kind", Arc::new(LargeStringArray::from(vec!["operator"; 3]))),
        ("step", Arc::new(UInt8Array::from(vec![0, 1, 1]))),
        ("start_ns", Arc::new(Int64Array::from(vec![1, 11, 12]))),
        ("duration_ns", Arc::new(Float64Array::from(vec![5.0, f64::NAN, 1.0]))),
    ];
    write_parquet(&folder.path().join("spans/a-00000.parquet"), columns);
    fs::create_dir(folder.path().join("moods")).unwrap();
    for stray in ["moods/a-00000.parquet", "spans/._a-00001.parquet", "processes/._a.json"] {
        fs::write(folder.path().join(stray), "not ours").unwrap();
    }
    let events = Trace::open(folder.path()).unwrap().events("spans").unwrap();
    let rows: Vec<_> = events.rows.iter().map(|row| (row.name.as_deref(), row.step, row.duration_ns)).collect();
    assert_eq!(rows, [(Some("mm"), Some(0), Some(5)), (Some("add"), Some(1), None)]);
    assert_eq!(events.warnings, ["rank 0: 1 rows of `spans` lack a required value"]);
}

#[test]
fn a_process_file_saved_by_another_tool_reads_the_same() {
    let folder = two_ranks();
    let text = "\u{feff}{\"format_version\": 1.0,\r\n\"rank\": 1.0, \"closed\": true, \"os_process\": {\"pid\": null}}";
    for bytes in [text.as_bytes().to_vec(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        fs::write(folder.path().join("processes/b.json"), bytes).unwrap();
        let trace = Trace::open(folder.path()).unwrap();
        assert_eq!((trace.ranks(), trace.warnings()), (vec![0, 1], &[][..]));
    }
}

#[test]
fn text_from_a_trace_cannot_drive_a_terminal() {
    let folder = tempfile::tempdir().unwrap();
    write_closed(folder.path(), Process { warnings: vec!["\x1b[2J".into()], ..process("p", 0, (0, 1)) }, 1);
    assert_eq!(Trace::open(folder.path()).unwrap().warnings(), ["rank 0: \\u{1b}[2J"]);
}

#[test]
fn an_excerpt_holds_the_last_steps_across_parts_and_journals() {
    let (folder, process) = (tempfile::tempdir().unwrap(), process("p", 3, (0, 1)));
    let (layout, mut journals) = begin(folder.path(), &process, 1);
    for first in [0, 4, 8] {
        journals.append(Steps::SPEC, &steps(&process, first..first + 4)).unwrap();
        if first < 8 {
            seal(&layout, &journals.rotate()[0].0, 3, None).unwrap();
        }
    }
    let message = encode_excerpt(&read_last_steps(&layout, &process, 5).unwrap()).unwrap();
    assert!(decode_excerpt(message[..message.len() - 1].to_vec()).is_err());
    let trace = Trace::from_recordings(vec![decode_excerpt(message).unwrap()]);
    assert_eq!((trace.ranks(), step_numbers(&trace)), (vec![3], vec![7, 8, 9, 10, 11]));
}

#[test]
fn the_last_rows_follow_an_open_journal_or_a_sealed_one() {
    for is_sealed in [false, true] {
        let (folder, process) = (tempfile::tempdir().unwrap(), process("p", 0, (0, 1)));
        let (layout, mut journals) = begin(folder.path(), &process, u64::MAX);
        journals.append(Steps::SPEC, &steps(&process, 0..2)).unwrap();
        let mut to_seal = Vec::new();
        if is_sealed {
            to_seal.extend(journals.rotate().into_iter().map(|(journal, _)| journal));
        }
        to_seal.extend(journals.finish(&[2..3, 3..5].map(|numbers| (Steps::SPEC, steps(&process, numbers)))));
        assert_eq!(to_seal.last().unwrap().table.name, "steps");
        for journal in to_seal {
            seal(&layout, &journal, 0, None).unwrap();
        }
        Process { closed: true, parts: journals.part_counts(), ..process }.save(&layout).unwrap();

        let trace = Trace::open(folder.path()).unwrap();
        assert_eq!(step_numbers(&trace), [0, 1, 2, 3, 4]);
        assert!(trace.warnings().is_empty());
        assert_eq!(fs::read_dir(folder.path().join("steps")).unwrap().count(), 1 + usize::from(is_sealed));
    }
}
