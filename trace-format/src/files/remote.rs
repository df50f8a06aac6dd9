//! Parts whose bytes are elsewhere, as in a bucket, until a reader asks for them.
//!
//! Such a trace is a local folder in which each part is a file of the right size that holds only what has been fetched.
//! So listing, reading and caching are the same as for any trace.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

use crate::base::error::Error;

/// Enough for a footer as a rule, and for the whole of a small part.
const TAIL_BYTES: u64 = 32 << 10;

/// Some bytes of one part.
type Piece = (PathBuf, Range<u64>);
/// Writes into the parts those pieces that are not there yet, or says why it cannot.
type Fetch = dyn Fn(Vec<Piece>) -> Result<(), String> + Send + Sync;

static FOLDERS: RwLock<Vec<(PathBuf, Arc<Fetch>)>> = RwLock::new(Vec::new());

/// While this lives, the parts in a folder are fetched before they are read.
pub struct RemoteFolder(PathBuf);

impl RemoteFolder {
    pub fn new(folder: PathBuf, fetch: impl Fn(Vec<Piece>) -> Result<(), String> + Send + Sync + 'static) -> Self {
        FOLDERS.write().unwrap_or_else(PoisonError::into_inner).push((folder.clone(), Arc::new(fetch)));
        Self(folder)
    }
}

impl Drop for RemoteFolder {
    fn drop(&mut self) {
        let mut folders = FOLDERS.write().unwrap_or_else(PoisonError::into_inner);
        let removed: Vec<_> = folders.extract_if(.., |(folder, _)| *folder == self.0).collect();
        // Dropping a function may drop another such folder.
        drop(folders);
        drop(removed);
    }
}

/// Where the bytes of a remote trace come from.
pub(crate) struct Remote(Arc<Fetch>);

impl Remote {
    /// `None` for a path that is in no remote folder.
    pub(crate) fn of(path: &Path) -> Option<Self> {
        let folders = FOLDERS.read().unwrap_or_else(PoisonError::into_inner);
        folders.iter().find(|(folder, _)| path.starts_with(folder)).map(|(_, fetch)| Self(fetch.clone()))
    }

    pub(crate) fn fetch(&self, part: &Path, ranges: impl IntoIterator<Item = Range<u64>>) -> Result<(), Error> {
        self.fetch_pieces(ranges.into_iter().map(|range| (part.to_owned(), range)).collect())
    }

    /// Fetches the ends of several parts at once, since a request takes long however little it brings.
    pub(crate) fn fetch_tails<'a>(&self, parts: impl IntoIterator<Item = &'a Path>) -> Result<(), Error> {
        let tail = |part: &Path| {
            let size = part.metadata().ok()?.len();
            Some((part.to_owned(), size.saturating_sub(TAIL_BYTES)..size))
        };
        self.fetch_pieces(parts.into_iter().filter_map(tail).collect())
    }

    fn fetch_pieces(&self, pieces: Vec<Piece>) -> Result<(), Error> {
        if pieces.is_empty() { Ok(()) } else { self.0(pieces).map_err(|reason| Error::Unreachable { reason }) }
    }
}
