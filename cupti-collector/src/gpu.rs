//! Which source sees each step's work on the GPU: CUPTI in the steps that want kernels, and events in the others.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use cupti_sys::Driver;
use marey_format::internal::Device;

use crate::events::host::{Detail, DeviceDetail, Event, PointId};
use crate::session::ring::with_ring;
use crate::session::{Choice, Session};
use crate::sources::cuda_events::Timer;
use crate::sources::cupti::{self, Tracer, TracerOptions};
use crate::sources::nccl;
use crate::sources::nvml::Sensors;
use crate::writer::WriterHandle;

/// How long CUPTI stays on after its last step, if no event shows sooner that the device has finished that step. A
/// graph that is replayed with CUPTI off overwrites the times of the replay before it.
const LONGEST_LINGER: Duration = Duration::from_secs(30);

pub struct GpuOptions {
    /// The files of PyTorch's libraries that call CUDA. The first also calls NCCL. A program without PyTorch has none,
    /// and its light steps have no times from the device.
    pub callers: Vec<String>,
    /// After this long without progress, CUPTI is made to hand over what it has of unfinished work.
    pub hang_timeout: Duration,
    /// Whether CUPTI is detached after its steps, also in a release in which that has not been shown to be safe.
    pub always_detaches: bool,
}

/// Whether the other tools in the process leave CUPTI to marey.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CuptiAccess {
    Free,
    /// torch.profiler has run, and so keeps the subscription and its own clock.
    AfterKineto,
    Taken,
}

pub(crate) struct Gpu {
    session: Arc<Session>,
    writer: WriterHandle,
    driver: &'static Driver,
    options: TracerOptions,
    access: CuptiAccess,
    /// `None` if events cannot be used.
    timer: Option<Timer>,
    /// `None` until a step wants kernels, so that a light recording never loads CUPTI.
    tracer: Option<Tracer>,
    /// Attaching has failed, and is not tried again.
    is_refused: bool,
    lingering: Option<Lingering>,
    /// Whether the captures of graphs are traced, so that later steps can name their kernels.
    traces_captures: bool,
    is_capturing: bool,
    choice: Choice,
    /// What the assembler was last told.
    detail: DeviceDetail,
}

struct Lingering {
    since: Instant,
    /// It follows the last traced work.
    point: Option<PointId>,
}

/// CUPTI's version and whether it is detached after its steps, or why it cannot be used. This initialises CUDA.
pub fn probe_cupti() -> Result<(String, bool), String> {
    cupti::probe(driver()?)
}

/// Whether the driver has the events that light steps are timed by. This initialises CUDA.
pub fn probe_events() -> Result<(), String> {
    cupti_sys::Events::load(driver()?).map(drop)
}

static DRIVER: OnceLock<Result<Driver, String>> = OnceLock::new();

/// To be called from inside `cuInit`. It keeps the recorder from calling the driver until [`wait_for_driver`] returns.
pub fn note_driver_starting() -> Result<(), String> {
    DRIVER.get_or_init(Driver::starting).as_ref().map(drop).map_err(Clone::clone)
}

pub fn wait_for_driver() -> Result<(), String> {
    driver()?.wait_for_start()
}

/// The first call initialises CUDA.
fn driver() -> Result<&'static Driver, String> {
    DRIVER.get_or_init(Driver::start).as_ref().map_err(Clone::clone)
}

impl Gpu {
    pub(crate) fn attach(
        session: Arc<Session>,
        writer: WriterHandle,
        options: GpuOptions,
        access: CuptiAccess,
        traces_captures: bool,
    ) -> Result<Self, String> {
        let driver = driver()?;
        let has_callers = !options.callers.is_empty();
        let gpu = Self {
            timer: has_callers.then(|| Timer::new(&session, &writer, driver, options.callers)).flatten(),
            session,
            writer,
            driver,
            options: TracerOptions { hang_timeout: options.hang_timeout, always_detaches: options.always_detaches },
            access,
            tracer: None,
            is_refused: false,
            lingering: None,
            traces_captures,
            is_capturing: false,
            choice: Choice::OFF,
            detail: DeviceDetail::NoDevice,
        };
        if driver.has_started() {
            gpu.meet_driver();
        }
        Ok(gpu)
    }

    /// Does the part of attaching that calls the driver.
    pub(crate) fn meet_driver(&self) {
        let devices = describe_devices(self.driver);
        self.session.describe(|process| {
            process.devices = devices;
            process.versions.extend(self.driver.version().map(|version| ("cuda_driver".to_owned(), version)));
        });
        self.writer.add_source(Sensors::default());
    }

    /// To be called just before a mark.
    pub(crate) fn end_step(&mut self) {
        if self.timer.as_mut().is_some_and(|timer| !timer.end_step()) {
            note_gap();
        }
    }

    /// To be called just after a mark.
    pub(crate) fn begin_step(&mut self, step: i64, choice: Choice) {
        self.choice = choice;
        nccl::report_events(choice.wants_kernels);
        if choice.wants_kernels && self.trace() {
            self.timer.iter_mut().for_each(Timer::rest);
            return self.announce(DeviceDetail::Kernels);
        }
        self.wind_down_tracing();
        let detail = match &mut self.timer {
            Some(timer) if choice.detail == Detail::Off => {
                timer.withdraw();
                DeviceDetail::Unseen
            }
            Some(timer) => match timer.time_step(step) {
                true => DeviceDetail::Events,
                false if timer.has_context() => DeviceDetail::Unseen,
                false => DeviceDetail::NoDevice,
            },
            None => DeviceDetail::Unseen,
        };
        self.announce(detail);
    }

    /// Returns whether CUPTI traces the capture. A replay fires no operator, so this is the only chance to learn their
    /// names.
    pub(crate) fn begin_capture(&mut self) -> bool {
        self.set_capturing(true);
        let is_traced = (self.traces_captures || self.choice.wants_kernels) && self.trace();
        nccl::report_events(is_traced || self.choice.wants_kernels);
        is_traced
    }

    pub(crate) fn end_capture(&mut self) {
        self.set_capturing(false);
        nccl::report_events(self.choice.wants_kernels);
    }

    pub(crate) fn set_access(&mut self, access: CuptiAccess) {
        self.access = access;
        if access != CuptiAccess::Taken {
            if self.choice.wants_kernels && self.detail == DeviceDetail::Unseen && self.trace() {
                note_gap();
                self.announce(DeviceDetail::Kernels);
            }
            return;
        }
        self.lingering = None;
        self.tracer.iter().for_each(Tracer::release);
        if self.detail == DeviceDetail::Kernels {
            note_gap();
            self.announce(DeviceDetail::Unseen);
        }
    }

    /// The CUPTI that NVTX may be told to report to. NVTX cannot follow one that is detached.
    pub(crate) fn library_for_nvtx(&self) -> Option<PathBuf> {
        self.tracer.as_ref().filter(|tracer| !tracer.detaches()).and_then(Tracer::library_path)
    }

    /// Has the sources hand over the work that has finished.
    pub(crate) fn flush(&self) {
        self.timer.iter().for_each(Timer::flush);
        self.tracer.iter().for_each(Tracer::flush);
    }

    /// Waits a few seconds for queued work, and leaves nothing of ours with CUDA, CUPTI or NCCL.
    pub(crate) fn finish(mut self) {
        nccl::report_events(false);
        if let Some(mut timer) = self.timer.take() {
            // What followed the last mark is all there is of a recording with no steps.
            timer.end_step();
            timer.finish();
        }
        if let Some(tracer) = &self.tracer {
            tracer.release();
            if self.may_detach(tracer) {
                tracer.detach();
            }
        }
    }

    /// Has CUPTI record from here on, and divides the work so far from what follows. False if CUPTI cannot be had.
    fn trace(&mut self) -> bool {
        if self.access == CuptiAccess::Taken || self.is_refused {
            return false;
        }
        self.lingering = None;
        let kineto_has_run = self.access == CuptiAccess::AfterKineto;
        let outcome = match &self.tracer {
            Some(tracer) => tracer.trace(kineto_has_run),
            None => Tracer::new(self.session.clone(), self.writer.clone(), self.driver, self.options)
                .and_then(|tracer| self.tracer.insert(tracer).trace(kineto_has_run)),
        };
        outcome.unwrap_or_else(|reason| {
            self.is_refused = true;
            self.session.warn(&format!("kernels are not recorded, so the GPU is timed as in light steps: {reason}"));
            false
        })
    }

    /// Turns CUPTI off once the device has finished the steps that it traced.
    fn wind_down_tracing(&mut self) {
        let Some(tracer) = self.tracer.as_ref().filter(|tracer| tracer.is_tracing() && !self.is_capturing) else {
            return;
        };
        tracer.fence();
        let timer = &mut self.timer;
        let lingering = self.lingering.get_or_insert_with(|| Lingering {
            since: Instant::now(),
            point: timer.as_mut().and_then(Timer::mark_queue),
        });
        let is_finished = lingering.point.zip(timer.as_ref()).is_some_and(|(point, timer)| timer.has_reached(point));
        if is_finished && self.may_detach(tracer) {
            tracer.release();
            tracer.detach();
        } else if is_finished || self.lingering.as_ref().is_some_and(|it| it.since.elapsed() > LONGEST_LINGER) {
            tracer.pause();
        }
    }

    fn set_capturing(&mut self, is_capturing: bool) {
        self.is_capturing = is_capturing;
        self.timer.iter().for_each(|timer| timer.set_capturing(is_capturing));
    }

    fn may_detach(&self, tracer: &Tracer) -> bool {
        tracer.detaches() && self.access == CuptiAccess::Free && !self.is_capturing
    }

    fn announce(&mut self, detail: DeviceDetail) {
        if std::mem::replace(&mut self.detail, detail) != detail {
            with_ring(|ring| ring.push(Event::Device(detail)));
        }
    }
}

fn note_gap() {
    with_ring(|ring| ring.push(Event::DeviceGap));
}

fn describe_devices(driver: &Driver) -> Vec<Device> {
    let mut devices = Vec::new();
    for index in 0..driver.device_count() {
        let Some(properties) = driver.properties(index) else { continue };
        devices.push(Device {
            index,
            name: properties.name,
            uuid: properties.uuid.map(spell_uuid),
            pci_address: properties.pci_address,
            memory_bytes: properties.memory_bytes.map(|bytes| bytes as i64),
            multiprocessors: properties.multiprocessors,
            compute_capability: properties.compute_capability.map(|(major, minor)| format!("{major}.{minor}")),
        });
    }
    devices
}

/// As nvidia-smi spells it.
fn spell_uuid(bytes: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}
