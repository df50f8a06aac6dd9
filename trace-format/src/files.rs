//! Batches out of one part or one journal, whatever state the file is in.

pub(crate) mod checksums;

use std::fs::File;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{BooleanArray, RecordBatch};
use arrow_buffer::Buffer;
use arrow_ipc::reader::StreamDecoder;
use arrow_schema::Schema;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowPredicateFn, ArrowReaderMetadata, ParquetRecordBatchReaderBuilder, RowFilter};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader, RowGroupMetaData};
use parquet::file::reader::ChunkReader;
use parquet::file::statistics::Statistics;

use crate::interrupt::{Interrupted, stop_if_interrupted};
use crate::table::VERSION_KEY;
use crate::{Error, FORMAT_VERSION};
use checksums::journal::{Messages, Next};
use checksums::part::verify_footer;

const BATCH_ROWS: usize = 16_384;
/// A part may hold this many rows, and more for each of its bytes. Real rows take several bytes each, but a run of
/// equal values takes none, so a tiny file could otherwise fill the memory.
const FREE_ROWS: u64 = 1 << 22;
const ROWS_PER_BYTE: u64 = 4;

pub(crate) type Sink<'a> = dyn FnMut(RecordBatch) -> Result<(), Error> + 'a;

/// How a journal ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tail {
    Whole,
    /// The writer died inside its last batch, which is lost.
    Torn,
}

/// What is wanted of a part. More may come.
#[derive(Clone, Default)]
pub(crate) struct Wanted {
    pub skipped_columns: Vec<&'static str>,
    /// Rows outside any step are wanted too.
    pub steps: Option<Range<i64>>,
}

/// Returns the part's last step, where its statistics give that.
pub(crate) fn read_part(path: &Path, wanted: &Wanted, sink: &mut Sink) -> Result<Option<i64>, Error> {
    read_parquet(File::open(path).map_err(Error::io(path))?, path, wanted, sink)
}

pub(crate) fn read_parquet(
    source: impl ChunkReader + 'static,
    path: &Path,
    Wanted { skipped_columns: skipped, steps }: &Wanted,
    sink: &mut Sink,
) -> Result<Option<i64>, Error> {
    contain_panic(path, || {
        stop_if_interrupted();
        let damaged = |error| match error {
            ParquetError::General(reason) => Error::damaged(path, reason),
            other => Error::damaged(path, other),
        };
        let most_rows = FREE_ROWS + ROWS_PER_BYTE * source.len();
        let checksum = verify_footer(&source).map_err(damaged)?;
        let footer = ArrowReaderMetadata::load(&source, Default::default()).map_err(damaged)?;
        refuse_newer(footer.schema(), path)?;
        let too_many_rows = || Error::damaged(path, format!("it has over {most_rows} rows, the limit for its size"));
        if footer.metadata().file_metadata().num_rows() as u64 > most_rows {
            return Err(too_many_rows());
        }
        let groups: Vec<_> = footer.metadata().row_groups().iter().map(steps_in).collect();
        let is_needed = |(held, has_loose): &(Range<i64>, bool)| {
            *has_loose || steps.as_ref().is_none_or(|steps| held.start < steps.end && steps.start < held.end)
        };
        let needed: Vec<_> = (0..groups.len()).filter(|&at| groups[at].as_ref().is_none_or(is_needed)).collect();
        // The pages of a part that is passed over are not read at all.
        if let Some(checksum) = checksum
            && (!needed.is_empty() || steps.is_none())
        {
            checksum.verify(&source).map_err(damaged)?;
        }

        let mut builder = ParquetRecordBatchReaderBuilder::new_with_metadata(source, footer);
        let fields = builder.schema().fields().iter().enumerate();
        let wanted = fields.filter(|(_, field)| field.name() != "process" && !skipped.contains(&field.name().as_str()));
        let wanted = wanted.filter(|(_, field)| skipped.is_empty() || !is_all_null(builder.metadata(), field.name()));
        let columns = ProjectionMask::roots(builder.parquet_schema(), wanted.map(|(index, _)| index));
        if let Some(steps) = steps.clone() {
            let is_inside =
                |&at: &usize| groups[at].as_ref().is_some_and(|it| steps.start <= it.0.start && it.0.end <= steps.end);
            if let Some(column) = builder.schema().index_of("step").ok().filter(|_| !needed.iter().all(is_inside)) {
                let mask = ProjectionMask::roots(builder.parquet_schema(), [column]);
                let predicate = ArrowPredicateFn::new(mask, move |batch| Ok(rows_in(&batch, &steps)));
                builder = builder.with_row_filter(RowFilter::new(vec![Box::new(predicate)]));
            }
            builder = builder.with_row_groups(needed);
        }
        let mut rows = 0;
        for batch in builder.with_projection(columns).with_batch_size(BATCH_ROWS).build().map_err(damaged)? {
            stop_if_interrupted();
            let batch = batch.map_err(|error| Error::damaged(path, error))?;
            rows += batch.num_rows() as u64;
            if rows > most_rows {
                return Err(too_many_rows());
            }
            sink(batch)?;
        }
        let ends: Option<Vec<_>> = groups.into_iter().map(|group| Some(group?.0.end - 1)).collect();
        Ok(ends.into_iter().flatten().max())
    })
}

/// From its footer; 0 if that cannot be read.
pub(crate) fn rows_of_part(path: &Path) -> u64 {
    let count = || Ok(File::open(path).ok().and_then(|file| ParquetMetaDataReader::new().parse_and_finish(&file).ok()));
    contain_panic(path, count).ok().flatten().map_or(0, |footer| footer.file_metadata().num_rows().max(0) as u64)
}

/// With whether it may have rows outside any step.
fn steps_in(group: &RowGroupMetaData) -> Option<(Range<i64>, bool)> {
    let chunk = group.columns().iter().find(|chunk| chunk.column_path().parts() == ["step"])?;
    let Statistics::Int64(steps) = chunk.statistics()? else { return None };
    Some((*steps.min_opt()?..steps.max_opt()?.checked_add(1)?, steps.null_count_opt() != Some(0)))
}

fn rows_in(batch: &RecordBatch, steps: &Range<i64>) -> BooleanArray {
    match batch.column(0).as_primitive_opt::<Int64Type>() {
        Some(column) => column.iter().map(|step| step.is_none_or(|it| steps.contains(&it))).collect::<Vec<_>>().into(),
        None => vec![true; batch.num_rows()].into(),
    }
}

/// Decoding such a column of names costs as much as a full one.
fn is_all_null(file: &ParquetMetaData, name: &str) -> bool {
    let has_only_nulls = |group: &RowGroupMetaData| {
        let chunk = group.columns().iter().find(|chunk| chunk.column_path().parts() == [name]);
        chunk.and_then(|chunk| chunk.statistics()?.null_count_opt()) == Some(group.num_rows() as u64)
    };
    file.num_row_groups() > 0 && file.row_groups().iter().all(has_only_nulls)
}

pub(crate) fn read_journal(path: &Path, sink: &mut Sink) -> Result<Tail, Error> {
    let mut messages = File::open(path).and_then(Messages::new).map_err(Error::io(path))?;
    let mut decoder = StreamDecoder::new();
    contain_panic(path, || {
        loop {
            stop_if_interrupted();
            let mut bytes = match messages.next().map_err(Error::io(path))? {
                Next::Message(message) => Buffer::from_vec(message),
                Next::End => return Ok(Tail::Whole),
                Next::Torn => return Ok(Tail::Torn),
                Next::Damaged(reason) => return Err(Error::damaged(path, reason)),
            };
            while !bytes.is_empty() {
                match decoder.decode(&mut bytes) {
                    Ok(Some(batch)) => {
                        refuse_newer(&batch.schema(), path)?;
                        sink(batch)?;
                    }
                    Ok(None) => {}
                    Err(error) => return Err(Error::damaged(path, error)),
                }
            }
        }
    })
}

fn refuse_newer(schema: &Arc<Schema>, path: &Path) -> Result<(), Error> {
    match schema.metadata().get(VERSION_KEY).and_then(|version| version.parse::<u64>().ok()) {
        Some(version) if version > FORMAT_VERSION.into() => Err(Error::NewerFormat { path: path.to_owned(), version }),
        _ => Ok(()),
    }
}

/// The Arrow and Parquet decoders panic on some corrupt input.
fn contain_panic<T>(path: &Path, read: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    match catch_unwind(AssertUnwindSafe(read)) {
        Ok(outcome) => outcome,
        Err(cause) if cause.is::<Interrupted>() => resume_unwind(cause),
        Err(_) => Err(Error::damaged(path, "its contents are corrupt")),
    }
}
