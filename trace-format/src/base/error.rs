//! The one error of the crate.

use std::io;
use std::path::{Path, PathBuf};

use crate::base::version::FORMAT_VERSION;

/// Why a trace could not be read or written. Damage that spares the rest of a trace is a warning instead.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error("{} is not a marey trace: {reason}; give the folder that `marey record -o` wrote", path.display())]
    NotATrace { path: PathBuf, reason: String },
    #[error(
        "{} has format version {version}, and this marey reads up to version {FORMAT_VERSION}; upgrade marey",
        path.display()
    )]
    NewerFormat { path: PathBuf, version: u64 },
    #[error("{} is damaged: {reason}", path.display())]
    Damaged { path: PathBuf, reason: String },
    #[error("{} has no attempt {asked}; its attempts are 0 to {}", path.display(), count - 1)]
    NoSuchAttempt { path: PathBuf, asked: usize, count: usize },
    #[error("a trace has no table `{name}`; the tables are {known}")]
    NoSuchTable { name: String, known: String },
    #[error("{}: process {process} is still recording; repair the trace once the job has ended", path.display())]
    StillRecording { path: PathBuf, process: String },
    #[error("cannot ask for full steps in {}: {reason}", path.display())]
    CannotCapture { path: PathBuf, reason: &'static str },
    #[error("a worker cannot see {}; all nodes need the trace, and TMPDIR for an import, at one path", path.display())]
    NotShared { path: PathBuf },
    /// The trace is in a bucket, which has stopped answering.
    #[error("{reason}")]
    Unreachable { reason: String },
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Io { path: path.to_owned(), source }
    }

    pub(crate) fn damaged(path: &Path, reason: impl ToString) -> Self {
        Self::Damaged { path: path.to_owned(), reason: reason.to_string() }
    }

    /// The same error, with its file named from the trace's folder, or without a folder if it lies elsewhere.
    pub(crate) fn relative_to(mut self, root: &Path) -> Self {
        if let Self::Io { path, .. } | Self::Damaged { path, .. } = &mut self {
            let name = Path::new(path.file_name().unwrap_or_default());
            *path = path.strip_prefix(root).unwrap_or(name).to_owned();
        }
        self
    }

    pub(crate) fn is_not_found(&self) -> bool {
        matches!(self, Self::Io { source, .. } if source.kind() == io::ErrorKind::NotFound)
    }
}

/// Text from a trace with its control characters spelled out, so that it cannot drive a terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}
