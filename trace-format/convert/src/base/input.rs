//! A file's bytes, decompressed, and with text in UTF-8 and no byte-order mark.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::base::error::Error;
use crate::base::progress::Progress;

/// Files up to this size are held in memory side by side.
const SMALL_BYTES: usize = 4 << 20;

type Bytes<'a> = Box<dyn Read + Send + 'a>;

/// For the small files that planners take.
pub(crate) fn read_whole(path: &Path, max_mib: u64) -> Result<Vec<u8>, Error> {
    let progress = Progress::default();
    let limit = max_mib << 20;
    let mut bytes = Vec::new();
    open(path, &progress).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes)).map_err(Error::io(path))?;
    if bytes.len() as u64 > limit {
        let reason = format!("it is over the limit of {max_mib} MiB");
        return Err(Error::BadFile { place: path.display().to_string(), reason });
    }
    Ok(bytes)
}

pub(crate) fn open<'a>(path: &Path, progress: &'a Progress) -> io::Result<Bytes<'a>> {
    let mut file = BufReader::with_capacity(1 << 16, Counted { file: File::open(path)?, progress });
    let mut bytes: Bytes = match file.fill_buf()? {
        [0x1F, 0x8B, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        [0x28, 0xB5, 0x2F, 0xFD, ..] | [0x50..=0x5F, 0x2A, 0x4D, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(file)?)
        }
        _ => Box::new(file),
    };
    let mut first = Vec::new();
    (&mut bytes).take(3).read_to_end(&mut first)?;
    let text: Bytes = match first[..] {
        [0xEF, 0xBB, 0xBF] => bytes,
        [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] => {
            Box::new(encoding_rs_io::DecodeReaderBytes::new(Cursor::new(first).chain(bytes)))
        }
        _ => Box::new(Cursor::new(first).chain(bytes)),
    };
    Ok(text)
}

/// Large files that are read into memory take turns, so that a folder of them needs no more than the largest does.
pub(crate) fn turn_at_memory() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Bytes that their reader keeps. Once they are many, it waits for [`turn_at_memory`], and keeps that until dropped.
pub(crate) struct HeldInMemory<'a> {
    bytes: Bytes<'a>,
    count: usize,
    turn: Option<MutexGuard<'static, ()>>,
}

impl<'a> HeldInMemory<'a> {
    pub(crate) fn new(bytes: Bytes<'a>) -> Self {
        Self { bytes, count: 0, turn: None }
    }
}

impl Read for HeldInMemory<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.count > SMALL_BYTES && self.turn.is_none() {
            self.turn = Some(turn_at_memory());
        }
        let count = self.bytes.read(buffer)?;
        self.count += count;
        Ok(count)
    }
}

struct Counted<'a> {
    file: File,
    progress: &'a Progress,
}

impl Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // To the reader a cancelled import is a short file, and its caller asks why.
        if self.progress.check().is_err() {
            return Ok(0);
        }
        self.file.read(buffer).inspect(|&count| self.progress.advance(count as u64))
    }
}
