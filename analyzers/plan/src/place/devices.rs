//! The devices that a user describes.

use marey_format::internal::Nanos;
use serde::Deserialize;

use super::problem::Device;
use crate::model::gpus::{Gpu, check_gpus, find_gpu};
use crate::model::memory::USABLE_SHARE;
use crate::{Error, Notes, refuse};

pub(super) const MOST_DEVICES: usize = 64;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct DeviceSpec {
    /// `cpu`, `gpu`, a GPU's name, or none for one like the recorded one.
    pub device: Option<String>,
    pub speed: Option<f64>,
    pub memory_bytes: Option<f64>,
    pub bandwidth_bytes_per_second: Option<f64>,
    pub latency_ns: Option<Nanos>,
    pub origin: Option<String>,
}

/// What a graph's source says of the devices that nobody describes.
pub(super) struct Defaults<'a> {
    pub gpu: Device,
    pub cpu: Device,
    /// Whether the times are those of a CPU. `None` if there are times for both kinds.
    pub was_on_cpu: Option<bool>,
    /// How fast a GPU of the table would be.
    pub speed_of: &'a dyn Fn(&Gpu) -> Option<f64>,
}

impl Defaults<'_> {
    pub(super) fn devices(&self, specs: &[DeviceSpec], table: &[Gpu], notes: &mut Notes) -> Result<Vec<Device>, Error> {
        if !(1..=MOST_DEVICES).contains(&specs.len()) {
            refuse!(
                "there are {} devices; give from 1 to {MOST_DEVICES}, as in --devices 4 or --devices 2xH100,A100",
                specs.len()
            );
        }
        check_gpus(table)?;
        let device = |spec: &DeviceSpec| match (self.device(spec, table, notes), &spec.origin) {
            (Err(error), Some(origin)) => refuse!("{origin}: {error}"),
            (device, _) => device,
        };
        let devices = specs.iter().map(device).collect::<Result<Vec<_>, _>>()?;
        for (given, own) in
            specs.iter().zip(names(&devices)).filter_map(|(spec, own)| Some((spec.device.as_ref()?, own)))
        {
            let plain = given.to_lowercase().replace("cuda", "gpu").replace(':', "");
            if plain.starts_with("gpu") && plain != "gpu" && plain != own {
                refuse!(
                    "{given} would be {own}, since GPUs count from 0 in the order given; choose them with CUDA_VISIBLE_DEVICES"
                );
            }
        }
        Ok(devices)
    }

    fn device(&self, spec: &DeviceSpec, table: &[Gpu], notes: &mut Notes) -> Result<Device, Error> {
        let lower = spec.device.as_deref().map(str::to_lowercase);
        let (is_cpu, model) =
            match lower.as_deref().map(|name| name.trim_end_matches(|c: char| c.is_ascii_digit() || c == ':')) {
                None => (self.was_on_cpu == Some(true), None),
                Some("cpu") => (true, None),
                Some("gpu" | "cuda") => (false, None),
                Some(_) => (false, spec.device.as_deref().map(|name| find_gpu(name, None, table)).transpose()?),
            };
        let is_like_recorded = model.is_none() && self.was_on_cpu.is_none_or(|was| was == is_cpu);
        let Some(speed) = spec.speed.or(is_like_recorded.then_some(1.0)).or_else(|| (self.speed_of)(model.as_ref()?))
        else {
            refuse!(
                "nothing says how fast the device {:?} is beside the one that was measured; give its --speed",
                spec.device.as_deref().unwrap_or_default()
            )
        };
        if !(1e-4..=1e4).contains(&speed) {
            refuse!(
                "a device's speed is {speed}; it is relative to the measured one, and must be from 0.0001 to 10,000"
            );
        }
        let usual = if is_cpu { &self.cpu } else { &self.gpu };
        if let Some((gpu, name)) = model.as_ref().zip(spec.device.as_ref()).filter(|(gpu, name)| gpu.name != **name) {
            notes.assume(format!("{name} is the table's {}", gpu.name));
        }
        if model.is_some() && spec.memory_bytes.is_none() {
            notes.assume(format!("tensors may fill {:.0}% of a GPU", USABLE_SHARE * 100.0));
        }
        Ok(Device {
            is_cpu,
            speed,
            memory_bytes: spec
                .memory_bytes
                .or(model.map(|gpu| gpu.memory_bytes() * USABLE_SHARE))
                .unwrap_or(usual.memory_bytes),
            byte_ns: spec.bandwidth_bytes_per_second.map_or(usual.byte_ns, |rate| 1e9 / rate),
            hop_ns: spec.latency_ns.map_or(usual.hop_ns, |latency| latency.0 as f64),
        })
    }
}

/// Names the devices that could be expected to have a memory limit, and have none.
pub(super) fn note_unlimited(devices: &[Device], is_expected: fn(&Device) -> bool, notes: &mut Notes) {
    let mut unlimited = Vec::new();
    for (device, name) in devices.iter().zip(names(devices)) {
        if is_expected(device) && device.memory_bytes.is_infinite() {
            unlimited.push(name);
        }
    }
    if unlimited.len() == devices.len() {
        notes.assume("memory is no limit, which --memory changes");
    } else if !unlimited.is_empty() {
        notes.assume(format!("memory is no limit on {}, which --memory changes", unlimited.join(", ")));
    }
}

/// `gpu0`, `gpu1` and `cpu0`.
pub(super) fn names(devices: &[Device]) -> Vec<String> {
    let name = |(index, device): (usize, &Device)| {
        let number = devices[..index].iter().filter(|other| other.is_cpu == device.is_cpu).count();
        format!("{}{number}", if device.is_cpu { "cpu" } else { "gpu" })
    };
    devices.iter().enumerate().map(name).collect()
}
