//! The unread part of a stream that is in memory.

use std::io::{self, Read};

/// One event, or one value of the header, with the white space before it.
pub(crate) const MAX_ITEM_BYTES: usize = 64 << 20;
const BLOCK_BYTES: usize = 256 << 10;

pub(crate) struct Window<R> {
    source: R,
    buffer: Vec<u8>,
    start: usize,
    /// Offset of the first unread byte in the stream.
    pub offset: u64,
    /// No more bytes will come.
    pub is_last: bool,
    /// The stream ended in bytes that could not be decompressed.
    pub is_corrupt: bool,
}

impl<R: Read> Window<R> {
    pub(crate) fn new(source: R) -> Self {
        Self { source, buffer: Vec::new(), start: 0, offset: 0, is_last: false, is_corrupt: false }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    #[inline]
    pub(crate) fn consume(&mut self, count: usize) {
        self.start += count;
        self.offset += count as u64;
    }

    /// Doubles the unread bytes, up to the limit, so that starting an item over costs no more than reading it.
    pub(crate) fn grow(&mut self) -> io::Result<()> {
        self.buffer.drain(..std::mem::take(&mut self.start));
        let wanted = self.buffer.len().min(MAX_ITEM_BYTES.saturating_sub(self.buffer.len())).max(BLOCK_BYTES);
        self.buffer.reserve(wanted);
        match (&mut self.source).take(wanted as u64).read_to_end(&mut self.buffer) {
            Ok(count) => self.is_last = count < wanted,
            Err(error) if error.raw_os_error().is_some() => return Err(error),
            Err(_) => (self.is_last, self.is_corrupt) = (true, true),
        }
        Ok(())
    }
}
