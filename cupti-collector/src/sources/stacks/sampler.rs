//! Samples the stack of the thread that marks steps, and of a loader's worker while that thread waits for one.
//!
//! A sample costs more the deeper the stacks are and the more threads there are. So the sampler times itself, and
//! sleeps long enough to stay within a fixed share of one core.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};
use crossbeam_queue::ArrayQueue;
use py_spy::Frame;

use super::interpreter::{Interpreter, frame_in_words};
use crate::base::descriptors::spawn_apart;
use crate::events::host::{Detail, StackSample};
use crate::session::Session;
use crate::writer::{Sink, Source};

/// The share of a core that sampling may take, and the least time between samples.
struct Budget {
    share: f64,
    shortest_period: Duration,
}

impl Budget {
    fn period(&self, cost_of_sample: Duration) -> Duration {
        cost_of_sample.div_f64(self.share).max(self.shortest_period)
    }
}

const IN_FULL: Budget = Budget { share: 0.008, shortest_period: Duration::from_millis(10) };
const IN_LIGHT: Budget = Budget { share: 0.0015, shortest_period: Duration::from_millis(200) };
/// While no step is recorded, the sampler only looks this often whether one is.
const IDLE_PERIOD: Duration = Duration::from_millis(100);
/// Of a deeper stack, the innermost frames are kept.
const MOST_FRAMES: usize = 128;
const MOST_LOADERS: usize = 8;

/// The process id of one worker of each loader that was started, as the job's threads report them.
#[derive(Clone)]
pub(crate) struct LoaderWorkers(Arc<ArrayQueue<i32>>);

impl LoaderWorkers {
    pub(crate) fn add(&self, pid: i32) {
        self.0.force_push(pid);
    }
}

pub(crate) struct Sampler {
    workers: LoaderWorkers,
    samples: Option<Receiver<StackSample>>,
    ready: Vec<StackSample>,
    /// Dropping it ends the thread.
    keep_running: Option<Sender<()>>,
}

impl Sampler {
    pub(crate) fn new() -> (Self, LoaderWorkers) {
        let workers = LoaderWorkers(Arc::new(ArrayQueue::new(MOST_LOADERS)));
        (Self { workers: workers.clone(), samples: None, ready: Vec::new(), keep_running: None }, workers)
    }
}

impl Source for Sampler {
    fn name(&self) -> &'static str {
        "stack samples"
    }

    fn start(&mut self, sink: &mut Sink) {
        let (to_writer, samples) = bounded(256);
        let (keep_running, stop) = bounded(0);
        let session = sink.session.clone();
        let workers =
            Workers { reported: self.workers.clone(), pids: Vec::new(), current: None, next_search: Instant::now() };
        let run = move || match Interpreter::take_own() {
            Ok(interpreter) => {
                Sampling { session, interpreter, workers, to_writer, roots: Default::default() }.run(&stop)
            }
            Err(reason) => {
                session.warn(&format!("this Python's stacks cannot be read, so no function can be named: {reason}"))
            }
        };
        if let Err(error) = spawn_apart("marey-sampler", run) {
            sink.session.warn(&format!("Python's stacks are not sampled: {error}"));
        }
        self.samples = Some(samples);
        self.keep_running = Some(keep_running);
    }

    fn poll(&mut self, _session: &Session) {
        self.ready.extend(self.samples.iter().flat_map(Receiver::try_iter));
    }

    fn deliver(&mut self, sink: &mut Sink) {
        for sample in self.ready.drain(..) {
            sink.assembler.stack_sample(&sample);
        }
    }

    fn stop(&mut self) {
        self.keep_running = None;
    }
}

/// The sampler's own thread.
struct Sampling {
    session: Arc<Session>,
    interpreter: Interpreter,
    workers: Workers,
    to_writer: Sender<StackSample>,
    /// The names of the outermost frames of the last two stacks.
    roots: [Option<String>; 2],
}

impl Sampling {
    fn run(mut self, stop: &Receiver<()>) {
        // A sample right at the start would show only the recorder setting itself up.
        let mut pause = IN_FULL.period(self.interpreter.usual_cost) / 2;
        loop {
            let cpu_before = thread_cpu_time();
            if stop.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                return self.interpreter.put_back();
            }
            let detail = self.session.detail();
            if detail == Detail::Off {
                pause = IDLE_PERIOD;
                continue;
            }
            let budget = if detail == Detail::Full { IN_FULL } else { IN_LIGHT };
            // A fixed period could fall in with the steps, and see the same moment of each.
            let jitter = 0.5 + f64::from(cpu_before.subsec_nanos() % 1000) / 1000.0;
            let usual_cost = self.interpreter.usual_cost;
            pause = budget.period(usual_cost).mul_f64(jitter);
            let searching = self.take_sample(pause, &budget);
            let cost = thread_cpu_time().saturating_sub(cpu_before).saturating_sub(searching);
            self.interpreter.usual_cost = if usual_cost.is_zero() { cost } else { (usual_cost * 3 + cost) / 4 };
        }
    }

    /// Returns the time that went into finding a worker's interpreter, which has a budget of its own.
    fn take_sample(&mut self, stands_for: Duration, budget: &Budget) -> Duration {
        let time = self.session.clock.now();
        let training_thread = self.session.training_thread.load(Relaxed);
        let stacks = self.interpreter.stacks().unwrap_or_default();
        let Some(own) = stacks.iter().find(|stack| stack.thread == training_thread && !stack.frames.is_empty()) else {
            return Duration::ZERO;
        };
        // A thread's outermost frame stays the same, so a stack that ends elsewhere changed while it was read.
        let root = own.frames.last().map(|frame| frame.name.clone());
        let is_whole = self.roots.contains(&root) || self.roots[0].is_none();
        self.roots = [root, self.roots[0].take()];
        if !is_whole {
            return Duration::ZERO;
        }
        let send = |frames: &[Frame], worker_pid, gil_holder| {
            let sample = StackSample { time, stands_for, worker_pid, stack: in_words(frames), gil_holder };
            // A writer that is this far behind is dropping other events too, and counts those.
            drop(self.to_writer.try_send(sample));
        };
        let gil_holder = stacks.iter().find(|stack| stack.has_gil && stack.thread != training_thread);
        send(&own.frames, None, gil_holder.map(|stack| in_words(&stack.frames)));

        if !own.frames.iter().any(|frame| frame.name.ends_with("_try_get_data")) {
            return Duration::ZERO;
        }
        let searching = self.workers.choose(budget);
        if let Some((pid, frames)) = self.workers.stack() {
            send(&frames, Some(pid), None);
        }
        searching
    }
}

/// The workers of a loader are alike, so one of them is read.
struct Workers {
    reported: LoaderWorkers,
    /// Oldest first.
    pids: Vec<i32>,
    current: Option<(i32, Interpreter)>,
    next_search: Instant,
}

impl Workers {
    /// Takes the newest worker that is alive, and returns what that cost.
    fn choose(&mut self, budget: &Budget) -> Duration {
        self.pids.extend(std::iter::from_fn(|| self.reported.0.pop()));
        self.pids.retain(|pid| std::fs::exists(format!("/proc/{pid}/exe")).unwrap_or(false));
        self.pids.drain(..self.pids.len().saturating_sub(MOST_LOADERS));
        let newest = self.pids.last().copied();
        self.current.take_if(|(pid, _)| Some(*pid) != newest);

        let Some(pid) = newest.filter(|_| self.current.is_none() && Instant::now() >= self.next_search) else {
            return Duration::ZERO;
        };
        let cpu_before = thread_cpu_time();
        // Where a process may not read its children, the wait itself is still sampled.
        self.current = Interpreter::find(pid).ok().map(|interpreter| (pid, interpreter));
        let cost = thread_cpu_time().saturating_sub(cpu_before);
        self.next_search = Instant::now() + cost.div_f64(budget.share / 4.0);
        cost
    }

    /// A forked worker has its parent's frames beneath its own, and those are left out.
    fn stack(&mut self) -> Option<(i32, Vec<Frame>)> {
        let (pid, interpreter) = self.current.as_mut()?;
        interpreter.stacks()?.into_iter().find_map(|mut stack| {
            let worker_loop = stack.frames.iter().position(|frame| frame.name == "_worker_loop")?;
            stack.frames.truncate(worker_loop + 1);
            Some((*pid, stack.frames))
        })
    }
}

/// A line for each frame, outermost first.
fn in_words(frames: &[Frame]) -> String {
    frames.iter().take(MOST_FRAMES).rev().map(frame_in_words).collect::<Vec<_>>().join("\n")
}

fn thread_cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes one `timespec`, through a valid pointer.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
