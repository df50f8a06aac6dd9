//! Getting rows onto the disk, on two threads: one appends to the journals, and one seals full journals into parts.
//!
//! A folder that fails or blocks holds up these two, and nothing else. They know nothing of where rows come from.

mod disk;
mod journalling;
mod order;
mod retention;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};
use marey_format::internal::{Layout, Nanos};

use crate::base::descriptors::spawn_apart;
use crate::base::error::Error;
use crate::session::{Options, Session};
use disk::Disk;
use journalling::Journalling;
pub(crate) use order::{Closing, Order};

const MAX_QUEUED_BYTES: usize = 48 << 20;
/// A single write that takes longer than this means that the folder blocks.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

/// The way to the two threads. Nothing here waits for them for long.
#[derive(Clone)]
pub(crate) struct Storage {
    orders: Sender<Order>,
    disk: Arc<Disk>,
}

impl Storage {
    pub(crate) fn start(session: Arc<Session>, layout: Layout, options: &Options) -> Result<Self, Error> {
        let disk = Arc::new(Disk::new(session, layout, options));

        // Under a limit, journals must not pile up before a sealer that is behind.
        let (to_sealer, full_journals) = if options.max_bytes.is_some() { bounded(0) } else { unbounded() };
        let sealer_disk = disk.clone();
        let sealer = spawn_apart("marey-seal", move || {
            for journal in full_journals {
                sealer_disk.seal(journal, None);
            }
        })?;

        let (orders, inbox) = unbounded();
        let (report_failure, failure) = bounded(1);
        let journal_disk = disk.clone();
        spawn_apart("marey-journal", move || match Journalling::open(&journal_disk) {
            Ok(journalling) => {
                drop(report_failure);
                journalling.run(&inbox, to_sealer, sealer);
            }
            Err(error) => drop(report_failure.send(error)),
        })?;
        // A folder that is merely slow must not hold up the job, so a late answer counts as success.
        if let Ok(error) = failure.recv_timeout(WRITE_TIMEOUT / 2) {
            return Err(error.into());
        }
        Ok(Self { orders, disk })
    }

    /// Never waits. Rows that find the queue full are dropped and counted.
    pub(crate) fn send(&self, order: Order) {
        if let Some(batch) = order.batch() {
            if self.disk.queued_bytes.load(Relaxed) > MAX_QUEUED_BYTES {
                if matches!(order, Order::Rows(..)) {
                    self.disk.session.count_loss("rows_dropped_because_the_disk_was_too_slow", batch.num_rows() as u64);
                }
                return;
            }
            self.disk.queued_bytes.fetch_add(batch.get_array_memory_size(), Relaxed);
        }
        drop(self.orders.send(order));
    }

    /// How much memory rows may take while they wait to be sent. They must be a small share of a part.
    pub(crate) fn most_waiting_bytes(&self) -> usize {
        (self.disk.journal_bytes / 4) as usize
    }

    /// Returns whether the folder blocks. The warning is given only once.
    pub(crate) fn warn_if_blocked(&self) -> bool {
        let is_blocked = self.disk.has_write_older_than(Nanos(WRITE_TIMEOUT.as_nanos() as i64));
        if is_blocked {
            self.disk.warn_once(&format!(
                "{} has not answered for {} s; the job goes on, and events may be lost",
                self.disk.layout.root.display(),
                WRITE_TIMEOUT.as_secs()
            ));
        }
        is_blocked
    }

    /// Waits for the other end of `done` to be dropped, for as long as the disk keeps answering. False if the folder
    /// blocks or has failed.
    pub(crate) fn wait(&self, done: &Receiver<()>) -> bool {
        while done.recv_timeout(Duration::from_millis(100)) == Err(RecvTimeoutError::Timeout) {
            if self.warn_if_blocked() {
                return false;
            }
        }
        !self.has_failed()
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.disk.has_failed()
    }

    pub(crate) fn discard_at_end(&self) {
        self.disk.is_discarded.store(true, Relaxed);
    }
}
