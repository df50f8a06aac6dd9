//! Batches into the bytes of a Parquet part.

use std::io::{self, Write};
use std::path::Path;

use arrow_array::RecordBatch;
use parquet::arrow::ArrowWriter;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder};

use crate::base::error::Error;
use crate::base::version::{FORMAT_VERSION, VERSION_KEY};
use crate::files::checksums::part::write_checksummed;
use crate::files::decoding::Sink;
use crate::tables::declare::TableSpec;
use crate::tables::schema::SOURCE_IDS;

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
    "host_tensor_bytes",
    "resident_bytes",
    "host_used_bytes",
    "gc_ns",
    "data_loading_ns",
];

/// `fill` gives the batches to its sink. `path` names the file in errors.
pub(crate) fn encode(
    output: impl Write + Send,
    table: &TableSpec,
    path: &Path,
    fill: impl FnOnce(&mut Sink) -> Result<(), Error>,
) -> Result<(), Error> {
    encode_with(properties(), output, table, path, fill)
}

/// For a part whose rows are all at hand.
pub(super) fn encode_batch(
    output: impl Write + Send,
    table: &TableSpec,
    path: &Path,
    rows: RecordBatch,
) -> Result<(), Error> {
    let mut properties = properties();
    for (field, column) in rows.schema_ref().fields().iter().zip(rows.columns()) {
        // Counting nulls is free where there is nothing else, and lets a reader pass over the column.
        if column.null_count() == column.len() {
            properties =
                properties.set_column_statistics_enabled(field.name().as_str().into(), EnabledStatistics::Chunk);
        }
    }
    encode_with(properties, output, table, path, |sink| sink(rows))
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

fn properties() -> WriterPropertiesBuilder {
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_max_row_group_row_count(Some(ROW_GROUP_ROWS))
        .set_statistics_enabled(EnabledStatistics::None)
        .set_write_batch_size(8192)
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
    // Compression finds the long runs in these sooner than a dictionary does.
    for column in ["rank", "step", "thread"] {
        properties = properties.set_column_dictionary_enabled(column.into(), false);
    }
    properties
}
