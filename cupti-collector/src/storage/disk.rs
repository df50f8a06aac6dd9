//! What the journal thread and the sealer share: the folder, and whether it still answers.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use marey_format::Error;
use marey_format::internal::{Layout, Nanos, RankTime, seal};

use super::retention::{Retention, SealedPart};
use crate::base::threads::lock;
use crate::session::{Options, Session};

pub(super) struct Disk {
    pub session: Arc<Session>,
    pub layout: Layout,
    /// The size at which the journals are sealed.
    pub journal_bytes: u64,
    pub spool_interval: std::time::Duration,
    /// The size of the rows that wait for the journal thread.
    pub queued_bytes: AtomicUsize,
    /// The size of the parts, and of the journals that wait for the sealer.
    pub closed_bytes: AtomicU64,
    /// The process's files are to be removed at the end.
    pub is_discarded: AtomicBool,
    /// When each [`Thread`] began its current write, or 0.
    busy_since: [AtomicI64; 2],
    has_failed: AtomicBool,
    has_warned: AtomicBool,
    retention: Option<Mutex<Retention>>,
    /// Both threads save the process's file, through one draft.
    saving: Mutex<()>,
}

#[derive(Clone, Copy)]
pub(super) enum Thread {
    Journal,
    Sealer,
}

impl Disk {
    pub(super) fn new(session: Arc<Session>, layout: Layout, options: &Options) -> Self {
        let journal_bytes = options.part_bytes.min(options.max_bytes.map_or(u64::MAX, Retention::journal_bytes));
        Self {
            session,
            layout,
            journal_bytes,
            spool_interval: options.spool_interval,
            queued_bytes: AtomicUsize::new(0),
            closed_bytes: AtomicU64::new(0),
            is_discarded: AtomicBool::new(false),
            busy_since: Default::default(),
            has_failed: AtomicBool::new(false),
            has_warned: AtomicBool::new(false),
            retention: options.max_bytes.map(|bytes| Mutex::new(Retention::new(bytes, journal_bytes))),
            saving: Mutex::new(()),
        }
    }

    /// Turns a full journal into a part, and deletes the old parts that no longer fit.
    pub(super) fn seal(&self, journal: SealedPart, unfinished_step: Option<i64>) {
        let rank = self.session.rank();
        let sealed = self.write(Thread::Sealer, || seal(&self.layout, &journal.id, rank, unfinished_step));
        let Some(bytes) = sealed else { return };
        self.closed_bytes.fetch_add(bytes.wrapping_sub(journal.bytes), Relaxed);
        if let Some(retention) = &self.retention {
            let surplus = lock(retention).add(SealedPart { bytes, ..journal });
            self.delete(surplus);
        }
    }

    fn delete(&self, parts: Vec<SealedPart>) {
        if parts.is_empty() {
            return;
        }
        // The process's file says so first, so that no reader takes the gap for damage.
        self.session.describe(|process| {
            for part in &parts {
                part.note_as_deleted(process.retired.get_or_insert_default());
            }
        });
        if self.write(Thread::Sealer, || self.save_process()).is_none() {
            return;
        }
        for SealedPart { id, bytes, .. } in parts {
            let path = self.layout.part(id.table.name, &id.process, id.part);
            // Readers now pass over the part, so one that cannot be deleted is no reason to stop recording.
            self.write(Thread::Sealer, || Ok(std::fs::remove_file(path).ok()));
            self.closed_bytes.fetch_sub(bytes, Relaxed);
        }
    }

    pub(super) fn save_process(&self) -> Result<(), Error> {
        let _alone = lock(&self.saving);
        let mut process = self.session.process();
        process.updated_ns = Some(self.session.clock.now());
        process.save(&self.layout)
    }

    /// `None` if this write or an earlier one has failed. After the first failure nothing more is written, so that the
    /// trace is a whole prefix of the job.
    pub(super) fn write<T>(&self, thread: Thread, write: impl FnOnce() -> Result<T, Error>) -> Option<T> {
        if self.has_failed() {
            return None;
        }
        self.access(thread, write)
    }

    /// Uses the folder, even after a failure. Other threads can see how long that takes, and an error stops the
    /// recording with a warning.
    pub(super) fn access<T>(&self, thread: Thread, work: impl FnOnce() -> Result<T, Error>) -> Option<T> {
        let busy_since = &self.busy_since[thread as usize];
        busy_since.store(self.session.clock.now().0, Relaxed);
        let outcome = work();
        busy_since.store(0, Relaxed);
        if let Err(error) = &outcome {
            self.has_failed.store(true, Relaxed);
            self.warn_once(&format!("recording stopped and the job goes on, because of {error}"));
        }
        outcome.ok()
    }

    pub(super) fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    pub(super) fn has_write_older_than(&self, age: Nanos) -> bool {
        let limit = self.session.clock.now() - age;
        let mut starts = self.busy_since.iter().map(|since| since.load(Relaxed));
        starts.any(|start| start != 0 && RankTime(start) < limit)
    }

    /// Only the first trouble with the folder is told.
    pub(super) fn warn_once(&self, warning: &str) {
        if !self.has_warned.swap(true, Relaxed) {
            self.session.warn(warning);
        }
    }
}
