//! The output file, and the format that its name asks for.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::base::error::Error;

const ENDINGS: &str = "its ending names no format; use .pftrace for Perfetto or .json for Chrome's JSON, \
                       with .gz to compress them, or .parquet for a table of results";
/// Higher levels take far longer for little.
const GZIP_LEVEL: u32 = 3;

#[derive(Clone, Copy)]
pub(super) enum Encoding {
    Perfetto,
    Chrome,
}

pub(super) struct Destination<'a> {
    pub encoding: Encoding,
    is_compressed: bool,
    path: &'a Path,
}

impl<'a> Destination<'a> {
    pub(super) fn named(path: &'a Path) -> Result<Self, Error> {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        let plain = name.strip_suffix(".gz");
        let encoding = match plain.unwrap_or(&name).rsplit_once('.') {
            Some((_, "pftrace" | "perfetto-trace" | "pb")) => Encoding::Perfetto,
            Some((_, "json")) => Encoding::Chrome,
            _ => return Err(Error::not_exported(path, ENDINGS)),
        };
        Ok(Self { encoding, is_compressed: plain.is_some(), path })
    }

    pub(super) fn write(&self, fill: impl FnOnce(&mut dyn Write) -> Result<(), Error>) -> Result<(), Error> {
        let mut file = File::create(self.path).map_err(Error::io(self.path))?;
        if self.is_compressed {
            let mut encoder = GzEncoder::new(&file, Compression::new(GZIP_LEVEL));
            fill(&mut encoder)?;
            encoder.finish().map_err(Error::io(self.path))?;
        } else {
            fill(&mut file)?;
        }
        file.sync_all().map_err(Error::io(self.path))
    }
}
