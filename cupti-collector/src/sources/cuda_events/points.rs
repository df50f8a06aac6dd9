//! Making points, on the job's threads.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use arc_swap::ArcSwapOption;
use crossbeam_queue::SegQueue;
use cupti_sys::{Context, Event as CudaEvent, Events, Refusal, Stream};
use marey_format::internal::RankTime;

use crate::events::host::{Event, Point, PointId, PointRole};
use crate::session::Session;
use crate::session::ring::with_ring;

/// CUDA holds the host back long before this many events are queued.
const MOST_EVENTS: usize = 16_384;

/// Set while the current step is timed. The hooks do nothing otherwise.
pub(super) static TIMED: ArcSwapOption<Points> = ArcSwapOption::const_empty();

/// The events of one context, as the job's threads and the poller share them.
pub(super) struct Points {
    pub session: Arc<Session>,
    pub events: Events,
    pub context: Context,
    pub device: i32,
    /// The stream that was current at the latest mark, which is taken to run the model.
    pub main_stream: AtomicUsize,
    pub spare: SegQueue<CudaEvent>,
    /// On their way to the poller.
    pub recorded: SegQueue<Recorded>,
    /// How many points have been made.
    pub count: AtomicU64,
    /// The latest point that the main stream is known to have reached.
    pub reached_on_main: AtomicU64,
    /// Some collective has run on another stream, so the main one may be made to wait for it.
    pub has_side_collectives: AtomicBool,
    pub is_capturing: AtomicBool,
    /// Some of the current step's points could not be made.
    pub has_gap: AtomicBool,
    pub has_failed: AtomicBool,
    created: AtomicUsize,
}

pub(super) struct Recorded {
    pub id: PointId,
    pub event: CudaEvent,
    pub stream: Stream,
    pub is_on_main: bool,
    /// The stream had not reached it by this time.
    pub not_before: RankTime,
}

impl Points {
    pub(super) fn new(session: Arc<Session>, events: Events, context: Context, device: i32) -> Self {
        Self {
            session,
            events,
            context,
            device,
            main_stream: AtomicUsize::new(0),
            spare: SegQueue::new(),
            recorded: SegQueue::new(),
            count: AtomicU64::new(0),
            reached_on_main: AtomicU64::new(0),
            has_side_collectives: AtomicBool::new(false),
            is_capturing: AtomicBool::new(false),
            has_gap: AtomicBool::new(false),
            has_failed: AtomicBool::new(false),
            created: AtomicUsize::new(0),
        }
    }

    pub(super) fn main_stream(&self) -> Stream {
        Stream(self.main_stream.load(Relaxed))
    }

    /// A point on the main stream, after all the work that has been launched there.
    pub(super) fn make_on_main(&self, role: PointRole) -> Option<PointId> {
        // SAFETY: PyTorch never destroys its streams, and one that was brought in from outside must outlive its use.
        unsafe { self.make(self.main_stream(), role) }
    }

    /// `None` if no point may be made here: under capture, in another context, or in a forked child.
    ///
    /// # Safety
    /// The stream must not have been destroyed.
    pub(super) unsafe fn make(&self, stream: Stream, role: PointRole) -> Option<PointId> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let is_off = !self.session.is_recording() || self.is_capturing.load(Relaxed) || self.has_failed.load(Relaxed);
        if is_off
            || self.events.current_context() != Some(self.context)
            // SAFETY: the caller's promise.
            || unsafe { self.events.may_be_capturing(stream) }
        {
            return None;
        }
        let event = self.take_event()?;
        let id = PointId(NEXT_ID.fetch_add(1, Relaxed));
        let is_on_main = stream == self.main_stream();
        let point = Point { id, role, device: self.device, stream: stream.0 as i64, is_on_main };
        // The ring comes first, so that the assembler knows of a point before it hears that it was reached.
        with_ring(|ring| ring.push(Event::Point(point)));
        let not_before = self.session.clock.now();
        // SAFETY: the caller's promise.
        if let Err(refusal) = unsafe { self.events.record(&event, stream) } {
            self.spare.push(event);
            self.fail(refusal);
            return None;
        }
        self.recorded.push(Recorded { id, event, stream, is_on_main, not_before });
        self.count.fetch_add(1, Relaxed);
        Some(id)
    }

    fn take_event(&self) -> Option<CudaEvent> {
        if let Some(event) = self.spare.pop() {
            return Some(event);
        }
        if self.created.load(Relaxed) >= MOST_EVENTS {
            self.has_gap.store(true, Relaxed);
            return None;
        }
        self.created.fetch_add(1, Relaxed);
        self.events.create().inspect_err(|&refusal| self.fail(refusal)).ok()
    }

    pub(super) fn fail(&self, refusal: Refusal) {
        self.has_gap.store(true, Relaxed);
        if !self.has_failed.swap(true, Relaxed) {
            warn_of_host_times(&self.session, &refusal.to_string());
        }
    }
}

pub(super) fn warn_of_host_times(session: &Session, reason: &str) {
    session.warn(&format!("light steps have only the host's times, because CUDA events cannot be used: {reason}"));
}
