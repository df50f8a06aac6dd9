//! The one error of the crate.

use std::io;
use std::path::{Path, PathBuf};

/// Why nothing was imported or exported. Damage that spares the rest of a file is a warning instead.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Format(#[from] marey_format::Error),
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error("{} is not a trace: {reason}", path.display())]
    NotATrace { path: PathBuf, reason: String },
    #[error("{} cannot be imported: {reason}", path.display())]
    Refused { path: PathBuf, reason: String },
    #[error("{first} and {second} both cover rank {rank} at the same time; import one run at a time")]
    Overlap { rank: i32, first: String, second: String },
    #[error("{} was not written: {reason}", path.display())]
    NotExported { path: PathBuf, reason: String },
    #[error("{place}: {reason}")]
    BadFile { place: String, reason: String },
    #[error("interrupted")]
    Cancelled,
    #[error("{0}")]
    Engine(String),
}

impl Error {
    pub(crate) fn io(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Io { path: path.to_owned(), source }
    }

    pub(crate) fn not_exported(path: &Path, reason: impl ToString) -> Self {
        Self::NotExported { path: path.to_owned(), reason: reason.to_string() }
    }

    pub(crate) fn refused(path: &Path, reason: impl ToString) -> Self {
        Self::Refused { path: path.to_owned(), reason: reason.to_string() }
    }
}
