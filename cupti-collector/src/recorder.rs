//! Starting, stepping and finishing a recording.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;

use arc_swap::ArcSwapOption;
use crossbeam_channel::{Sender, bounded, unbounded};
use marey_format::internal::{Layout, Process, Retired, Spool, encode_excerpt, read_last_steps};

use crate::assemble::Sequences;
use crate::clock::Clock;
use crate::descriptors::run_apart;
use crate::record::{Detail, Event, Mark};
use crate::ring::{release_ring, with_ring};
use crate::session::Session;
use crate::stacks::StackSource;
use crate::storage::{Order, Storage};
use crate::writer::{Command, Writer};
use crate::{Error, identity, paths, spawn, torch};

/// Collectives go on counting from one recording of a process to its next, so that no two share a number.
static SEQUENCES: ArcSwapOption<(u32, Sequences)> = ArcSwapOption::const_empty();

/// A recording of this process. Dropping it finishes it.
///
/// The rank comes from the launcher's variables (`RANK`, MPI's or SLURM's); a lone process is rank 0.
#[must_use = "recording ends when this is dropped"]
pub struct Recorder {
    pub(crate) session: Arc<Session>,
    pub(crate) commands: Sender<Command>,
    layout: Layout,
    storage: Storage,
    writer: Option<JoinHandle<Sequences>>,
    step: AtomicI64,
}

pub struct Options {
    pub first_step: i64,
    pub first_detail: Detail,
    pub ring_records: usize,
    /// The size at which the journals are sealed. It bounds the stall at the end of a recording.
    pub part_bytes: u64,
    /// For this process's files together.
    pub max_bytes: Option<u64>,
    pub spool: Option<PathBuf>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            first_step: 0,
            first_detail: Detail::Full,
            ring_records: 1 << 17,
            part_bytes: 32 << 20,
            max_bytes: None,
            spool: None,
        }
    }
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

    fn close(&mut self) -> Result<(), Error> {
        let Some(writer) = self.writer.take() else { return Ok(()) };
        if !self.session.is_recording() {
            // A forked child has none of the threads, and a lock inside a channel may be held for good.
            std::mem::forget((writer, self.commands.clone(), self.storage.clone()));
            return Ok(());
        }
        torch::let_gloo_spans_end();
        self.session.end();
        let (done, closed) = bounded(0);
        drop(self.commands.send(Command::Close(done)));
        let sequences = writer.join();
        release_ring();
        let is_whole = self.storage.wait(&closed) && sequences.is_ok();
        self.session.print_warnings();
        SEQUENCES.store(sequences.ok().map(|sequences| Arc::new((std::process::id(), sequences))));
        is_whole.then_some(()).ok_or(Error::Incomplete)
    }
}

#[doc(hidden)]
impl Recorder {
    pub fn start_with(folder: &Path, options: &Options) -> Result<Self, Error> {
        let clock = Clock::start();
        // The job may change its working directory.
        let absolute = |path: &Path| std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        let layout = Layout { root: absolute(folder), spool: options.spool.as_deref().map(absolute) };
        let process = Process {
            retired: options.max_bytes.map(|_| Retired::default()),
            spool: layout.spool.clone().map(|folder| Spool { folder, is_copied: false }),
            ..identity::describe_process(clock)
        };
        let session = Session::begin(process, clock, options.ring_records).ok_or(Error::AlreadyRecording)?;
        let started = Storage::start(session.clone(), layout.clone(), options).and_then(|storage| {
            let earlier = SEQUENCES.load_full().filter(|earlier| earlier.0 == std::process::id());
            let writer =
                Writer::new(session.clone(), storage.clone(), earlier.map(|e| e.1.clone()).unwrap_or_default());
            let (commands, inbox) = unbounded();
            Ok((storage, commands, spawn("marey-writer", move || writer.run(&inbox))?))
        });
        let (storage, commands, writer) = started.inspect_err(|_| session.end())?;
        let Options { first_step, first_detail, .. } = *options;
        let recorder = Self { session, commands, layout, storage, writer: Some(writer), step: first_step.into() };
        recorder.set_source_folders(&[]);
        recorder.mark(Mark { ends_step: false, next_step: first_step, next_detail: first_detail, memory: None });
        Ok(recorder)
    }

    pub fn mark(&self, mark: Mark) {
        // SAFETY: `pthread_self` takes no arguments and cannot fail.
        self.session.training_thread.store(unsafe { libc::pthread_self() } as u64, Relaxed);
        with_ring(|ring| ring.push_with_counters(Event::Mark(mark)));
    }

    pub fn describe<T>(&self, change: impl FnOnce(&mut Process) -> T) -> T {
        self.session.describe(change)
    }

    /// Keeps a warning with the trace, and prints it once if `aloud`.
    pub fn warn(&self, warning: &str, aloud: bool) {
        if aloud { self.session.warn(warning) } else { _ = self.session.note(warning) }
    }

    /// The script's folder and those of packages. Paths in the trace are relative to them, or to the trace's own folders.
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

    pub fn take_stacks_from(&self, source: StackSource) {
        drop(self.commands.send(Command::TakeStacksFrom(source)));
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
        flush(&self.session, &self.commands, &self.storage)
    }

    /// A function that reads back the last steps as a message for another rank. It may block on the disk, and so
    /// borrows nothing, which would keep the recording from ending.
    pub fn history_reader(&self, steps: usize) -> impl FnOnce() -> Result<Vec<u8>, Error> + use<> {
        let (session, commands) = (self.session.clone(), self.commands.clone());
        let (storage, layout) = (self.storage.clone(), self.layout.clone());
        move || {
            flush(&session, &commands, &storage)?;
            let read = move || encode_excerpt(&read_last_steps(&layout, &session.process(), steps)?);
            Ok(run_apart("marey-history", read)??)
        }
    }
}

fn flush(session: &Session, commands: &Sender<Command>, storage: &Storage) -> Result<(), Error> {
    torch::let_gloo_spans_end();
    let (done, flushed) = bounded(0);
    let is_sent = session.is_recording() && commands.send(Command::Flush(done)).is_ok();
    (is_sent && storage.wait(&flushed)).then_some(()).ok_or(Error::Incomplete)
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
