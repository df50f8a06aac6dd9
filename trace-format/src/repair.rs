//! Sealing what a dead process left behind. Each step can be repeated, so a repair that is itself killed can be run
//! again.

use std::fs;
use std::path::Path;

use crate::base::error::{Error, printable};
use crate::check::{CheckReport, check};
use crate::description::process::Process;
use crate::description::stored::{REPAIRED, TORN_BATCHES};
use crate::files::journal::read_journal;
use crate::files::layout::{Layout, PartFiles, STARTS};
use crate::folder::Folder;
use crate::tables::declare::{Table, TableSpec};
use crate::tables::names::Names;
use crate::tables::schema::{Collectives, Steps, TABLES};
use crate::write::append::FullJournal;
use crate::write::seal::{seal_observed, sync_folder, write_part};

/// Seals the journals of every process that died, and then checks. Touches nothing if any process still records.
pub fn repair(path: &Path) -> Result<CheckReport, Error> {
    let folder = Folder::open(path)?;
    if let Some(live) = folder.processes().find(|process| process.is_recording()) {
        return Err(Error::StillRecording { path: path.to_owned(), process: printable(&live.name) });
    }
    fetch_spooled_journals(&folder)?;

    let folder = Folder::open(path)?;
    let mut repaired = Vec::new();
    for process in folder.processes() {
        // A process whose spool is out of reach is left for a repair on its own machine.
        if !folder.is_out_of_reach(process) && (!process.closed || has_journal(&folder, process)) {
            close(&folder, process)?;
            repaired.push(printable(&process.name));
        }
    }
    Ok(CheckReport { repaired, ..check(path)? })
}

/// The journals are copied and not moved, since this folder may itself be a copy.
fn fetch_spooled_journals(folder: &Folder) -> Result<(), Error> {
    for process in folder.processes() {
        let Some(spool) = &process.spool else { continue };
        if process.closed || folder.is_out_of_reach(process) {
            continue;
        }
        folder.layout.create_folders()?;
        Layout { spool: Some(spool.folder.clone()), ..folder.layout.clone() }.copy_from_spool(&process.name)?;
        Process { spool: None, ..process.clone() }.save(&folder.layout)?;
    }
    Ok(())
}

fn has_journal(folder: &Folder, process: &Process) -> bool {
    let mut parts = folder.files[&process.name].values().flat_map(|parts| parts.values());
    parts.any(|files| files.journal.is_some())
}

fn close(folder: &Folder, process: &Process) -> Result<(), Error> {
    folder.layout.create_folders()?;
    let mut reader = folder.reader(process);
    let mut names = Names::default();
    let last_step = reader.table::<Steps>(&mut names).step.iter().flatten().max();
    let finished = reader.table::<Collectives>(&mut names);
    let unfinished = reader.unfinished(&finished, &mut names);

    let unfinished_step = last_step.map_or(0, |step| step.saturating_add(1));
    let mut torn_batches = 0;
    for table in TABLES {
        torn_batches += seal_table(folder, process, table, unfinished_step)?;
    }
    if !unfinished.is_empty() {
        write_unfinished(folder, process, unfinished, &names, last_step)?;
    }
    remove_journals_of_starts(folder, process)?;

    let mut closed = Process { closed: true, ..process.clone() };
    if !process.closed {
        closed.warnings.push(REPAIRED.to_owned());
    }
    if torn_batches > 0 {
        *closed.losses.entry(TORN_BATCHES.to_owned()).or_default() += torn_batches;
    }
    closed.save(&folder.layout)
}

/// Returns how many of the table's journals were torn. A table with no files gets an empty part.
fn seal_table(
    folder: &Folder,
    process: &Process,
    table: &'static TableSpec,
    unfinished_step: i64,
) -> Result<u64, Error> {
    let only_first_part = [(0, PartFiles::default())].into();
    let parts = folder.files[&process.name].get(table.name).unwrap_or(&only_first_part);
    let mut torn_batches = 0;
    for (&part, files) in parts.range(process.deleted_parts(table.name)..) {
        if files.sealed.is_some() {
            if let Some(superseded) = &files.journal {
                fs::remove_file(superseded).map_err(Error::io(superseded))?;
            }
            continue;
        }
        let journal = FullJournal::new(table, &process.name, part);
        match seal_observed(&folder.layout, &journal, process.rank, Some(unfinished_step), &mut |_| {}) {
            Ok(sealed) => torn_batches += u64::from(sealed.was_torn),
            // The journal stays, since sealing would drop the rows after the damage, and the sign of it.
            Err(Error::Damaged { .. }) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(torn_batches)
}

/// The collectives that never finished get a part of their own, after all others.
fn write_unfinished(
    folder: &Folder,
    process: &Process,
    mut rows: Collectives,
    names: &Names,
    last_step: Option<i64>,
) -> Result<(), Error> {
    for row in 0..rows.len() {
        if rows.step.get(row) > last_step {
            rows.step.set(row, None);
        }
    }
    let table = Collectives::SPEC;
    let parts = folder.files[&process.name].get(table.name);
    let last_part = parts.and_then(|parts| parts.keys().next_back()).unwrap_or(&0);
    let part = last_part.saturating_add(1).max(process.deleted_parts(table.name));
    let batch = rows.to_batch(process.rank, &process.name, names);
    let id = FullJournal::new(table, &process.name, part);
    write_part(&folder.layout, &id, &mut |_| {}, |sink| sink(batch))?;
    sync_folder(&folder.layout, table);
    Ok(())
}

/// A damaged one stays, as the sign that starts are missing.
fn remove_journals_of_starts(folder: &Folder, process: &Process) -> Result<(), Error> {
    let Some(parts) = folder.files[&process.name].get(STARTS) else { return Ok(()) };
    for journal in parts.values().filter_map(|files| files.journal.as_ref()) {
        if read_journal(journal, &mut |_| Ok(())).is_ok() {
            fs::remove_file(journal).map_err(Error::io(journal))?;
        }
    }
    Ok(())
}
