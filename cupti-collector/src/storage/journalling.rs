//! The journal thread. It appends rows, keeps the process's file up to date, and looks for requests from outside the
//! job.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use marey_format::Error;
use marey_format::internal::{CaptureReason, CaptureRequest, HEARTBEAT, Journals, Stall, Steps, Table, TableSpec};

use super::disk::{Disk, Thread};
use super::order::{Closing, Order};
use super::retention::SealedPart;

const REQUEST_INTERVAL: Duration = Duration::from_secs(2);
/// The process's file is not rewritten more often than this, however often it changes.
const SAVE_INTERVAL: Duration = Duration::from_millis(400);
const IDLE_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) struct Journalling<'a> {
    disk: &'a Disk,
    journals: Journals,
    /// The highest step in each table's open journal.
    last_steps: HashMap<&'static str, Option<i64>>,
    /// Where in the trace the spool's journals have been copied to.
    spool_copies: Vec<PathBuf>,
    /// A request that was there at the start is for an earlier run.
    old_request: Option<CaptureRequest>,
    rotated_at: Instant,
    saved_at: Instant,
    polled_at: Instant,
}

impl<'a> Journalling<'a> {
    pub(super) fn open(disk: &'a Disk) -> Result<Self, Error> {
        let old_request = CaptureRequest::load(&disk.layout);
        disk.layout.create_folders()?;
        disk.save_process()?;
        let now = Instant::now();
        Ok(Self {
            disk,
            journals: Journals::new(disk.layout.clone(), &disk.session.process_name(), disk.journal_bytes),
            last_steps: HashMap::new(),
            spool_copies: Vec::new(),
            old_request,
            rotated_at: now,
            saved_at: now,
            polled_at: now,
        })
    }

    pub(super) fn run(mut self, inbox: &Receiver<Order>, to_sealer: Sender<SealedPart>, sealer: JoinHandle<()>) {
        let Some(closing) = self.serve(inbox, &to_sealer) else { return };
        drop(to_sealer);
        drop(sealer.join());
        self.close(&closing);
        drop(closing.done);
    }

    /// `None` if the writer went away without closing the recording.
    fn serve(&mut self, inbox: &Receiver<Order>, to_sealer: &Sender<SealedPart>) -> Option<Closing> {
        let disk = self.disk;
        loop {
            let order = match inbox.recv_timeout(IDLE_TIMEOUT) {
                Err(RecvTimeoutError::Disconnected) => return None,
                order => order.ok(),
            };
            if let Some(batch) = order.as_ref().and_then(Order::batch) {
                disk.queued_bytes.fetch_sub(batch.get_array_memory_size(), Relaxed);
            }
            match order {
                Some(Order::Rows(table, batch)) => self.append(table, &batch, to_sealer),
                Some(Order::Unfinished(batch)) => {
                    disk.write(Thread::Journal, || self.journals.note_unfinished(&batch));
                }
                Some(Order::Stall(stall)) => self.note_stall(stall),
                Some(Order::Graph(json)) => self.save_graph(&json),
                Some(Order::Capture(reason)) => self.request_capture(reason),
                Some(Order::Close(closing)) => return Some(closing),
                Some(Order::Confirm(_)) | None => {}
            }
            // The end of a long step is not waited for.
            if self.has_spooled_for(disk.spool_interval * 3 / 2) {
                self.rotate(to_sealer);
            }
            disk.session.bytes_on_disk.store(disk.closed_bytes.load(Relaxed) + self.journals.bytes(), Relaxed);
            self.save_process_if_due();
            self.look_for_request_if_due();
        }
    }

    /// All tables are sealed together, after a batch of steps, so that the parts alone are a whole stretch of the job.
    fn append(&mut self, table: &'static TableSpec, batch: &RecordBatch, to_sealer: &Sender<SealedPart>) {
        let disk = self.disk;
        disk.write(Thread::Journal, || self.journals.append(table, batch));
        self.note_last_step(table, batch);

        let bytes = self.journals.bytes();
        let is_full = bytes >= disk.journal_bytes;
        let is_nearly_full = bytes >= disk.journal_bytes / 4 * 3;
        let lags_behind_spool = self.has_spooled_for(disk.spool_interval);
        let is_after_steps = table.name == Steps::SPEC.name;
        if is_full || (is_after_steps && (is_nearly_full || lags_behind_spool)) {
            self.rotate(to_sealer);
        }
    }

    fn note_last_step(&mut self, table: &TableSpec, batch: &RecordBatch) {
        let last_step = self.last_steps.entry(table.name).or_default();
        *last_step = highest_step(batch).max(*last_step);
    }

    fn has_spooled_for(&self, time: Duration) -> bool {
        self.disk.layout.spool.is_some() && self.rotated_at.elapsed() >= time
    }

    fn rotate(&mut self, to_sealer: &Sender<SealedPart>) {
        self.rotated_at = Instant::now();
        for (id, bytes) in self.journals.rotate() {
            self.disk.closed_bytes.fetch_add(bytes, Relaxed);
            let last_step = self.last_steps.remove(id.table.name).flatten();
            drop(to_sealer.send(SealedPart { id, bytes, last_step }));
        }
    }

    /// A hang must be visible from any machine, so the trace has copies of a spool's journals for as long as it lasts.
    fn note_stall(&mut self, stall: Option<Stall>) {
        let disk = self.disk;
        let is_copied = stall.is_some() && disk.layout.spool.is_some();
        if is_copied {
            let name = disk.session.process_name();
            let copies = disk.write(Thread::Journal, || disk.layout.copy_from_spool(&name));
            self.spool_copies.extend(copies.unwrap_or_default());
            self.spool_copies.sort();
            self.spool_copies.dedup();
        }
        disk.session.describe(|process| {
            process.stall = stall;
            if let Some(spool) = &mut process.spool {
                spool.is_copied = is_copied;
            }
        });
        save_process(disk);
        if !is_copied {
            remove_copies(&mut self.spool_copies);
        }
    }

    /// A graph that cannot be written costs only itself.
    fn save_graph(&self, json: &str) {
        let Disk { session, layout, .. } = self.disk;
        let name = session.process_name();
        if let Some(Err(error)) = self.disk.write(Thread::Journal, || Ok(layout.save_graph(&name, json))) {
            let path = layout.graph(&name);
            session.warn(&format!("the model's graph cannot be written to {}: {error}", path.display()));
        }
    }

    fn save_process_if_due(&mut self) {
        let age = self.saved_at.elapsed();
        if age >= HEARTBEAT || (age >= SAVE_INTERVAL && self.disk.session.take_changed()) {
            save_process(self.disk);
            self.saved_at = Instant::now();
        }
    }

    fn look_for_request_if_due(&mut self) {
        if self.polled_at.elapsed() >= REQUEST_INTERVAL {
            self.look_for_request();
        }
    }

    fn look_for_request(&mut self) -> Option<CaptureRequest> {
        let disk = self.disk;
        let request = disk.access(Thread::Journal, || Ok(CaptureRequest::load(&disk.layout))).flatten();
        let new_request = if request == self.old_request { None } else { request };
        disk.session.request.store(new_request.map(Arc::new));
        self.polled_at = Instant::now();
        new_request
    }

    /// Several ranks may ask at once. Each then finds the last of their requests, well before its steps begin.
    fn request_capture(&mut self, reason: CaptureReason) {
        let Disk { session, layout, .. } = self.disk;
        let Some(progress) = session.process().progress else { return };
        let now = session.clock.now();
        let is_due = |last: Option<&CaptureRequest>| last.is_none_or(|last| last.may_be_followed(progress, now));
        if is_due(session.request.load().as_deref())
            && is_due(self.look_for_request().as_ref())
            && let Some(request) = CaptureRequest::from_rank(progress, reason, now)
            && let Some(Err(error)) = self.disk.write(Thread::Journal, || Ok(request.save(layout)))
        {
            session.note(&format!("full steps could not be asked for: {error}"));
        }
    }

    fn close(mut self, closing: &Closing) {
        let disk = self.disk;
        if disk.is_discarded.load(Relaxed) {
            remove_copies(&mut self.spool_copies);
            disk.access(Thread::Journal, || disk.layout.remove_process(&disk.session.process_name()));
            return;
        }
        for (table, batch) in &closing.last_rows {
            self.note_last_step(table, batch);
        }
        for id in self.journals.finish(&closing.last_rows) {
            let last_step = self.last_steps.remove(id.table.name).flatten();
            disk.seal(SealedPart { id, bytes: 0, last_step }, Some(closing.unfinished_step));
        }
        disk.write(Thread::Journal, || self.journals.remove_starts());
        if !disk.has_failed() {
            remove_copies(&mut self.spool_copies);
            disk.session.describe(|process| {
                process.closed = true;
                process.spool = None;
                process.parts = self.journals.part_counts();
            });
        }
        save_process(disk);
    }
}

/// The process's file is saved even after a failure, since that file is where the failure is told.
fn save_process(disk: &Disk) {
    disk.access(Thread::Journal, || disk.save_process());
}

/// A copy that stays behind does no harm, since the journal or its part supersedes it.
fn remove_copies(copies: &mut Vec<PathBuf>) {
    for copy in copies.drain(..) {
        drop(std::fs::remove_file(copy));
    }
}

fn highest_step(batch: &RecordBatch) -> Option<i64> {
    let steps = batch.column_by_name("step")?.as_primitive_opt::<Int64Type>()?;
    steps.iter().flatten().max()
}
