//! What the job's threads call.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{RecvTimeoutError, Sender, bounded};
use cupti_sys::{Driver, version_name};

use super::activity::CuptiSource;
use super::buffers::POOL;
use super::control::Control;
use super::libraries::Libraries;
use super::monitor::{self, Request};
use super::other_clients::subscribe_if_free;
use crate::session::Session;
use crate::writer::WriterHandle;

/// How long the job waits for CUPTI to hand over its last buffers.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Clone, Copy)]
pub(crate) struct TracerOptions {
    pub hang_timeout: Duration,
    pub always_detaches: bool,
}

/// CUPTI's part in one recording.
pub(crate) struct Tracer {
    control: Arc<Control>,
    monitor: Sender<Request>,
    writer: WriterHandle,
    detaches: bool,
}

/// CUPTI's version and whether it is safe to detach, or why it cannot be used.
pub(crate) fn probe(driver: &'static Driver) -> Result<(String, bool), String> {
    let libraries = Libraries::load_once(driver)?;
    if let Some(subscription) = subscribe_if_free(&libraries.cupti, false)? {
        // SAFETY: the subscription was taken just now, and is not used again.
        drop(unsafe { libraries.cupti.unsubscribe(subscription) });
    }
    Ok((version_name(libraries.cupti.version), libraries.is_safe_to_detach()))
}

impl Tracer {
    /// It loads CUPTI, and does not yet take it.
    pub(crate) fn new(
        session: Arc<Session>,
        writer: WriterHandle,
        driver: &'static Driver,
        options: TracerOptions,
    ) -> Result<Self, String> {
        let libraries = Libraries::load_once(driver)?;
        session.describe(|process| process.versions.insert("cupti".to_owned(), version_name(libraries.cupti.version)));
        POOL.reset(&libraries.cupti);
        let control = Arc::new(Control::new(libraries, session));
        let monitor = monitor::start(control.clone(), options.hang_timeout).map_err(|error| error.to_string())?;
        writer.add_source(CuptiSource::new(control.clone()));
        Ok(Self { control, monitor, writer, detaches: options.always_detaches || libraries.is_safe_to_detach() })
    }

    /// Takes CUPTI if need be, has it record, and makes a fence. False if another client has taken over. The error says
    /// which other client is in the way, or what CUPTI refused.
    pub(crate) fn trace(&self, kineto_has_run: bool) -> Result<bool, String> {
        let is_tracing = self.control.start_recording(kineto_has_run)?;
        self.fence();
        Ok(is_tracing)
    }

    pub(crate) fn is_tracing(&self) -> bool {
        self.control.is_recording()
    }

    /// Makes a call whose correlation id divides the work before it from the work after it.
    pub(crate) fn fence(&self) {
        self.control.fence();
    }

    /// Stops new records, and keeps CUPTI for the next steps that want it.
    pub(crate) fn pause(&self) {
        self.control.stop_recording();
    }

    /// Has CUPTI hand over the work that has finished.
    pub(crate) fn flush(&self) {
        self.ask_monitor(Request::Flush);
    }

    /// Leaves nothing enabled and no buffer of ours with CUPTI, so that another client can have it.
    pub(crate) fn release(&self) {
        if !self.control.is_held() {
            return;
        }
        self.ask_monitor(Request::Release);
        // The buffers must be decoded now: the next client may change CUPTI's clock, or unload the modules that own the
        // kernels' names.
        let is_decoded = self.writer.flush().is_some_and(|decoded| !times_out(&decoded));
        if !is_decoded {
            self.control.keep_attached();
        }
    }

    pub(crate) fn detaches(&self) -> bool {
        self.detaches
    }

    /// To be called after [`Self::release`]. Until then CUPTI sees every CUDA call, whether or not it records any.
    pub(crate) fn detach(&self) {
        self.control.detach();
    }

    /// `None` if CUPTI was found by its name alone.
    pub(crate) fn library_path(&self) -> Option<PathBuf> {
        let path = &self.control.libraries.cupti.path;
        path.is_absolute().then(|| path.clone())
    }

    /// The monitor's thread makes the calls that a hung GPU can block.
    fn ask_monitor(&self, request: fn(Sender<()>) -> Request) {
        let (done, answer) = bounded(0);
        if self.monitor.send(request(done)).is_ok() && times_out(&answer) {
            self.control.keep_attached();
            self.control.session.warn("CUPTI does not answer, so the last GPU work is missing; the GPU may be hung");
        }
    }
}

fn times_out(answer: &crossbeam_channel::Receiver<()>) -> bool {
    answer.recv_timeout(FLUSH_TIMEOUT) == Err(RecvTimeoutError::Timeout)
}
