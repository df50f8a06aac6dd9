//! Starting, stepping and finishing a recording.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;

use arc_swap::ArcSwapOption;
use marey_format::internal::{Layout, Process, Retired, Spool, encode_excerpt, read_last_steps};

use crate::assemble::Sequences;
use crate::base::clock::Clock;
use crate::base::descriptors::run_apart;
use crate::base::error::Error;
use crate::base::paths;
use crate::base::threads::lock;
use crate::events::host::{Detail, Event, Mark};
use crate::gpu::{CuptiAccess, Gpu, GpuOptions};
use crate::session::identity::describe_process;
use crate::session::ring::{release_ring, with_ring};
use crate::session::{Choice, Chooser, Options, Session};
use crate::sources::allocations::AllocatorHooks;
use crate::sources::host_memory::{HostMemoryWatch, WorkerIds};
use crate::sources::latest_steps::{Figures, LatestSteps};
use crate::sources::stacks::{LoaderWorkers, Sampler, StackSource, StallWatch, WithGil};
use crate::sources::trouble::TroubleWatch;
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
    stepping: Mutex<Stepping>,
    has_gpu: AtomicBool,
    expects_kernels: bool,
    figures: Figures,
    workers: WorkerIds,
    /// Set once Python's stacks are sampled.
    sampled_workers: OnceLock<LoaderWorkers>,
}

/// A device's memory at a mark, in bytes.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct DeviceMemory {
    pub allocated: i64,
    pub peak: i64,
    pub reserved: i64,
}

/// What changes at a mark.
struct Stepping {
    chooser: Chooser,
    gpu: Option<Gpu>,
    allocators: Option<AllocatorHooks>,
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
        self.mark(true, next_step, None);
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
        if options.policy.captures_trouble() {
            writer.add_source(TroubleWatch::default());
        }
        let workers = WorkerIds::default();
        writer.add_source(HostMemoryWatch::new(workers.clone()));
        let figures = Figures::default();
        writer.add_source(LatestSteps::new(figures.clone()));
        Ok(Self {
            figures,
            workers,
            sampled_workers: OnceLock::new(),
            session,
            layout,
            storage,
            writer,
            writer_thread: Some(thread),
            step: options.first_step.into(),
            stepping: Mutex::new(Stepping {
                chooser: Chooser::new(options.policy.clone()),
                gpu: None,
                allocators: None,
            }),
            has_gpu: AtomicBool::new(false),
            expects_kernels: options.policy.expects_kernels(),
        })
    }

    fn close(&mut self) -> Result<(), Error> {
        let Some(writer_thread) = self.writer_thread.take() else { return Ok(()) };
        let stepping = self.stepping.get_mut().unwrap_or_else(std::sync::PoisonError::into_inner);
        let (gpu, allocators) = (stepping.gpu.take(), stepping.allocators.take());
        if !self.session.is_recording() {
            // A forked child has none of the threads, and a lock inside a channel may be held for good.
            std::mem::forget((gpu, allocators, writer_thread, self.writer.clone(), self.storage.clone()));
            return Ok(());
        }
        drop(allocators);
        gpu.into_iter().for_each(Gpu::finish);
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
        recorder.mark(false, options.first_step, None);
        Ok(recorder)
    }

    /// Begins `next_step`, and returns its detail. `ends_step` is false if what went before was no step.
    pub fn mark(&self, ends_step: bool, next_step: i64, memory: Option<DeviceMemory>) -> Detail {
        let Stepping { chooser, gpu, allocators } = &mut *lock(&self.stepping);
        if ends_step {
            chooser.end_step();
        }
        if let Some(budget) = chooser.note_size(self.session.bytes_on_disk.load(Relaxed)) {
            self.session.warn(&format!(
                "the trace passed its budget of {} MiB a rank, so later steps are recorded lightly; choose steps with \
                 --steps A:B, or raise --full-budget",
                (budget as f64 / f64::from(1 << 20) * 1000.0).round() / 1000.0
            ));
        }
        // Once the folder has failed, the job should not go on paying for events that are thrown away.
        let choice = match self.storage.has_failed() {
            true => Choice::OFF,
            false => chooser.choose(next_step, self.session.is_requested(next_step)),
        };
        chooser.begin(choice);
        self.step.store(next_step, Relaxed);
        // SAFETY: `pthread_self` takes no arguments and cannot fail.
        self.session.training_thread.store(unsafe { libc::pthread_self() } as u64, Relaxed);

        gpu.iter_mut().for_each(Gpu::end_step);
        let readings = [
            memory.map(|memory| Event::Reserved(memory.reserved)),
            allocators.as_ref().and_then(AllocatorHooks::host_bytes).map(Event::HostTensors),
        ];
        let memory = memory.map(|memory| (memory.allocated, memory.peak));
        let mark = Event::Mark(Mark { ends_step, next_step, next_detail: choice.detail, memory });
        // A full step has its counters from its very beginning to its very end.
        if choice.detail == Detail::Full {
            self.session.set_detail(Detail::Full);
        }
        with_ring(|ring| {
            readings.into_iter().flatten().for_each(|reading| ring.push(reading));
            ring.push_with_counters(mark);
        });
        allocators.iter().for_each(|hooks| hooks.set_tracking(chooser.tracks_allocations()));
        self.session.set_detail(choice.detail);
        gpu.iter_mut().for_each(|gpu| gpu.begin_step(next_step, choice));
        choice.detail
    }

    /// Of the current step.
    pub fn detail(&self) -> Detail {
        self.session.detail()
    }

    /// Starts recording GPU work, or says why that cannot be done. The job must have started CUDA. Returns the CUPTI
    /// that NVTX may be told to report to.
    pub fn attach_gpu(&self, options: GpuOptions, access: CuptiAccess) -> Result<Option<PathBuf>, String> {
        let stepping = &mut *lock(&self.stepping);
        let gpu = Gpu::attach(self.session.clone(), self.writer.clone(), options, access, self.expects_kernels)?;
        let gpu = stepping.gpu.insert(gpu);
        self.has_gpu.store(true, Relaxed);
        gpu.begin_step(self.step.load(Relaxed), stepping.chooser.current());
        Ok(gpu.library_for_nvtx())
    }

    /// For a GPU that was attached while its driver was starting, once that is over.
    pub fn meet_driver(&self) {
        self.with_gpu(|gpu| gpu.meet_driver());
    }

    /// Takes in the GPU's last work, ahead of the end of the recording. Returns whether a GPU has run any.
    pub fn finish_gpu(&self) -> bool {
        lock(&self.stepping).gpu.take().into_iter().for_each(Gpu::finish);
        self.session.used_devices.load(Relaxed) != 0
    }

    pub fn bytes_on_disk(&self) -> u64 {
        self.session.bytes_on_disk.load(Relaxed)
    }

    /// Only then can a mark block, as any CUDA call can.
    pub fn has_gpu(&self) -> bool {
        self.has_gpu.load(Relaxed)
    }

    /// Whether the current step is one for CUPTI.
    pub fn wants_kernels(&self) -> bool {
        lock(&self.stepping).chooser.current().wants_kernels
    }

    /// If it is taken, another tool can have CUPTI as soon as this returns.
    pub fn set_cupti_access(&self, access: CuptiAccess) {
        self.with_gpu(|gpu| gpu.set_access(access));
    }

    /// To be called before a CUDA graph's capture begins. Returns whether its calls are traced.
    pub fn begin_graph_capture(&self) -> bool {
        self.with_gpu(Gpu::begin_capture)
    }

    pub fn end_graph_capture(&self) {
        self.with_gpu(Gpu::end_capture);
    }

    /// Has the GPU's sources hand over the work that has finished.
    pub fn flush_gpu(&self) {
        self.with_gpu(|gpu| gpu.flush());
    }

    fn with_gpu<T: Default>(&self, action: impl FnOnce(&mut Gpu) -> T) -> T {
        if !self.session.is_recording() {
            return T::default();
        }
        lock(&self.stepping).gpu.as_mut().map(action).unwrap_or_default()
    }

    /// From now on, Python's stacks are sampled, and a job that stands still is reported with them.
    pub fn take_python_stacks(&self, with_gil: WithGil) {
        self.writer.add_source(StallWatch::with_stacks(StackSource::new(with_gil)));
        let (sampler, workers) = Sampler::new();
        self.writer.add_source(sampler);
        self.sampled_workers.get_or_init(|| workers);
    }

    /// Takes the process ids of a data loader's workers, for their memory and their stacks.
    pub fn add_workers(&self, pids: &[i32]) {
        self.workers.add(pids);
        if let (Some(sampled), Some(&first)) = (self.sampled_workers.get(), pids.first()) {
            sampled.add(first);
        }
    }

    /// From now on, PyTorch's allocators are watched: the host's, and with `has_cuda` the GPUs' too. torch must have
    /// been imported.
    pub fn watch_allocators(&self, has_cuda: bool) {
        let stepping = &mut *lock(&self.stepping);
        let hooks = stepping.allocators.get_or_insert_with(AllocatorHooks::install);
        if has_cuda {
            hooks.add_device();
        }
        hooks.set_tracking(stepping.chooser.tracks_allocations());
    }

    /// Whether the model's tensors should be listed, either just after a mark or at the end of the recording.
    pub fn is_listing_due(&self, is_at_end: bool) -> bool {
        let chooser = &lock(&self.stepping).chooser;
        if is_at_end { chooser.tracks_allocations() } else { chooser.is_listing_due }
    }

    /// Of this rank's latest steps, each with its name. They lag by up to half a second.
    pub fn latest_figures(&self) -> Vec<(&'static str, f64)> {
        self.figures.load().to_vec()
    }

    /// Changes what the process's file says.
    pub fn describe<T>(&self, change: impl FnOnce(&mut Process) -> T) -> T {
        self.session.describe(change)
    }

    /// Keeps a warning with the trace, and prints it once.
    pub fn warn(&self, warning: &str) {
        self.session.warn(warning);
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
