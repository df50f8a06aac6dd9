//! What the job's threads call.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{RecvTimeoutError, Sender, bounded};
use cupti_sys::version_name;

use super::activity::CuptiSource;
use super::buffers::POOL;
use super::control::Control;
use super::libraries::Libraries;
use super::monitor::{self, Request};
use super::other_clients::subscribe_if_free;
use crate::events::host::Detail;
use crate::session::Session;
use crate::writer::WriterHandle;

/// How long the job waits for CUPTI to hand over its last buffers.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(8);

/// CUPTI's part in one recording. Dropping it gives CUPTI back.
pub struct Gpu {
    control: Arc<Control>,
    monitor: Sender<Request>,
    writer: WriterHandle,
    pid: u32,
}

/// CUPTI's version, or why it cannot be used. This initialises CUDA.
pub fn probe_cupti() -> Result<String, String> {
    let cupti = &Libraries::load_once()?.cupti;
    if let Some(subscription) = subscribe_if_free(cupti, false)? {
        // SAFETY: the subscription was taken just now, and is not used again.
        drop(unsafe { cupti.unsubscribe(subscription) });
    }
    Ok(version_name(cupti.version))
}

impl Gpu {
    pub(crate) fn attach(
        session: Arc<Session>,
        writer: WriterHandle,
        kineto_has_run: bool,
        hang_timeout: Duration,
    ) -> Result<Self, String> {
        let libraries = Libraries::load_once()?;
        let devices = libraries.describe_devices();
        session.describe(|process| {
            process.devices = devices;
            process.versions.insert("cupti".to_owned(), version_name(libraries.cupti.version));
            if let Some(version) = libraries.driver.version() {
                process.versions.insert("cuda_driver".to_owned(), version);
            }
        });
        POOL.reset(&libraries.cupti);
        let control = Arc::new(Control::new(libraries, session));
        let source = CuptiSource::new(control.clone());
        let monitor = monitor::start(control.clone(), hang_timeout).map_err(|error| error.to_string())?;
        control.take_cupti(kineto_has_run)?;
        writer.add_source(source);
        Ok(Self { control, monitor, writer, pid: std::process::id() })
    }

    /// To be called just after each mark.
    pub fn set_detail(&self, detail: Detail) {
        self.control.change_level(|wanted| wanted.detail = detail);
    }

    /// From now on, light steps keep the calls that may carry a collective.
    pub fn watch_communication(&self) {
        self.control.change_level(|wanted| wanted.communicates = true);
    }

    /// Has CUPTI hand over the work that has finished.
    pub fn flush(&self) {
        self.ask_monitor(Request::Flush);
    }

    /// Leaves nothing enabled and no buffer of ours with CUPTI, so that another client can have it.
    pub fn release(&self) {
        if !self.control.session.is_recording() || !self.control.is_held() {
            return;
        }
        self.ask_monitor(Request::Release);
        // The buffers must be decoded now: the next client may change CUPTI's clock, or unload the modules that own the
        // kernels' names.
        if let Some(decoded) = self.writer.flush() {
            _ = decoded.recv_timeout(FLUSH_TIMEOUT);
        }
    }

    /// Takes CUPTI back after torch.profiler.
    pub fn resume(&self) -> Result<(), String> {
        self.control.take_cupti(true)
    }

    /// `None` if CUPTI was found by its name alone.
    pub fn library_path(&self) -> Option<PathBuf> {
        let path = &self.control.libraries.cupti.path;
        path.is_absolute().then(|| path.clone())
    }

    /// The monitor's thread makes the calls that a hung GPU can block.
    fn ask_monitor(&self, request: fn(Sender<()>) -> Request) {
        let (done, answer) = bounded(0);
        let is_sent = self.monitor.send(request(done)).is_ok();
        if is_sent && answer.recv_timeout(FLUSH_TIMEOUT) == Err(RecvTimeoutError::Timeout) {
            self.control.session.warn("CUPTI does not answer, so the last GPU work is missing; the GPU may be hung");
        }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if self.pid == std::process::id() {
            self.release();
        } else {
            // In a forked child, a lock inside a channel may be held for good.
            std::mem::forget((self.monitor.clone(), self.writer.clone()));
        }
    }
}
