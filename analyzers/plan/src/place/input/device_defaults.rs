//! The devices that a user describes, with what is left unsaid filled in.

use marey_gpus::{Gpu, check_gpus, find_gpu};

use crate::base::{Bytes, Error, Notes, Rate, Time, refuse};
use crate::model::USABLE_SHARE;
use crate::place::problem::{Device, Devices, device_names};
use crate::place::request::DeviceSpec;

pub(super) const MOST_DEVICES: usize = 64;

/// What a graph's source says of the devices that nobody describes.
pub(super) struct DeviceDefaults<'a> {
    pub gpu: Device,
    pub cpu: Device,
    pub timed_on: TimedOn,
    /// How fast a GPU of the table would be, if that can be told.
    pub speed_of: &'a dyn Fn(&Gpu) -> Option<f64>,
}

/// The kinds of device for which a graph has times.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum TimedOn {
    Gpu,
    Cpu,
    Both,
}

/// What a device's name stands for.
struct Kind {
    is_cpu: bool,
    /// Set if the name is that of a GPU in the table.
    rated: Option<Gpu>,
}

impl DeviceDefaults<'_> {
    /// `table` has the user's own GPUs.
    pub(super) fn complete(&self, specs: &[DeviceSpec], table: &[Gpu], notes: &mut Notes) -> Result<Devices, Error> {
        if !(1..=MOST_DEVICES).contains(&specs.len()) {
            refuse!(
                "there are {} devices; give from 1 to {MOST_DEVICES}, as in --devices 4 or --devices 2xH100,A100",
                specs.len()
            );
        }
        check_gpus(table)?;
        let mut devices = Devices::new();
        for spec in specs {
            let device = self.device(spec, table, notes).map_err(|error| match &spec.origin {
                Some(origin) => error.with_context(origin),
                None => error,
            })?;
            devices.push(device);
        }
        check_gpu_numbers(specs, &devices)?;
        Ok(devices)
    }

    fn device(&self, spec: &DeviceSpec, table: &[Gpu], notes: &mut Notes) -> Result<Device, Error> {
        let kind = self.kind_named(spec.device.as_deref(), table)?;
        let speed = self.speed(spec, &kind)?;
        let usual = if kind.is_cpu { &self.cpu } else { &self.gpu };
        let mut memory = usual.memory;
        if let Some(gpu) = &kind.rated {
            memory = Bytes(gpu.memory_bytes()) * USABLE_SHARE;
            if let Some(name) = &spec.device
                && *name != gpu.name
            {
                notes.assume(format!("{name} is the table's {}", gpu.name));
            }
            if spec.memory_bytes.is_none() {
                notes.assume(format!("tensors may fill {:.0}% of a GPU", USABLE_SHARE * 100.0));
            }
        }
        Ok(Device {
            is_cpu: kind.is_cpu,
            speed,
            memory: spec.memory_bytes.unwrap_or(memory),
            per_byte: spec.bandwidth_bytes_per_second.map_or(usual.per_byte, Rate::time_per_byte),
            hop: spec.latency_ns.map_or(usual.hop, Time::from),
        })
    }

    fn kind_named(&self, name: Option<&str>, table: &[Gpu]) -> Result<Kind, Error> {
        let Some(name) = name else { return Ok(Kind { is_cpu: self.timed_on == TimedOn::Cpu, rated: None }) };
        Ok(match name.to_lowercase().trim_end_matches(|c: char| c.is_ascii_digit() || c == ':') {
            "cpu" => Kind { is_cpu: true, rated: None },
            "gpu" | "cuda" => Kind { is_cpu: false, rated: None },
            _ => Kind { is_cpu: false, rated: Some(find_gpu(name, None, table)?) },
        })
    }

    fn speed(&self, spec: &DeviceSpec, kind: &Kind) -> Result<f64, Error> {
        let was_timed = match self.timed_on {
            TimedOn::Gpu => !kind.is_cpu,
            TimedOn::Cpu => kind.is_cpu,
            TimedOn::Both => true,
        };
        let speed = match (spec.speed, &kind.rated) {
            (Some(speed), _) => Some(speed),
            (None, Some(gpu)) => (self.speed_of)(gpu),
            (None, None) => was_timed.then_some(1.0),
        };
        let Some(speed) = speed else {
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
        Ok(speed)
    }
}

/// Refuses a name such as `cuda:3` for a GPU that the placement would call by another number.
fn check_gpu_numbers(specs: &[DeviceSpec], devices: &Devices) -> Result<(), Error> {
    for (spec, name) in specs.iter().zip(device_names(devices)) {
        let Some(given) = &spec.device else { continue };
        let plain = given.to_lowercase().replace("cuda", "gpu").replace(':', "");
        if plain.starts_with("gpu") && plain != "gpu" && plain != name {
            refuse!(
                "{given} would be {name}, since GPUs count from 0 in the order given; choose them with CUDA_VISIBLE_DEVICES"
            );
        }
    }
    Ok(())
}

/// Names the devices that could be expected to have a memory limit, and have none.
pub(super) fn note_unlimited(devices: &Devices, expects_limit: fn(&Device) -> bool, notes: &mut Notes) {
    let mut unlimited = Vec::new();
    for (device, name) in devices.iter().zip(device_names(devices)) {
        if expects_limit(device) && device.memory == Bytes::UNLIMITED {
            unlimited.push(name);
        }
    }
    if unlimited.len() == devices.len() {
        notes.assume("memory is no limit, which --memory changes");
    } else if !unlimited.is_empty() {
        notes.assume(format!("memory is no limit on {}, which --memory changes", unlimited.join(", ")));
    }
}
