//! Keeping the recorder's file descriptors apart from the job's.
//!
//! A job may close descriptors that it did not open, as daemons do, and its next files then get their numbers. So
//! threads that write files have a descriptor table of their own, which the job cannot reach. The one file that the
//! job's own threads must read is a [`CheckedFile`].
//!
//! A table of its own needs Linux 5.9, or else the `unshare` call, which Docker forbids by default.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::thread::JoinHandle;

use crate::base::error::Error;
use crate::base::threads::spawn;

thread_local! {
    static IS_APART: Cell<bool> = const { Cell::new(false) };
}

/// Starts a thread that shares no descriptors with the job. It must run none of the job's code, and its files must not
/// pass to another thread.
pub(crate) fn spawn_apart<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>, Error> {
    spawn(name, || {
        if start_with_empty_table() || copy_table_and_empty_it() {
            IS_APART.set(true);
            // A panic's message goes to descriptor 2, which must not be one of the trace's files.
            for _ in 0..=libc::STDERR_FILENO {
                std::mem::forget(File::open("/dev/null"));
            }
        }
        work()
    })
}

/// Runs `work` on such a thread, and waits for it.
pub(crate) fn run_apart<T: Send + 'static>(name: &str, work: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
    spawn_apart(name, work)?.join().map_err(|_| Error::Incomplete)
}

/// Whether this thread has its own table, and so cannot reach the job's standard error.
pub(crate) fn is_apart() -> bool {
    IS_APART.get()
}

/// For Linux 5.9 and later. Containers allow this call, and often forbid `unshare`.
fn start_with_empty_table() -> bool {
    // SAFETY: the flag gives this new thread its own table before anything is closed, and it owns no descriptor yet.
    unsafe { libc::syscall(libc::SYS_close_range, 0, libc::c_uint::MAX, libc::CLOSE_RANGE_UNSHARE) == 0 }
}

/// For older kernels. A copy that stayed open would keep the job's pipes and sockets from ever ending.
fn copy_table_and_empty_it() -> bool {
    // SAFETY: it takes no pointer, and leaves every descriptor open.
    if unsafe { libc::unshare(libc::CLONE_FILES) } != 0 {
        return false;
    }
    let entries = fs::read_dir("/proc/thread-self/fd").into_iter().flatten().flatten();
    let copies: Vec<RawFd> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for copy in copies {
        // SAFETY: the table is this thread's alone, and the thread owns no descriptor yet.
        unsafe { libc::close(copy) };
    }
    true
}

/// Writes to standard error, unless the job has closed it and a file of the job's has taken its number.
pub fn write_to_stderr(text: &str) {
    // Python opens files so that children do not inherit them, and a standard error is always inherited.
    // SAFETY: it only reads the descriptor's flags, and fails if there is no such descriptor.
    if unsafe { libc::fcntl(libc::STDERR_FILENO, libc::F_GETFD) } == 0 {
        // One write, so that ranks do not interleave.
        drop(std::io::stderr().write_all(text.as_bytes()));
    }
}

/// A file in the job's table. It is used and closed only while its descriptor still leads to it.
pub(crate) struct CheckedFile {
    /// `None` only while it is being dropped.
    file: Option<File>,
    identity: FileIdentity,
}

#[derive(PartialEq, Eq)]
struct FileIdentity {
    device: u64,
    inode: u64,
}

impl CheckedFile {
    pub(crate) fn open(path: &str) -> Option<Self> {
        let mut file = File::open(path).ok()?;
        // A daemon that has closed its standard streams expects their numbers for its next files. A clone is above
        // them.
        if file.as_raw_fd() <= libc::STDERR_FILENO {
            file = file.try_clone().ok()?;
        }
        Some(Self { identity: identify(&file)?, file: Some(file) })
    }

    /// `None` if the job has closed the descriptor, or has put another file in its place.
    pub(crate) fn get(&self) -> Option<&File> {
        let file = self.file.as_ref()?;
        (identify(file)? == self.identity).then_some(file)
    }
}

impl Drop for CheckedFile {
    fn drop(&mut self) {
        if self.get().is_none() {
            // The number is the job's now.
            _ = self.file.take().map(File::into_raw_fd);
        }
    }
}

fn identify(file: &File) -> Option<FileIdentity> {
    let metadata = file.metadata().ok()?;
    Some(FileIdentity { device: metadata.dev(), inode: metadata.ino() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_to_an_own_table_closes_the_copy_and_spares_the_original() {
        let mut original = tempfile::tempfile().unwrap();
        let link = format!("/proc/thread-self/fd/{}", original.as_raw_fd());
        for leave in [start_with_empty_table, copy_table_and_empty_it] {
            let link = link.clone();
            let (has_left, sees_it) =
                std::thread::spawn(move || (leave(), fs::read_link(link).is_ok())).join().unwrap();
            assert_eq!(sees_it, !has_left);
            original.write_all(b"still open").unwrap();
        }
    }
}
