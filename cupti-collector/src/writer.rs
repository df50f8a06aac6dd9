//! The one thread that drains the rings and CUPTI's buffers, and hands rows to the storage.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use marey_format::internal::{RankTime, TABLES, Table};

use crate::assemble::{Assembler, Patience, Sequences};
use crate::cupti::Feed;
use crate::ring::RingReader;
use crate::session::Session;
use crate::stacks::StackSource;
use crate::stalls::{News, StallWatch};
use crate::storage::{Order, Storage};
use crate::tape::Tape;

const DRAIN_INTERVAL: Duration = Duration::from_millis(20);
const JOURNAL_INTERVAL: Duration = Duration::from_millis(400);
/// Larger batches touch more fresh memory on their way to the journal; smaller ones cost more each row.
const BATCH_ROWS: usize = 8192;

pub(crate) enum Command {
    Attach(Box<Feed>),
    TakeStacksFrom(StackSource),
    /// Answered, by dropping the sender, once all that has happened is in the journals.
    Flush(Sender<()>),
    Close(Sender<()>),
}

pub(crate) struct Writer {
    session: Arc<Session>,
    storage: Storage,
    rings: Vec<RingReader>,
    assembler: Assembler,
    feed: Option<Box<Feed>>,
    tape: Option<Tape>,
    stalls: StallWatch,
    journalled: Instant,
}

impl Writer {
    pub(crate) fn new(session: Arc<Session>, storage: Storage, sequences: Sequences) -> Self {
        let (assembler, tape) = (Assembler::new(sequences), Tape::from_environment(session.clone()));
        let (rings, stalls, journalled) = (Vec::new(), StallWatch::default(), Instant::now());
        Self { session, storage, rings, assembler, feed: None, tape, stalls, journalled }
    }

    /// Returns the counts that the process's next recording goes on from.
    pub(crate) fn run(mut self, commands: &Receiver<Command>) -> Sequences {
        let mut pause = DRAIN_INTERVAL;
        loop {
            match commands.recv_timeout(pause) {
                Ok(Command::Attach(feed)) => {
                    self.assembler.expect_device_work();
                    self.feed = Some(feed);
                }
                Ok(Command::TakeStacksFrom(source)) => self.stalls.source = Some(source),
                Ok(Command::Flush(done)) => {
                    self.round(Patience::Hurried);
                    self.journal();
                    self.storage.send(Order::Confirm(done));
                }
                Ok(Command::Close(done)) => {
                    self.round(Patience::Closing);
                    self.journal();
                    self.session.describe(|process| {
                        process.progress = Some(self.assembler.progress());
                        process.stall.take_if(|stall| stall.since_ns != self.assembler.moved);
                    });
                    if let Some(tape) = self.tape.take() {
                        tape.finish();
                    }
                    self.storage.send(Order::Close { unfinished_step: self.assembler.current_step(), done });
                    return self.assembler.into_sequences();
                }
                Err(RecvTimeoutError::Timeout) => {
                    let began = Instant::now();
                    self.round(Patience::Normal);
                    if self.journalled.elapsed() >= JOURNAL_INTERVAL {
                        self.journal();
                        self.storage.is_blocked();
                        self.session.print_warnings();
                        self.watch_progress();
                    }
                    pause = DRAIN_INTERVAL.saturating_sub(began.elapsed());
                }
                Err(RecvTimeoutError::Disconnected) => return self.assembler.into_sequences(),
            }
        }
    }

    fn watch_progress(&mut self) {
        let (progress, now) = (self.assembler.progress(), self.session.clock.now());
        self.session.note_progress(progress);
        let training_thread = self.session.training_thread.load(Relaxed);
        match self.stalls.check(now, self.assembler.moved, progress, training_thread) {
            Some(News::Stalled(stall)) => self.storage.send(Order::Stall(Some(stall))),
            Some(News::Resumed) => self.storage.send(Order::Stall(None)),
            None => {}
        }
    }

    fn round(&mut self, patience: Patience) {
        // Buffers before rings: the host's side of all that they hold is then in the rings already.
        let delivery = self.feed.as_mut().map(|feed| feed.take(&self.session));
        let now = self.session.clock.now();
        self.drain_rings(now);
        if let (Some(feed), Some(delivery)) = (&mut self.feed, delivery) {
            feed.decode(delivery, &mut self.assembler, self.tape.as_mut());
        }
        self.assembler.settle(now, patience);
        if let Some(tape) = &mut self.tape {
            tape.settle(now, patience);
        }
        self.hand_over_if_large();
    }

    /// Merges the rings by time up to `horizon`, so that a record is seen after whatever caused it on another thread.
    fn drain_rings(&mut self, horizon: RankTime) {
        self.rings.extend(std::iter::from_fn(|| self.session.new_rings.pop()));
        let labels = self.session.labels.since(self.assembler.label_count());
        if let Some(tape) = &mut self.tape {
            tape.labels(&labels);
        }
        self.assembler.learn_labels(&labels);
        loop {
            let (mut earliest, mut limit) = (None, horizon);
            for (index, ring) in self.rings.iter().enumerate() {
                let Ok(head) = ring.consumer.peek() else { continue };
                match earliest {
                    Some((_, time)) if time <= head.time => limit = limit.min(head.time),
                    _ => limit = earliest.replace((index, head.time)).map_or(limit, |(_, time)| limit.min(time)),
                }
            }
            let Some((index, _)) = earliest.filter(|(_, time)| *time <= horizon) else { break };
            let RingReader { thread, consumer, .. } = &mut self.rings[index];
            let Ok(chunk) = consumer.read_chunk(consumer.slots().min(BATCH_ROWS)) else { break };
            // In place: copying each record out of the ring took a quarter of this thread's time.
            let mut count = 0;
            for record in chunk.as_slices().0.iter().take_while(|record| record.time <= limit) {
                if let Some(tape) = &mut self.tape {
                    tape.record(*thread, record);
                }
                self.assembler.host(*thread, record);
                count += 1;
            }
            chunk.commit(count);
            self.hand_over_if_large();
        }
        let dropped = self.rings.iter().map(|ring| ring.dropped.swap(0, Relaxed)).sum();
        self.session.count_loss("events_dropped_because_a_ring_was_full", dropped);
        for ended in self.rings.extract_if(.., |ring| ring.consumer.is_abandoned() && ring.consumer.is_empty()) {
            self.assembler.thread_ended(ended.thread);
        }
    }

    fn hand_over_if_large(&mut self) {
        if self.assembler.output.tables.row_count() >= BATCH_ROWS {
            self.hand_over();
        }
    }

    fn hand_over(&mut self) {
        let (rank, name) = self.session.identity();
        let tables = &mut self.assembler.output.tables;
        // Steps last, so that a kill never leaves a step without the rows that came with it.
        for table in TABLES.iter().rev().filter(|table| tables.has_rows(table.name)) {
            if let Some(batch) = tables.batch(table.name, rank, &name) {
                self.storage.send(Order::Rows(table, batch));
            }
        }
        tables.clear();
    }

    fn journal(&mut self) {
        self.hand_over();
        if let Some(unfinished) = self.assembler.changed_unfinished() {
            let (rank, name) = self.session.identity();
            self.storage.send(Order::Unfinished(unfinished.to_batch(rank, &name, &self.assembler.output.tables.names)));
        }
        let output = &mut self.assembler.output;
        output.losses.drain().for_each(|(kind, count)| self.session.count_loss(kind, count));
        output.warnings.drain().for_each(|warning| _ = self.session.note(warning));
        self.journalled = Instant::now();
    }
}
