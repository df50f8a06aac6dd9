//! Long calls that Ctrl-C can stop.
//!
//! Python acts on a signal only on its main thread, and only when asked to. So the work runs on threads of its own,
//! while the calling thread waits and asks. After an interrupt the call returns whether or not the work has stopped,
//! which is why the work must own all that it uses.

use std::cell::OnceCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use marey_convert::Progress;
use marey_format::internal::Interrupt;
use pyo3::prelude::*;

use super::error::to_python;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long interrupted work is given to close its files, before the caller removes them.
const GRACE: Duration = Duration::from_millis(300);
/// As much as a main thread has.
const STACK_BYTES: usize = 8 << 20;

/// Python code that the work wants run on the calling thread. An error ends the call.
type Errand = Box<dyn FnOnce(Python) -> PyResult<()> + Send>;

enum Message {
    Errand(Errand),
    Finished,
}

thread_local! {
    static CALLER: OnceCell<Sender<Message>> = const { OnceCell::new() };
}

/// Runs `work` without the GIL, and raises what a signal handler raises meanwhile.
pub(crate) fn interruptibly<T: Send + 'static>(
    py: Python,
    work: impl FnOnce() -> PyResult<T> + Send + 'static,
) -> PyResult<T> {
    interruptibly_with_ticks(py, Interrupt::default(), |_| Ok(()), work)
}

/// The same, with `report` called now and then with the fraction of the work that is done.
pub(crate) fn with_progress<T: Send + 'static>(
    py: Python,
    report: Py<PyAny>,
    work: impl FnOnce(&Progress) -> PyResult<T> + Send + 'static,
) -> PyResult<T> {
    let interrupt = Interrupt::default();
    let progress = Arc::new(Progress::stopped_by(interrupt.clone()));
    let watched = Arc::clone(&progress);
    let show = move |py: Python| report.call1(py, (watched.fraction(),)).map(drop);
    interruptibly_with_ticks(py, interrupt, show, move || work(&progress))
}

/// `tick` is called ten times a second.
fn interruptibly_with_ticks<T: Send + 'static>(
    py: Python,
    interrupt: Interrupt,
    tick: impl Fn(Python) -> PyResult<()> + Send,
    work: impl FnOnce() -> PyResult<T> + Send + 'static,
) -> PyResult<T> {
    py.detach(move || {
        let (to_caller, messages) = channel();
        let (result_sender, result) = channel();
        let threads = Threads::start(interrupt.clone(), to_caller.clone())?;
        threads.pool.spawn(move || {
            // Sending fails only if the caller has given up.
            drop(result_sender.send(catch_unwind(AssertUnwindSafe(work))));
            drop(to_caller.send(Message::Finished));
        });
        if let Err(error) = serve(messages, tick) {
            interrupt.raise();
            drop(result.recv_timeout(GRACE));
            return Err(error);
        }
        threads.join();
        match result.recv().map_err(to_python)? {
            Ok(outcome) => outcome,
            Err(panic) => resume_unwind(panic),
        }
    })
}

/// Runs Python code on the thread that called into Rust, where Ctrl-C reaches it. `None` if the call was interrupted.
pub(super) fn on_calling_thread<T: Send + 'static>(
    code: impl FnOnce(Python) -> PyResult<T> + Send + 'static,
) -> Option<T> {
    let (reply_sender, reply) = channel();
    let errand = move |py: Python| -> PyResult<()> {
        drop(reply_sender.send(code(py)?));
        Ok(())
    };
    let caller = CALLER.with(|caller| caller.get().cloned())?;
    caller.send(Message::Errand(Box::new(errand))).ok()?;
    reply.recv().ok()
}

/// Each call has its own, so that abandoned work never holds up the next call, and an interrupt stops no other.
struct Threads {
    pool: rayon::ThreadPool,
    handles: Vec<JoinHandle<()>>,
}

impl Threads {
    fn start(interrupt: Interrupt, to_caller: Sender<Message>) -> PyResult<Self> {
        let bind = move |_| {
            interrupt.bind_this_thread();
            CALLER.with(|caller| drop(caller.set(to_caller.clone())));
        };
        let mut handles = Vec::new();
        let spawn = |thread: rayon::ThreadBuilder| {
            handles.push(std::thread::Builder::new().stack_size(STACK_BYTES).spawn(|| thread.run())?);
            Ok(())
        };
        let pool = rayon::ThreadPoolBuilder::new().start_handler(bind).spawn_handler(spawn).build();
        let pool =
            pool.map_err(|error| to_python(format!("cannot start threads ({error}); lower RAYON_NUM_THREADS")))?;
        Ok(Self { pool, handles })
    }

    /// For when the work has finished. A call from inside a job then leaves no thread behind.
    fn join(self) {
        drop(self.pool);
        for handle in self.handles {
            drop(handle.join());
        }
    }
}

/// Returns once the work has finished, or Python has raised an exception.
fn serve(messages: Receiver<Message>, tick: impl Fn(Python) -> PyResult<()>) -> PyResult<()> {
    loop {
        match messages.recv_timeout(POLL_INTERVAL) {
            Ok(Message::Finished) => return Ok(()),
            Ok(Message::Errand(errand)) => Python::attach(errand)?,
            Err(_) => Python::attach(|py| {
                py.check_signals()?;
                tick(py)
            })?,
        }
    }
}
