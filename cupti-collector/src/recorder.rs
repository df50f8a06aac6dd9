//! Starting, stepping and finishing a recording.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use marey_format::internal::{Layout, Process, Retired, Spool, encode_excerpt, read_last_steps};

use crate::assemble::Sequences;
use crate::base::clock::Clock;
use crate::base::descriptors::run_apart;
use crate::base::error::Error;
use crate::base::paths;
use crate::events::host::{Detail, Event, Mark};
use crate::session::identity::describe_process;
use crate::session::ring::{release_ring, with_ring};
use crate::session::{Options, Session};
use crate::sources::cupti::Gpu;
use crate::sources::stacks::{LoaderWorkers, Sampler, StackSource, StallWatch, WithGil};
use crate::sources::{self, torch};
use crate::storage::{Order, Storage};
use crate::writer::{self, WriterHandle};

/// A recording of this process. Dropping it finishes it.
///
/// The rank comes from the launcher's variables (`RANK`, MPI's or SLURM's); a lone process is rank 0.
#[must_use = "recording ends when this is dropped"]
pub struct Recorder {
    session: Arc<Session>,
    layout: Layout,
    storage: Storage,
    pub(crate) writer: WriterHandle,
    /// `None` once the recording is closed.
    writer_thread: Option<JoinHandle<Sequences>>,
    step: AtomicI64,
}

/// Collectives go on counting from one recording of a process to its next, so that no two share a number.
static LAST_RECORDING: ArcSwapOption<LastRecording> = ArcSwapOption::const_empty();

struct LastRecording {
    /// A forked child counts afresh.
    pid: u32,
    sequences: Sequences,
}

impl Recorder {
    /// Starts recording into `folder`, which other processes of the job may share. Step 0 begins now.
    pub fn start(folder: impl AsRef<Path>) -> Result<Self, Error> {
        Self::start_with(folder.as_ref(), &Options::default())
    }

    /// Ends the current step and begins the next.
    pub fn step(&self) {
        let next_step = self.step.fetch_add(1, Relaxed) + 1;
        self.mark(Mark { ends_step: true, next_step, next_detail: Detail::Full, memory: None });
    }

    /// Seals the trace. It gives up, rather than hang, on a folder that blocks.
    pub fn finish(mut self) -> Result<(), Error> {
        self.close()
    }

    fn start_threads(session: Arc<Session>, layout: Layout, options: &Options) -> Result<Self, Error> {
        let storage = Storage::start(session.clone(), layout.clone(), options)?;
        let sequences = match LAST_RECORDING.load_full() {
            Some(last) if last.pid == std::process::id() => last.sequences.clone(),
            _ => Sequences::default(),
        };
        let (writer, thread) = writer::start(session.clone(), storage.clone(), sequences, sources::always_on())?;
        Ok(Self { session, layout, storage, writer, writer_thread: Some(thread), step: options.first_step.into() })
    }

    fn close(&mut self) -> Result<(), Error> {
        let Some(writer_thread) = self.writer_thread.take() else { return Ok(()) };
        if !self.session.is_recording() {
            // A forked child has none of the threads, and a lock inside a channel may be held for good.
            std::mem::forget((writer_thread, self.writer.clone(), self.storage.clone()));
            return Ok(());
        }
        torch::let_gloo_spans_end();
        self.session.end();
        let closed = self.writer.close();
        let sequences = writer_thread.join().ok();
        release_ring();
        let is_whole = self.storage.wait(&closed) && sequences.is_some();
        self.session.print_warnings();
        LAST_RECORDING.store(sequences.map(|sequences| Arc::new(LastRecording { pid: std::process::id(), sequences })));
        if is_whole { Ok(()) } else { Err(Error::Incomplete) }
    }
}

#[doc(hidden)]
impl Recorder {
    pub fn start_with(folder: &Path, options: &Options) -> Result<Self, Error> {
        let clock = Clock::start();
        let layout = Layout { root: absolute(folder), spool: options.spool.as_deref().map(absolute) };
        let mut process = describe_process(clock);
        if options.max_bytes.is_some() {
            process.retired = Some(Retired::default());
        }
        process.spool = layout.spool.clone().map(|folder| Spool { folder, is_copied: false });

        let session = Session::begin(process, clock, options.ring_records).ok_or(Error::AlreadyRecording)?;
        let recorder = Self::start_threads(session.clone(), layout, options).inspect_err(|_| session.end())?;
        recorder.set_source_folders(&[]);
        recorder.mark(Mark {
            ends_step: false,
            next_step: options.first_step,
            next_detail: options.first_detail,
            memory: None,
        });
        Ok(recorder)
    }

    pub fn mark(&self, mark: Mark) {
        // SAFETY: `pthread_self` takes no arguments and cannot fail.
        self.session.training_thread.store(unsafe { libc::pthread_self() } as u64, Relaxed);
        with_ring(|ring| ring.push_with_counters(Event::Mark(mark)));
    }

    /// Starts recording GPU work with CUPTI, or says why that cannot be done. After `hang_timeout` without progress,
    /// CUPTI is made to hand over what it has of unfinished work.
    pub fn attach_gpu(&self, kineto_has_run: bool, hang_timeout: Duration) -> Result<Gpu, String> {
        Gpu::attach(self.session.clone(), self.writer.clone(), kineto_has_run, hang_timeout)
    }

    /// From now on, Python's stacks are sampled, and a job that stands still is reported with them. The result takes the
    /// workers of data loaders, to sample those too.
    pub fn take_python_stacks(&self, with_gil: WithGil) -> LoaderWorkers {
        self.writer.add_source(StallWatch::with_stacks(StackSource::new(with_gil)));
        let (sampler, workers) = Sampler::new();
        self.writer.add_source(sampler);
        workers
    }

    /// Changes what the process's file says.
    pub fn describe<T>(&self, change: impl FnOnce(&mut Process) -> T) -> T {
        self.session.describe(change)
    }

    /// Keeps a warning with the trace, and prints it once if `aloud`.
    pub fn warn(&self, warning: &str, aloud: bool) {
        if aloud {
            self.session.warn(warning);
        } else {
            self.session.note(warning);
        }
    }

    /// Takes the script's folder and those of packages. Paths in the trace are relative to them, or to the trace's own
    /// folders.
    pub fn set_source_folders(&self, folders: &[PathBuf]) {
        paths::set_bases(folders.iter().chain([&self.layout.root]).chain(&self.layout.spool).cloned());
    }

    /// Has the model's graph written, and does not wait for that.
    pub fn save_graph(&self, json: String) {
        self.storage.send(Order::Graph(json));
    }

    /// The size of the parts and, roughly, of the journals.
    pub fn bytes_on_disk(&self) -> u64 {
        self.session.bytes_on_disk.load(Relaxed)
    }

    /// The steps that were last asked for in full, from outside the job.
    pub fn requested_steps(&self) -> Option<Range<i64>> {
        self.session.request.load().as_ref().map(|request| request.first_step..request.end_step)
    }

    /// Whether the folder has failed, so that nothing more is written.
    pub fn has_failed(&self) -> bool {
        self.storage.has_failed()
    }

    /// For a process that turns out to be no rank: the end of the recording removes its files.
    pub fn discard_at_end(&self) {
        self.storage.discard_at_end();
    }

    /// Waits until all that has happened is in the journals.
    pub fn flush(&self) -> Result<(), Error> {
        flush(&self.session, &self.writer, &self.storage)
    }

    /// Returns a function that reads back the last steps as a message for another rank. That function may block on the
    /// disk, so it does not borrow the recorder, which would keep the recording from ending.
    pub fn history_reader(&self, steps: usize) -> impl FnOnce() -> Result<Vec<u8>, Error> + use<> {
        let session = self.session.clone();
        let writer = self.writer.clone();
        let storage = self.storage.clone();
        let layout = self.layout.clone();
        move || {
            flush(&session, &writer, &storage)?;
            let read = move || encode_excerpt(&read_last_steps(&layout, &session.process(), steps)?);
            Ok(run_apart("marey-history", read)??)
        }
    }
}

fn flush(session: &Session, writer: &WriterHandle, storage: &Storage) -> Result<(), Error> {
    torch::let_gloo_spans_end();
    if session.is_recording()
        && let Some(flushed) = writer.flush()
        && storage.wait(&flushed)
    {
        return Ok(());
    }
    Err(Error::Incomplete)
}

/// The job may change its working directory.
fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.to_owned())
}

impl Drop for Recorder {
    fn drop(&mut self) {
        drop(self.close());
    }
}

impl std::fmt::Debug for Recorder {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("Recorder").field("folder", &self.layout.root).finish_non_exhaustive()
    }
}
