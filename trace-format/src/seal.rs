//! Turning a journal into a Parquet part, so that a reader counts each row once wherever the writer dies.

mod permissions;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, Int32Array, Int64Array, RecordBatch, new_null_array};
use arrow_buffer::{BooleanBuffer, NullBuffer};
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder};

use crate::files::checksums::part::write_checksummed;
use crate::files::{Sink, Tail, read_journal};
use crate::journal::FullJournal;
use crate::layout::Layout;
use crate::schema::SOURCE_IDS;
use crate::table::{TableSpec, VERSION_KEY};
use crate::{Error, FORMAT_VERSION};
use permissions::create_like;

const ROW_GROUP_ROWS: usize = 131_072;

/// Columns whose values seldom repeat but lie close together.
const DELTA_ENCODED: &[&str] = &[
    "start_ns",
    "duration_ns",
    "launch_ns",
    "launch_id",
    "correlation",
    "awaited_correlation",
    "sequence",
    "cpu_ns",
    "run_queue_ns",
    "busy_ns",
    "allocated_bytes",
    "gc_ns",
    "data_loading_ns",
];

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
    seal_observed(layout, journal, rank, unfinished_step, &mut |_| {}).map(|(bytes, _)| bytes)
}

/// Also reports each stage, and whether the journal was torn.
pub fn seal_observed(
    layout: &Layout,
    journal: &FullJournal,
    rank: i32,
    unfinished_step: Option<i64>,
    observe: &mut dyn FnMut(SealStage),
) -> Result<(u64, bool), Error> {
    let source = layout.journal(journal.table.name, &journal.process, journal.part);
    let mut tail = Tail::Whole;
    let bytes = write_part(layout, journal, observe, |sink| {
        match read_journal(&source, &mut |batch| sink(settle(&batch, journal.table, rank, unfinished_step, &source)?)) {
            Err(error) if error.is_not_found() => Ok(()),
            read => read.map(|end| tail = end),
        }
    })?;
    match fs::remove_file(&source).map_err(Error::io(&source)) {
        Err(error) if !error.is_not_found() => return Err(error),
        _ => observe(SealStage::JournalDeleted),
    }
    Ok((bytes, tail == Tail::Torn))
}

/// Writes a part of a trace that no reader can see yet, and so needs no journal.
pub fn write_whole_part(
    layout: &Layout,
    table: &TableSpec,
    (process, part): (&str, u32),
    rows: RecordBatch,
) -> Result<(), Error> {
    let path = layout.part(table.name, process, part);
    // Counting nulls is free where there is nothing else, and lets a reader pass over the column.
    let (schema, mut properties) = (rows.schema(), properties());
    for (field, _) in schema.fields().iter().zip(rows.columns()).filter(|(_, it)| it.null_count() == it.len()) {
        properties = properties.set_column_statistics_enabled(field.name().as_str().into(), EnabledStatistics::Chunk);
    }
    encode_with(properties, File::create(&path).map_err(Error::io(&path))?, table, &path, |sink| sink(rows))
}

/// Makes a part appear whole or not at all.
pub(crate) fn write_part(
    layout: &Layout,
    part: &FullJournal,
    observe: &mut dyn FnMut(SealStage),
    fill: impl FnOnce(&mut Sink) -> Result<(), Error>,
) -> Result<u64, Error> {
    let draft = layout.without_spool().journal(part.table.name, &part.process, part.part).with_extension("tmp");
    let target = layout.part(part.table.name, &part.process, part.part);
    let journal = draft.with_extension("arrows");
    let description = layout.processes().join(format!("{}.json", part.process));
    let mut has_rows = false;
    let written = (|| {
        // The draft is made only afterwards, so an interrupt leaves none.
        let mut encoded = Vec::new();
        encode(&mut encoded, part.table, &draft, |sink| {
            fill(&mut |batch| {
                has_rows = true;
                sink(batch)
            })
        })?;
        let model = if journal.exists() { &journal } else { &description };
        let mut file = create_like(&draft, model).map_err(Error::io(&draft))?;
        file.write_all(&encoded).map_err(Error::io(&draft))?;
        observe(SealStage::Writing);
        // Most tables of most jobs are empty, and a power cut can take nothing from those.
        if has_rows {
            file.sync_data().map_err(Error::io(&draft))?;
        }
        observe(SealStage::Synced);
        fs::rename(&draft, &target).map_err(Error::io(&target))?;
        Ok(file.metadata().map_or(0, |metadata| metadata.len()))
    })();
    let bytes = written.inspect_err(|_| drop(fs::remove_file(&draft)))?;
    // The rename must outlive a power cut before the journal's rows go. Some file systems cannot sync a folder.
    if has_rows {
        drop(File::open(layout.root.join(part.table.name)).and_then(|folder| folder.sync_all()));
    }
    observe(SealStage::Renamed);
    Ok(bytes)
}

pub(crate) fn encode(
    output: impl Write + Send,
    table: &TableSpec,
    path: &Path,
    fill: impl FnOnce(&mut Sink) -> Result<(), Error>,
) -> Result<(), Error> {
    encode_with(properties(), output, table, path, fill)
}

fn encode_with(
    properties: WriterPropertiesBuilder,
    output: impl Write + Send,
    table: &TableSpec,
    path: &Path,
    fill: impl FnOnce(&mut Sink) -> Result<(), Error>,
) -> Result<(), Error> {
    let failed = |error| Error::io(path)(io::Error::other(error));
    let mut writer = ArrowWriter::try_new(Vec::new(), table.schema(), Some(properties.build())).map_err(failed)?;
    fill(&mut |batch| writer.write(&batch).map_err(failed))?;
    let metadata = writer.finish().map_err(failed)?;
    write_checksummed(writer.inner(), metadata, output).map_err(failed)
}

/// Writes the draft that is to replace a file, with that file's permissions.
pub(crate) fn write_synced(draft: &Path, replaced: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = create_like(draft, replaced)?;
    file.write_all(bytes)?;
    file.sync_data()
}

fn properties() -> WriterPropertiesBuilder {
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_max_row_group_row_count(Some(ROW_GROUP_ROWS))
        .set_statistics_enabled(EnabledStatistics::None)
        .set_offset_index_disabled(true)
        .set_key_value_metadata(Some(vec![KeyValue::new(VERSION_KEY.to_owned(), FORMAT_VERSION.to_string())]));
    // Statistics cost a comparison per value, so only the columns that readers select by have them.
    for column in ["rank", "step", "start_ns"] {
        properties = properties.set_column_statistics_enabled(column.into(), EnabledStatistics::Chunk);
    }
    for &column in DELTA_ENCODED.iter().chain(SOURCE_IDS) {
        properties = properties
            .set_column_dictionary_enabled(column.into(), false)
            .set_column_encoding(column.into(), Encoding::DELTA_BINARY_PACKED);
    }
    properties
}

fn settle(
    batch: &RecordBatch,
    table: &TableSpec,
    rank: i32,
    unfinished_step: Option<i64>,
    path: &Path,
) -> Result<RecordBatch, Error> {
    let schema = table.schema();
    // A journal lacks the columns of imports, and those added since it was written.
    let columns = schema.fields().iter().map(|field| {
        let nulls = || new_null_array(field.data_type(), batch.num_rows());
        batch.column_by_name(field.name()).cloned().unwrap_or_else(nulls)
    });
    let mut columns: Vec<_> = columns.collect();
    for (field, column) in schema.fields().iter().zip(&mut columns) {
        match (field.name().as_str(), column.as_primitive_opt::<Int64Type>()) {
            ("rank", _) => *column = Arc::new(Int32Array::from_value(rank, batch.num_rows())),
            ("step", Some(steps)) if unfinished_step.is_some() => {
                let values = steps.values();
                let finished = BooleanBuffer::collect_bool(values.len(), |row| Some(values[row]) != unfinished_step);
                let nulls = NullBuffer::union(steps.nulls(), Some(&finished.into()));
                *column = Arc::new(Int64Array::new(values.clone(), nulls));
            }
            _ => {}
        }
    }
    RecordBatch::try_new(schema, columns).map_err(|error| Error::damaged(path, error))
}
