//! A device, and the time that work and transfers take on it.

use marey_graph::index_types;
use typed_index_collections::TiVec;

use crate::base::{Bytes, Time, TimePerByte};

/// A node on a device that cannot run it counts as this much memory, so that such a placement never fits.
pub(crate) const BARRED: Bytes = Bytes(1e15);
/// The limit on all nodes together, so that their memory is never mistaken for [`BARRED`].
pub(crate) const MOST_BYTES: Bytes = Bytes(BARRED.0 / 10.0);

index_types! {
    pub(crate) struct DeviceId;
}

pub(crate) type Devices = TiVec<DeviceId, Device>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Device {
    pub is_cpu: bool,
    /// Relative to the device of its kind on which the nodes were timed.
    pub speed: f64,
    pub memory: Bytes,
    /// The costs of the device's link to the others.
    pub per_byte: TimePerByte,
    pub hop: Time,
}

impl Device {
    /// The memory, made finite so that a node which the device cannot run never fits.
    pub(crate) fn room(&self) -> Bytes {
        self.memory.min(BARRED / 2.0)
    }

    pub(crate) fn run_time(&self, times: RunTimes) -> Time {
        let at_speed_one = if self.is_cpu { times.on_cpu } else { times.on_gpu };
        at_speed_one / self.speed
    }

    /// A transfer goes at the pace of its slower end.
    pub(crate) fn transfer_time(&self, other: &Self, size: Bytes) -> Time {
        self.hop.max(other.hop) + size * self.per_byte.max(other.per_byte)
    }
}

/// How long some work takes on each kind of device, at a speed of 1.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RunTimes {
    pub on_gpu: Time,
    pub on_cpu: Time,
}

impl RunTimes {
    pub(crate) fn on_either(time: Time) -> Self {
        Self { on_gpu: time, on_cpu: time }
    }

    pub(crate) fn add_multiple(&mut self, other: Self, factor: f64) {
        self.on_gpu += other.on_gpu * factor;
        self.on_cpu += other.on_cpu * factor;
    }
}

/// Such as `gpu0`, `gpu1` and `cpu0`.
pub(crate) fn device_names(devices: &Devices) -> TiVec<DeviceId, String> {
    let mut names = TiVec::new();
    for (id, device) in devices.iter_enumerated() {
        let kind = if device.is_cpu { "cpu" } else { "gpu" };
        let number = devices[..id].iter().filter(|earlier| earlier.is_cpu == device.is_cpu).count();
        names.push(format!("{kind}{number}"));
    }
    names
}
