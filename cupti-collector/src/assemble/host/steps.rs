//! Steps, and which of them a moment fell in.

use std::collections::VecDeque;

use marey_format::internal::{HostMemory, NameId, Nanos, Progress, RankTime, Step, Table, words};
use rustc_hash::FxHashMap;

use crate::assemble::output::Output;
use crate::events::host::{Detail, DeviceDetail, Mark};

/// CUPTI reports work up to a minute late.
const REMEMBERED_TIME: Nanos = Nanos::from_millis(120_000);
const FEWEST_REMEMBERED: usize = 1024;
const MOST_REMEMBERED: usize = 65_536;

/// A thread's time on a CPU so far, and its time waiting for one.
#[derive(Clone, Copy)]
pub(crate) struct Counters {
    pub cpu: Nanos,
    pub run_queue: Option<Nanos>,
}

/// The time from one mark to the next, which is a step unless its detail is off.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stretch {
    pub start: RankTime,
    number: i64,
    pub detail: Detail,
    device: DeviceDetail,
    has_device_gap: bool,
    /// What events show as work may be waiting for other ranks.
    hides_waiting: bool,
}

impl Stretch {
    /// `None` outside the steps that are recorded.
    pub(crate) fn step(&self) -> Option<i64> {
        (self.detail != Detail::Off).then_some(self.number)
    }

    /// Whether CUPTI's records of it are kept. CUPTI stays on for a little while after the steps that it is wanted for.
    #[inline]
    pub(crate) fn is_traced(&self) -> bool {
        self.detail == Detail::Full && self.device != DeviceDetail::Events
    }

    /// Where the work of its collectives on the device will show.
    pub(crate) fn device_witness(&self) -> DeviceDetail {
        match self.device {
            DeviceDetail::NoDevice if self.detail == Detail::Full => DeviceDetail::Kernels,
            DeviceDetail::NoDevice => DeviceDetail::Unseen,
            device => device,
        }
    }

    fn device_detail(&self) -> Option<NameId> {
        Some(match self.device {
            DeviceDetail::NoDevice => return None,
            _ if self.has_device_gap => words::NONE,
            DeviceDetail::Unseen => words::NONE,
            DeviceDetail::Events if self.hides_waiting => words::COARSE,
            DeviceDetail::Events => words::EVENTS,
            DeviceDetail::Kernels => words::KERNELS,
        })
    }
}

/// What the next mark's row says of memory.
#[derive(Default)]
pub(crate) struct Readings {
    pub reserved_bytes: Option<i64>,
    pub host_tensor_bytes: Option<i64>,
    /// It holds until the next reading.
    pub host: Option<HostMemory>,
}

#[derive(Default)]
pub(crate) struct StepLog {
    pub readings: Readings,
    stretches: VecDeque<Stretch>,
    latest_counters: FxHashMap<i64, Counters>,
    /// The thread that made the latest mark, and its counters then.
    counters_at_start: Option<(i64, Counters)>,
    always_hides_waiting: bool,
}

impl StepLog {
    #[inline]
    pub(crate) fn current(&self) -> Option<i64> {
        self.stretches.back()?.step()
    }

    pub(crate) fn latest(&self) -> Stretch {
        self.stretches.back().copied().unwrap_or_default()
    }

    /// It holds for the current stretch and all that follow.
    pub(crate) fn set_device_detail(&mut self, device: DeviceDetail) {
        self.change_latest(|stretch| stretch.device = device);
    }

    pub(crate) fn note_device_gap(&mut self) {
        self.change_latest(|stretch| stretch.has_device_gap = true);
    }

    pub(crate) fn note_hidden_waiting(&mut self, is_for_good: bool) {
        self.always_hides_waiting |= is_for_good;
        self.change_latest(|stretch| stretch.hides_waiting = true);
    }

    fn change_latest(&mut self, change: impl FnOnce(&mut Stretch)) {
        self.stretches.back_mut().map(change);
    }

    pub(crate) fn number(&self) -> i64 {
        self.stretches.back().map_or(0, |stretch| stretch.number)
    }

    pub(crate) fn progress(&self) -> Progress {
        const RECENT_STEPS: usize = 9;
        // The first stretch holds the job's set-up.
        let latest = self.stretches.iter().skip(1).rev();
        let lengths = latest.clone().zip(latest.skip(1)).map(|(later, earlier)| later.start - earlier.start);
        let mut lengths: Vec<_> = lengths.take(RECENT_STEPS).collect();
        lengths.sort_unstable();
        Progress { step: self.number(), step_ns: lengths.get(lengths.len().saturating_sub(1) / 2).copied() }
    }

    /// The stretch that holds `time`.
    #[inline]
    pub(crate) fn at(&self, time: RankTime) -> Stretch {
        self.with_end_at(time).0
    }

    /// The stretch that holds `time`, and when it ended, if it has.
    #[inline]
    pub(crate) fn with_end_at(&self, time: RankTime) -> (Stretch, Option<RankTime>) {
        let next = self.stretches.partition_point(|stretch| stretch.start <= time);
        let stretch = next.checked_sub(1).map(|index| self.stretches[index]).unwrap_or_default();
        (stretch, self.stretches.get(next).map(|next| next.start))
    }

    pub(crate) fn note_counters(&mut self, thread: i64, counters: Counters) {
        self.latest_counters.insert(thread, counters);
    }

    pub(crate) fn forget_thread(&mut self, thread: i64) {
        self.latest_counters.remove(&thread);
    }

    pub(crate) fn mark(&mut self, thread: i64, time: RankTime, mark: Mark, summary: Step, output: &mut Output) {
        let now = self.latest_counters.get(&thread).copied();
        let before = self.counters_at_start.filter(|(marker, _)| *marker == thread).map(|(_, counters)| counters);
        if let Some(ended) = self.stretches.back().filter(|ended| mark.ends_step && ended.detail != Detail::Off) {
            let counters = before.zip(now);
            output.tables.steps.push(Step {
                step: Some(ended.number),
                start_ns: ended.start,
                duration_ns: Some(time - ended.start),
                detail: Some(if ended.detail == Detail::Full { words::FULL } else { words::LIGHT }),
                device_detail: ended.device_detail(),
                thread: Some(thread),
                cpu_ns: counters.map(|(before, now)| now.cpu - before.cpu),
                run_queue_ns: counters.and_then(|(before, now)| Some(now.run_queue? - before.run_queue?)),
                memory_allocated_bytes: mark.memory.map(|(allocated, _)| allocated),
                memory_peak_bytes: mark.memory.map(|(_, peak)| peak),
                memory_reserved_bytes: self.readings.reserved_bytes,
                host_tensor_bytes: self.readings.host_tensor_bytes,
                resident_bytes: self.readings.host.map(|host| host.resident_bytes),
                worker_bytes: self.readings.host.and_then(|host| host.worker_bytes),
                host_used_bytes: self.readings.host.map(|host| host.used_bytes),
                ..summary
            });
        }
        self.readings = Readings { host: self.readings.host, ..Readings::default() };
        self.counters_at_start = now.map(|counters| (thread, counters));
        let is_stale = self.stretches.len() > FEWEST_REMEMBERED && time - self.stretches[0].start > REMEMBERED_TIME;
        if is_stale || self.stretches.len() == MOST_REMEMBERED {
            self.stretches.pop_front();
        }
        self.stretches.push_back(Stretch {
            start: time,
            number: mark.next_step,
            detail: mark.next_detail,
            device: self.latest().device,
            has_device_gap: false,
            hides_waiting: self.always_hides_waiting,
        });
    }
}
