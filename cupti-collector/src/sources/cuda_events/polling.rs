//! The thread that finds out when the streams reached their points, and the writer's end of it.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};
use cupti_sys::{Event, Refusal, Stream};
use marey_format::internal::{Nanos, RankTime};
use rustc_hash::FxHashMap;

use super::device_clock::{DeviceClock, DeviceTime};
use super::points::{Points, Recorded};
use crate::base::error::Error;
use crate::base::threads::spawn;
use crate::events::device::Activity;
use crate::events::host::PointId;
use crate::session::Session;
use crate::writer::{Sink, Source};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
// To tie the clocks together, events are polled closely until one is reached, but only so long and so often.
const CLOSE_INTERVAL: Duration = Duration::from_micros(20);
const LONGEST_CLOSE_LOOK: Duration = Duration::from_millis(25);
const BETWEEN_CLOSE_LOOKS: Duration = Duration::from_secs(1);
/// Times are measured from an event that is at most this old, since the driver gives them in single precision.
const OLDEST_BASE: Nanos = Nanos::from_millis(1000);
/// How long work that is still queued on the GPU is given to finish at the end.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// The driver itself may block on a hung GPU.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Clone, Copy)]
pub(super) struct Reached {
    id: PointId,
    time: RankTime,
}

/// The job's end of the thread. Dropping it ends the thread.
pub(super) struct Poller(Sender<Request>);

struct Request {
    /// How long to wait for the points that have yet to be reached.
    patience: Duration,
    /// The answer is that it is dropped.
    _done: Sender<()>,
}

impl Poller {
    pub(super) fn start(points: Arc<Points>, to_writer: Sender<Reached>) -> Result<Self, Error> {
        let (requests, inbox) = unbounded();
        spawn("marey-events", move || {
            let mut polling = Polling {
                points,
                to_writer,
                queued: FxHashMap::default(),
                base: None,
                clock: DeviceClock::default(),
                next_close_look: Instant::now(),
            };
            if let Err(refusal) = polling.run(&inbox) {
                polling.points.fail(refusal);
            }
            polling.destroy_events();
        })?;
        Ok(Self(requests))
    }

    /// Passes on the points that have been reached by now.
    pub(super) fn flush(&self) {
        self.ask(Duration::ZERO);
    }

    pub(super) fn drain(&self) {
        self.ask(DRAIN_TIMEOUT);
    }

    fn ask(&self, patience: Duration) {
        let (done, answer) = bounded(0);
        if self.0.send(Request { patience, _done: done }).is_ok() {
            _ = answer.recv_timeout(ANSWER_TIMEOUT);
        }
    }
}

struct Polling {
    points: Arc<Points>,
    to_writer: Sender<Reached>,
    /// A stream reaches its events in order, so only the first of each is asked after.
    queued: FxHashMap<Stream, VecDeque<Recorded>>,
    base: Option<(Event, DeviceTime)>,
    clock: DeviceClock,
    next_close_look: Instant,
}

/// A point that has been reached, and is not yet on the host's clock.
struct Passed {
    id: PointId,
    time: DeviceTime,
    window: RangeInclusive<RankTime>,
}

impl Polling {
    fn run(&mut self, requests: &Receiver<Request>) -> Result<(), Refusal> {
        self.points.events.prepare_polling_thread(self.points.context)?;
        loop {
            match requests.recv_timeout(POLL_INTERVAL) {
                Ok(request) => self.poll_until_empty(request.patience)?,
                Err(RecvTimeoutError::Timeout) => self.poll_regularly()?,
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
        }
    }

    fn poll_until_empty(&mut self, patience: Duration) -> Result<(), Refusal> {
        let deadline = Instant::now() + patience;
        loop {
            let passed = self.poll()?;
            self.pass_on(passed);
            if self.queued.is_empty() || Instant::now() >= deadline {
                return Ok(());
            }
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    fn poll_regularly(&mut self) -> Result<(), Refusal> {
        let mut passed = self.poll()?;
        // Only while points come is there anything to look at.
        if self.clock.is_loose() && !passed.is_empty() && Instant::now() >= self.next_close_look {
            let deadline = Instant::now() + LONGEST_CLOSE_LOOK;
            while self.clock.is_loose() && Instant::now() < deadline {
                std::thread::sleep(CLOSE_INTERVAL);
                passed.extend(self.poll()?);
            }
            self.next_close_look = Instant::now() + BETWEEN_CLOSE_LOOKS;
        }
        self.pass_on(passed);
        Ok(())
    }

    fn poll(&mut self) -> Result<Vec<Passed>, Refusal> {
        while let Some(recorded) = self.points.recorded.pop() {
            self.queued.entry(recorded.stream).or_default().push_back(recorded);
        }
        let mut passed = Vec::new();
        if self.points.is_capturing.load(Relaxed) {
            return Ok(passed);
        }
        let mut queued = std::mem::take(&mut self.queued);
        for queue in queued.values_mut() {
            while let Some(first) = queue.front_mut() {
                let asked_at = self.points.session.clock.now();
                if !self.points.events.is_reached(&first.event)? {
                    first.not_before = asked_at;
                    break;
                }
                passed.extend(queue.pop_front().map(|reached| self.measure(reached)).transpose()?);
            }
        }
        queued.retain(|_, queue| !queue.is_empty());
        self.queued = queued;
        // Each move along the device's time widens the clock's bounds, so it must not go back for the next stream.
        passed.sort_by_key(|point| point.time);
        for point in &mut passed {
            self.clock.observe(point.time, &point.window);
            // What is known now must not be lost to the drift before the point is passed on.
            point.window = self.clock.narrowed(point.time, &point.window);
        }
        Ok(passed)
    }

    fn measure(&mut self, Recorded { id, event, is_on_main, not_before, .. }: Recorded) -> Result<Passed, Refusal> {
        let window = not_before..=self.points.session.clock.now();
        let (time, is_next_base) = match &self.base {
            Some((base, base_time)) => {
                let since_base = Nanos(self.points.events.nanoseconds_between(base, &event)?);
                (*base_time + since_base, since_base > OLDEST_BASE)
            }
            None => (Nanos(0), true),
        };
        let used = if is_next_base { self.base.replace((event, time)).map(|(base, _)| base) } else { Some(event) };
        used.into_iter().for_each(|event| self.points.spare.push(event));
        if is_on_main {
            self.points.reached_on_main.fetch_max(id.0, Relaxed);
        }
        Ok(Passed { id, time, window })
    }

    fn pass_on(&self, passed: Vec<Passed>) {
        for Passed { id, time, window } in passed {
            _ = self.to_writer.send(Reached { id, time: self.clock.convert(time, &window) });
        }
    }

    fn destroy_events(self) {
        let points = &self.points;
        let recorded = self.queued.into_values().flatten().chain(std::iter::from_fn(|| points.recorded.pop()));
        let others = std::iter::from_fn(|| points.spare.pop()).chain(self.base.map(|(event, _)| event));
        for event in recorded.map(|recorded| recorded.event).chain(others) {
            points.events.destroy(event);
        }
    }
}

/// The writer's end of all of a recording's pollers.
pub(super) struct ReachedPoints {
    inbox: Receiver<Reached>,
    polled: Vec<Reached>,
}

impl ReachedPoints {
    pub(super) fn new() -> (Sender<Reached>, Self) {
        let (to_writer, inbox) = unbounded();
        (to_writer, Self { inbox, polled: Vec::new() })
    }
}

impl Source for ReachedPoints {
    fn name(&self) -> &'static str {
        "cuda events"
    }

    fn poll(&mut self, _session: &Session) {
        self.polled.extend(self.inbox.try_iter());
    }

    fn deliver(&mut self, sink: &mut Sink) {
        for Reached { id, time } in self.polled.drain(..) {
            sink.assembler.device(Activity::Reached(id, time));
        }
    }
}
