//! Memory that grows steadily from step to step, and is still growing at the end. It needs only the `steps` table.
//!
//! Memory leaks if its lowest level rises in each sixth of the run, or of its last half or quarter, and is still rising
//! at the end.

use std::collections::BTreeMap;

use marey_format::internal::{Process, Step};
use marey_graph::median_f64;

use super::result::{Growth, OverRun, Pool};

/// A stretch of steps is cut into this many parts, and the lowest level must rise from each to the next.
const PARTS: usize = 6;
const FEWEST_READINGS_IN_A_PART: usize = 3;
/// The first steps make the optimizer's state, caches and workspaces.
const WARM_UP_STEPS: usize = 3;
/// A cache that is levelling off rises ever less. In a leak, the last rise is at least this share of the usual one.
const LEAST_LAST_RISE: f64 = 0.5;
/// Tensors are counted exactly. A process's size also moves with its heap and with the recorder's own buffers.
const LEAST_TENSOR_GROWTH_BYTES: f64 = 1e6;
const LEAST_PROCESS_GROWTH_BYTES: f64 = 100e6;
const LEAST_GROWTH_SHARE: f64 = 0.002;
/// A leak may begin late, so these shares of the run are tried, each up to its end.
const TRIED_SHARES: [f64; 3] = [1.0, 0.5, 0.25];
const MOST_POINTS: usize = 500;

/// Each reading is a step and its bytes, in order.
type Readings = Vec<(i64, i64)>;

pub(super) struct Run {
    pools: BTreeMap<Pool, Readings>,
    /// Of all that counts against the host's limit.
    host_used: Readings,
    pub device_peak_bytes: Option<i64>,
    pub reserved_bytes: Option<i64>,
}

impl Run {
    pub(super) fn new(steps: impl Iterator<Item = Step>) -> Self {
        let mut steps: Vec<_> = steps.collect();
        steps.sort_by_key(|row| row.step);
        let readings = |bytes: fn(&Step) -> Option<i64>| -> Readings {
            steps.iter().filter_map(|row| Some((row.step?, bytes(row)?))).collect()
        };
        let mut pools = BTreeMap::from([
            (Pool::DeviceTensors, readings(|row| row.memory_allocated_bytes)),
            (Pool::HostTensors, readings(|row| row.host_tensor_bytes)),
            (Pool::Process, readings(|row| row.resident_bytes)),
            (Pool::Workers, readings(|row| row.worker_bytes)),
        ]);
        pools.retain(|_, readings| !readings.is_empty());
        Self {
            pools,
            host_used: readings(|row| row.host_used_bytes),
            device_peak_bytes: steps.iter().filter_map(|row| row.memory_peak_bytes).max(),
            reserved_bytes: steps.iter().filter_map(|row| row.memory_reserved_bytes).max(),
        }
    }

    /// For a trace that has allocations, and no readings at its marks.
    pub(super) fn fill_in(&mut self, pool: Pool, readings: impl FnOnce() -> Readings) {
        if !self.pools.contains_key(&pool) {
            self.pools.extend(Some((pool, readings())).filter(|(_, readings)| !readings.is_empty()));
        }
    }

    /// By how much a pool's highest reading is above that at the end of `step`.
    pub(super) fn rise_after(&self, pool: Pool, step: i64) -> i64 {
        let readings = self.pools.get(&pool).into_iter().flatten();
        let mut later = readings.filter(|&&(other, _)| other >= step).map(|&(_, bytes)| bytes);
        let Some(then) = later.next() else { return 0 };
        later.max().map_or(0, |highest| highest.saturating_sub(then).max(0))
    }

    /// Tensors come first, since their growth can be placed.
    pub(super) fn growth(&self, process: &Process) -> Vec<Growth> {
        let mut found = Vec::<Growth>::new();
        for (&pool, readings) in &self.pools {
            let is_of_tensors = matches!(pool, Pool::DeviceTensors | Pool::HostTensors);
            let least = if is_of_tensors { LEAST_TENSOR_GROWTH_BYTES } else { LEAST_PROCESS_GROWTH_BYTES };
            let Some(Trend { bytes_per_step, first_step, last_step }) = steady_rise(readings, least) else { continue };
            let explains_it =
                |other: &Growth| other.pool == Pool::HostTensors && other.bytes_per_step * 2.0 > bytes_per_step;
            if pool == Pool::Process && found.iter().any(explains_it) {
                continue;
            }
            let steps_left = self.steps_left(pool, bytes_per_step, process);
            let runs_out_at_step = steps_left.map(|steps| last_step.saturating_add(steps.max(0.0) as i64));
            found.push(Growth { pool, bytes_per_step, first_step, last_step, runs_out_at_step });
        }
        found
    }

    fn steps_left(&self, pool: Pool, bytes_per_step: f64, process: &Process) -> Option<f64> {
        if pool == Pool::DeviceTensors {
            let capacity = process.devices.iter().filter_map(|device| device.memory_bytes).min()?;
            return Some(capacity.saturating_sub(self.device_peak_bytes?) as f64 / bytes_per_step);
        }
        // The other ranks of the host may leak too.
        let host = process.host_memory?;
        let of_all = steady_rise(&self.host_used, LEAST_PROCESS_GROWTH_BYTES).map_or(0.0, |trend| trend.bytes_per_step);
        let used = self.host_used.last().map_or(host.used_bytes, |&(_, bytes)| bytes);
        Some(host.limit_bytes.saturating_sub(used) as f64 / bytes_per_step.max(of_all))
    }

    pub(super) fn curves(&self) -> Option<OverRun> {
        let thinned = |readings: &Readings| {
            let stretches = readings.chunks(readings.len().div_ceil(MOST_POINTS));
            stretches.filter_map(|stretch| stretch.iter().copied().max_by_key(|&(_, bytes)| bytes)).collect()
        };
        let bytes: BTreeMap<_, _> = self.pools.iter().map(|(&pool, readings)| (pool, thinned(readings))).collect();
        (!bytes.is_empty()).then_some(OverRun { bytes })
    }
}

struct Trend {
    bytes_per_step: f64,
    first_step: i64,
    last_step: i64,
}

fn steady_rise(readings: &[(i64, i64)], least_bytes: f64) -> Option<Trend> {
    let settled = readings.get(WARM_UP_STEPS..)?;
    let last_share = |share: &f64| &settled[settled.len() - (settled.len() as f64 * share) as usize..];
    TRIED_SHARES.iter().find_map(|share| rise_throughout(last_share(share), least_bytes))
}

/// The lowest level of each part is taken, which passes over whatever is held only for a while.
fn rise_throughout(readings: &[(i64, i64)], least_bytes: f64) -> Option<Trend> {
    if readings.len() < PARTS * FEWEST_READINGS_IN_A_PART {
        return None;
    }
    let part = |position: usize| &readings[readings.len() * position / PARTS..readings.len() * (position + 1) / PARTS];
    let lowest = |readings: &[(i64, i64)]| readings.iter().map(|&(_, bytes)| bytes).min().unwrap_or(0) as f64;
    let level = |position| (part(position)[0].0 as f64, lowest(part(position)));
    let levels: Vec<_> = (0..PARTS).map(level).collect();
    let rates: Vec<_> =
        levels.windows(2).map(|pair| (pair[1].1 - pair[0].1) / (pair[1].0 - pair[0].0).max(1.0)).collect();
    let usual = median_f64(rates.iter().copied());
    let (first_step, last_step) = (readings[0].0, readings[readings.len() - 1].0);
    let growth = usual * (last_step as f64 - first_step as f64);

    let keeps_its_pace = rates[PARTS - 2] >= usual.max(rates[0].min(rates[1])) * LEAST_LAST_RISE;
    let is_steady = rates.iter().all(|&rate| rate > 0.0) && keeps_its_pace && goes_on(&readings[readings.len() / 2..]);
    let is_large = growth >= least_bytes.max(levels[PARTS - 1].1 * LEAST_GROWTH_SHARE);
    (is_steady && is_large).then_some(Trend { bytes_per_step: usual, first_step, last_step })
}

/// Whether the level has stood still at the end no longer than it did between its earlier rises.
fn goes_on(readings: &[(i64, i64)]) -> bool {
    // Going backwards, the floor is the lowest reading from there to the end.
    let floors = readings.iter().rev().scan(i64::MAX, |floor, &(_, bytes)| {
        *floor = bytes.min(*floor);
        Some(*floor)
    });
    let floors: Vec<_> = floors.collect();
    let mut standstills = floors.chunk_by(PartialEq::eq).map(<[i64]>::len);
    let last = standstills.next().unwrap_or(0);
    standstills.max().is_some_and(|longest| last <= 2 * longest + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In MB a step.
    fn rate_of(megabytes: impl Fn(i64) -> f64) -> Option<i64> {
        let readings: Vec<_> = (0..303).map(|step| (step, (megabytes(step) * 1e6) as i64)).collect();
        steady_rise(&readings, LEAST_TENSOR_GROWTH_BYTES).map(|trend| (trend.bytes_per_step / 1e6).round() as i64)
    }

    #[test]
    fn a_leak_is_measured_through_spikes_and_from_a_late_start() {
        assert_eq!(rate_of(|step| (2 * step + if step % 7 == 0 { 500 } else { 0 }) as f64), Some(2));
        assert_eq!(rate_of(|step| (step / 10 * 30) as f64), Some(3));
        assert_eq!(rate_of(|step| (4 * (step - 200)).max(0) as f64), Some(4));
    }

    #[test]
    fn a_cache_that_fills_and_a_buffer_that_is_emptied_are_no_leaks() {
        assert_eq!(rate_of(|step| step.min(100) as f64), None);
        assert_eq!(rate_of(|step| step.min(285) as f64), None);
        assert_eq!(rate_of(|step| 500.0 * (1.0 - (-step as f64 / 50.0).exp())), None);
        assert_eq!(rate_of(|step| (step % 40) as f64), None);
        assert_eq!(rate_of(|step| (step % 100) as f64), None);
        assert_eq!(rate_of(|step| if step > 150 { 900.0 } else { 100.0 }), None);
    }
}
