//! The state of the one recording that a process can have at a time, as all its threads see it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex, Once};

use arc_swap::ArcSwapOption;
use crossbeam_queue::SegQueue;
use marey_format::internal::{CaptureRequest, HostMemory, Process, Progress, WarningKind};
use marey_format::stored::kind_of_loss;
use rtrb::Consumer;

use super::lossy_steps::LossySteps;
use crate::base::clock::Clock;
use crate::base::descriptors::{is_apart, write_to_stderr};
use crate::base::paths::shorten_paths_in;
use crate::base::quick_clock::is_counter_steady;
use crate::base::threads::lock;
use crate::events::host::{Detail, Record};
use crate::events::labels::Labels;

/// The `id` of the session that is recording, or 0.
static RECORDING: AtomicU64 = AtomicU64::new(0);
/// Not behind a lock, which a fork could leave held for good.
static CURRENT: ArcSwapOption<Session> = ArcSwapOption::const_empty();

const MAX_WARNINGS: usize = 64;

pub(crate) struct Session {
    pub id: u64,
    pub clock: Clock,
    /// Operators may be timed by the processor's counter of cycles.
    pub is_counter_steady: bool,
    pub labels: Labels,
    pub ring_records: usize,
    /// Rings that the writer has yet to pick up.
    pub new_rings: SegQueue<RingReader>,
    pub bytes_on_disk: AtomicU64,
    /// The latest request for full steps that was made while this recording ran.
    pub request: ArcSwapOption<CaptureRequest>,
    /// The thread that made the latest mark, as `threading.get_ident()` names it.
    pub training_thread: AtomicU64,
    /// A bit for each device that has run work.
    pub used_devices: AtomicU64,
    /// The current step's [`Detail`], as its number.
    detail: AtomicU8,
    /// Warnings that wait for a thread which can reach standard error.
    unprinted: SegQueue<String>,
    process: Mutex<Process>,
    process_changed: AtomicBool,
    /// Locked only while `process` is.
    lossy_steps: Mutex<LossySteps>,
}

/// The writer's end of a thread's ring.
pub(crate) struct RingReader {
    pub thread: i64,
    pub consumer: Consumer<Record>,
    /// How many records found the ring full.
    pub dropped: Arc<AtomicU64>,
}

impl Session {
    /// `None` if another session is recording.
    pub(crate) fn begin(process: Process, clock: Clock, ring_records: usize) -> Option<Arc<Self>> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        static FORK_HANDLER: Once = Once::new();
        extern "C" fn go_quiet() {
            RECORDING.store(0, Relaxed);
        }
        // SAFETY: the handler only stores to an atomic, which is allowed in a child of a threaded process.
        FORK_HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(go_quiet)) });

        let id = NEXT_ID.fetch_add(1, Relaxed);
        RECORDING.compare_exchange(0, id, Release, Relaxed).ok()?;
        let session = Arc::new(Self {
            id,
            clock,
            is_counter_steady: is_counter_steady(),
            labels: Labels::default(),
            ring_records,
            new_rings: SegQueue::new(),
            bytes_on_disk: AtomicU64::new(0),
            request: ArcSwapOption::empty(),
            training_thread: AtomicU64::new(0),
            used_devices: AtomicU64::new(0),
            detail: AtomicU8::new(Detail::Off as u8),
            unprinted: SegQueue::new(),
            process: Mutex::new(process),
            process_changed: AtomicBool::new(true),
            lossy_steps: Mutex::new(LossySteps::new()),
        });
        // After a fork this replaces the parent's session, whose queue may have been caught in mid-change.
        std::mem::forget(CURRENT.swap(Some(session.clone())));
        Some(session)
    }

    pub(crate) fn end(&self) {
        if self.is_recording() {
            CURRENT.store(None);
            RECORDING.store(0, Release);
        }
    }

    /// False once ended, and in a forked child.
    pub(crate) fn is_recording(&self) -> bool {
        Self::recording_id() == self.id
    }

    #[inline]
    pub(crate) fn recording_id() -> u64 {
        RECORDING.load(Acquire)
    }

    pub(crate) fn current() -> Option<Arc<Self>> {
        CURRENT.load_full().filter(|session| session.is_recording())
    }

    #[inline]
    pub(crate) fn detail(&self) -> Detail {
        [Detail::Off, Detail::Light, Detail::Full][usize::from(self.detail.load(Relaxed))]
    }

    pub(crate) fn set_detail(&self, detail: Detail) {
        self.detail.store(detail as u8, Relaxed);
    }

    /// Whether the latest request for full steps asks for this one.
    pub(crate) fn is_requested(&self, step: i64) -> bool {
        self.request.load().as_ref().is_some_and(|request| (request.first_step..request.end_step).contains(&step))
    }

    pub(crate) fn process(&self) -> Process {
        lock(&self.process).clone()
    }

    /// The rank may be learnt after recording has begun.
    pub(crate) fn rank(&self) -> i32 {
        lock(&self.process).rank
    }

    pub(crate) fn batch_size(&self) -> Option<i64> {
        lock(&self.process).batch_size
    }

    pub(crate) fn process_name(&self) -> String {
        lock(&self.process).name.clone()
    }

    pub(crate) fn describe<T>(&self, change: impl FnOnce(&mut Process) -> T) -> T {
        let result = change(&mut lock(&self.process));
        self.process_changed.store(true, Relaxed);
        result
    }

    /// Unless it is urgent, the process's file gets it with the next heartbeat.
    pub(crate) fn note_host_memory(&self, reading: HostMemory, is_urgent: bool) {
        lock(&self.process).host_memory = Some(reading);
        self.process_changed.fetch_or(is_urgent, Relaxed);
    }

    /// Progress alone does not have the process's file rewritten: once the step time is known, it can wait for the next
    /// heartbeat.
    pub(crate) fn note_progress(&self, progress: Progress) {
        let mut process = lock(&self.process);
        let before = process.progress.replace(progress);
        let has_placed_loss = lock(&self.lossy_steps).note_progress(progress.step, &mut process.lossy_steps);
        let knew_step_time = before.is_some_and(|before| before.step_ns.is_some());
        if has_placed_loss || (progress.step_ns.is_some() && !knew_step_time) {
            self.process_changed.store(true, Relaxed);
        }
    }

    pub(crate) fn take_changed(&self) -> bool {
        self.process_changed.swap(false, Relaxed)
    }

    /// `kind` reads as the rest of a sentence that starts with the count.
    pub(crate) fn count_loss(&self, kind: &str, count: u64) {
        if count > 0 {
            self.describe(|process| {
                *process.losses.entry(kind.to_owned()).or_default() += count;
                if kind_of_loss(kind) == WarningKind::DroppedEvents {
                    lock(&self.lossy_steps).note_loss(&mut process.lossy_steps);
                }
            });
        }
    }

    /// Keeps a warning with the trace. False if it was there already.
    pub(crate) fn note(&self, warning: &str) -> bool {
        let warning = &shorten_paths_in(warning);
        self.describe(|Process { warnings, .. }| {
            let is_new = warnings.len() < MAX_WARNINGS && warnings.iter().all(|known| known != warning);
            if is_new {
                warnings.push(warning.to_owned());
            }
            is_new
        })
    }

    /// Keeps a warning with the trace, and also tells the user, once, with its paths whole.
    pub(crate) fn warn(&self, warning: &str) {
        if self.note(warning) {
            let rank = self.rank();
            self.unprinted.push(format!("marey: rank {rank}: {warning}\n"));
        }
        if !is_apart() {
            self.print_warnings();
        }
    }

    pub(crate) fn print_warnings(&self) {
        while let Some(line) = self.unprinted.pop() {
            write_to_stderr(&line);
        }
    }
}
