//! Reading a Python interpreter's frames, with py-spy.
//!
//! It copies them through the kernel, as it would another process's. So it takes no GIL, pauses no thread, and gets an
//! error and not a crash from a frame that is freed meanwhile. A process needs no rights to read its own memory.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::Duration;

use py_spy::config::{Config, LockingStrategy};
use py_spy::{Frame, PythonSpy};

use crate::base::paths::shorten_path;

/// py-spy remembers each file's name, and a job may go on making up new ones.
const MOST_KNOWN_FILES: usize = 10_000;

/// This process's interpreter, while nobody reads it. Finding it means parsing Python's symbols, which takes some 20
/// ms. The lock is only ever tried, since a fork could leave it held for good.
static OWN: Mutex<Option<Interpreter>> = Mutex::new(None);

/// It opens files for a moment, so it must be used on a thread whose descriptors are apart from the job's.
pub(super) struct Interpreter {
    spy: PythonSpy,
    /// The CPU time that a sample has lately taken, or zero before the first. It sets the sampler's pace.
    pub usual_cost: Duration,
}

pub(super) struct ThreadStack {
    /// As `threading.get_ident()` gives it.
    pub thread: u64,
    /// Innermost first.
    pub frames: Vec<Frame>,
    pub has_gil: bool,
}

impl Interpreter {
    /// Says why not, if the process is no Python that can be read.
    pub(super) fn find(pid: i32) -> Result<Self, String> {
        let config = Config {
            blocking: LockingStrategy::NonBlocking,
            full_filenames: true,
            collect_thread_names: false,
            ..Config::default()
        };
        match catch_unwind(|| PythonSpy::new(pid, &config)) {
            Ok(Ok(spy)) => Ok(Self { spy, usual_cost: Duration::ZERO }),
            Ok(Err(error)) => Err(error.to_string()),
            Err(_) => Err("its layout is unknown".to_owned()),
        }
    }

    /// This process's. [`Self::put_back`] spares the next caller the search.
    pub(super) fn take_own() -> Result<Self, String> {
        let pid = std::process::id() as i32;
        let known = OWN.try_lock().ok().and_then(|mut own| own.take());
        // A forked child has its parent's.
        if let Some(known) = known.filter(|known| known.spy.pid == pid) {
            return Ok(known);
        }
        let mut found = Self::find(pid)?;
        // The first reading costs many times as much as the others, and would set a sampler's pace for long.
        found.stacks();
        Ok(found)
    }

    pub(super) fn put_back(self) {
        if let Ok(mut own) = OWN.try_lock() {
            *own = Some(self);
        }
    }

    /// `None` if frames changed under the reader, or the process is gone.
    pub(super) fn stacks(&mut self) -> Option<Vec<ThreadStack>> {
        let traces = catch_unwind(AssertUnwindSafe(|| self.spy.get_stack_traces())).ok()?.ok()?;
        if self.spy.short_filenames.len() > MOST_KNOWN_FILES {
            self.spy.short_filenames.clear();
        }
        Some(
            traces
                .into_iter()
                .map(|trace| ThreadStack { thread: trace.thread_id, frames: trace.frames, has_gil: trace.owns_gil })
                .collect(),
        )
    }
}

/// Such as `load (data.py:12)`.
pub(super) fn frame_in_words(frame: &Frame) -> String {
    format!("{} ({}:{})", frame.name, shorten_path(&frame.filename), frame.line).replace('\n', " ")
}
