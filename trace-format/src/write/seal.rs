//! Turning a journal into a Parquet part, so that a reader counts each row once wherever the writer dies.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, ArrayRef, Int32Array, Int64Array, RecordBatch};
use arrow_buffer::{BooleanBuffer, NullBuffer};

use super::append::FullJournal;
use super::encode::{encode, encode_batch};
use crate::base::error::Error;
use crate::files::decoding::Sink;
use crate::files::journal::{Tail, read_journal};
use crate::files::layout::Layout;
use crate::files::replace::create_like;
use crate::tables::declare::TableSpec;
use crate::tables::null_columns::NullColumns;

pub struct Sealed {
    /// The size of the part.
    pub bytes: u64,
    /// The journal's last batch was cut short, and is lost.
    pub was_torn: bool,
}

/// The points between which a crash leaves different files behind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SealStage {
    Writing,
    Synced,
    Renamed,
    JournalDeleted,
}

/// Seals a journal and returns the part's size. Its rows get `rank`, which may have been learnt since they were
/// written, and lose their step if it is `unfinished_step`.
pub fn seal(layout: &Layout, journal: &FullJournal, rank: i32, unfinished_step: Option<i64>) -> Result<u64, Error> {
    seal_observed(layout, journal, rank, unfinished_step, &mut |_| {}).map(|sealed| sealed.bytes)
}

/// Also reports each stage, so that tests can kill the process there.
pub fn seal_observed(
    layout: &Layout,
    journal: &FullJournal,
    rank: i32,
    unfinished_step: Option<i64>,
    observe: &mut dyn FnMut(SealStage),
) -> Result<Sealed, Error> {
    let source = layout.journal(journal.table.name, &journal.process, journal.part);
    let mut tail = None;
    let bytes = write_part(layout, journal, observe, |sink| {
        let mut pass_on = |batch| sink(finalise(&batch, journal.table, rank, unfinished_step, &source)?);
        match read_journal(&source, &mut pass_on) {
            Ok(end) => tail = Some(end),
            // A table whose rows are all last rows has no journal. Nor has one with no rows, which gets an empty part.
            Err(error) if error.is_not_found() => {}
            Err(error) => return Err(error),
        }
        journal.last_rows.iter().cloned().try_for_each(pass_on)
    })?;
    if tail.is_some() {
        sync_folder(layout, journal.table);
        match fs::remove_file(&source).map_err(Error::io(&source)) {
            Err(error) if !error.is_not_found() => return Err(error),
            _ => {}
        }
    }
    observe(SealStage::JournalDeleted);
    Ok(Sealed { bytes, was_torn: tail == Some(Tail::Torn) })
}

/// A part's name must outlive a power cut before the journal's rows go. Some file systems cannot sync a folder.
pub(crate) fn sync_folder(layout: &Layout, table: &TableSpec) {
    drop(File::open(layout.root.join(table.name)).and_then(|folder| folder.sync_all()));
}

/// Writes a part of a trace that no reader can see yet, and so needs no journal.
pub fn write_whole_part(
    layout: &Layout,
    table: &TableSpec,
    (process, part): (&str, u32),
    rows: RecordBatch,
) -> Result<(), Error> {
    let path = layout.part(table.name, process, part);
    encode_batch(File::create(&path).map_err(Error::io(&path))?, table, &path, rows)
}

/// Makes a part appear whole or not at all, and returns its size.
pub(crate) fn write_part(
    layout: &Layout,
    part: &FullJournal,
    observe: &mut dyn FnMut(SealStage),
    fill: impl FnOnce(&mut Sink) -> Result<(), Error>,
) -> Result<u64, Error> {
    let journal = layout.without_spool().journal(part.table.name, &part.process, part.part);
    let draft = journal.with_extension("tmp");
    let mut has_rows = false;
    // The draft is made only after the encoding, so an interrupt leaves none.
    let mut encoded = Vec::new();
    let outcome = encode(&mut encoded, part.table, &draft, |sink| {
        fill(&mut |batch| {
            has_rows = true;
            sink(batch)
        })
    });
    let outcome = outcome.and_then(|()| {
        let model = if journal.exists() { journal } else { layout.process_file(&part.process) };
        let mut file = create_like(&draft, &model).map_err(Error::io(&draft))?;
        file.write_all(&encoded).map_err(Error::io(&draft))?;
        observe(SealStage::Writing);
        // Most tables of most jobs are empty, and a power cut can take nothing from those.
        if has_rows {
            file.sync_data().map_err(Error::io(&draft))?;
        }
        observe(SealStage::Synced);
        let target = layout.part(part.table.name, &part.process, part.part);
        fs::rename(&draft, &target).map_err(Error::io(&target))
    });
    if let Err(error) = outcome {
        drop(fs::remove_file(&draft));
        return Err(error);
    }
    observe(SealStage::Renamed);
    Ok(encoded.len() as u64)
}

/// A journal's batch as the part holds it.
fn finalise(
    batch: &RecordBatch,
    table: &TableSpec,
    rank: i32,
    unfinished_step: Option<i64>,
    path: &Path,
) -> Result<RecordBatch, Error> {
    let schema = table.schema();
    let mut columns: Vec<ArrayRef> = Vec::new();
    let mut nulls = NullColumns::new(batch.num_rows());
    for field in schema.fields() {
        // A journal lacks the columns of imports, and those added since it was written.
        let column = batch.column_by_name(field.name()).cloned();
        let column = column.unwrap_or_else(|| nulls.get(field.data_type()));
        columns.push(match (field.name().as_str(), column.as_primitive_opt::<Int64Type>(), unfinished_step) {
            ("rank", ..) => Arc::new(Int32Array::from_value(rank, batch.num_rows())),
            ("step", Some(steps), Some(unfinished)) => Arc::new(without_step(steps, unfinished)),
            _ => column,
        });
    }
    RecordBatch::try_new(schema, columns).map_err(|error| Error::damaged(path, error))
}

fn without_step(steps: &Int64Array, unfinished: i64) -> Int64Array {
    let values = steps.values();
    let is_finished = BooleanBuffer::collect_bool(values.len(), |row| values[row] != unfinished);
    Int64Array::new(values.clone(), NullBuffer::union(steps.nulls(), Some(&is_finished.into())))
}
