//! The writer's side of the two threads that touch the disk. Nothing here waits for them for long.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arrow_array::RecordBatch;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};
use marey_format::internal::{Layout, Nanos, RankTime, Stall, TableSpec};

use crate::descriptors::spawn_apart;
use crate::disk::Disk;
use crate::recorder::Options;
use crate::session::Session;

const MAX_QUEUED_BYTES: usize = 48 << 20;
/// A single write that takes longer than this means that the folder blocks.
const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) enum Order {
    Rows(&'static TableSpec, RecordBatch),
    Unfinished(RecordBatch),
    /// `None` when the job moves again.
    Stall(Option<Stall>),
    /// The model's graph, as JSON.
    Graph(String),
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
    disk: Arc<Disk>,
}

impl Storage {
    pub(crate) fn start(session: Arc<Session>, layout: Layout, options: &Options) -> Result<Self, crate::Error> {
        let disk = Arc::new(Disk::new(session, layout, options));
        // Under a limit, journals must not pile up before a sealer that is behind.
        let (full, to_seal) = if options.max_bytes.is_some() { bounded(0) } else { unbounded() };
        let ((orders, inbox), (report, opened)) = (unbounded(), bounded(1));
        let (for_sealer, for_journal) = (disk.clone(), disk.clone());
        let sealer =
            spawn_apart("marey-seal", move || to_seal.into_iter().for_each(|part| for_sealer.seal(part, None)))?;
        spawn_apart("marey-journal", move || {
            let mut journalling = match for_journal.open() {
                Ok(journalling) => journalling,
                Err(error) => return drop(report.send(Err(error))),
            };
            drop(report);
            if let Some((unfinished_step, _done)) = journalling.serve(&inbox, &full) {
                drop(full);
                drop(sealer.join());
                journalling.close(unfinished_step);
            }
        })?;
        // A folder that is merely slow must not hold up the job, so a late answer counts as success.
        opened.recv_timeout(PATIENCE / 2).unwrap_or(Ok(()))?;
        Ok(Self { orders, disk })
    }

    /// Never waits. Rows that find the queue full are dropped and counted.
    pub(crate) fn send(&self, order: Order) {
        if let Order::Rows(_, batch) | Order::Unfinished(batch) = &order {
            if self.disk.queued_bytes.load(Relaxed) > MAX_QUEUED_BYTES {
                let rows = if matches!(order, Order::Rows(..)) { batch.num_rows() } else { 0 };
                return self.disk.session.count_loss("rows_dropped_because_the_disk_was_too_slow", rows as u64);
            }
            self.disk.queued_bytes.fetch_add(batch.get_array_memory_size(), Relaxed);
        }
        drop(self.orders.send(order));
    }

    /// Warns the first time that it is true.
    pub(crate) fn is_blocked(&self) -> bool {
        let Disk { session, layout, busy_since, .. } = &*self.disk;
        let limit = session.clock.now() - Nanos(PATIENCE.as_nanos() as i64);
        let is_blocked = busy_since.iter().map(|since| since.load(Relaxed)).any(|at| at != 0 && RankTime(at) < limit);
        if is_blocked {
            let (folder, seconds) = (layout.root.display(), PATIENCE.as_secs());
            self.disk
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
        self.disk.failed.load(Relaxed)
    }

    pub(crate) fn discard_at_end(&self) {
        self.disk.discarded.store(true, Relaxed);
    }
}
