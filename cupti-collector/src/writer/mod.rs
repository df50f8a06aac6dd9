//! The one thread that drains the rings and the sources into the assembler, and hands its rows to the storage.
//!
//! It knows sources only as [`Source`], and never waits for the disk or a device.

mod handle;
mod polled;
pub(crate) mod tape;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use arrow_array::RecordBatch;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, unbounded};
use marey_format::internal::{RankTime, TABLES, Table, TableSpec};

use crate::assemble::{Assembler, Sequences, Urgency};
use crate::base::error::Error;
use crate::base::threads::spawn;
use crate::session::{RingReader, Session};
use crate::storage::{Closing, Order, Storage};
use handle::Command;
pub(crate) use handle::WriterHandle;
pub(crate) use polled::{Sink, Source};
use tape::{Entry, Tape};

const ROUND_INTERVAL: Duration = Duration::from_millis(20);
const JOURNAL_INTERVAL: Duration = Duration::from_millis(400);
/// Larger batches touch more fresh memory on their way to the journal; smaller ones cost more each row.
const BATCH_ROWS: usize = 8192;

/// Collectives are numbered on from `sequences`. The thread returns the counts for the process's next recording.
pub(crate) fn start(
    session: Arc<Session>,
    storage: Storage,
    sequences: Sequences,
    sources: Vec<Box<dyn Source>>,
) -> Result<(WriterHandle, JoinHandle<Sequences>), Error> {
    let tape = Tape::from_environment(session.clone());
    let sink = Sink { session, assembler: Assembler::new(sequences), storage, tape };
    let mut writer =
        Writer { sink, rings: Vec::new(), sources: Vec::new(), waiting: Vec::new(), journalled_at: Instant::now() };
    let (commands, inbox) = unbounded();
    let thread = spawn("marey-writer", move || {
        for source in sources {
            writer.add(source);
        }
        writer.run(&inbox);
        writer.sink.assembler.into_sequences()
    })?;
    Ok((WriterHandle(commands), thread))
}

struct Writer {
    sink: Sink,
    rings: Vec<RingReader>,
    sources: Vec<Box<dyn Source>>,
    /// Batches wait here until the journals are due. So those of a short recording are written only once, as a part.
    waiting: Vec<(&'static TableSpec, RecordBatch)>,
    journalled_at: Instant,
}

/// The ring whose next record is the earliest of all.
struct Earliest {
    ring: usize,
    /// Its records up to this time come before any other ring's.
    until: RankTime,
}

impl Writer {
    fn run(&mut self, commands: &Receiver<Command>) {
        let mut pause = ROUND_INTERVAL;
        loop {
            match commands.recv_timeout(pause) {
                Err(RecvTimeoutError::Timeout) => {
                    let began = Instant::now();
                    self.regular_round();
                    pause = ROUND_INTERVAL.saturating_sub(began.elapsed());
                }
                Ok(Command::Add(source)) => self.add(source),
                Ok(Command::Flush(done)) => self.flush(done),
                Ok(Command::Close(done)) => return self.close(done),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn add(&mut self, mut source: Box<dyn Source>) {
        if let Some(earlier) = self.sources.iter().position(|earlier| earlier.name() == source.name()) {
            self.sources[earlier].stop();
            self.round(Urgency::Normal);
            self.sources.remove(earlier);
        }
        source.start(&mut self.sink);
        self.sources.push(source);
    }

    fn regular_round(&mut self) {
        self.round(Urgency::Normal);
        if self.journalled_at.elapsed() < JOURNAL_INTERVAL {
            return;
        }
        self.journal();
        self.sink.storage.warn_if_blocked();
        self.sink.session.print_warnings();
        self.sink.session.note_progress(self.sink.assembler.progress());
        for source in &mut self.sources {
            source.after_journal(&mut self.sink);
        }
    }

    fn flush(&mut self, done: Sender<()>) {
        for source in &mut self.sources {
            source.flush();
        }
        self.round(Urgency::Hurried);
        self.journal();
        self.sink.storage.send(Order::Confirm(done));
    }

    fn close(&mut self, done: Sender<()>) {
        for source in &mut self.sources {
            source.stop();
        }
        self.round(Urgency::Closing);
        self.make_batches();
        self.report_losses();
        let last_rows = std::mem::take(&mut self.waiting);
        let Sink { session, assembler, storage, tape } = &mut self.sink;
        session.describe(|process| {
            process.progress = Some(assembler.progress());
            // A stall stays in the process's file only if the job never moved again.
            process.stall.take_if(|stall| stall.since_ns != assembler.last_moved);
        });
        if let Some(tape) = tape.take() {
            tape.finish();
        }
        storage.send(Order::Close(Closing { unfinished_step: assembler.current_step(), last_rows, done }));
    }

    fn round(&mut self, urgency: Urgency) {
        for source in &mut self.sources {
            source.poll(&self.sink.session);
        }
        let now = self.sink.session.clock.now();
        self.drain_rings(now);
        for source in &mut self.sources {
            source.deliver(&mut self.sink);
        }
        self.sink.assembler.settle(now, urgency);
        if let Some(tape) = &mut self.sink.tape {
            tape.write(&Entry::Settle(now, urgency));
            tape.send_to_file();
        }
        self.hand_over_if_large();
    }

    /// Merges the rings by time up to `horizon`, so that a record is seen after whatever caused it on another thread.
    fn drain_rings(&mut self, horizon: RankTime) {
        self.take_new_rings();
        self.learn_labels();
        while let Some(earliest) = self.earliest_ring(horizon) {
            self.drain_ring(&earliest);
            self.hand_over_if_large();
        }
        let dropped = self.rings.iter().map(|ring| ring.dropped.swap(0, Relaxed)).sum();
        self.sink.session.count_loss("events_dropped_because_a_ring_was_full", dropped);
        let is_spent = |ring: &mut RingReader| ring.consumer.is_abandoned() && ring.consumer.is_empty();
        let spent: Vec<_> = self.rings.extract_if(.., is_spent).collect();
        // A thread that has outgrown its ring opened the next one first.
        self.take_new_rings();
        for RingReader { thread, .. } in spent {
            if self.rings.iter().all(|ring| ring.thread != thread) {
                self.sink.assembler.thread_ended(thread);
            }
        }
    }

    fn take_new_rings(&mut self) {
        self.rings.extend(std::iter::from_fn(|| self.sink.session.new_rings.pop()));
    }

    fn learn_labels(&mut self) {
        let labels = self.sink.session.labels.since(self.sink.assembler.label_count());
        if labels.is_empty() {
            return;
        }
        self.sink.assembler.learn_labels(&labels);
        if let Some(tape) = &mut self.sink.tape {
            tape.write(&Entry::Labels(labels));
        }
    }

    /// `None` if no ring has a record from before `horizon`.
    fn earliest_ring(&self, horizon: RankTime) -> Option<Earliest> {
        let mut first: Option<(usize, RankTime)> = None;
        let mut until = horizon;
        for (index, ring) in self.rings.iter().enumerate() {
            let Ok(head) = ring.consumer.peek() else { continue };
            if let Some((_, first_time)) = first {
                until = until.min(first_time.max(head.time));
            }
            if first.is_none_or(|(_, first_time)| head.time < first_time) {
                first = Some((index, head.time));
            }
        }
        let (ring, time) = first?;
        if time > horizon {
            return None;
        }
        Some(Earliest { ring, until })
    }

    fn drain_ring(&mut self, earliest: &Earliest) {
        let RingReader { thread, consumer, .. } = &mut self.rings[earliest.ring];
        let available = consumer.slots().min(BATCH_ROWS);
        let chunk = consumer.read_chunk(available).expect("only this thread takes records out of a ring");
        // Records are read in place: copying each out of the ring took a quarter of this thread's time.
        let records = chunk.as_slices().0;
        let count = records.partition_point(|record| record.time <= earliest.until);
        if let Some(tape) = &mut self.sink.tape {
            for record in &records[..count] {
                tape.write(&Entry::Host(*thread, *record));
            }
        }
        self.sink.assembler.host(*thread, &records[..count]);
        chunk.commit(count);
    }

    fn hand_over_if_large(&mut self) {
        if self.sink.assembler.output.tables.row_count() < BATCH_ROWS {
            return;
        }
        self.make_batches();
        let waiting_bytes: usize = self.waiting.iter().map(|(_, batch)| batch.get_array_memory_size()).sum();
        if waiting_bytes >= self.sink.storage.most_waiting_bytes() {
            self.hand_over();
        }
    }

    fn hand_over(&mut self) {
        for (table, batch) in self.waiting.drain(..) {
            self.sink.storage.send(Order::Rows(table, batch));
        }
    }

    fn make_batches(&mut self) {
        let Sink { session, assembler, .. } = &mut self.sink;
        let rank = session.rank();
        let name = session.process_name();
        let tables = &mut assembler.output.tables;
        for source in &mut self.sources {
            source.inspect(tables, session);
        }
        // Steps go last, so that a kill never leaves a step without the rows that came with it.
        for table in TABLES.iter().rev().filter(|table| tables.has_rows(table.name)) {
            if let Some(batch) = tables.batch(table.name, rank, &name) {
                self.waiting.push((table, batch));
            }
        }
        tables.clear();
    }

    /// Passes on all that the assembler has: rows, unfinished collectives, losses and warnings.
    fn journal(&mut self) {
        self.make_batches();
        self.hand_over();
        let Sink { session, assembler, storage, .. } = &mut self.sink;
        if let Some(unfinished) = assembler.changed_unfinished() {
            let batch = unfinished.to_batch(session.rank(), &session.process_name(), &assembler.output.tables.names);
            storage.send(Order::Unfinished(batch));
        }
        self.report_losses();
        self.journalled_at = Instant::now();
    }

    fn report_losses(&mut self) {
        let Sink { session, assembler, .. } = &mut self.sink;
        for (kind, count) in assembler.output.losses.drain() {
            session.count_loss(kind, count);
        }
        for warning in assembler.output.warnings.drain() {
            session.note(warning);
        }
    }
}
