//! From a device's times to the host's.
//!
//! Events only give the time between each other. But a stream reaches an event after the host has recorded it and after
//! the last poll that found it waiting, and before the poll that finds it reached. Each event so bounds the offset
//! between the clocks. That needs no stream of our own, on which an event could queue behind the job's work.

use std::ops::RangeInclusive;

use marey_format::internal::{Nanos, RankTime};

/// The two clocks are taken to drift apart by at most 1 in this many.
const DRIFT: i64 = 20_000;
/// The lower bound is the tighter one as a rule, and an idle stream reaches an event about this long after it.
const USUAL_DELAY: Nanos = Nanos(10_000);
/// Bounds that are further apart than this are worth some closer polling.
const LOOSE: Nanos = Nanos(200_000);

/// On the device's clock, from the first event on.
pub(super) type DeviceTime = Nanos;

#[derive(Default)]
pub(super) struct DeviceClock(Option<Bounds>);

/// Where the device's time 0 lies on the host's clock, as known at a device time.
#[derive(Clone, Copy)]
struct Bounds {
    earliest: RankTime,
    latest: RankTime,
    known_at: DeviceTime,
}

impl DeviceClock {
    /// An event was reached at `time`, which on the host was within `window`.
    pub(super) fn observe(&mut self, time: DeviceTime, window: &RangeInclusive<RankTime>) {
        let own = Bounds { earliest: *window.start() - time, latest: *window.end() - time, known_at: time };
        let combined = self.0.map(|known| {
            let drift = Nanos((time - known.known_at).0.abs() / DRIFT);
            Bounds {
                earliest: own.earliest.max(known.earliest - drift),
                latest: own.latest.min(known.latest + drift),
                known_at: time,
            }
        });
        // Bounds that contradict each other mean that one of the clocks has jumped.
        self.0 = Some(combined.filter(|bounds| bounds.earliest <= bounds.latest).unwrap_or(own));
    }

    /// When the event that was observed last can have been reached, by all the events so far.
    pub(super) fn narrowed(&self, time: DeviceTime, window: &RangeInclusive<RankTime>) -> RangeInclusive<RankTime> {
        self.0.map_or(window.clone(), |bounds| bounds.earliest + time..=bounds.latest + time)
    }

    pub(super) fn convert(&self, time: DeviceTime, window: &RangeInclusive<RankTime>) -> RankTime {
        let Some(Bounds { earliest, latest, .. }) = self.0 else { return *window.start() };
        let zero = earliest + Nanos((latest - earliest).0 / 2).min(USUAL_DELAY);
        (zero + time).min(*window.end()).max(*window.start())
    }

    pub(super) fn is_loose(&self) -> bool {
        self.0.is_none_or(|bounds| bounds.latest - bounds.earliest > LOOSE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A device that is never idle, whose clock drifts. Its events are polled as the poller does.
    #[test]
    fn a_drifting_clock_is_followed_for_hours_with_no_idle_moment() {
        for parts_per_million in [-30, 0, 30] {
            let mut clock = DeviceClock::default();
            let mut looked_closely_at = 0;
            for event in 1..100_000_i64 {
                let device = event * 97_003_301;
                let host = 1_800_000_000_000_000_000 + device + device / 1_000_000 * parts_per_million;
                let looks_closely = clock.is_loose() && (event == 1 || device - looked_closely_at > 1_000_000_000);
                let interval = if looks_closely { 80_000 } else { 20_000_000 };
                looked_closely_at = if looks_closely { device } else { looked_closely_at };
                let last_poll = host / interval * interval;
                let window = RankTime(last_poll)..=RankTime(last_poll + interval);
                clock.observe(Nanos(device), &window);
                let error = clock.convert(Nanos(device), &window).0 - host;
                assert!(error.abs() < 200_000, "{error} ns at event {event}");
            }
        }
    }
}
