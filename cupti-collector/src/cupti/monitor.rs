//! The thread that makes the calls into CUPTI and NVML that may block, so that a hung GPU stops nothing else.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, unbounded};
use marey_format::internal::DeviceSample;
use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};

use super::buffers::POOL;
use super::control::Shared;
use super::feed::Link;
use crate::{Error, spawn};

const FLUSH_INTERVAL: Duration = Duration::from_millis(250);
const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// How long work that is still queued on the GPU is given to finish at the end.
const DRAIN_PATIENCE: Duration = Duration::from_secs(5);

/// Each is answered by dropping its sender.
pub(super) enum Request {
    Flush(Sender<()>),
    Release(Sender<()>),
}

pub(super) fn start(shared: Arc<Shared>, link: Arc<Link>, hang: Duration) -> Result<Sender<Request>, Error> {
    let (requests, inbox) = unbounded();
    let (for_sampler, sampled) = (shared.clone(), link.clone());
    spawn("marey-cupti", move || flush_regularly(&shared, &link, &inbox, hang))?;
    spawn("marey-nvml", move || sample_regularly(&for_sampler, &sampled))?;
    Ok(requests)
}

fn flush_regularly(shared: &Shared, link: &Link, inbox: &Receiver<Request>, hang: Duration) {
    let mut watch = Watch::new(shared, link);
    loop {
        match inbox.recv_timeout(FLUSH_INTERVAL) {
            Ok(Request::Flush(_done)) if shared.is_held() => flush(shared, false),
            Ok(Request::Release(_done)) => release(shared),
            Err(RecvTimeoutError::Timeout) if shared.is_held() => {
                flush(shared, watch.has_just_hung(shared, link, hang))
            }
            Err(RecvTimeoutError::Disconnected) => return,
            Ok(Request::Flush(_)) | Err(RecvTimeoutError::Timeout) => watch = Watch::new(shared, link),
        }
    }
}

fn flush(shared: &Shared, forced: bool) {
    let cupti = &shared.libraries.cupti;
    drop(cupti.flush(forced));
    shared.session.count_loss("gpu_records_dropped_by_cupti", cupti.dropped_records() as u64);
}

/// Waits for queued work by watching buffers come back. Synchronising the device could hang, or break a capture.
fn release(shared: &Shared) {
    let began = Instant::now();
    flush(shared, false);
    while POOL.lent.load(Relaxed) > 0 && began.elapsed() < DRAIN_PATIENCE {
        std::thread::sleep(Duration::from_millis(2));
        flush(shared, false);
    }
    shared.stop_recording();
    flush(shared, true);
    shared.let_go();
}

/// Notices when neither steps nor records come any more. Buffers are no sign of life: each flush makes CUPTI report
/// that flush.
struct Watch {
    fences: u64,
    records: u64,
    progressed: Instant,
    was_forced: bool,
    /// When records last came, and the fences made until then.
    last_records: (Instant, u64),
}

impl Watch {
    fn new(shared: &Shared, link: &Link) -> Self {
        let (fences, records, now) = (shared.fences.load(Relaxed), link.records.load(Relaxed), Instant::now());
        Self { fences, records, progressed: now, was_forced: false, last_records: (now, fences) }
    }

    fn has_just_hung(&mut self, shared: &Shared, link: &Link, hang: Duration) -> bool {
        let now = Self::new(shared, link);
        if now.records != self.records {
            *self = now;
        } else if now.fences != self.fences {
            *self = Self { last_records: self.last_records, ..now };
            // Each fence leaves a record, in a buffer that is either with CUPTI still or has come back.
            let (then, fences_then) = self.last_records;
            if self.fences - fences_then > 2 && then.elapsed() > hang && POOL.lent.load(Relaxed) == 0 {
                shared
                    .session
                    .warn("another tool has taken over CUPTI, so GPU work is missing; host recording goes on");
            }
        }
        self.progressed.elapsed() > hang && !std::mem::replace(&mut self.was_forced, true)
    }
}

fn sample_regularly(shared: &Shared, link: &Link) {
    let mut nvml = None;
    loop {
        std::thread::sleep(SAMPLE_INTERVAL);
        if !shared.session.is_recording() {
            return;
        }
        let Ok(nvml) = nvml.get_or_insert_with(Nvml::init) else { return };
        let used = link.used_devices.load(Relaxed);
        for device in shared.session.process().devices.iter().filter(|device| used >> (device.index % 64) & 1 == 1) {
            // NVML numbers devices without regard to CUDA_VISIBLE_DEVICES.
            let Some(Ok(gpu)) = device.pci_address.as_deref().map(|address| nvml.device_by_pci_bus_id(address)) else {
                continue;
            };
            let number = |value: Result<u32, _>| value.ok().map(|value| value as i32);
            _ = link.samples.push(DeviceSample {
                start_ns: shared.session.clock.now(),
                device: device.index,
                sm_clock_mhz: number(gpu.clock_info(Clock::SM)),
                memory_clock_mhz: number(gpu.clock_info(Clock::Memory)),
                throttle_reasons: gpu.current_throttle_reasons().ok().map(|reasons| reasons.bits() as i64),
                temperature_celsius: number(gpu.temperature(TemperatureSensor::Gpu)),
                power_milliwatts: number(gpu.power_usage()),
                ..DeviceSample::default()
            });
        }
    }
}
