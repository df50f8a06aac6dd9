//! The split of a global batch over unequal devices that ends soonest.
//!
//! A rank's time, with waiting removed, is a cost for each step, each pass and each sample. On a GPU it is the longer
//! of its kernels' time and its host's. For each number of devices, a bisection finds the earliest time at which the
//! best of them finish the batch.

use marey_format::internal::Nanos;
use marey_graph::index_types;
use typed_index_collections::{TiVec, ti_vec};

use crate::base::Time;

/// What a cost of zero is taken as where a time is divided by it.
const ALMOST_FREE: Time = Time(1e-9);

/// A rank with waiting left out. Its time is the longer of its own work and of its host's feeding.
#[derive(Clone, Copy, Debug)]
pub(super) struct Device {
    pub work: LinearCost,
    pub host: LinearCost,
    /// The most samples in a pass, which is at least one.
    pub pass_limit: i64,
}

/// No term is negative.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct LinearCost {
    pub per_step: Time,
    pub per_pass: Time,
    pub per_sample: Time,
}

index_types! {
    pub(super) struct DeviceId;
}

pub(super) type Devices = TiVec<DeviceId, Device>;

/// The samples for each device, zero for those that are better left out. `communication` is by the count in use.
pub(super) fn split(devices: &Devices, batch: i64, communication: impl Fn(usize) -> Nanos) -> TiVec<DeviceId, i64> {
    let longest = devices.iter().map(|device| device.time(batch)).max().unwrap_or_default();
    let chosen = choose_devices(devices, batch, longest, communication);
    share_out(devices, &chosen, batch, longest)
}

/// Tries each count of devices, with the fastest so many. The result is in order.
fn choose_devices(
    devices: &Devices,
    batch: i64,
    longest: Nanos,
    communication: impl Fn(usize) -> Nanos,
) -> Vec<DeviceId> {
    let mut ranking = Ranking { devices, batch, capacities: Vec::with_capacity(devices.len()) };
    let mut chosen = Vec::new();
    let mut best_step = None;
    for count in (1..=devices.len().min(batch as usize)).rev() {
        // One look settles most counts: those that cannot beat the best so far.
        let allowed = best_step.map_or(longest, |step| step - communication(count) - Nanos(1));
        if ranking.fastest(count, allowed).is_none() {
            continue;
        }
        let time = earliest(allowed, |time| ranking.fastest(count, time).is_some());
        if let Some(fastest) = ranking.fastest(count, time) {
            chosen = fastest.iter().map(|capacity| capacity.device).collect();
            best_step = Some(time + communication(count));
        }
    }
    chosen.sort_unstable();
    chosen
}

/// Each chosen device gets what it can do until just before the earliest end, and the few samples left go where they
/// fit.
fn share_out(devices: &Devices, chosen: &[DeviceId], batch: i64, longest: Nanos) -> TiVec<DeviceId, i64> {
    let share_within = |device: DeviceId, time: Nanos| devices[device].capacity(time, batch).max(1);
    let end = earliest(longest, |time| chosen.iter().map(|&device| share_within(device, time)).sum::<i64>() >= batch);
    let mut shares = ti_vec![0; devices.len()];
    for &device in chosen {
        shares[device] = share_within(device, end - Nanos(1));
    }
    let rooms: Vec<i64> = chosen.iter().map(|&device| share_within(device, end) - shares[device]).collect();
    let mut later_room: i64 = rooms.iter().sum();
    let mut left = batch - shares.iter().sum::<i64>();
    for (done, (&device, room)) in chosen.iter().zip(rooms).enumerate() {
        later_room -= room;
        // Where samples cost nothing, many fit in the last nanosecond, and are spread evenly.
        let even = left / (chosen.len() - done) as i64;
        let added = even.max(left - later_room).min(room);
        shares[device] += added;
        left -= added;
    }
    shares
}

/// Ranks the devices by the samples that they finish in some time.
struct Ranking<'a> {
    devices: &'a Devices,
    batch: i64,
    /// Kept between calls, to spare an allocation in each.
    capacities: Vec<Capacity>,
}

struct Capacity {
    device: DeviceId,
    samples: i64,
}

impl Ranking<'_> {
    /// The `count` devices that do most in this time, if each does something and together they do the whole batch.
    fn fastest(&mut self, count: usize, time: Nanos) -> Option<&[Capacity]> {
        self.capacities.clear();
        for (id, device) in self.devices.iter_enumerated() {
            self.capacities.push(Capacity { device: id, samples: device.capacity(time, self.batch) });
        }
        self.capacities.select_nth_unstable_by_key(count - 1, |capacity| (-capacity.samples, capacity.device));
        let fastest = &self.capacities[..count];
        let total: i64 = fastest.iter().map(|capacity| capacity.samples).sum();
        (fastest[count - 1].samples > 0 && total >= self.batch).then_some(fastest)
    }
}

/// By bisection, the earliest time at which something holds that holds at `latest`.
fn earliest(latest: Nanos, mut holds: impl FnMut(Nanos) -> bool) -> Nanos {
    let mut too_early = -1;
    let mut late_enough = latest.0.min(i64::MAX - 2);
    while late_enough - too_early > 1 {
        let middle = too_early + (late_enough - too_early) / 2;
        if holds(Nanos(middle)) {
            late_enough = middle;
        } else {
            too_early = middle;
        }
    }
    Nanos(late_enough)
}

impl Device {
    pub(super) fn passes(&self, samples: i64) -> i64 {
        if samples == 0 { 0 } else { (samples - 1) / self.pass_limit + 1 }
    }

    /// Rounded down.
    pub(super) fn time(&self, samples: i64) -> Nanos {
        let passes = self.passes(samples);
        let time = self.work.time(passes, samples).max(self.host.time(passes, samples));
        Nanos(time.0 as i64)
    }

    /// The most samples, up to `most`, that the device finishes in this time.
    fn capacity(&self, time: Nanos, most: i64) -> i64 {
        let pass_limit = self.pass_limit.min(most) as f64;
        // Anything short of the next nanosecond is rounded down to this one.
        let allowed = Time::from(time) + Time::NANOSECOND;
        let closed_form = self.work.samples_in(allowed, pass_limit).min(self.host.samples_in(allowed, pass_limit));
        // Rounding may leave the closed form one off.
        let guess = (closed_form as i64).clamp(0, most);
        let fits = |&samples: &i64| samples == 0 || ((1..=most).contains(&samples) && self.time(samples) <= time);
        [guess + 1, guess, guess - 1].into_iter().find(fits).unwrap_or(0)
    }
}

impl LinearCost {
    fn time(&self, passes: i64, samples: i64) -> Time {
        self.per_step + self.per_pass * passes as f64 + self.per_sample * samples as f64
    }

    /// The inverse of [`Self::time`]: some full passes, and a last one that is not.
    fn samples_in(&self, time: Time, pass_limit: f64) -> f64 {
        let for_passes = time - self.per_step;
        let full_pass = (self.per_pass + self.per_sample * pass_limit).max(ALMOST_FREE);
        let full_passes = (for_passes / full_pass).floor();
        let for_last_samples = for_passes - full_pass * full_passes - self.per_pass;
        full_passes * pass_limit + (for_last_samples / self.per_sample.max(ALMOST_FREE)).clamp(0.0, pass_limit)
    }
}

#[cfg(test)]
mod tests {
    use marey_sketch::Random;

    use super::*;

    fn random_cost(random: &mut Random) -> LinearCost {
        let mut below = |limit: usize| Time(random.below(limit) as f64 * 1.37);
        LinearCost { per_step: below(40), per_pass: below(20), per_sample: below(25) }
    }

    fn random_device(random: &mut Random) -> Device {
        Device {
            work: random_cost(random),
            host: random_cost(random),
            pass_limit: [1, 2, 3, 5, i64::MAX][random.below(5)],
        }
    }

    fn every_split(devices: usize, batch: i64) -> Vec<Vec<i64>> {
        if devices == 1 {
            return vec![vec![batch]];
        }
        let mut splits = Vec::new();
        for first in 0..=batch {
            for rest in every_split(devices - 1, batch - first) {
                splits.push([vec![first], rest].concat());
            }
        }
        splits
    }

    #[test]
    fn the_plan_equals_brute_force() {
        let mut with_some_left_out = 0;
        for seed in 0..2000 {
            let mut random = Random(seed);
            let count = 1 + random.below(4);
            let batch = 1 + random.below(12) as i64;
            let toll = random.below(30) as i64;
            let devices: Devices = (0..count).map(|_| random_device(&mut random)).collect();
            let communication = |count: usize| Nanos(toll * (count as i64 - 1));
            let step = |shares: &[i64]| {
                let working = devices.iter().zip(shares).filter(|&(_, &share)| share > 0);
                let times: Vec<_> = working.map(|(device, &share)| device.time(share)).collect();
                *times.iter().max().unwrap() + communication(times.len())
            };
            let shares = split(&devices, batch, communication).raw;
            let shortest = every_split(count, batch).iter().map(|shares| step(shares)).min();
            assert_eq!(shares.iter().sum::<i64>(), batch, "seed {seed}");
            assert_eq!(Some(step(&shares)), shortest, "seed {seed}");
            with_some_left_out += usize::from(shares.contains(&0) && batch >= count as i64);
        }
        assert!((100..1900).contains(&with_some_left_out));
    }
}
