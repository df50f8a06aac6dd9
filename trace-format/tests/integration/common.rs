use std::path::Path;

use marey_format::Trace;
use marey_format::internal::*;

pub(crate) const SECOND: i64 = 1_000_000_000;

/// A process that died long ago, on another machine.
pub(crate) fn process(name: &str, rank: i32, lifetime_s: (i64, i64)) -> Process {
    let [started_ns, updated_ns] = [lifetime_s.0, lifetime_s.1].map(|seconds| Some(RankTime(seconds * SECOND)));
    Process { started_ns, updated_ns, ..Process::new(name, rank) }
}

pub(crate) fn begin(folder: &Path, process: &Process, part_bytes: u64) -> (Layout, Journals) {
    let layout = Layout::new(folder);
    layout.create_folders().unwrap();
    process.save(&layout).unwrap();
    (layout.clone(), Journals::new(layout, &process.name, part_bytes))
}

pub(crate) fn steps(process: &Process, numbers: std::ops::Range<i64>) -> arrow_array::RecordBatch {
    let mut table = Steps::default();
    for step in numbers {
        table.push(Step {
            step: Some(step),
            start_ns: RankTime(step * 10),
            duration_ns: Some(Nanos(10)),
            ..Step::default()
        });
    }
    table.to_batch(process.rank, &process.name, &Names::default())
}

/// A whole recording of this many steps.
pub(crate) fn write_closed(folder: &Path, process: Process, step_count: i64) {
    let (layout, mut journals) = begin(folder, &process, u64::MAX);
    journals.append(Steps::SPEC, &steps(&process, 0..step_count)).unwrap();
    for journal in journals.finish(&[]) {
        seal(&layout, &journal, process.rank, None).unwrap();
    }
    Process { closed: true, ..process }.save(&layout).unwrap();
}

pub(crate) fn step_numbers(trace: &Trace) -> Vec<i64> {
    trace.events("steps").unwrap().rows.iter().filter_map(|row| row.step).collect()
}

pub(crate) fn files_in(folder: &Path) -> Vec<std::path::PathBuf> {
    let mut files: Vec<_> = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}
