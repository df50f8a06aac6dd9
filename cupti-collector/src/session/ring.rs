//! Each thread's way to the writer: a bounded single-producer ring that drops and counts rather than waits.
//!
//! A ring begins small, and is replaced by a larger one when it fills. A large ring that a quiet thread goes round only
//! slowly would make the process's memory grow for days, one page after another.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use marey_format::internal::{Nanos, RankTime};
use rtrb::{Producer, RingBuffer};
use rustc_hash::FxHashMap;

use super::state::{RingReader, Session};
use crate::base::clock::SchedulerCounters;
use crate::base::quick_clock::QuickClock;
use crate::events::host::{Detail, Event, INLINE_DIMS, Label, MORE_DIMS, NO_SHAPES, Record, Scope};
use crate::events::labels::LabelCache;

const FIRST_RECORDS: usize = 2048;
const GROWTH: usize = 4;
/// Bounds memory when a job's stacks never repeat.
const MOST_STACKS: usize = 8192;
/// The scheduler's counters take three system calls. In a light step they are read at most this often.
const LIGHT_COUNTER_INTERVAL: Nanos = Nanos(250_000);

thread_local! {
    static RING: RefCell<Option<Ring>> = const { RefCell::new(None) };
}

/// Runs `write` on this thread's ring, if a recording is under way.
#[inline]
pub(crate) fn with_ring<T>(write: impl FnOnce(&mut Ring) -> T) -> Option<T> {
    let id = Session::recording_id();
    if id == 0 {
        return None;
    }
    let attempt = RING.try_with(|ring| {
        let mut ring = ring.try_borrow_mut().ok()?;
        if ring.as_ref().is_none_or(|ring| ring.session_id != id) {
            *ring = Session::current().map(Ring::register);
        }
        ring.as_mut().map(write)
    });
    attempt.ok().flatten()
}

/// Frees this thread's ring now rather than at its next recording or its exit.
pub(crate) fn release_ring() {
    _ = RING.try_with(|ring| ring.try_borrow_mut().map(|mut ring| *ring = None));
}

pub(crate) struct Ring {
    session: Arc<Session>,
    /// A copy, since other threads write next to the session's own.
    session_id: u64,
    clock: QuickClock,
    thread: i64,
    producer: Producer<Record>,
    /// Operators leave this many slots free, so that a flood of them costs no step, collective or end of a span.
    reserve: usize,
    dropped: Arc<AtomicU64>,
    /// How deep the thread is inside an operator whose beginning was dropped.
    dropped_depth: u32,
    labels: LabelCache,
    stacks: FxHashMap<u64, Label>,
    counters: SchedulerCounters,
    next_counters: RankTime,
}

/// What is known of a span as it begins.
pub(crate) struct Opening<'a> {
    pub key: u64,
    pub name: &'a [u8],
    pub scope: Scope,
    pub number: i64,
    pub torch_thread: u8,
    /// Fewer than [`NO_SHAPES`] numbers.
    pub dims: Option<&'a [i32]>,
}

impl<'a> Opening<'a> {
    pub(crate) fn new(key: u64, name: &'a [u8], scope: Scope) -> Self {
        Self { key, name, scope, number: -1, torch_thread: 0, dims: None }
    }
}

impl Ring {
    #[cold]
    fn register(session: Arc<Session>) -> Self {
        let dropped = Arc::<AtomicU64>::default();
        // SAFETY: `gettid` takes no arguments and cannot fail. The system call, unlike the wrapper, is in every glibc.
        let thread = unsafe { libc::syscall(libc::SYS_gettid) };
        let records = FIRST_RECORDS.min(session.ring_records);
        Self {
            thread,
            producer: open_ring(&session, thread, &dropped, records),
            reserve: records / 16,
            session_id: session.id,
            clock: QuickClock::new(session.clock, session.is_counter_steady),
            session,
            dropped,
            dropped_depth: 0,
            labels: LabelCache::default(),
            stacks: FxHashMap::default(),
            counters: SchedulerCounters::default(),
            next_counters: RankTime(i64::MIN),
        }
    }

    /// False if the ring is as large as it may be. The writer still drains the old one.
    #[cold]
    fn grow(&mut self) -> bool {
        let capacity = self.producer.buffer().capacity();
        let records = (capacity * GROWTH).min(self.session.ring_records);
        if records > capacity {
            self.producer = open_ring(&self.session, self.thread, &self.dropped, records);
            self.reserve = records / 16;
        }
        records > capacity
    }

    #[inline]
    pub(crate) fn label(&mut self, text: &[u8]) -> Label {
        self.labels.get(text, false, &self.session.labels)
    }

    #[inline]
    pub(crate) fn push(&mut self, event: Event) {
        let time = self.clock.exact();
        self.push_at(time, event);
    }

    /// Pushes the thread's scheduler counters and then `event`, with one time.
    pub(crate) fn push_with_counters(&mut self, event: Event) {
        let time = self.push_counters();
        self.push_at(time, event);
    }

    fn push_counters(&mut self) -> RankTime {
        if self.session.detail() != Detail::Full
            && let now = self.clock.exact()
            && now < self.next_counters
        {
            return now;
        }
        let (cpu, run_queue) = self.counters.read();
        let time = self.clock.exact();
        self.next_counters = time + LIGHT_COUNTER_INTERVAL;
        self.push_at(time, Event::Counters { cpu, run_queue });
        time
    }

    /// For spans that nest strictly and may come by the million.
    #[inline]
    pub(crate) fn begin_operator(&mut self, opening: &Opening) {
        if self.is_down_to_reserve() || self.dropped_depth > 0 {
            self.dropped_depth += 1;
            self.dropped.fetch_add(1, Relaxed);
        } else {
            self.begin_at(opening, |ring| ring.clock.quick());
        }
    }

    /// For other events that may come by the million.
    #[inline]
    pub(crate) fn push_unless_flooded(&mut self, event: Event) {
        if self.is_down_to_reserve() {
            self.dropped.fetch_add(1, Relaxed);
        } else {
            self.push(event);
        }
    }

    #[inline]
    fn is_down_to_reserve(&mut self) -> bool {
        self.producer.cached_slots() < self.reserve && self.producer.slots() < self.reserve && !self.grow()
    }

    /// The label of the stack that has this fingerprint. `in_words` is called once for each, on each thread.
    #[inline]
    pub(crate) fn stack_label(&mut self, fingerprint: u64, in_words: impl FnOnce() -> String) -> Label {
        if let Some(&label) = self.stacks.get(&fingerprint) {
            return label;
        }
        if self.stacks.len() == MOST_STACKS {
            return Label::EMPTY;
        }
        *self.stacks.entry(fingerprint).or_insert(self.session.labels.intern_whole(&in_words()))
    }

    #[inline]
    pub(crate) fn end_operator(&mut self, key: u64) {
        match self.dropped_depth.checked_sub(1) {
            Some(depth) => self.dropped_depth = depth,
            None => {
                let time = self.clock.quick();
                self.push_at(time, Event::End { key });
            }
        }
    }

    pub(crate) fn begin(&mut self, opening: &Opening, with_counters: bool) {
        self.begin_at(opening, |ring| if with_counters { ring.push_counters() } else { ring.clock.exact() });
    }

    /// The time is read last, so that the span holds as little of the recorder's own work as it can.
    #[inline(always)]
    fn begin_at(&mut self, opening: &Opening, read_time: impl FnOnce(&mut Self) -> RankTime) {
        let &Opening { key, name, scope, number, torch_thread, dims: all_dims } = opening;
        let is_made_up = !matches!(scope, Scope::Operator | Scope::Backward | Scope::Gc) && !name.starts_with(b"gloo:");
        let label = self.labels.get(name, is_made_up, &self.session.labels);
        let dim_count = all_dims.map_or(NO_SHAPES, |dims| dims.len() as u8);
        let all_dims = all_dims.unwrap_or_default();
        let (first, rest) = all_dims.split_at(all_dims.len().min(INLINE_DIMS));
        let time = read_time(self);
        self.push_at(time, Event::Begin { key, label, scope, number, torch_thread, dim_count, dims: padded(first) });
        for more in rest.chunks(MORE_DIMS) {
            self.push_at(time, Event::Dims(padded(more)));
        }
    }

    #[inline(always)]
    fn push_at(&mut self, time: RankTime, event: Event) {
        let has_room = !self.producer.is_full() || self.grow();
        if !has_room || self.producer.push(Record { time, event }).is_err() {
            self.dropped.fetch_add(1, Relaxed);
        }
    }
}

fn open_ring(session: &Session, thread: i64, dropped: &Arc<AtomicU64>, records: usize) -> Producer<Record> {
    let (producer, consumer) = RingBuffer::new(records);
    session.new_rings.push(RingReader { thread, consumer, dropped: dropped.clone() });
    producer
}

#[inline]
fn padded<const N: usize>(dims: &[i32]) -> [i32; N] {
    std::array::from_fn(|index| dims.get(index).copied().unwrap_or(0))
}
