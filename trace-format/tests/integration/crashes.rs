//! Wherever a writer dies, each row is read once, before and after a repair.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use marey_format::internal::*;
use marey_format::{Error, Trace};

use crate::common::*;

/// The other half of the test below, which runs it in a process of its own.
#[test]
#[ignore = "it waits to be killed"]
fn seal_until_told_to_stop() {
    let (Ok(folder), Ok(last_stage)) = (std::env::var("FOLDER"), std::env::var("STAGE")) else { return };
    let process = Process { os_process: OsProcess::current(), ..process("p", 0, (0, 1)) };
    let (layout, mut journals) = begin(folder.as_ref(), &process, 1);
    let [first, _] = [0..3, 3..5].map(|numbers| {
        journals.append(Steps::SPEC, &steps(&process, numbers)).unwrap();
        journals.rotate().remove(0).0
    });
    let pause = |stage: &str| {
        if stage == last_stage {
            println!("\nreached");
            std::thread::sleep(std::time::Duration::from_secs(60));
        }
    };
    pause("Journalled");
    seal_observed(&layout, &first, 0, None, &mut |stage| pause(&format!("{stage:?}"))).unwrap();
}

#[test]
fn a_kill_at_each_stage_of_sealing_loses_and_doubles_nothing() {
    for stage in ["Journalled", "Writing", "Synced", "Renamed", "JournalDeleted"] {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        let mut writer = Command::new(std::env::current_exe().unwrap())
            .args(["seal_until_told_to_stop", "--ignored", "--nocapture"])
            .envs([("FOLDER", folder.as_os_str()), ("STAGE", stage.as_ref())])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        assert!(
            BufReader::new(writer.stdout.as_mut().unwrap()).lines().any(|line| line.unwrap() == "reached"),
            "{stage}"
        );
        if cfg!(target_os = "linux") {
            let before = files_in(&folder.join("journals"));
            assert!(matches!(repair(folder), Err(Error::StillRecording { .. })), "{stage}");
            assert_eq!(files_in(&folder.join("journals")), before);
        }
        writer.kill().unwrap();
        writer.wait().unwrap();

        let trace = Trace::open(folder).unwrap();
        assert_eq!(step_numbers(&trace), [0, 1, 2, 3, 4], "{stage}");
        assert!(trace.warnings()[0].contains("cut short"));
        let report = repair(folder).unwrap();
        assert!(report.valid && report.repaired == ["p"], "{stage}: {report:?}");
        assert!(report.warnings.texts()[0].contains("cut short"));
        assert_eq!(step_numbers(&Trace::open(folder).unwrap()), [0, 1, 2, 3, 4], "{stage}");
        assert!(files_in(&folder.join("journals")).is_empty(), "{stage}");
        assert!(TABLES.iter().all(|table| !files_in(&folder.join(table.name)).is_empty()));
        assert!(repair(folder).unwrap().repaired.is_empty());
    }
}

#[test]
fn a_journal_cut_at_any_byte_keeps_its_whole_batches_and_counts_the_torn_one() {
    let (folder, process) = (tempfile::tempdir().unwrap(), process("p", 0, (0, 1)));
    let (_, mut journals) = begin(folder.path(), &process, u64::MAX);
    journals.append(Steps::SPEC, &steps(&process, 0..2)).unwrap();
    let path = files_in(&folder.path().join("journals")).remove(0);
    let first_batch_end = std::fs::metadata(&path).unwrap().len() as usize;
    journals.append(Steps::SPEC, &steps(&process, 2..4)).unwrap();
    let whole = std::fs::read(&path).unwrap();

    for length in 0..whole.len() {
        std::fs::write(&path, &whole[..length]).unwrap();
        let events = Trace::open(folder.path()).unwrap().events("steps").unwrap();
        assert_eq!(events.rows.len(), if length < first_batch_end { 0 } else { 2 }, "cut at {length}");
        if length >= first_batch_end {
            assert_eq!(events.warnings.len(), usize::from(length > first_batch_end), "cut at {length}");
        }
    }
    assert!(repair(folder.path()).unwrap().warnings.texts().contains(&"rank 0: 1 torn batches dropped".to_owned()));
}

#[test]
fn a_collective_is_unfinished_only_if_it_never_finished() {
    let (folder, process) = (tempfile::tempdir().unwrap(), process("p", 0, (0, 1)));
    let (_, mut journals) = begin(folder.path(), &process, u64::MAX);
    let batch = |rows: &[(i64, Option<i64>, Option<i64>)]| {
        let mut table = Collectives::default();
        for &(id, start, duration) in rows {
            let (start_ns, duration_ns) = (start.map(RankTime), duration.map(Nanos));
            table.push(Collective {
                launch_id: Some(id),
                op: words::BARRIER,
                start_ns,
                duration_ns,
                ..Collective::default()
            });
        }
        table.to_batch(0, "p", &Names::default())
    };
    journals.note_unfinished(&batch(&[(1, Some(10), None), (2, None, None)])).unwrap();
    journals.append(Collectives::SPEC, &batch(&[(1, Some(10), Some(5))])).unwrap();
    journals.note_unfinished(&batch(&[(2, Some(20), None)])).unwrap();

    for _ in 0..2 {
        let rows = Trace::open(folder.path()).unwrap().events("collectives").unwrap().rows;
        let times: Vec<_> = rows.iter().map(|row| (row.start_ns, row.duration_ns)).collect();
        assert_eq!(times, [(Some(10), Some(5)), (Some(20), None)]);
        assert!(repair(folder.path()).unwrap().valid);
    }
}

#[test]
fn a_process_on_another_host_is_live_while_its_heartbeat_is_fresh() {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
    for (silent_s, is_live) in [(5, true), (120, false)] {
        let folder = tempfile::tempdir().unwrap();
        begin(folder.path(), &process("p", 0, (0, now - silent_s)), 1);
        assert_eq!(repair(folder.path()).is_err(), is_live);
    }
}
