//! Saving a trace that needs no converting.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use walkdir::WalkDir;

use crate::base::error::Error;
use crate::base::progress::Progress;

/// Copies a trace that is in marey's format already into an empty folder. Nothing becomes more public than it was.
pub fn copy(source: &Path, folder: &Path, progress: &Progress) -> Result<(), Error> {
    // The folder may lie inside the source.
    let real_folder = folder.canonicalize().map_err(Error::io(folder))?;
    let is_own_copy = |entry: &walkdir::DirEntry| {
        entry.file_type().is_dir() && entry.path().canonicalize().is_ok_and(|path| path == real_folder)
    };
    for entry in WalkDir::new(source).follow_links(true).into_iter().filter_entry(|entry| !is_own_copy(entry)) {
        progress.check()?;
        let entry = entry.map_err(|error| Error::io(source)(error.into()))?;
        let copy = folder.join(entry.path().strip_prefix(source).unwrap_or(Path::new("")));
        if entry.file_type().is_file() {
            fs::copy(entry.path(), &copy).map_err(Error::io(entry.path()))?;
        } else if entry.file_type().is_dir() {
            if entry.depth() > 0 {
                fs::create_dir(&copy).map_err(Error::io(&copy))?;
            }
            keep_private(entry.path(), &copy).map_err(Error::io(&copy))?;
        }
    }
    Ok(())
}

/// Takes from a folder's copy the rights that the group and others did not have in the original.
fn keep_private(original: &Path, copy: &Path) -> std::io::Result<()> {
    let withheld = 0o077 & !original.metadata()?.permissions().mode();
    let mode = copy.metadata()?.permissions().mode();
    if mode & withheld != 0 {
        fs::set_permissions(copy, Permissions::from_mode(mode & !withheld))?;
    }
    Ok(())
}
