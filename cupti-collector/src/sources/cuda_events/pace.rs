//! Which steps are timed, in a job that would need too many events to time them all.
//!
//! Whole steps are chosen, since a wait in an untimed collective would look like work. They are chosen by their
//! numbers, at strides that are powers of two, so ranks agree on the rarest of their strides without talking to each
//! other.

use marey_format::internal::Nanos;

const MOST_POINTS_A_SECOND: f64 = 2_000.0;
/// This many steps in a row are timed, because the first after a gap is no measure of the others.
const BURST: i64 = 8;
const LONGEST_STRIDE: u64 = 64;
/// A rate is taken over at least this long.
const SHORTEST_TALLY: Nanos = Nanos::from_millis(250);

pub(super) struct Pace {
    /// One burst in so many is timed.
    stride: i64,
    points: u64,
    time: Nanos,
}

impl Default for Pace {
    fn default() -> Self {
        Self { stride: 1, points: 0, time: Nanos(0) }
    }
}

impl Pace {
    pub(super) fn note_timed_step(&mut self, points: u64, length: Nanos) {
        self.points += points;
        self.time += length;
    }

    pub(super) fn times(&mut self, step: i64) -> bool {
        if step % BURST == 0 && self.time >= SHORTEST_TALLY {
            let rate = self.points as f64 * 1e9 / self.time.0 as f64;
            let stride = ((rate / MOST_POINTS_A_SECOND).ceil() as u64).min(LONGEST_STRIDE).next_power_of_two();
            *self = Self { stride: stride as i64, ..Self::default() };
        }
        step / BURST % self.stride == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Steps take 100 ms.
    fn timed_steps(points_in: impl Fn(i64) -> u64) -> Vec<i64> {
        let mut pace = Pace::default();
        let is_timed = |&step: &i64| {
            let is_timed = pace.times(step);
            if is_timed {
                pace.note_timed_step(points_in(step), Nanos::from_millis(100));
            }
            is_timed
        };
        (0..128).filter(is_timed).collect()
    }

    #[test]
    fn a_rank_with_more_events_times_some_of_the_steps_that_its_peers_time() {
        assert_eq!(timed_steps(|_| 200).len(), 128);
        let (fewer, more) = (timed_steps(|_| 390), timed_steps(|_| 410));
        assert_eq!((fewer.len(), more.len()), (64, 32));
        assert!(more.iter().all(|step| fewer.contains(step)));
    }

    #[test]
    fn all_steps_are_timed_again_once_the_rate_has_fallen() {
        let timed = timed_steps(|step| if step < 20 { 700 } else { 10 });
        assert_eq!(timed, (0..8).chain(32..128).collect::<Vec<_>>());
    }
}
