//! The process's one recording. It starts with CUDA or with the first step or span, and ends when the process exits.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, Once, PoisonError, RwLock};
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};
use marey_collector::Recorder;
use marey_collector::internal::{self as collector, CuptiAccess, Detail, GpuOptions, contain_panic, lock, spawn};
use marey_format::stored::INJECTED_LIBRARY;

use crate::settings::{SETTINGS, tell};

const HANG_TIMEOUT: Duration = Duration::from_secs(30);
const SIZE_CHECK_INTERVAL: Duration = Duration::from_millis(250);
const HOW_TO_MARK_STEPS: &str = "give --step-on with the name of an NVTX range, or call marey_step()";

static START: Once = Once::new();
static RECORDER: RwLock<Option<Recorder>> = RwLock::new(None);
/// The process that began to record. A forked child must take no lock, since a thread that it lacks may hold it.
static OWNER: AtomicU32 = AtomicU32::new(0);
/// The thread of [`keep`], which ends when the sender is dropped.
static KEEPER: Mutex<Option<(Sender<()>, JoinHandle<()>)>> = Mutex::new(None);

static HAS_CUDA_STARTED: AtomicBool = AtomicBool::new(false);
static HAS_STEPPED: AtomicBool = AtomicBool::new(false);
static IS_FULL: AtomicBool = AtomicBool::new(false);

pub(crate) fn has_cuda_started() -> bool {
    HAS_CUDA_STARTED.load(Relaxed)
}

pub(crate) fn is_step_full() -> bool {
    IS_FULL.load(Relaxed)
}

/// It does nothing a second time, or once the recording has ended.
pub(crate) fn start() {
    if OWNER.load(Relaxed) != 0 && !is_owner() {
        return;
    }
    START.call_once(|| {
        OWNER.store(std::process::id(), Relaxed);
        let Some(settings) = &*SETTINGS else { return };
        // This library has its own copy of Rust's runtime, so a program in Rust keeps its hook.
        std::panic::set_hook(Box::new(|_| {}));
        if !settings.folder.is_absolute() {
            return tell("a program without PyTorch cannot be recorded into a bucket; give -o a folder");
        }
        match Recorder::start_with(&settings.folder, &settings.options()) {
            Ok(recorder) => {
                recorder.describe(|process| {
                    process.batch_size = settings.batch_size;
                    process.versions.insert(INJECTED_LIBRARY.to_owned(), env!("CARGO_PKG_VERSION").to_owned());
                });
                IS_FULL.store(recorder.detail() == Detail::Full, Relaxed);
                *RECORDER.write().unwrap_or_else(PoisonError::into_inner) = Some(recorder);
                finish_at_exit();
            }
            Err(error) => tell(&format!("the job runs unrecorded: {error}")),
        }
    });
}

/// To be called from inside `cuInit`, where the driver must not be called.
pub(crate) fn start_with_gpu() {
    HAS_CUDA_STARTED.store(true, Relaxed);
    start();
    with_recorder(|recorder| {
        let options = GpuOptions { callers: Vec::new(), hang_timeout: HANG_TIMEOUT, always_detaches: false };
        let attached = collector::note_driver_starting().and_then(|()| recorder.attach_gpu(options, CuptiAccess::Free));
        if let Err(reason) = attached {
            return recorder.warn(&format!("GPU work is not recorded: {reason}"));
        }
        // Handlers run in reverse, so only one that comes after those of CUDA and CUPTI finds them alive.
        finish_at_exit();
        let (stop, stopped) = bounded(0);
        *lock(&KEEPER) = spawn("marey-keeper", move || keep(&stopped)).ok().map(|thread| (stop, thread));
    });
}

pub(crate) fn end_step() {
    start();
    with_recorder(|recorder| {
        recorder.step();
        HAS_STEPPED.store(true, Relaxed);
        IS_FULL.store(recorder.detail() == Detail::Full, Relaxed);
    });
}

/// Ends the recording for good, and removes it unless it holds a step.
pub(crate) fn give_way() {
    START.call_once(|| {});
    if let Some(recorder) = take_recorder()
        && !HAS_STEPPED.load(Relaxed)
    {
        recorder.discard_at_end();
    }
}

/// Does what had to wait for `cuInit` to return. It then bounds the trace of a program that marks no step, since the
/// collector looks at its budget only between steps.
fn keep(stopped: &Receiver<()>) {
    if collector::wait_for_driver().is_ok() {
        with_recorder(Recorder::meet_driver);
    }
    let budget_bytes = SETTINGS.as_ref().map_or(u64::MAX, |settings| settings.full_budget_bytes);
    while !HAS_STEPPED.load(Relaxed) && stopped.recv_timeout(SIZE_CHECK_INTERVAL) == Err(RecvTimeoutError::Timeout) {
        if with_recorder(Recorder::bytes_on_disk).is_some_and(|bytes| bytes > budget_bytes) {
            let recorder = RECORDER.write().unwrap_or_else(PoisonError::into_inner).take();
            if let Some(recorder) = recorder {
                recorder.warn(&format!("recording ended at --full-budget with no step; {HOW_TO_MARK_STEPS}"));
            }
            return;
        }
    }
}

fn finish_at_exit() {
    extern "C" fn handler() {
        contain_panic(finish);
    }
    // SAFETY: the library is never unloaded, so the handler stays mapped.
    unsafe { libc::atexit(handler) };
}

fn finish() {
    let Some(recorder) = take_recorder() else { return };
    if HAS_STEPPED.load(Relaxed) {
        return;
    }
    // A launcher may start CUDA only to count the devices. It is no rank.
    if !recorder.finish_gpu() && has_cuda_started() {
        recorder.discard_at_end();
    } else if let Some(range) = SETTINGS.as_ref().and_then(|settings| settings.step_on.as_ref()) {
        recorder.warn(&format!("no NVTX range called {range} has ended, so the trace is one step"));
    }
}

fn is_owner() -> bool {
    OWNER.load(Relaxed) == std::process::id()
}

fn with_recorder<T>(action: impl FnOnce(&Recorder) -> T) -> Option<T> {
    if !is_owner() {
        return None;
    }
    RECORDER.read().unwrap_or_else(PoisonError::into_inner).as_ref().map(action)
}

/// The recording ends when the result is dropped.
fn take_recorder() -> Option<Recorder> {
    if !is_owner() {
        return None;
    }
    if let Some((stop, keeper)) = lock(&KEEPER).take() {
        drop(stop);
        drop(keeper.join());
    }
    IS_FULL.store(false, Relaxed);
    RECORDER.write().unwrap_or_else(PoisonError::into_inner).take()
}
