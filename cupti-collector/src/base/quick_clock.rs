//! A cheaper way to read the recording's clock, for events that come by the million.
//!
//! It counts the processor's cycles since its last reading of the real clock. That reading is never older than
//! [`LONGEST_COUNT`], so an error in the rate of cycles amounts to a few nanoseconds, and cannot add up.

use std::sync::LazyLock;

use marey_format::internal::{Nanos, RankTime};

use super::clock::Clock;

const LONGEST_COUNT: Nanos = Nanos(100_000);
/// The rate of cycles is measured anew over each stretch of at least this length.
const SHORTEST_MEASUREMENT: Nanos = Nanos(2_000_000);
/// A reading of the clock that took more cycles was interrupted, and tells nothing of the counter.
const MOST_CYCLES_IN_READING: u64 = 1000;
/// The rate is a fixed-point number with so many bits after the point.
const RATE_BITS: u32 = 32;

/// Linux keeps its own time by the counter only if that runs evenly, and alike on all cores.
static IS_COUNTER_STEADY: LazyLock<bool> = LazyLock::new(|| {
    let source = std::fs::read_to_string("/sys/devices/system/clocksource/clocksource0/current_clocksource");
    cfg!(target_arch = "x86_64") && source.is_ok_and(|source| source.trim() == "tsc")
});

/// Reads a file the first time, so the thread that starts a recording asks, and no operator has to.
pub(crate) fn is_counter_steady() -> bool {
    *IS_COUNTER_STEADY
}

/// One thread's. Its times never step backwards.
pub(crate) struct QuickClock {
    clock: Clock,
    is_counter_steady: bool,
    anchor: Reading,
    /// How many cycles may be counted from the anchor. It is 0 while the rate is unknown.
    most_cycles: u64,
    nanos_per_cycle: u64,
    measured_from: Option<Reading>,
    latest: RankTime,
}

#[derive(Clone, Copy, Default)]
struct Reading {
    time: RankTime,
    cycles: u64,
}

impl QuickClock {
    pub(crate) fn new(clock: Clock, is_counter_steady: bool) -> Self {
        Self {
            clock,
            is_counter_steady,
            anchor: Reading::default(),
            most_cycles: 0,
            nanos_per_cycle: 0,
            measured_from: None,
            latest: RankTime(i64::MIN),
        }
    }

    /// From the real clock, for an event that is ordered against those of other threads.
    #[inline]
    pub(crate) fn exact(&mut self) -> RankTime {
        self.advance_to(self.clock.now())
    }

    #[inline]
    pub(crate) fn quick(&mut self) -> RankTime {
        if !self.is_counter_steady {
            return self.exact();
        }
        // A counter that has gone backwards gives a huge count.
        let counted = cycles().wrapping_sub(self.anchor.cycles);
        if counted >= self.most_cycles {
            return self.move_anchor();
        }
        self.advance_to(self.anchor.time + Nanos(((counted * self.nanos_per_cycle) >> RATE_BITS) as i64))
    }

    #[inline]
    fn advance_to(&mut self, time: RankTime) -> RankTime {
        self.latest = self.latest.max(time);
        self.latest
    }

    #[inline(never)]
    fn move_anchor(&mut self) -> RankTime {
        let before = cycles();
        let reading = Reading { time: self.clock.now(), cycles: cycles() };
        if reading.cycles.wrapping_sub(before) <= MOST_CYCLES_IN_READING {
            self.anchor = reading;
            self.measure_rate(reading);
        }
        self.advance_to(reading.time)
    }

    fn measure_rate(&mut self, reading: Reading) {
        let from = *self.measured_from.get_or_insert(reading);
        let elapsed = reading.time - from.time;
        if elapsed < SHORTEST_MEASUREMENT {
            return;
        }
        let counted = u128::from(reading.cycles.saturating_sub(from.cycles));
        let rate = ((elapsed.0 as u128) << RATE_BITS).checked_div(counted);
        self.nanos_per_cycle = rate.and_then(|rate| rate.try_into().ok()).unwrap_or(0);
        self.most_cycles = ((LONGEST_COUNT.0 as u64) << RATE_BITS).checked_div(self.nanos_per_cycle).unwrap_or(0);
        self.measured_from = Some(reading);
    }
}

#[cfg(target_arch = "x86_64")]
#[inline]
fn cycles() -> u64 {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

#[cfg(not(target_arch = "x86_64"))]
fn cycles() -> u64 {
    0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quick_times_lie_between_the_real_ones_around_them() {
        const TOLERANCE: Nanos = Nanos(1000);
        let clock = Clock::start();
        let mut quick = QuickClock::new(clock, is_counter_steady());
        let end = clock.now() + Nanos(20 * SHORTEST_MEASUREMENT.0);
        let mut previous = RankTime(0);
        while previous < end {
            let before = clock.now();
            let time = quick.quick();
            let after = clock.now();
            assert!(before - TOLERANCE <= time && time <= after + TOLERANCE, "{before:?} {time:?} {after:?}");
            assert!(time >= previous);
            previous = time;
        }
    }

    #[test]
    fn a_counter_that_jumps_does_not_move_the_time() {
        let clock = Clock::start();
        for jump in [1 << 40, u64::MAX << 40] {
            let mut quick = QuickClock::new(clock, true);
            quick.anchor = Reading { time: clock.now(), cycles: cycles().wrapping_add(jump) };
            quick.nanos_per_cycle = 1 << RATE_BITS;
            quick.most_cycles = LONGEST_COUNT.0 as u64;
            let before = clock.now();
            assert!((before..=before + Nanos(10_000_000_000)).contains(&quick.quick()));
        }
    }
}
