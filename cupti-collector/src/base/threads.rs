//! Threads and locks that keep out of the job's way.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use super::error::Error;

/// Starts a thread with all signals blocked, so that it never takes one that the job waits for.
pub fn spawn<T: Send + 'static>(name: &str, work: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>, Error> {
    // A thread starts with its parent's mask, so the parent's is changed for the moment.
    // SAFETY: a signal set is plain data, and each call is given valid pointers to one.
    unsafe {
        let mut every_signal = std::mem::zeroed();
        let mut mask_before = std::mem::zeroed();
        libc::sigfillset(&mut every_signal);
        libc::pthread_sigmask(libc::SIG_SETMASK, &every_signal, &mut mask_before);
        let thread = std::thread::Builder::new().name(name.to_owned()).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, &mask_before, std::ptr::null_mut());
        thread.map_err(Error::Thread)
    }
}

/// Ignores poisoning, because a panic on one of our threads must not spread to the job's.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For functions that C calls, into which no panic may unwind.
#[inline]
pub fn contain_panic(work: impl FnOnce()) {
    drop(catch_unwind(AssertUnwindSafe(work)));
}
