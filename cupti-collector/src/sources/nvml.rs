//! The clocks, throttling, temperature and power of the devices in use, read once a second from NVML.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, bounded};
use marey_format::internal::{DeviceSample, RankTime};
use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use nvml_wrapper::{Device, Nvml};

use crate::base::threads::spawn;
use crate::events::device::Activity;
use crate::events::host::Detail;
use crate::session::Session;
use crate::writer::{Sink, Source};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

/// NVML may block on a hung GPU, so it is read on a thread of its own.
#[derive(Default)]
pub(crate) struct Sensors {
    samples: Option<Receiver<DeviceSample>>,
}

impl Source for Sensors {
    fn name(&self) -> &'static str {
        "sensors"
    }

    fn start(&mut self, sink: &mut Sink) {
        let (to_writer, samples) = bounded(1024);
        let session = sink.session.clone();
        if let Err(error) = spawn("marey-nvml", move || sample_regularly(&session, &to_writer)) {
            sink.session.warn(&format!("the GPU's clocks and temperature are not recorded: {error}"));
        }
        self.samples = Some(samples);
    }

    fn deliver(&mut self, sink: &mut Sink) {
        for sample in self.samples.iter().flat_map(Receiver::try_iter) {
            sink.assembler.device(Activity::Sample(sample));
        }
    }
}

fn sample_regularly(session: &Session, to_writer: &Sender<DeviceSample>) {
    let mut nvml = None;
    loop {
        std::thread::sleep(SAMPLE_INTERVAL);
        if !session.is_recording() {
            return;
        }
        if session.detail() == Detail::Off {
            continue;
        }
        let Ok(nvml) = nvml.get_or_insert_with(Nvml::init) else { return };
        let used = session.used_devices.load(Relaxed);
        for device in session.process().devices {
            let is_used = used >> (device.index % 64) & 1 == 1;
            // NVML numbers devices without regard to CUDA_VISIBLE_DEVICES, so they are found by their addresses.
            if is_used
                && let Some(address) = device.pci_address
                && let Ok(gpu) = nvml.device_by_pci_bus_id(address)
            {
                _ = to_writer.try_send(read_sensors(&gpu, device.index, session.clock.now()));
            }
        }
    }
}

fn read_sensors(gpu: &Device, index: i32, now: RankTime) -> DeviceSample {
    let number = |value: Result<u32, _>| value.ok().map(|value| value as i32);
    DeviceSample {
        start_ns: now,
        device: index,
        sm_clock_mhz: number(gpu.clock_info(Clock::SM)),
        memory_clock_mhz: number(gpu.clock_info(Clock::Memory)),
        throttle_reasons: gpu.current_throttle_reasons().ok().map(|reasons| reasons.bits() as i64),
        temperature_celsius: number(gpu.temperature(TemperatureSensor::Gpu)),
        power_milliwatts: number(gpu.power_usage()),
        ..DeviceSample::default()
    }
}
