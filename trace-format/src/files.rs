//! Batches out of one part or one journal, whatever state the file is in.

use std::fs::File;
use std::io::Read;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_buffer::Buffer;
use arrow_ipc::reader::StreamDecoder;
use arrow_schema::Schema;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::file::metadata::{ParquetMetaData, RowGroupMetaData};
use parquet::file::reader::ChunkReader;

use crate::table::VERSION_KEY;
use crate::{Error, FORMAT_VERSION};

const BATCH_ROWS: usize = 16_384;
/// A journal is read in pieces, so that sealing one takes little of the job's memory.
const PIECE_BYTES: usize = 256 << 10;

pub(crate) type Sink<'a> = dyn FnMut(RecordBatch) -> Result<(), Error> + 'a;

/// How a journal ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tail {
    Whole,
    /// The writer died inside its last batch, which is lost.
    Torn,
}

pub(crate) fn read_part(path: &Path, skipped: &[&str], sink: &mut Sink) -> Result<(), Error> {
    read_parquet(File::open(path).map_err(Error::io(path))?, path, skipped, sink)
}

pub(crate) fn read_parquet(
    source: impl ChunkReader + 'static,
    path: &Path,
    skipped: &[&str],
    sink: &mut Sink,
) -> Result<(), Error> {
    contain_panic(path, || {
        let builder = ParquetRecordBatchReaderBuilder::try_new(source).map_err(|e| Error::damaged(path, e))?;
        refuse_newer(builder.schema(), path)?;
        let fields = builder.schema().fields().iter().enumerate();
        let wanted = fields.filter(|(_, field)| field.name() != "process" && !skipped.contains(&field.name().as_str()));
        let wanted = wanted.filter(|(_, field)| skipped.is_empty() || !is_all_null(builder.metadata(), field.name()));
        let columns = ProjectionMask::roots(builder.parquet_schema(), wanted.map(|(index, _)| index));
        let reader = builder
            .with_projection(columns)
            .with_batch_size(BATCH_ROWS)
            .build()
            .map_err(|e| Error::damaged(path, e))?;
        reader.into_iter().try_for_each(|batch| sink(batch.map_err(|e| Error::damaged(path, e))?))
    })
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
    // The push decoder, unlike the stream reader, never allocates by a length that a torn file merely claims.
    let file = File::open(path).map_err(Error::io(path))?;
    let mut bytes = Buffer::default();
    let mut decoder = StreamDecoder::new();
    contain_panic(path, || {
        loop {
            if bytes.is_empty() {
                let mut piece = Vec::with_capacity(PIECE_BYTES);
                if (&file).take(PIECE_BYTES as u64).read_to_end(&mut piece).map_err(Error::io(path))? == 0 {
                    break;
                }
                bytes = Buffer::from_vec(piece);
            }
            match decoder.decode(&mut bytes) {
                Ok(Some(batch)) => {
                    refuse_newer(&batch.schema(), path)?;
                    sink(batch)?;
                }
                Ok(None) => {}
                Err(_) => return Ok(Tail::Torn),
            }
        }
        Ok(if decoder.finish().is_ok() { Tail::Whole } else { Tail::Torn })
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
    catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| Err(Error::damaged(path, "its contents are corrupt")))
}
