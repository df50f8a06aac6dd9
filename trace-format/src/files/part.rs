//! Batches out of one Parquet part, whatever state the file is in.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{BooleanArray, RecordBatch};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowPredicateFn, ArrowReaderMetadata, ParquetRecordBatchReaderBuilder, RowFilter};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader, RowGroupMetaData};
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::statistics::Statistics;

use super::checksums::part::{start_of_stamp, verify_footer};
use super::decoding::{Sink, contain_panic, refuse_newer};
use super::remote::Remote;
use crate::base::error::Error;
use crate::base::interrupt::stop_if_interrupted;

const BATCH_ROWS: usize = 16_384;
/// A part may hold this many rows, and more for each of its bytes. Real rows take several bytes each, but a run of
/// equal values takes none, so a tiny file could otherwise fill the memory.
const FREE_ROWS: u64 = 1 << 22;
const ROWS_PER_BYTE: u64 = 4;

/// What is wanted of a part. The reader may give more.
#[derive(Clone, Default)]
pub(crate) struct Wanted {
    pub skipped_columns: Vec<&'static str>,
    /// Rows outside any step are wanted too.
    pub steps: Option<Range<i64>>,
}

/// Returns the part's last step, where its statistics give that.
pub(crate) fn read_part(path: &Path, wanted: &Wanted, sink: &mut Sink) -> Result<Option<i64>, Error> {
    read_parquet(open_with_footer(path)?, path, wanted, sink)
}

fn open_with_footer(path: &Path) -> Result<File, Error> {
    let open = || File::open(path).map_err(Error::io(path));
    if let Some(remote) = Remote::of(path) {
        remote.fetch_tails([path])?;
        let file = open()?;
        remote.fetch(path, Some(start_of_stamp(&file).ok().flatten().unwrap_or(0)..file.len()))?;
    }
    open()
}

pub(crate) fn read_parquet(
    source: impl ChunkReader + 'static,
    path: &Path,
    wanted: &Wanted,
    sink: &mut Sink,
) -> Result<Option<i64>, Error> {
    contain_panic(path, || {
        stop_if_interrupted();
        let damaged = |error| match error {
            ParquetError::General(reason) => Error::damaged(path, reason),
            other => Error::damaged(path, other),
        };
        let max_rows = FREE_ROWS + ROWS_PER_BYTE * source.len();
        let too_many_rows = || Error::damaged(path, format!("it has over {max_rows} rows, the limit for its size"));

        let checksum = verify_footer(&source).map_err(damaged)?;
        let footer = ArrowReaderMetadata::load(&source, Default::default()).map_err(damaged)?;
        refuse_newer(footer.schema(), path)?;
        if footer.metadata().file_metadata().num_rows() as u64 > max_rows {
            return Err(too_many_rows());
        }
        let groups: Vec<_> = footer.metadata().row_groups().iter().map(GroupSteps::from_statistics).collect();
        let needed = needed_groups(&groups, wanted.steps.as_ref());
        // The pages of a part that is passed over are not read at all.
        let is_passed_over = needed.is_empty() && wanted.steps.is_some();
        let columns = needed_columns(&footer, &wanted.skipped_columns);
        let is_at_hand = match Remote::of(path) {
            None => true,
            Some(remote) if needed.len() == groups.len() && wanted.skipped_columns.is_empty() => {
                remote.fetch(path, Some(0..source.len()))?;
                true
            }
            // The checksum of all pages cannot be had then, but each page has its own.
            Some(remote) => {
                remote.fetch(path, chunks_of(footer.metadata(), &needed, &columns))?;
                false
            }
        };
        if is_at_hand
            && !is_passed_over
            && let Some(checksum) = checksum
        {
            checksum.verify(&source).map_err(damaged)?;
        }

        let mut builder = ParquetRecordBatchReaderBuilder::new_with_metadata(source, footer);
        if let Some(steps) = &wanted.steps {
            let is_inside = |&group: &usize| groups[group].as_ref().is_some_and(|held| held.lie_within(steps));
            if !needed.iter().all(is_inside) {
                builder = filter_by_step(builder, steps.clone());
            }
            builder = builder.with_row_groups(needed);
        }
        let mut rows = 0;
        for batch in builder.with_projection(columns).with_batch_size(BATCH_ROWS).build().map_err(damaged)? {
            stop_if_interrupted();
            let batch = batch.map_err(|error| Error::damaged(path, error))?;
            rows += batch.num_rows() as u64;
            if rows > max_rows {
                return Err(too_many_rows());
            }
            sink(batch)?;
        }
        Ok(last_step(&groups))
    })
}

/// The count in the part's footer, or 0 if that cannot be read. Reading the rows then reports the damage.
pub(crate) fn rows_of_part(path: &Path) -> u64 {
    let Ok(file) = open_with_footer(path) else { return 0 };
    match contain_panic(path, || Ok(ParquetMetaDataReader::new().parse_and_finish(&file))) {
        Ok(Ok(footer)) => footer.file_metadata().num_rows().max(0) as u64,
        _ => 0,
    }
}

/// The steps that one row group holds.
struct GroupSteps {
    range: Range<i64>,
    may_have_rows_outside_steps: bool,
}

impl GroupSteps {
    /// `None` if the group has no statistics of its steps.
    fn from_statistics(group: &RowGroupMetaData) -> Option<Self> {
        let chunk = group.columns().iter().find(|chunk| chunk.column_path().parts() == ["step"])?;
        let Statistics::Int64(steps) = chunk.statistics()? else { return None };
        Some(Self {
            range: *steps.min_opt()?..steps.max_opt()?.checked_add(1)?,
            may_have_rows_outside_steps: steps.null_count_opt() != Some(0),
        })
    }

    fn overlap(&self, steps: &Range<i64>) -> bool {
        self.range.start < steps.end && steps.start < self.range.end
    }

    fn lie_within(&self, steps: &Range<i64>) -> bool {
        steps.start <= self.range.start && self.range.end <= steps.end
    }
}

fn needed_groups(groups: &[Option<GroupSteps>], steps: Option<&Range<i64>>) -> Vec<usize> {
    let is_needed = |&group: &usize| match (&groups[group], steps) {
        (Some(held), Some(steps)) => held.may_have_rows_outside_steps || held.overlap(steps),
        _ => true,
    };
    (0..groups.len()).filter(is_needed).collect()
}

/// `None` unless the steps of all groups are known.
fn last_step(groups: &[Option<GroupSteps>]) -> Option<i64> {
    let mut last = None;
    for group in groups {
        last = last.max(Some(group.as_ref()?.range.end - 1));
    }
    last
}

fn needed_columns(footer: &ArrowReaderMetadata, skipped: &[&str]) -> ProjectionMask {
    let mut needed = Vec::new();
    for (index, field) in footer.schema().fields().iter().enumerate() {
        let name = field.name().as_str();
        if name == "process" || skipped.contains(&name) {
            continue;
        }
        if skipped.is_empty() || !is_all_null(footer.metadata(), name) {
            needed.push(index);
        }
    }
    ProjectionMask::roots(footer.parquet_schema(), needed)
}

/// The bytes that hold these columns, and the steps, in these row groups.
fn chunks_of(file: &ParquetMetaData, groups: &[usize], columns: &ProjectionMask) -> Vec<Range<u64>> {
    let chunks = groups.iter().flat_map(|&group| file.row_group(group).columns().iter().enumerate());
    let needed = chunks.filter(|(leaf, chunk)| columns.leaf_included(*leaf) || chunk.column_path().parts() == ["step"]);
    needed.map(|(_, chunk)| chunk.byte_range()).map(|(start, size)| start..start.saturating_add(size)).collect()
}

fn filter_by_step<T: ChunkReader>(
    builder: ParquetRecordBatchReaderBuilder<T>,
    steps: Range<i64>,
) -> ParquetRecordBatchReaderBuilder<T> {
    let Ok(column) = builder.schema().index_of("step") else { return builder };
    let mask = ProjectionMask::roots(builder.parquet_schema(), [column]);
    let predicate = ArrowPredicateFn::new(mask, move |batch| Ok(rows_in(&batch, &steps)));
    builder.with_row_filter(RowFilter::new(vec![Box::new(predicate)]))
}

fn rows_in(batch: &RecordBatch, steps: &Range<i64>) -> BooleanArray {
    match batch.column(0).as_primitive_opt::<Int64Type>() {
        Some(column) => {
            column.iter().map(|step| step.is_none_or(|step| steps.contains(&step))).collect::<Vec<_>>().into()
        }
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
