//! The files that hold what memory should not.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::base::error::Error;

/// A scratch file that only grows. It is open only while it is written, since thousands of ranks may be waiting.
#[derive(Serialize, Deserialize)]
pub(crate) struct Spill {
    pub(super) path: PathBuf,
    pub(super) length: u64,
    /// The first error, which waits for [`Self::check`].
    #[serde(skip)]
    pub(super) failure: Option<io::Error>,
}

impl Spill {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path, length: 0, failure: None }
    }

    pub(super) fn append(&mut self, bytes: &[u8]) {
        let write = |path: &Path| OpenOptions::new().create(true).append(true).open(path)?.write_all(bytes);
        self.length += bytes.len() as u64;
        if self.failure.is_none() {
            self.failure = write(&self.path).err();
        }
    }

    pub(super) fn check(&mut self) -> Result<(), Error> {
        self.failure.take().map_or(Ok(()), |failure| Err(Error::io(&self.path)(failure)))
    }

    /// Cuts off whatever another process has added to the file.
    pub(super) fn rewind(&self) -> Result<(), Error> {
        let opened = OpenOptions::new().write(true).create(true).truncate(false).open(&self.path);
        let file = opened.map_err(Error::io(&self.path))?;
        file.set_len(self.length).map_err(Error::io(&self.path))
    }
}
