//! What the recorder calls at each mark.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_channel::Sender;
use cupti_sys::{Context, Driver, Events, Stream};
use libloading::os::unix::{Library, RTLD_LAZY};
use marey_format::internal::RankTime;

use super::hooks::{SOME_COLLECTIVE, SOME_WAIT, hooks};
use super::pace::Pace;
use super::points::{Points, TIMED, warn_of_host_times};
use super::polling::{Poller, Reached, ReachedPoints};
use crate::base::imports::Redirected;
use crate::events::host::{PointId, PointRole};
use crate::session::Session;
use crate::writer::WriterHandle;

/// From PyTorch's stable C interface. It takes a device's index.
const CURRENT_STREAM: &str = "aoti_torch_get_current_cuda_stream";
type CurrentStream = unsafe extern "C" fn(i32, *mut Stream) -> c_int;

/// A job may start on one device and move to its own. One that keeps moving uses several, and only one is timed.
const MOST_MOVES: u32 = 4;

pub(crate) struct Timer {
    session: Arc<Session>,
    events: Events,
    current_stream: CurrentStream,
    /// The files of the libraries whose calls are hooked.
    callers: Vec<String>,
    /// Empty until a step is timed, and while nothing is recorded.
    redirected: Vec<Redirected>,
    to_writer: Sender<Reached>,
    /// `None` until the job has a context.
    bound: Option<Bound>,
    moves: u32,
    pace: Pace,
    /// Set while a step is timed.
    timed: Option<TimedStep>,
}

struct Bound {
    points: Arc<Points>,
    poller: Poller,
}

struct TimedStep {
    start: RankTime,
    points_before: u64,
}

impl Timer {
    /// The self-test, which makes no call into the driver. `callers` are PyTorch's libraries, and the first is the one
    /// that calls NCCL. `None`, after one warning, if events cannot be used.
    pub(crate) fn new(
        session: &Arc<Session>,
        writer: &WriterHandle,
        driver: &Driver,
        callers: Vec<String>,
    ) -> Option<Self> {
        let (events, current_stream) = Events::load(driver)
            .and_then(|events| Ok((events, find_current_stream(callers.first().map_or("", String::as_str))?)))
            .inspect_err(|reason| warn_of_host_times(session, reason))
            .ok()?;
        let (to_writer, source) = ReachedPoints::new();
        writer.add_source(source);
        Some(Self {
            session: session.clone(),
            events,
            current_stream,
            callers,
            redirected: Vec::new(),
            to_writer,
            bound: None,
            moves: 0,
            pace: Pace::default(),
            timed: None,
        })
    }

    /// Whether the job has got as far as to use a device.
    pub(crate) fn has_context(&self) -> bool {
        self.bound.is_some() || self.events.current_context().is_some()
    }

    /// To be called just before a mark. False if the step was being timed, and some of its points are missing.
    pub(crate) fn end_step(&mut self) -> bool {
        let (Some(timed), Some(Bound { points, .. })) = (&self.timed, &self.bound) else { return true };
        self.follow_current_stream(points);
        let has_end = points.make_on_main(PointRole::AfterWork).is_some();
        self.pace
            .note_timed_step(points.count.load(Relaxed) - timed.points_before, self.session.clock.now() - timed.start);
        !points.has_gap.swap(false, Relaxed) && has_end
    }

    /// To be called just after a mark, if the step is to be timed. False if it cannot be, or is passed over.
    pub(crate) fn time_step(&mut self, step: i64) -> bool {
        let points = if self.pace.times(step) { self.bind().filter(|points| self.hook_callers(points)) } else { None };
        let Some(points) = points else {
            self.rest();
            return false;
        };
        if self.timed.is_none() {
            self.follow_current_stream(&points);
            points.has_gap.store(false, Relaxed);
            points.make_on_main(PointRole::AfterWait);
            TIMED.store(Some(points.clone()));
        }
        self.timed = Some(TimedStep { start: self.session.clock.now(), points_before: points.count.load(Relaxed) });
        true
    }

    /// No points are made until a step is timed again.
    pub(crate) fn rest(&mut self) {
        if self.timed.take().is_some() {
            TIMED.store(None);
        }
    }

    /// Also takes the hooks out.
    pub(crate) fn withdraw(&mut self) {
        self.rest();
        self.redirected.clear();
    }

    /// A point after all the work so far, for [`Self::has_reached`].
    pub(crate) fn mark_queue(&mut self) -> Option<PointId> {
        let points = self.bind()?;
        self.follow_current_stream(&points);
        points.make_on_main(PointRole::AfterWait)
    }

    pub(crate) fn has_reached(&self, point: PointId) -> bool {
        self.bound.as_ref().is_some_and(|bound| bound.points.reached_on_main.load(Relaxed) >= point.0)
    }

    /// While a graph is being captured, no event is recorded or asked after.
    pub(crate) fn set_capturing(&self, is_capturing: bool) {
        if let Some(bound) = &self.bound {
            bound.points.is_capturing.store(is_capturing, Relaxed);
        }
    }

    pub(crate) fn flush(&self) {
        self.bound.iter().for_each(|bound| bound.poller.flush());
    }

    /// Gives the queued work a few seconds to finish.
    pub(crate) fn finish(mut self) {
        self.withdraw();
        self.bound.iter().for_each(|bound| bound.poller.drain());
    }

    /// The points of this thread's context. marey must never create a context: it would take memory on the wrong
    /// device.
    fn bind(&mut self) -> Option<Arc<Points>> {
        let context = self.events.current_context()?;
        let has_moved = |bound: &Bound| bound.points.context != context && !bound.points.has_failed.load(Relaxed);
        if self.moves <= MOST_MOVES && self.bound.as_ref().is_none_or(has_moved) {
            self.rest();
            self.moves += 1;
            self.bound =
                self.start_polling(context).inspect_err(|reason| warn_of_host_times(&self.session, reason)).ok();
        }
        let points = &self.bound.as_ref()?.points;
        (!points.has_failed.load(Relaxed)).then(|| points.clone())
    }

    fn start_polling(&self, context: Context) -> Result<Bound, String> {
        let device = self.events.current_device().map_err(|refusal| refusal.to_string())?;
        self.session.used_devices.fetch_or(1 << (device % 64), Relaxed);
        let points = Arc::new(Points::new(self.session.clone(), self.events, context, device));
        let poller = Poller::start(points.clone(), self.to_writer.clone()).map_err(|error| error.to_string())?;
        Ok(Bound { points, poller })
    }

    /// False, for good and after one warning, if PyTorch's calls cannot be seen. Waiting would look like work then.
    fn hook_callers(&mut self, points: &Points) -> bool {
        if !self.redirected.is_empty() {
            return true;
        }
        let hooks = hooks();
        self.redirected = self.callers.iter().filter_map(|file| Redirected::new(file, &hooks)).collect();
        let is_seen = |name: &&str| self.redirected.iter().any(|library| library.redirects(name));
        let Some(unseen) = [SOME_WAIT, SOME_COLLECTIVE].into_iter().find(|name| !is_seen(name)) else { return true };
        self.redirected.clear();
        points.has_failed.store(true, Relaxed);
        warn_of_host_times(&self.session, &format!("this torch does not take {unseen} from a shared library"));
        false
    }

    fn follow_current_stream(&self, points: &Points) {
        let mut stream = Stream::default();
        // SAFETY: a valid place for the result. The function reads a thread-local, and catches its own exceptions.
        if unsafe { (self.current_stream)(points.device, &mut stream) } == 0 {
            points.main_stream.store(stream.0, Relaxed);
        }
    }
}

fn find_current_stream(file: &str) -> Result<CurrentStream, String> {
    // SAFETY: RTLD_NOLOAD runs no initialiser, and the function has this signature. The library is never closed.
    unsafe {
        let library =
            Library::open(Some(file), RTLD_LAZY | libc::RTLD_NOLOAD).map_err(|_| format!("{file} is not loaded"))?;
        let library = std::mem::ManuallyDrop::new(library);
        library.get(CURRENT_STREAM).map(|function| *function).map_err(|_| format!("{file} lacks {CURRENT_STREAM}"))
    }
}
