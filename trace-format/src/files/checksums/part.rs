//! The checksums of a Parquet part.
//!
//! Each page gets Parquet's own CRC, which other tools can verify. The `parquet` crate reads those but cannot write
//! them, so they are put into the file that it has encoded. They leave out the pages' headers and the footer, where
//! one wrong bit can move a column or hide a row group. So a stamp just before the footer covers the whole file. It is
//! not in the key-value metadata, since tools that rewrite a file carry that over.

use std::io::{self, Read, Write};

use crc32fast::Hasher;
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData, ParquetMetaDataWriter, RowGroupMetaData};
use parquet::file::reader::ChunkReader;

use super::{MISMATCH, STAMP_BYTES, Stamp};

const PARQUET_MAGIC: &[u8] = b"PAR1";
/// A file ends with its footer's length and the magic.
const TRAILER_BYTES: u64 = 8;
const PIECE_BYTES: usize = 64 << 10;

/// Copies an encoded file, which must have no page index, and adds its checksums.
pub(crate) fn write_checksummed(encoded: &[u8], metadata: ParquetMetaData, output: impl Write) -> Result<()> {
    let mut pages = Pages { output: io::BufWriter::new(output), length: 0, hasher: Hasher::new() };
    pages.write(PARQUET_MAGIC)?;
    let mut metadata = metadata.into_builder();
    for group in metadata.take_row_groups() {
        metadata = metadata.add_row_group(pages.copy_row_group(encoded, group)?);
    }
    let mut footer = Vec::new();
    ParquetMetaDataWriter::new(&mut footer, &metadata.build()).finish()?;

    let Pages { mut output, hasher, .. } = pages;
    output.write_all(&Stamp { metadata: crc32fast::hash(&footer), data: hasher.finalize() }.to_bytes())?;
    output.write_all(&footer)?;
    Ok(output.flush()?)
}

/// What the pages of a part must hash to.
pub(crate) struct PagesChecksum {
    length: u64,
    crc: u32,
}

/// Fails if the footer has changed. `None` if the part has no stamp, as those of other tools and of marey 0.1.0.
pub(crate) fn verify_footer(source: &impl ChunkReader) -> Result<Option<PagesChecksum>> {
    // Whatever is no Parquet at all is left to the decoder, which has better words for it.
    let Some(stamp_start) = start_of_stamp(source)? else { return Ok(None) };
    let Some(stamp) = Stamp::at_end_of(&source.get_bytes(stamp_start, STAMP_BYTES)?) else { return Ok(None) };
    verify(source.get_read(stamp_start + STAMP_BYTES as u64)?, stamp.metadata)?;
    Ok(Some(PagesChecksum { length: stamp_start, crc: stamp.data }))
}

/// Where the stamp would begin, just before the footer. `None` if the file is too short to have one.
pub(crate) fn start_of_stamp(source: &impl ChunkReader) -> Result<Option<u64>> {
    let Some(trailer_start) = source.len().checked_sub(TRAILER_BYTES) else { return Ok(None) };
    let mut footer_length = [0; 4];
    source.get_read(trailer_start)?.read_exact(&mut footer_length)?;
    Ok(trailer_start.checked_sub(u64::from(u32::from_le_bytes(footer_length)) + STAMP_BYTES as u64))
}

impl PagesChecksum {
    pub(crate) fn verify(&self, source: &impl ChunkReader) -> Result<()> {
        verify(source.get_read(0)?.take(self.length), self.crc)
    }
}

fn verify(mut bytes: impl Read, expected: u32) -> Result<()> {
    let mut hasher = Hasher::new();
    let mut piece = vec![0; PIECE_BYTES];
    loop {
        match bytes.read(&mut piece)? {
            0 if hasher.clone().finalize() == expected => return Ok(()),
            0 => return Err(ParquetError::General(MISMATCH.to_owned())),
            count => hasher.update(&piece[..count]),
        }
    }
}

/// The file that is being written, up to its stamp.
struct Pages<W> {
    output: W,
    length: i64,
    hasher: Hasher,
}

impl<W: Write> Pages<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.length += bytes.len() as i64;
        self.hasher.update(bytes);
        self.output.write_all(bytes)
    }

    /// Returns the group's metadata, with its new offsets and sizes.
    fn copy_row_group(&mut self, encoded: &[u8], group: RowGroupMetaData) -> Result<RowGroupMetaData> {
        let mut group = group.into_builder().set_file_offset(self.length);
        let mut uncompressed_size = 0;
        for chunk in group.take_columns() {
            let chunk = self.copy_chunk(encoded, chunk)?;
            uncompressed_size += chunk.uncompressed_size();
            group = group.add_column_metadata(chunk);
        }
        group.set_total_byte_size(uncompressed_size).build()
    }

    fn copy_chunk(&mut self, encoded: &[u8], chunk: ColumnChunkMetaData) -> Result<ColumnChunkMetaData> {
        let (old_start, old_size) = chunk.byte_range();
        let start = self.length;
        let mut data_page_offset = start;
        let mut at = old_start as usize;
        while at < (old_start + old_size) as usize {
            if at as i64 == chunk.data_page_offset() {
                data_page_offset = self.length;
            }
            at += self.copy_page(&encoded[at..])?;
        }
        let size = self.length - start;
        // Both sizes count the pages' headers.
        let uncompressed_size = chunk.uncompressed_size() + size - chunk.compressed_size();
        let dictionary_page_offset = chunk.dictionary_page_offset().map(|_| start);
        chunk
            .into_builder()
            .set_dictionary_page_offset(dictionary_page_offset)
            .set_data_page_offset(data_page_offset)
            .set_total_compressed_size(size)
            .set_total_uncompressed_size(uncompressed_size)
            .build()
    }

    /// Copies the page that `bytes` begin with, and returns how many of them that was.
    fn copy_page(&mut self, bytes: &[u8]) -> Result<usize> {
        let unknown = || ParquetError::General("a page's header is not as expected".to_owned());
        let header = PageHeader::parse(bytes).ok_or_else(unknown)?;
        let end = header.length + header.data_length;
        let data = bytes.get(header.length..end).ok_or_else(unknown)?;
        self.write(&bytes[..header.crc_offset])?;
        self.write(&next_i32_field(crc32fast::hash(data) as i32))?;
        // The field after it is now one closer to its predecessor.
        self.write(&[bytes[header.crc_offset] - NEXT_FIELD])?;
        self.write(&bytes[header.crc_offset + 1..end])?;
        Ok(end)
    }
}

// In Thrift's compact protocol a field starts with one byte: how far its number is from the last one's, and its type.
const NEXT_FIELD: u8 = 0x10;
const STOP: u8 = 0;
const TRUE: u8 = 1;
const FALSE: u8 = 2;
const I32: u8 = 5;
const STRUCT: u8 = 12;

/// The layout of a header that has no CRC and no statistics.
struct PageHeader {
    /// Where field 4, the CRC, belongs.
    crc_offset: usize,
    length: usize,
    data_length: usize,
}

impl PageHeader {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let mut rest = bytes;
        // Fields 1 to 3 are the page's type, its uncompressed size and its compressed size.
        let mut sizes = [0; 3];
        for size in &mut sizes {
            rest = rest.strip_prefix(&[NEXT_FIELD | I32])?;
            *size = take_i32(&mut rest)?;
        }
        let crc_offset = bytes.len() - rest.len();
        if *rest.first()? < 2 * NEXT_FIELD {
            return None;
        }
        let mut depth = 1;
        while depth > 0 {
            match rest.split_off_first()? & 0x0F {
                STOP => depth -= 1,
                STRUCT => depth += 1,
                I32 => _ = take_i32(&mut rest)?,
                TRUE | FALSE => {}
                _ => return None,
            }
        }
        Some(Self { crc_offset, length: bytes.len() - rest.len(), data_length: sizes[2].try_into().ok()? })
    }
}

/// Integers are zigzag-coded, in groups of seven bits.
fn take_i32(bytes: &mut &[u8]) -> Option<i32> {
    let mut zigzag = 0_u32;
    for shift in (0..32).step_by(7) {
        let byte = *bytes.split_off_first()?;
        zigzag |= u32::from(byte & 0x7F) << shift;
        if byte < 0x80 {
            return Some((zigzag >> 1) as i32 ^ -((zigzag & 1) as i32));
        }
    }
    None
}

fn next_i32_field(value: i32) -> Vec<u8> {
    let mut field = vec![NEXT_FIELD | I32];
    let mut zigzag = ((value << 1) ^ (value >> 31)) as u32;
    while zigzag >= 0x80 {
        field.push(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    field.push(zigzag as u8);
    field
}
