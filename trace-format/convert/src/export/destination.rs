//! The output file: the format that its name asks for, and a hidden draft that becomes it by one rename.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use marey_format::Trace;

use crate::Error;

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
    given: &'a Path,
    /// With links followed, so that a link stays one.
    target: PathBuf,
}

impl<'a> Destination<'a> {
    pub(super) fn of(given: &'a Path) -> Result<Self, Error> {
        let name = given.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        let plain = name.strip_suffix(".gz");
        let encoding = match plain.unwrap_or(&name).rsplit_once('.') {
            Some((_, "pftrace" | "perfetto-trace" | "pb")) => Encoding::Perfetto,
            Some((_, "json")) => Encoding::Chrome,
            _ => return Err(Error::not_exported(given, ENDINGS)),
        };
        let target = given.canonicalize().or_else(|_| std::path::absolute(given)).map_err(Error::io(given))?;
        if target.exists() && !target.is_file() {
            return Err(Error::not_exported(given, "it is a folder, a pipe or a device; name a file"));
        }
        Ok(Self { encoding, is_compressed: plain.is_some(), given, target })
    }

    /// Refuses a name that would cost the user the very data that is exported.
    pub(super) fn spare(&self, trace: &Trace) -> Result<(), Error> {
        let names = [self.given.file_name(), self.target.file_name()];
        let mut sources = trace.processes().iter().filter_map(|process| process.source.as_ref());
        if self.target.exists() && sources.any(|source| names.contains(&Some(source.file.as_ref()))) {
            let reason = "the trace was imported from a file of that name, which would be lost; choose another name";
            return Err(Error::not_exported(self.given, reason));
        }
        let describes = |folder: &Path| folder.ends_with("processes") && folder.with_file_name("steps").is_dir();
        if self.target.parent().is_some_and(describes) {
            return Err(Error::not_exported(self.given, "that folder is part of a trace; choose another"));
        }
        Ok(())
    }

    pub(super) fn write(&self, fill: impl FnOnce(&mut dyn Write) -> Result<(), Error>) -> Result<(), Error> {
        let failed = |error: io::Error| Error::io(self.given)(error);
        // The nearest that exists, so that a failure leaves no new folders behind.
        let parent = self.target.ancestors().skip(1).find(|parent| parent.exists()).unwrap_or(&self.target);
        let mut builder = tempfile::Builder::new();
        let draft = builder.prefix(".marey-export-").permissions(Permissions::from_mode(0o666)).tempfile_in(parent);
        // Its own errors would name the draft.
        let draft = draft.map_err(|error| failed(error.kind().into()))?;
        let mut file = draft.as_file();
        if let Ok(replaced) = self.target.metadata() {
            file.set_permissions(replaced.permissions()).map_err(failed)?;
        }
        if self.is_compressed {
            let mut encoder = GzEncoder::new(file, Compression::new(GZIP_LEVEL));
            fill(&mut encoder)?;
            encoder.finish().map_err(failed)?;
        } else {
            fill(&mut file)?;
        }
        file.sync_all().map_err(failed)?;
        self.target.parent().map_or(Ok(()), fs::create_dir_all).map_err(failed)?;
        draft.persist(&self.target).map(drop).map_err(|error| failed(error.error))
    }
}
