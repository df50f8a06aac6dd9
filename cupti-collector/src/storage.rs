//! The only threads that touch the disk: one appends to the journals, one seals them. A folder that fails or blocks
//! holds up these two, and nothing else.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize};
use std::time::Duration;

use arrow_array::RecordBatch;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};
use marey_format::Error;
use marey_format::internal::{FullJournal, HEARTBEAT, Journals, Layout, Nanos, RankTime, TableSpec, seal};

use crate::session::Session;
use crate::spawn;

const MAX_QUEUED_BYTES: usize = 48 << 20;
/// A single write that takes longer than this means that the folder blocks.
const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) enum Order {
    Rows(&'static TableSpec, RecordBatch),
    Unfinished(RecordBatch),
    /// Answered, by dropping the sender, once all earlier orders are on disk.
    Confirm(#[expect(dead_code, reason = "dropping it is the answer")] Sender<()>),
    Close {
        unfinished_step: i64,
        done: Sender<()>,
    },
}

#[derive(Clone)]
pub(crate) struct Storage {
    orders: Sender<Order>,
    health: Arc<Health>,
}

struct Health {
    session: Arc<Session>,
    layout: Layout,
    queued_bytes: AtomicUsize,
    /// When the journal thread and the sealer each began their current write, or 0.
    busy_since: [AtomicI64; 2],
    failed: AtomicBool,
    warned: AtomicBool,
    discarded: AtomicBool,
}

const JOURNAL: usize = 0;
const SEALER: usize = 1;

impl Storage {
    pub(crate) fn start(session: Arc<Session>, layout: Layout, part_bytes: u64) -> Result<Self, crate::Error> {
        let (queued_bytes, busy_since, failed, warned, discarded) = Default::default();
        let health = Arc::new(Health { session, layout, queued_bytes, busy_since, failed, warned, discarded });
        let ((orders, inbox), (full, to_seal), (report, opened)) = (unbounded(), unbounded(), bounded(1));
        let (for_sealer, for_journal) = (health.clone(), health.clone());
        let sealer = spawn("marey-seal", move || {
            for (journal, journal_bytes) in to_seal {
                for_sealer.seal(&journal, None);
                for_sealer.session.bytes_on_disk.fetch_sub(journal_bytes, Relaxed);
            }
        })?;
        spawn("marey-journal", move || {
            let health = for_journal;
            let outcome = health.layout.create_folders().and_then(|()| health.save_process());
            if outcome.is_err() {
                return drop(report.send(outcome));
            }
            drop(report);
            let mut journals = Journals::new(health.layout.clone(), &health.session.process().name, part_bytes);
            if let Some((unfinished_step, _done)) = health.serve(&inbox, &mut journals, &full) {
                drop(full);
                drop(sealer.join());
                health.close(journals, unfinished_step);
            }
        })?;
        // A folder that is merely slow must not hold up the job, so a late answer counts as success.
        opened.recv_timeout(PATIENCE / 2).unwrap_or(Ok(()))?;
        Ok(Self { orders, health })
    }

    /// Never waits. Rows that find the queue full are dropped and counted.
    pub(crate) fn send(&self, order: Order) {
        if let Order::Rows(_, batch) | Order::Unfinished(batch) = &order {
            if self.health.queued_bytes.load(Relaxed) > MAX_QUEUED_BYTES {
                let rows = if matches!(order, Order::Rows(..)) { batch.num_rows() } else { 0 };
                return self.health.session.count_loss("rows_dropped_because_the_disk_was_too_slow", rows as u64);
            }
            self.health.queued_bytes.fetch_add(batch.get_array_memory_size(), Relaxed);
        }
        drop(self.orders.send(order));
    }

    /// Warns the first time that it is true.
    pub(crate) fn is_blocked(&self) -> bool {
        let Health { session, layout, busy_since, .. } = &*self.health;
        let limit = session.clock.now() - Nanos(PATIENCE.as_nanos() as i64);
        let is_blocked = busy_since.iter().map(|since| since.load(Relaxed)).any(|at| at != 0 && RankTime(at) < limit);
        if is_blocked {
            let (folder, seconds) = (layout.root.display(), PATIENCE.as_secs());
            self.health
                .warn(&format!("{folder} has not answered for {seconds} s; the job goes on, and events may be lost"));
        }
        is_blocked
    }

    /// Waits for the other end of `done` to be dropped, for as long as the disk keeps answering.
    pub(crate) fn wait(&self, done: &Receiver<()>) -> bool {
        while done.recv_timeout(Duration::from_millis(100)) == Err(RecvTimeoutError::Timeout) {
            if self.is_blocked() {
                return false;
            }
        }
        !self.has_failed()
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.health.failed.load(Relaxed)
    }

    pub(crate) fn discard_at_end(&self) {
        self.health.discarded.store(true, Relaxed);
    }
}

/// What a batch adds to its journal, but for a small header.
fn data_bytes(batch: &RecordBatch) -> u64 {
    batch.columns().iter().filter_map(|column| column.to_data().get_slice_memory_size().ok()).sum::<usize>() as u64
}

impl Health {
    /// Returns what the closing order holds.
    fn serve(
        &self,
        inbox: &Receiver<Order>,
        journals: &mut Journals,
        full: &Sender<(FullJournal, u64)>,
    ) -> Option<(i64, Sender<()>)> {
        let mut saved = std::time::Instant::now();
        let mut journal_bytes = HashMap::<&str, u64>::new();
        loop {
            let order = match inbox.recv_timeout(Duration::from_millis(500)) {
                Err(RecvTimeoutError::Disconnected) => return None,
                order => order.ok(),
            };
            if let Some(Order::Rows(_, batch) | Order::Unfinished(batch)) = &order {
                self.queued_bytes.fetch_sub(batch.get_array_memory_size(), Relaxed);
            }
            match order {
                Some(Order::Rows(table, batch)) => {
                    let (added, bytes) = (data_bytes(&batch), journal_bytes.entry(table.name).or_default());
                    *bytes += added;
                    self.session.bytes_on_disk.fetch_add(added, Relaxed);
                    if let Some(journal) = self.attempt(JOURNAL, || journals.append(table, &batch)).flatten() {
                        drop(full.send((journal, std::mem::take(bytes))));
                    }
                }
                Some(Order::Unfinished(batch)) => _ = self.attempt(JOURNAL, || journals.note_unfinished(&batch)),
                Some(Order::Close { unfinished_step, done }) => return Some((unfinished_step, done)),
                Some(Order::Confirm(_)) | None => {}
            }
            let age = saved.elapsed();
            if age >= HEARTBEAT || (age >= Duration::from_millis(400) && self.session.take_changed()) {
                self.save_process_regardless();
                saved = std::time::Instant::now();
            }
        }
    }

    fn close(&self, journals: Journals, unfinished_step: i64) {
        if self.discarded.load(Relaxed) {
            self.watch(JOURNAL, || self.layout.remove_process(&self.session.process().name));
            return;
        }
        for journal in self.attempt(JOURNAL, || journals.finish()).unwrap_or_default() {
            self.seal(&journal, Some(unfinished_step));
        }
        self.session.describe(|process| process.closed = !self.failed.load(Relaxed));
        self.save_process_regardless();
    }

    fn seal(&self, journal: &FullJournal, unfinished_step: Option<i64>) {
        let rank = self.session.process().rank;
        let bytes = self.attempt(SEALER, || seal(&self.layout, journal, rank, unfinished_step));
        self.session.bytes_on_disk.fetch_add(bytes.unwrap_or(0), Relaxed);
    }

    fn save_process(&self) -> Result<(), Error> {
        let mut process = self.session.process();
        process.updated_ns = Some(self.session.clock.now());
        process.save(&self.layout)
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

    fn warn(&self, warning: &str) {
        if !self.warned.swap(true, Relaxed) {
            self.session.warn(warning);
        }
    }
}
