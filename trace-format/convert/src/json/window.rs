//! The unread part of a stream that is in memory.

use std::io::{self, Read};

/// One event, or one value of the header, with the white space before it.
pub(crate) const MAX_ITEM_BYTES: usize = 64 << 20;
/// Small, since most bytes are parsed ahead and passed over.
const BLOCK_BYTES: usize = 8 << 10;

pub(crate) struct Window<R> {
    pub source: R,
    /// It never shrinks, so that it need not be cleared before each read.
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    /// Offset of the first unread byte in the stream.
    pub offset: u64,
    /// No more bytes will come.
    pub is_last: bool,
    /// The stream ended in bytes that could not be decompressed.
    pub is_corrupt: bool,
}

impl<R: Read> Window<R> {
    pub(crate) fn new(source: R) -> Self {
        Self { source, buffer: Vec::new(), start: 0, end: 0, offset: 0, is_last: false, is_corrupt: false }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    #[inline]
    pub(crate) fn consume(&mut self, count: usize) {
        self.start += count;
        self.offset += count as u64;
    }

    /// Consumes up to `offset`. Returns how many bytes beyond those in memory the source must now pass over.
    pub(crate) fn jump_to(&mut self, offset: u64) -> usize {
        let distance = (offset - self.offset) as usize;
        let in_memory = distance.min(self.end - self.start);
        self.start += in_memory;
        self.offset = offset;
        distance - in_memory
    }

    /// Doubles the unread bytes, up to the limit, so that starting an item over costs no more than reading it.
    pub(crate) fn grow(&mut self) -> io::Result<()> {
        self.buffer.copy_within(self.start..self.end, 0);
        self.end -= std::mem::take(&mut self.start);
        let full = self.end + self.end.min(MAX_ITEM_BYTES.saturating_sub(self.end)).max(BLOCK_BYTES);
        self.buffer.resize(full.max(self.buffer.len()), 0);
        while self.end < full && !self.is_last {
            match self.source.read(&mut self.buffer[self.end..full]) {
                Ok(count) => (self.end, self.is_last) = (self.end + count, count == 0),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.raw_os_error().is_some() => return Err(error),
                Err(_) => (self.is_last, self.is_corrupt) = (true, true),
            }
        }
        Ok(())
    }
}
