//! Replacing a file in one step, and keeping a trace as private as its owner made it.
//!
//! Drafts have fixed names, so that the next try overwrites what a killed writer left.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::Path;

/// Has `write` make the draft, which then takes the place of `path`. A reader sees the old file or the whole new one.
pub(crate) fn replace_file(path: &Path, draft: &Path, write: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    write(draft)?;
    fs::rename(draft, path)
}

/// Also keeps the old file's permissions, and has the new bytes on the disk before they take its place.
pub(crate) fn replace_file_durably(path: &Path, draft: &Path, bytes: &[u8]) -> io::Result<()> {
    replace_file(path, draft, |draft| {
        let mut file = create_like(draft, path)?;
        file.write_all(bytes)?;
        file.sync_data()
    })
}

/// Creates a file with the mode, the group and the owner of `model`, if that exists.
pub(crate) fn create_like(path: &Path, model: &Path) -> io::Result<File> {
    let Ok(model) = model.metadata() else { return File::create(path) };
    let file = OpenOptions::new().write(true).create(true).truncate(true).mode(model.mode() & 0o777).open(path)?;
    let created = file.metadata()?;
    // These may fail, and the file is then no more open than the model's mode and the umask both allow. Only root can
    // give a file away, and some file systems have no modes.
    if created.gid() != model.gid() {
        drop(fchown(&file, None, Some(model.gid())));
    }
    if created.uid() != model.uid() {
        drop(fchown(&file, Some(model.uid()), None));
    }
    if created.mode() != model.mode() {
        drop(file.set_permissions(model.permissions()));
    }
    Ok(file)
}
