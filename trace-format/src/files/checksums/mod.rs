//! Checksums over every byte of a part or a journal, placed where other readers of Parquet and Arrow do not look.

pub(crate) mod journal;
pub(crate) mod part;

const MAGIC: &[u8; 8] = b"MAREYCRC";
const STAMP_BYTES: usize = 16;
const MISMATCH: &str = "its contents do not match their checksum";

/// The CRC-32 of some metadata, and that of the data which it describes.
#[derive(Clone, Copy, Debug)]
struct Stamp {
    metadata: u32,
    data: u32,
}

impl Stamp {
    fn to_bytes(self) -> Vec<u8> {
        [&MAGIC[..], &self.metadata.to_le_bytes(), &self.data.to_le_bytes()].concat()
    }

    /// The stamp that these bytes end with, if any.
    fn at_end_of(bytes: &[u8]) -> Option<Self> {
        let (rest, data) = bytes.split_last_chunk()?;
        let (rest, metadata) = rest.split_last_chunk()?;
        let stamp = Self { metadata: u32::from_le_bytes(*metadata), data: u32::from_le_bytes(*data) };
        rest.ends_with(MAGIC).then_some(stamp)
    }
}
