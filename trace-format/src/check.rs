//! Validating a trace, and sealing what a dead process left behind.

use crate::stored::{REPAIRED, TORN_BATCHES};
use crate::warning::{Warning, Warnings};
use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::Error;
use crate::error::printable;
use crate::files::read_journal;
use crate::folder::Folder;
use crate::gaps::describe_gaps;
use crate::journal::FullJournal;
use crate::layout::{Layout, STARTS};
use crate::names::Names;
use crate::process::Process;
use crate::read::Recording;
use crate::schema::{Collectives, Steps, TABLES};
use crate::seal::{seal_observed, write_part};
use crate::table::Table;
use crate::time::Nanos;

#[derive(Debug, Default, Serialize)]
pub struct CheckReport {
    pub valid: bool,
    pub attempts: usize,
    pub processes: usize,
    pub rows: usize,
    /// The processes that this call closed.
    pub repaired: Vec<String>,
    /// Each breach of the format.
    pub problems: Vec<String>,
    #[serde(flatten)]
    pub warnings: Warnings,
}

/// Reads every row of every attempt.
pub fn check(path: &Path) -> Result<CheckReport, Error> {
    let folder = Folder::open(path)?;
    let mut report = CheckReport { attempts: folder.attempts.len(), ..CheckReport::default() };
    report.problems.clone_from(&folder.damage);
    for (number, attempt) in folder.attempts.iter().enumerate() {
        let prefix = if folder.attempts.len() > 1 { format!("attempt {number}: ") } else { String::new() };
        for warning in describe_gaps(attempt) {
            report.warnings.add(warning.kind, format!("{prefix}{warning}"));
        }
        for process in attempt {
            let recording = folder.reader(process).read(None)?;
            report.processes += 1;
            report.rows += recording.tables.row_count();
            let problems = breaches(&recording).into_iter().chain(recording.damage.iter().map(Warning::to_string));
            report.problems.extend(problems.map(|problem| format!("{prefix}{problem}")));
        }
    }
    for line in &mut report.problems {
        *line = printable(line);
    }
    report.valid = report.problems.is_empty();
    Ok(report)
}

fn breaches(Recording { process, tables, .. }: &Recording) -> Vec<String> {
    let negative = |duration: &Option<Nanos>| duration.is_some_and(|duration| duration.0 < 0);
    let durations = [
        &tables.steps.duration_ns,
        &tables.spans.duration_ns,
        &tables.kernels.duration_ns,
        &tables.collectives.duration_ns,
    ];
    let mut seen = HashSet::new();
    let outside = |rank: &i32| *rank < 0 || process.world_size.is_some_and(|world| *rank >= world);
    let counts = [
        (durations.iter().flat_map(|column| column.iter()).filter(negative).count(), "negative duration(s)"),
        (
            tables.steps.step.iter().filter(|&step| step.is_none() || !seen.insert(step)).count(),
            "step(s) with no number of their own",
        ),
        (
            tables.collectives.peer.iter().flatten().chain([process.rank]).filter(outside).count(),
            "rank(s) outside the world size",
        ),
    ];
    let found = counts.into_iter().filter(|(count, _)| *count > 0);
    found.map(|(count, what)| format!("rank {}: {count} {what}", process.rank)).collect()
}

/// Seals the journals of every process that died, and then checks. Touches nothing if any process still records.
pub fn repair(path: &Path) -> Result<CheckReport, Error> {
    let folder = Folder::open(path)?;
    if let Some(live) = folder.attempts.iter().flatten().find(|process| process.is_recording()) {
        return Err(Error::StillRecording { path: path.to_owned(), process: printable(&live.name) });
    }
    // Copied and not moved, since this folder may itself be a copy.
    for process in folder.attempts.iter().flatten().filter(|it| !it.closed && !folder.is_out_of_reach(it)) {
        let Some(spool) = &process.spool else { continue };
        folder.layout.create_folders()?;
        Layout { spool: Some(spool.folder.clone()), ..folder.layout.clone() }.copy_from_spool(&process.name)?;
        Process { spool: None, ..process.clone() }.save(&folder.layout)?;
    }
    let folder = Folder::open(path)?;
    // The others are left for a repair on their own machines.
    let processes = || folder.attempts.iter().flatten().filter(|process| !folder.is_out_of_reach(process));
    let has_journal = |process: &Process| {
        folder.files[&process.name].values().flat_map(|parts| parts.values()).any(|files| files.journal.is_some())
    };
    let mut repaired = Vec::new();
    for process in processes().filter(|process| !process.closed || has_journal(process)) {
        close(&folder, process)?;
        repaired.push(printable(&process.name));
    }
    Ok(CheckReport { repaired, ..check(path)? })
}

/// Each step can be repeated, so a repair that is itself killed can be run again.
fn close(folder: &Folder, process: &Process) -> Result<(), Error> {
    let (layout, files) = (&folder.layout, &folder.files[&process.name]);
    layout.create_folders()?;
    let (mut reader, mut names) = (folder.reader(process), Names::default());
    let last_step = reader.table::<Steps>(&mut names).step.iter().flatten().max();
    let unfinished_step = Some(last_step.map_or(0, |step| step.saturating_add(1)));
    let finished = reader.table::<Collectives>(&mut names);
    let mut unfinished = reader.unfinished(&finished, &mut names);
    let part_of = |table, part| FullJournal { table, process: process.name.clone(), part };
    let remove = |path: &PathBuf| fs::remove_file(path).map_err(Error::io(path));

    let mut torn_batches = 0;
    for &table in TABLES {
        let no_parts = [(0, Default::default())].into();
        let retired = process.retired.as_ref().and_then(|it| it.parts.get(table.name).copied()).unwrap_or(0);
        for (&part, found) in files.get(table.name).unwrap_or(&no_parts).range(retired..) {
            if found.sealed.is_some() {
                found.journal.iter().try_for_each(remove)?;
            } else {
                match seal_observed(layout, &part_of(table, part), process.rank, unfinished_step, &mut |_| {}) {
                    Ok((_, is_torn)) => torn_batches += u64::from(is_torn),
                    // The journal stays, since sealing would drop the rows after the damage, and the sign of it.
                    Err(Error::Damaged { .. }) => {}
                    Err(error) => return Err(error),
                }
            }
        }
    }
    if !unfinished.is_empty() {
        for row in 0..unfinished.len() {
            unfinished.step.set(row, unfinished.step.get(row).filter(|&step| Some(step) <= last_step));
        }
        let last = files.get(Collectives::SPEC.name).and_then(|parts| parts.keys().next_back()).unwrap_or(&0);
        let retired = process.retired.as_ref().and_then(|it| it.parts.get(Collectives::SPEC.name).copied());
        let batch = unfinished.to_batch(process.rank, &process.name, &names);
        write_part(
            layout,
            &part_of(Collectives::SPEC, last.saturating_add(1).max(retired.unwrap_or(0))),
            &mut |_| {},
            |sink| sink(batch),
        )?;
    }
    let starts = files.get(STARTS).into_iter().flat_map(|parts| parts.values());
    for journal in starts.filter_map(|files| files.journal.as_ref()) {
        if read_journal(journal, &mut |_| Ok(())).is_ok() {
            remove(journal)?;
        }
    }

    let mut closed = Process { closed: true, ..process.clone() };
    if !process.closed {
        closed.warnings.push(REPAIRED.to_owned());
    }
    if torn_batches > 0 {
        *closed.losses.entry(TORN_BATCHES.to_owned()).or_default() += torn_batches;
    }
    closed.save(layout)
}
