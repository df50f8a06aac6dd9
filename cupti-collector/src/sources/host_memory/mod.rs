//! The host's memory as the kernel counts it: the process's own, its loaders' workers', and all under its limit.
//!
//! A reading may take the kernel long, so a thread of its own takes them, and keeps to a small share of a core.

mod limit;

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};
use marey_format::internal::HostMemory;

use crate::base::descriptors::spawn_apart;
use crate::base::threads::lock;
use crate::events::host::Detail;
use crate::session::Session;
use crate::writer::{Sink, Source};
use limit::{Limit, sum_of_fields};

const SHORTEST_PERIOD: Duration = Duration::from_millis(100);
/// Of a core, for the process's own readings and as much for its workers'.
const SHARE: f64 = 0.0005;
/// The last reading shows whether a worker was killed, and is worth this much of a wait.
const LAST_READING_TIMEOUT: Duration = Duration::from_millis(50);
const MOST_WORKERS: usize = 1024;
/// Past half of the limit, the process's file is rewritten whenever the use has risen by this share of it.
const URGENT_RISE: f64 = 0.02;

/// The process ids of the loaders' workers.
#[derive(Clone, Default)]
pub(crate) struct WorkerIds(Arc<Mutex<Vec<i32>>>);

impl WorkerIds {
    pub(crate) fn add(&self, pids: &[i32]) {
        let mut known = lock(&self.0);
        known.extend(pids);
        let surplus = known.len().saturating_sub(MOST_WORKERS);
        known.drain(..surplus);
    }

    /// `None` if none is alive. A page that a worker has written to is its own, also if it came from its parent.
    fn private_bytes(&self) -> Option<i64> {
        let pids = lock(&self.0).clone();
        let mut total = None;
        for pid in pids {
            match sum_of_fields(Path::new(&format!("/proc/{pid}/smaps_rollup")), &["Private_Dirty:"]) {
                Some(bytes) => *total.get_or_insert(0) += bytes,
                None => lock(&self.0).retain(|&other| other != pid),
            }
        }
        total
    }
}

pub(crate) struct HostMemoryWatch {
    workers: WorkerIds,
    readings: Option<Receiver<HostMemory>>,
    /// Dropping it ends the thread.
    keep_running: Option<Sender<()>>,
}

impl HostMemoryWatch {
    pub(crate) fn new(workers: WorkerIds) -> Self {
        Self { workers, readings: None, keep_running: None }
    }
}

impl Source for HostMemoryWatch {
    fn name(&self) -> &'static str {
        "host memory"
    }

    fn start(&mut self, sink: &mut Sink) {
        let (to_writer, readings) = bounded(8);
        let (keep_running, stop) = bounded(0);
        let (session, workers) = (sink.session.clone(), self.workers.clone());
        if let Err(error) = spawn_apart("marey-memory", move || watch(&session, &workers, &to_writer, &stop)) {
            sink.session.warn(&format!("the host's memory is not read: {error}"));
        }
        self.readings = Some(readings);
        self.keep_running = Some(keep_running);
    }

    fn deliver(&mut self, sink: &mut Sink) {
        if let Some(latest) = self.readings.iter().flat_map(Receiver::try_iter).last() {
            sink.assembler.host_memory(latest);
        }
    }

    fn stop(&mut self) {
        self.keep_running = None;
        let deadline = Instant::now() + LAST_READING_TIMEOUT;
        while self.readings.as_ref().is_some_and(|readings| readings.recv_deadline(deadline).is_ok()) {}
    }
}

fn watch(session: &Session, workers: &WorkerIds, to_writer: &Sender<HostMemory>, stop: &Receiver<()>) {
    let limit = Limit::find(Path::new("/"));
    let kills_before = limit.oom_kills();
    let mut worker_bytes = None;
    let watch_began = Instant::now();
    let mut workers_due = watch_began;
    let mut last_saved = HostMemory::default();
    let mut is_last = false;
    loop {
        let began = Instant::now();
        let Some(reading) = read(session, &limit) else { return };
        let reading = HostMemory { worker_bytes, oom_kills: limit.oom_kills() - kills_before, ..reading };
        let mut pause = began.elapsed().div_f64(SHARE).clamp(SHORTEST_PERIOD, 20 * SHORTEST_PERIOD);
        let is_urgent = is_urgent(&reading, &last_saved);
        if is_urgent {
            last_saved = reading;
        }
        session.note_host_memory(reading, is_urgent);
        _ = to_writer.try_send(reading);
        if is_last {
            return;
        }
        if session.detail() == Detail::Off {
            pause *= 10;
        } else if Instant::now() >= workers_due {
            let began = Instant::now();
            worker_bytes = workers.private_bytes();
            // The gaps double at first, so that a job which dies young has a recent reading too.
            workers_due = began + began.elapsed().div_f64(SHARE).min(watch_began.elapsed());
        }
        is_last = stop.recv_timeout(pause) != Err(RecvTimeoutError::Timeout);
    }
}

fn read(session: &Session, limit: &Limit) -> Option<HostMemory> {
    Some(HostMemory {
        time_ns: session.clock.now(),
        resident_bytes: sum_of_fields(Path::new("/proc/self/status"), &["RssAnon:", "RssShmem:"])?,
        used_bytes: limit.used_bytes()?,
        limit_bytes: limit.bytes,
        is_cgroup: limit.is_cgroup(),
        ..HostMemory::default()
    })
}

/// The kernel may kill the process at any moment, and its file is then all that is left.
fn is_urgent(reading: &HostMemory, last_saved: &HostMemory) -> bool {
    let rise = (reading.used_bytes - last_saved.used_bytes) as f64 / reading.limit_bytes as f64;
    (reading.used_bytes > reading.limit_bytes / 2 && rise >= URGENT_RISE) || reading.oom_kills > last_saved.oom_kills
}
