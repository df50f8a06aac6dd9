//! The split of a global batch over unequal devices that ends soonest.

use marey_format::internal::Nanos;

/// Nanoseconds. None is negative.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tariff {
    pub per_step: f64,
    pub per_pass: f64,
    pub per_sample: f64,
}

/// A rank with waiting left out. Its time is the longer of its work and of its host's feeding.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Device {
    pub tariffs: [Tariff; 2],
    /// The most samples in a pass, which is at least one.
    pub limit: i64,
}

impl Device {
    pub(crate) fn passes(&self, samples: i64) -> i64 {
        if samples == 0 { 0 } else { (samples - 1) / self.limit + 1 }
    }

    pub(crate) fn time(&self, samples: i64) -> Nanos {
        let [a, b] = self
            .tariffs
            .map(|it| it.per_step + it.per_pass * self.passes(samples) as f64 + it.per_sample * samples as f64);
        Nanos(a.max(b) as i64)
    }

    /// The most samples, up to `most`, that it finishes in this time.
    fn capacity(&self, time: Nanos, most: i64) -> i64 {
        let limit = self.limit.min(most) as f64;
        let [a, b] = self.tariffs.map(|Tariff { per_step, per_pass, per_sample }| {
            let (left, full_pass) = (time.0 as f64 + 1.0 - per_step, (per_pass + per_sample * limit).max(1e-9));
            let passes = (left / full_pass).floor();
            passes * limit + ((left - passes * full_pass - per_pass) / per_sample.max(1e-9)).clamp(0.0, limit)
        });
        // Rounding may leave the closed form one off.
        let guess = (a.min(b) as i64).clamp(0, most);
        let fits = |&samples: &i64| samples == 0 || ((1..=most).contains(&samples) && self.time(samples) <= time);
        [guess + 1, guess, guess - 1].into_iter().find(fits).unwrap_or(0)
    }
}

/// A share for each device, zero for those that are better left out. `communication` is by the count in use.
pub(crate) fn split(devices: &[Device], batch: i64, communication: impl Fn(usize) -> Nanos) -> Vec<i64> {
    let mut capacities = Vec::with_capacity(devices.len());
    let mut fastest = |count: usize, time: Nanos| {
        capacities.clear();
        capacities.extend(devices.iter().enumerate().map(|(index, device)| (-device.capacity(time, batch), index)));
        capacities.select_nth_unstable(count - 1);
        let chosen = &capacities[..count];
        let is_enough = chosen[count - 1].0 < 0 && -chosen.iter().map(|it| it.0).sum::<i64>() >= batch;
        is_enough.then(|| chosen.iter().map(|it| it.1).collect::<Vec<_>>())
    };
    let longest = devices.iter().map(|device| device.time(batch)).max().unwrap_or_default();
    let mut best: Option<(Nanos, Vec<usize>)> = None;
    for count in (1..=devices.len().min(batch as usize)).rev() {
        // One look settles most counts: those that cannot beat the best so far.
        let allowed = best.as_ref().map_or(longest, |(step, _)| *step - communication(count) - Nanos(1));
        if fastest(count, allowed).is_some() {
            let time = earliest(allowed, |time| fastest(count, time).is_some());
            best = fastest(count, time).map(|chosen| (time + communication(count), chosen));
        }
    }
    let mut chosen = best.map(|best| best.1).unwrap_or_default();
    chosen.sort_unstable();
    let share_by = |index: usize, time: Nanos| devices[index].capacity(time, batch).max(1);
    let time = earliest(longest, |time| chosen.iter().map(|&index| share_by(index, time)).sum::<i64>() >= batch);
    let mut shares = vec![0; devices.len()];
    chosen.iter().for_each(|&index| shares[index] = share_by(index, time - Nanos(1)));
    let mut left = batch - shares.iter().sum::<i64>();
    for (done, &index) in chosen.iter().enumerate() {
        // Where samples cost nothing, many fit in the last nanosecond, and are spread evenly.
        let others: i64 = chosen[done + 1..].iter().map(|&other| share_by(other, time) - shares[other]).sum();
        let even = (left / (chosen.len() - done) as i64).max(left - others);
        let added = even.min(share_by(index, time) - shares[index]);
        (shares[index], left) = (shares[index] + added, left - added);
    }
    shares
}

/// The earliest time at which something holds that holds at `latest`.
fn earliest(latest: Nanos, mut holds: impl FnMut(Nanos) -> bool) -> Nanos {
    let (mut before, mut at) = (-1, latest.0.min(i64::MAX - 2));
    while at - before > 1 {
        let middle = before + (at - before) / 2;
        *(if holds(Nanos(middle)) { &mut at } else { &mut before }) = middle;
    }
    Nanos(at)
}

#[cfg(test)]
mod tests {
    use marey_graph::sketch::Random;

    use super::*;

    fn every_split(devices: usize, batch: i64) -> Vec<Vec<i64>> {
        if devices == 1 {
            return vec![vec![batch]];
        }
        (0..=batch)
            .flat_map(|own| {
                every_split(devices - 1, batch - own).into_iter().map(move |rest| [vec![own], rest].concat())
            })
            .collect()
    }

    #[test]
    fn the_plan_equals_brute_force() {
        let mut with_some_left_out = 0;
        for seed in 0..2000 {
            let mut random = Random(seed);
            let (count, batch, toll) = (1 + random.below(4), 1 + random.below(12) as i64, random.below(30) as i64);
            let mut device = || {
                let mut cost = |most| random.below(most) as f64 * 1.37;
                let tariffs = [(); 2].map(|()| Tariff { per_step: cost(40), per_pass: cost(20), per_sample: cost(25) });
                Device { tariffs, limit: [1, 2, 3, 5, i64::MAX][random.below(5)] }
            };
            let devices: Vec<_> = (0..count).map(|_| device()).collect();
            let communication = |count: usize| Nanos(toll * (count as i64 - 1));
            let step = |shares: &[i64]| {
                let times: Vec<_> = devices
                    .iter()
                    .zip(shares)
                    .filter(|it| *it.1 > 0)
                    .map(|(device, &share)| device.time(share))
                    .collect();
                *times.iter().max().unwrap() + communication(times.len())
            };
            let shares = split(&devices, batch, communication);
            assert_eq!(shares.iter().sum::<i64>(), batch, "seed {seed}");
            assert_eq!(Some(step(&shares)), every_split(count, batch).iter().map(|it| step(it)).min(), "seed {seed}");
            with_some_left_out += usize::from(shares.contains(&0) && batch >= count as i64);
        }
        assert!((100..1900).contains(&with_some_left_out));
    }
}
