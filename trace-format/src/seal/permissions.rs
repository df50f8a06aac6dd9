//! Keeping a trace as private as its owner made it.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::Path;

/// Creates a file with the mode, the group and the owner of `model`, if that exists.
pub(crate) fn create_like(path: &Path, model: &Path) -> io::Result<File> {
    let Ok(model) = model.metadata() else { return File::create(path) };
    let file = OpenOptions::new().write(true).create(true).truncate(true).mode(model.mode() & 0o777).open(path)?;
    let own = file.metadata()?;
    // These may fail, and the file is then no more open than the model's mode and the umask both allow. Only root can
    // give a file away, and some file systems have no modes.
    if own.gid() != model.gid() {
        drop(fchown(&file, None, Some(model.gid())));
    }
    if own.uid() != model.uid() {
        drop(fchown(&file, Some(model.uid()), None));
    }
    if own.mode() != model.mode() {
        drop(file.set_permissions(model.permissions()));
    }
    Ok(file)
}
