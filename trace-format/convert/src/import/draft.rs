//! A hidden folder beside the output, which becomes the output by one rename, or is removed.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::Error;

pub(super) struct Draft {
    hidden: TempDir,
    target: PathBuf,
}

impl Draft {
    pub(super) fn new(folder: &Path) -> Result<Self, Error> {
        if folder.symlink_metadata().is_ok()
            && fs::read_dir(folder).map_or(true, |mut entries| entries.next().is_some())
        {
            return Err(Error::Exists(folder.to_owned()));
        }
        let target = folder.canonicalize().or_else(|_| std::path::absolute(folder)).map_err(Error::io(folder))?;
        // The nearest that exists, so that a failure leaves no new folders behind.
        let parent = target.ancestors().skip(1).find(|parent| parent.exists()).unwrap_or(&target);
        let hidden = tempfile::Builder::new().prefix(".marey-import-").tempdir_in(parent);
        Ok(Self { hidden: hidden.map_err(|error| Error::io(folder)(error.kind().into()))?, target })
    }

    pub(super) fn trace(&self) -> PathBuf {
        self.hidden.path().join("trace")
    }

    pub(super) fn scratch(&self) -> PathBuf {
        self.hidden.path().join("scratch")
    }

    pub(super) fn publish(self) -> Result<(), Error> {
        self.target.parent().map_or(Ok(()), fs::create_dir_all).map_err(Error::io(&self.target))?;
        fs::rename(self.trace(), &self.target).map_err(|error| match error.kind() {
            ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists => Error::Exists(self.target.clone()),
            _ => Error::io(&self.target)(error),
        })
    }
}
