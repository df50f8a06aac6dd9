//! The checksums of a journal.
//!
//! A message of an Arrow IPC stream is a marker, the length of its metadata, the metadata with any padding, and a
//! body. Each message gets a stamp as the end of that padding.

use std::fs::File;
use std::io::{self, BufReader, IoSlice, Read, Seek, SeekFrom, Take, Write};

use super::{MAGIC, MISMATCH, STAMP_BYTES, Stamp};

const MARKER: [u8; 4] = [0xFF; 4];
const PREFIX_BYTES: usize = 8;
/// A table's schema takes a few kilobytes.
const MAX_METADATA_BYTES: usize = 1 << 20;
/// A claimed length reserves no more than this, so the memory follows the bytes that are there.
const MOST_RESERVED_BYTES: usize = 16 << 20;

/// Adds a stamp to each of the whole messages that Arrow's writer has encoded, and writes them out together.
pub(crate) fn write_stamped(mut encoded: &[u8], file: &mut File) -> io::Result<u64> {
    let unknown = || io::Error::other("an Arrow message is not as expected");
    // The bodies are most of the bytes, and are not copied.
    let mut messages = Vec::new();
    while !encoded.is_empty() {
        let length = metadata_length(encoded).ok_or_else(unknown)?;
        let (metadata, rest) = encoded[PREFIX_BYTES..].split_at_checked(length).ok_or_else(unknown)?;
        let (body, rest) =
            body_length(metadata).and_then(|length| rest.split_at_checked(length)).ok_or_else(unknown)?;
        let mut head = MARKER.to_vec();
        head.extend(((length + STAMP_BYTES) as u32).to_le_bytes());
        head.extend(metadata);
        head.extend(Stamp { metadata: crc32fast::hash(metadata), data: crc32fast::hash(body) }.to_bytes());
        messages.push((head, body));
        encoded = rest;
    }
    let mut slices: Vec<_> =
        messages.iter().flat_map(|(head, body)| [IoSlice::new(head), IoSlice::new(body)]).collect();
    let mut unwritten = &mut slices[..];
    let mut total = 0;
    while !unwritten.is_empty() {
        let count = match file.write_vectored(unwritten)? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            count => count,
        };
        IoSlice::advance_slices(&mut unwritten, count);
        total += count as u64;
    }
    Ok(total)
}

pub(crate) enum Next {
    /// All its bytes, for Arrow's decoder.
    Message(Vec<u8>),
    End,
    /// The last message is incomplete, as when its writer died.
    Torn,
    /// A message is wrong, and others follow it.
    Damaged(&'static str),
}

/// The messages of a journal, each verified if it has a stamp.
pub(crate) struct Messages {
    /// What a live writer appends meanwhile is left unread.
    bytes: Take<BufReader<File>>,
    length: u64,
    /// Once a message has had a stamp, one without it is wrong.
    has_stamps: bool,
}

impl Messages {
    pub(crate) fn new(file: File) -> io::Result<Self> {
        let length = file.metadata()?.len();
        Ok(Self { bytes: BufReader::new(file).take(length), length, has_stamps: false })
    }

    pub(crate) fn next(&mut self) -> io::Result<Next> {
        let start = self.length - self.bytes.limit();
        if start == self.length {
            return Ok(Next::End);
        }
        match self.read_message()? {
            Some(message) => Ok(Next::Message(message)),
            // The first stamp is its own.
            None if self.stamps_from(start)? > 1 => Ok(Next::Damaged(MISMATCH)),
            None => Ok(Next::Torn),
        }
    }

    /// `None` if it is cut short or wrong.
    fn read_message(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut message = Vec::new();
        self.append(PREFIX_BYTES, &mut message)?;
        let Some(length) = metadata_length(&message) else { return Ok(None) };
        // A length of zero ends the stream.
        if length == 0 {
            return Ok((self.bytes.limit() == 0).then_some(message));
        }
        if !self.append(length, &mut message)? {
            return Ok(None);
        }
        let metadata = &message[PREFIX_BYTES..];
        let stamp = Stamp::at_end_of(metadata);
        let is_sound = match stamp {
            Some(stamp) => crc32fast::hash(&metadata[..length - STAMP_BYTES]) == stamp.metadata,
            None => !self.has_stamps,
        };
        self.has_stamps |= stamp.is_some();
        let Some(body_length) = body_length(metadata) else { return Ok(None) };
        if !is_sound || !self.append(body_length, &mut message)? {
            return Ok(None);
        }
        let body = &message[PREFIX_BYTES + length..];
        let is_sound = stamp.is_none_or(|stamp| crc32fast::hash(body) == stamp.data);
        Ok(is_sound.then_some(message))
    }

    /// False if the file does not have that many bytes left.
    fn append(&mut self, count: usize, message: &mut Vec<u8>) -> io::Result<bool> {
        if count as u64 > self.bytes.limit() {
            return Ok(false);
        }
        message.reserve_exact(count.min(MOST_RESERVED_BYTES));
        Ok((&mut self.bytes).take(count as u64).read_to_end(message)? == count)
    }

    /// Counts to 2 at most.
    fn stamps_from(&mut self, start: u64) -> io::Result<usize> {
        let file = self.bytes.get_mut();
        file.seek(SeekFrom::Start(start))?;
        let mut count = 0;
        // Messages, and so their stamps, are aligned to 8 bytes.
        let mut word = [0; MAGIC.len()];
        for _ in 0..(self.length - start) / word.len() as u64 {
            file.read_exact(&mut word)?;
            count += usize::from(word == *MAGIC);
            if count == 2 {
                break;
            }
        }
        Ok(count)
    }
}

fn metadata_length(message: &[u8]) -> Option<usize> {
    let length = u32::from_le_bytes(*message.strip_prefix(&MARKER)?.first_chunk()?) as usize;
    (length <= MAX_METADATA_BYTES).then_some(length)
}

fn body_length(metadata: &[u8]) -> Option<usize> {
    arrow_ipc::root_as_message(metadata).ok()?.bodyLength().try_into().ok()
}
