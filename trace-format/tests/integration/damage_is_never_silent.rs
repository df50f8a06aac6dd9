//! Whichever byte of a part or a journal changes, a reader gets the same rows or is told.

use std::fs;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use marey_format::Trace;
use marey_format::internal::*;

use crate::common::*;

/// The rows of `steps`, or `None` if damage was reported.
fn read(trace: &Trace) -> Option<String> {
    let recording = trace.read(0).unwrap();
    let rows: Vec<_> = recording.tables.steps.rows().collect();
    recording.damage.is_empty().then(|| format!("{rows:?}"))
}

/// Flips a bit of each byte of `file` in turn, and returns how many of those changes went unreported.
fn change_every_byte(folder: &Path, file: &Path, steps: Range<i64>) -> usize {
    let trace = Trace::open(folder).unwrap().within(steps);
    let (whole, expected) = (fs::read(file).unwrap(), read(&trace).unwrap());
    let writer = fs::OpenOptions::new().write(true).open(file).unwrap();
    let mut unreported = 0;
    for (at, byte) in (0..).zip(whole) {
        writer.write_all_at(&[byte ^ (1 << (at % 7))], at).unwrap();
        if let Some(rows) = read(&trace) {
            assert_eq!(rows, expected, "byte {at}");
            unreported += 1;
        }
        writer.write_all_at(&[byte], at).unwrap();
    }
    unreported
}

#[test]
fn no_change_to_a_part_changes_its_rows_in_silence() {
    let (folder, process) = (tempfile::tempdir().unwrap(), process("p", 0, (0, 1)));
    let (layout, mut journals) = begin(folder.path(), &process, u64::MAX);
    journals.append(Steps::SPEC, &steps(&process, 0..20)).unwrap();
    seal(&layout, &journals.rotate()[0].0, 0, None).unwrap();
    let part = files_in(&folder.path().join("steps")).remove(0);
    // With a range, the statistics decide what is read. Only the 8 bytes that announce the stamp may change unnoticed.
    assert_eq!(change_every_byte(folder.path(), &part, 5..8), 8);
}

#[test]
fn no_change_to_a_journal_changes_its_rows_in_silence() {
    let (folder, process) = (tempfile::tempdir().unwrap(), process("p", 0, (0, 1)));
    let (_, mut journals) = begin(folder.path(), &process, u64::MAX);
    for numbers in [0..2, 2..4] {
        journals.append(Steps::SPEC, &steps(&process, numbers)).unwrap();
    }
    let journal = files_in(&folder.path().join("journals")).remove(0);
    // The same holds for the first stamp here. Once there has been one, the others must be there too.
    assert!(change_every_byte(folder.path(), &journal, 0..4) <= 8);
}

#[test]
fn a_repair_keeps_a_journal_that_is_damaged_in_the_middle() {
    let (folder, process) = (tempfile::tempdir().unwrap(), process("p", 0, (0, 1)));
    let (_, mut journals) = begin(folder.path(), &process, u64::MAX);
    let mut ends = Vec::new();
    for numbers in [0..2, 2..4, 4..6] {
        journals.append(Steps::SPEC, &steps(&process, numbers)).unwrap();
        ends.push(journals.bytes() as usize);
    }
    let journal = files_in(&folder.path().join("journals")).remove(0);
    let mut bytes = fs::read(&journal).unwrap();
    bytes[ends[1] - 1] ^= 1;
    fs::write(&journal, &bytes).unwrap();

    let report = repair(folder.path()).unwrap();
    assert!(!report.valid && report.problems[0].contains("do not match their checksum"), "{report:?}");
    assert_eq!(fs::read(&journal).unwrap(), bytes);
    assert_eq!(step_numbers(&Trace::open(folder.path()).unwrap()), [0, 1]);
}
