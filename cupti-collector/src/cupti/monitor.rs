//! The thread that makes the calls into CUPTI and NVML that may block, so that a hung GPU stops nothing else.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, unbounded};
use marey_format::internal::DeviceSample;
use marey_format::stored::CUPTI_TAKEN_OVER;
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
    let (mut progress, mut custody) = (Progress::new(shared, link), Custody::new(shared));
    loop {
        match inbox.recv_timeout(FLUSH_INTERVAL) {
            Ok(Request::Flush(_done)) if shared.is_held() => {
                flush(shared, false);
                custody.check(shared, hang);
            }
            Ok(Request::Release(_done)) if shared.is_held() => release(shared, &mut custody),
            Err(RecvTimeoutError::Timeout) if shared.is_held() => {
                flush(shared, progress.has_just_hung(shared, link, hang));
                custody.check(shared, hang);
            }
            Err(RecvTimeoutError::Disconnected) => return,
            Ok(_) | Err(RecvTimeoutError::Timeout) => {
                (progress, custody) = (Progress::new(shared, link), Custody::new(shared));
            }
        }
    }
}

fn flush(shared: &Shared, forced: bool) {
    let cupti = &shared.libraries.cupti;
    drop(cupti.flush(forced));
    shared.session.count_loss("gpu_records_dropped_by_cupti", cupti.dropped_records() as u64);
}

/// Waits for queued work by watching buffers come back. Synchronising the device could hang, or break a capture.
fn release(shared: &Shared, custody: &mut Custody) {
    let began = Instant::now();
    flush(shared, false);
    while POOL.lent.load(Relaxed) > 0 && began.elapsed() < DRAIN_PATIENCE {
        std::thread::sleep(Duration::from_millis(2));
        flush(shared, false);
    }
    custody.check(shared, Duration::ZERO);
    if shared.is_held() {
        shared.stop_recording();
        flush(shared, true);
        shared.let_go();
    }
}

/// Notices when neither steps nor records come any more. Buffers are no sign of life: each flush makes CUPTI report
/// that flush.
struct Progress {
    fences: u64,
    records: u64,
    since: Instant,
    was_forced: bool,
}

impl Progress {
    fn new(shared: &Shared, link: &Link) -> Self {
        let (fences, records) = (shared.fences.load(Relaxed), link.records.load(Relaxed));
        Self { fences, records, since: Instant::now(), was_forced: false }
    }

    fn has_just_hung(&mut self, shared: &Shared, link: &Link, hang: Duration) -> bool {
        let now = Self::new(shared, link);
        if (now.fences, now.records) != (self.fences, self.records) {
            *self = now;
        }
        self.since.elapsed() > hang && !std::mem::replace(&mut self.was_forced, true)
    }
}

/// Notices when another client has registered buffer callbacks over ours, of which CUPTI says nothing. Each fence
/// leaves a record, so after a fence a forced flush brings a buffer back unless they all go elsewhere.
struct Custody {
    returned: u64,
    /// When a buffer was last seen to have come back, and the fences made until then.
    since: Instant,
    fences: u64,
}

impl Custody {
    fn new(shared: &Shared) -> Self {
        Self { returned: POOL.returned.load(Relaxed), since: Instant::now(), fences: shared.fences.load(Relaxed) }
    }

    fn check(&mut self, shared: &Shared, patience: Duration) {
        // A fence is counted after its call, so the record of one may have come back already.
        let is_owed = shared.fences.load(Relaxed) - self.fences > 1 && self.since.elapsed() >= patience;
        let has_returned = || POOL.returned.load(Relaxed) != self.returned;
        if is_owed && !has_returned() {
            flush(shared, true);
        }
        if has_returned() {
            *self = Self::new(shared);
        } else if is_owed {
            shared.session.warn(CUPTI_TAKEN_OVER);
            shared.stand_aside();
            // They have gone to the other client, and no later recording should wait for them.
            POOL.lent.store(0, Relaxed);
        }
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
