//! Stopping a long computation whose result nobody waits for any more, as after Ctrl-C.

use std::cell::OnceCell;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

thread_local! {
    static OBEYED: OnceCell<Interrupt> = const { OnceCell::new() };
}

/// A flag that all the threads of one computation share. Its clones are the same flag.
#[derive(Clone, Debug, Default)]
pub struct Interrupt(Arc<AtomicBool>);

/// What a thread unwinds with when it stops. It is no panic, so nothing is printed.
pub(crate) struct Interrupted;

impl Interrupt {
    /// The flag that this thread obeys, or else a new one.
    pub fn of_this_thread() -> Self {
        OBEYED.with(|obeyed| obeyed.get().cloned().unwrap_or_default())
    }

    /// Makes this thread obey the flag for the rest of its life.
    pub fn bind_this_thread(&self) {
        OBEYED.with(|obeyed| _ = obeyed.set(self.clone()));
    }

    pub fn raise(&self) {
        self.0.store(true, Relaxed);
    }

    pub fn is_raised(&self) -> bool {
        self.0.load(Relaxed)
    }
}

/// Unwinds if this thread's flag is raised. Long loops call it, so that abandoned work frees its cores and memory.
pub fn stop_if_interrupted() {
    if OBEYED.with(|obeyed| obeyed.get().is_some_and(Interrupt::is_raised)) {
        resume_unwind(Box::new(Interrupted));
    }
}
