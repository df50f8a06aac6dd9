//! What the journal thread and the sealer do. A folder that fails or blocks holds up these two, and nothing else.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use marey_format::Error;
use marey_format::internal::{CaptureRequest, HEARTBEAT, Journals, Layout, Stall, TableSpec, seal};

use crate::lock;
use crate::recorder::Options;
use crate::retention::{Retention, SealedPart};
use crate::session::Session;
use crate::storage::Order;

const JOURNAL: usize = 0;
const SEALER: usize = 1;
/// How far a trace may lag behind its spool.
const SPOOL_INTERVAL: Duration = Duration::from_secs(600);
const REQUEST_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) struct Disk {
    pub session: Arc<Session>,
    pub layout: Layout,
    pub queued_bytes: AtomicUsize,
    /// When the journal thread and the sealer each began their current write, or 0.
    pub busy_since: [AtomicI64; 2],
    pub failed: AtomicBool,
    pub discarded: AtomicBool,
    warned: AtomicBool,
    journal_bytes: u64,
    /// Of the parts, and of the journals that wait for the sealer.
    closed_bytes: AtomicU64,
    retention: Option<Mutex<Retention>>,
    /// Both threads save the process's file, through one draft.
    saving: Mutex<()>,
}

/// The journal thread's own state.
pub(crate) struct Journalling<'a> {
    disk: &'a Disk,
    journals: Journals,
    last_steps: HashMap<&'static str, Option<i64>>,
    rotated: Instant,
    /// Of the spool's journals, in the trace.
    copies: Vec<PathBuf>,
    /// One that was there at the start is for an earlier run.
    old_request: Option<CaptureRequest>,
}

impl Disk {
    pub(crate) fn new(session: Arc<Session>, layout: Layout, options: &Options) -> Self {
        let journal_bytes = options.part_bytes.min(options.max_bytes.map_or(u64::MAX, Retention::journal_bytes));
        let retention = options.max_bytes.map(|bytes| Mutex::new(Retention::new(bytes, journal_bytes)));
        let (queued_bytes, busy_since, failed, discarded, warned, closed_bytes, saving) = Default::default();
        Self {
            session,
            layout,
            queued_bytes,
            busy_since,
            failed,
            discarded,
            warned,
            journal_bytes,
            closed_bytes,
            retention,
            saving,
        }
    }

    pub(crate) fn open(&self) -> Result<Journalling<'_>, Error> {
        let old_request = CaptureRequest::load(&self.layout);
        self.layout.create_folders().and_then(|()| self.save_process())?;
        let journals = Journals::new(self.layout.clone(), &self.session.process().name, self.journal_bytes);
        let (last_steps, copies) = Default::default();
        Ok(Journalling { disk: self, journals, last_steps, rotated: Instant::now(), copies, old_request })
    }

    /// The size that `part` comes with is its journal's.
    pub(crate) fn seal(&self, part: SealedPart, unfinished_step: Option<i64>) {
        let rank = self.session.identity().0;
        let Some(bytes) = self.attempt(SEALER, || seal(&self.layout, &part.id, rank, unfinished_step)) else { return };
        self.closed_bytes.fetch_add(bytes.wrapping_sub(part.bytes), Relaxed);
        let going = self.retention.as_ref().map(|it| lock(it).add(SealedPart { bytes, ..part })).unwrap_or_default();
        if going.is_empty() {
            return;
        }
        // The description first, so that no reader takes the gap for damage.
        self.session
            .describe(|process| going.iter().for_each(|it| it.note_as_gone(process.retired.get_or_insert_default())));
        if self.attempt(SEALER, || self.save_process()).is_some() {
            for SealedPart { id, bytes, .. } in going {
                self.attempt(SEALER, || {
                    Ok(std::fs::remove_file(self.layout.part(id.table.name, &id.process, id.part)).ok())
                });
                self.closed_bytes.fetch_sub(bytes, Relaxed);
            }
        }
    }

    fn save_process(&self) -> Result<(), Error> {
        let _alone = lock(&self.saving);
        let mut process = self.session.process();
        process.updated_ns = Some(self.session.clock.now());
        process.save(&self.layout)
    }

    /// A graph that cannot be written costs only itself.
    fn save_graph(&self, json: &str) {
        let path = self.layout.graph(&self.session.identity().1);
        let draft = path.with_extension("tmp");
        let write = || {
            std::fs::create_dir_all(path.parent().unwrap_or(&self.layout.root))?;
            std::fs::write(&draft, json)?;
            std::fs::rename(&draft, &path)
        };
        if let Some(Err(error)) = self.attempt(JOURNAL, || Ok(write())) {
            self.session.warn(&format!("the model's graph cannot be written to {}: {error}", path.display()));
        }
    }

    /// Even after a failure, since this file is where the failure is told.
    fn save_process_regardless(&self) {
        self.watch(JOURNAL, || self.save_process());
    }

    /// After the first failure nothing more is written, so that the trace is a whole prefix of the job.
    fn attempt<T>(&self, thread: usize, write: impl FnOnce() -> Result<T, Error>) -> Option<T> {
        (!self.failed.load(Relaxed)).then(|| self.watch(thread, write))?
    }

    fn watch<T>(&self, thread: usize, write: impl FnOnce() -> Result<T, Error>) -> Option<T> {
        self.busy_since[thread].store(self.session.clock.now().0, Relaxed);
        let outcome = write();
        self.busy_since[thread].store(0, Relaxed);
        let fail = |error: &Error| {
            self.failed.store(true, Relaxed);
            self.warn(&format!("recording stopped and the job goes on, because of {error}"));
        };
        outcome.inspect_err(fail).ok()
    }

    pub(crate) fn warn(&self, warning: &str) {
        if !self.warned.swap(true, Relaxed) {
            self.session.warn(warning);
        }
    }
}

impl Journalling<'_> {
    /// Returns what the closing order holds.
    pub(crate) fn serve(&mut self, inbox: &Receiver<Order>, full: &Sender<SealedPart>) -> Option<(i64, Sender<()>)> {
        let (disk, mut saved, mut polled) = (self.disk, Instant::now(), Instant::now());
        loop {
            let order = match inbox.recv_timeout(Duration::from_millis(500)) {
                Err(RecvTimeoutError::Disconnected) => return None,
                order => order.ok(),
            };
            if let Some(Order::Rows(_, batch) | Order::Unfinished(batch)) = &order {
                disk.queued_bytes.fetch_sub(batch.get_array_memory_size(), Relaxed);
            }
            match order {
                Some(Order::Rows(table, batch)) => self.append(table, &batch, full),
                Some(Order::Unfinished(batch)) => _ = disk.attempt(JOURNAL, || self.journals.note_unfinished(&batch)),
                Some(Order::Stall(stall)) => self.note_stall(stall),
                Some(Order::Graph(json)) => disk.save_graph(&json),
                Some(Order::Close { unfinished_step, done }) => return Some((unfinished_step, done)),
                Some(Order::Confirm(_)) | None => {}
            }
            disk.session.bytes_on_disk.store(disk.closed_bytes.load(Relaxed) + self.journals.bytes(), Relaxed);
            let age = saved.elapsed();
            if age >= HEARTBEAT || (age >= Duration::from_millis(400) && disk.session.take_changed()) {
                disk.save_process_regardless();
                saved = Instant::now();
            }
            if polled.elapsed() >= REQUEST_INTERVAL {
                let request = disk.watch(JOURNAL, || Ok(CaptureRequest::load(&disk.layout))).flatten();
                disk.session.request.store(request.filter(|&it| Some(it) != self.old_request).map(Arc::new));
                polled = Instant::now();
            }
        }
    }

    /// All tables are sealed together, after a batch of steps, so that the parts alone are a whole stretch of the job.
    fn append(&mut self, table: &'static TableSpec, batch: &RecordBatch, full: &Sender<SealedPart>) {
        let disk = self.disk;
        disk.attempt(JOURNAL, || self.journals.append(table, batch));
        let steps = batch.column_by_name("step").and_then(|steps| steps.as_primitive_opt::<Int64Type>());
        let last = self.last_steps.entry(table.name).or_default();
        *last = steps.into_iter().flatten().flatten().max().max(*last);
        let bytes = self.journals.bytes();
        let is_due = bytes >= disk.journal_bytes / 4 * 3
            || (disk.layout.spool.is_some() && self.rotated.elapsed() >= SPOOL_INTERVAL);
        if (is_due && table.name == "steps") || bytes >= disk.journal_bytes {
            self.rotated = Instant::now();
            for (id, bytes) in self.journals.rotate() {
                disk.closed_bytes.fetch_add(bytes, Relaxed);
                drop(full.send(SealedPart { last_step: self.last_steps.remove(id.table.name).flatten(), id, bytes }));
            }
        }
    }

    /// A hang must be visible from any machine, so the trace has copies of a spool's journals for as long as it lasts.
    fn note_stall(&mut self, stall: Option<Stall>) {
        let (disk, name) = (self.disk, self.disk.session.identity().1);
        let is_copied = stall.is_some() && disk.layout.spool.is_some();
        if is_copied {
            self.copies.extend(disk.attempt(JOURNAL, || disk.layout.copy_from_spool(&name)).unwrap_or_default());
            self.copies.sort();
            self.copies.dedup();
        }
        disk.session.describe(|process| {
            process.stall = stall;
            process.spool.iter_mut().for_each(|spool| spool.is_copied = is_copied);
        });
        disk.save_process_regardless();
        if !is_copied {
            self.copies.drain(..).for_each(|copy| drop(std::fs::remove_file(copy)));
        }
    }

    pub(crate) fn close(mut self, unfinished_step: i64) {
        let disk = self.disk;
        let remove_copies = || self.copies.iter().for_each(|copy| drop(std::fs::remove_file(copy)));
        if disk.discarded.load(Relaxed) {
            remove_copies();
            disk.watch(JOURNAL, || disk.layout.remove_process(&disk.session.process().name));
            return;
        }
        let part_counts = self.journals.part_counts();
        for id in disk.attempt(JOURNAL, || self.journals.finish()).unwrap_or_default() {
            let last_step = self.last_steps.remove(id.table.name).flatten();
            disk.seal(SealedPart { id, bytes: 0, last_step }, Some(unfinished_step));
        }
        if !disk.failed.load(Relaxed) {
            remove_copies();
            disk.session.describe(|process| {
                process.closed = true;
                process.spool = None;
                process.parts = part_counts;
            });
        }
        disk.save_process_regardless();
    }
}
