//! From CUPTI's timestamps to ours.
//!
//! CUPTI uses the wall clock, or the raw monotonic one on WSL, until torch.profiler installs the CPU's cycle counter
//! for good. Registering a clock of our own would corrupt kernel times, so each timestamp is judged by its size.

use std::sync::LazyLock;

use marey_format::internal::RankTime;
use serde::{Deserialize, Serialize};

use crate::base::clock::{Clock, read, read_together};

/// A timestamp further than this from a clock's present is not on that clock.
const REACH_NS: f64 = 3600e9;
const SAME_CLOCK_NS: u64 = 2_000;

/// One instant, on our clock and on another.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Reading {
    ours: i64,
    theirs: i64,
    ns_per_tick: f64,
}

static IS_WSL: LazyLock<bool> = LazyLock::new(|| {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    release.to_ascii_lowercase().contains("microsoft")
});

/// The wall clock, the cycle counter and, on WSL, the raw monotonic clock, each read beside ours.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct CuptiClock([Option<Reading>; 3]);

impl CuptiClock {
    pub(super) fn read(clock: Clock) -> Self {
        let beside_ours = |other: fn() -> i64| {
            let (ours, theirs) = read_together(|| clock.now().0, other);
            // Ours is the wall clock until somebody sets that, and the noise of a reading must not move each buffer.
            let ours = if ours.abs_diff(theirs) < SAME_CLOCK_NS { theirs } else { ours };
            Reading { ours, theirs, ns_per_tick: 1.0 }
        };
        let wall = beside_ours(|| read(libc::CLOCK_REALTIME));
        // An Arm counter may tick once a nanosecond from about the boot, and could then be taken for the raw clock.
        let raw = IS_WSL.then(|| beside_ours(|| read(libc::CLOCK_MONOTONIC_RAW)));
        Self([Some(wall), Some(beside_ours(cycles)), raw])
    }

    /// Takes the rates of the clocks that run at their own pace from an earlier reading.
    pub(super) fn paced_by(mut self, earlier: &Self) -> Self {
        // The wall clock comes first, and runs at our pace.
        for (now, then) in self.0.iter_mut().flatten().zip(earlier.0.iter().flatten()).skip(1) {
            if now.theirs > then.theirs {
                now.ns_per_tick = (now.ours - then.ours) as f64 / (now.theirs - then.theirs) as f64;
            }
        }
        self
    }

    /// `None` for 0, which means that no time was taken, and for a time on no known clock.
    #[inline]
    pub(super) fn convert(&self, timestamp: u64) -> Option<RankTime> {
        let timestamp = i64::try_from(timestamp).ok().filter(|&timestamp| timestamp != 0)?;
        let elapsed = |reading: &Reading| ((timestamp - reading.theirs) as f64 * reading.ns_per_tick, reading.ours);
        let (elapsed, ours) = self.0.iter().flatten().map(elapsed).min_by(|a, b| a.0.abs().total_cmp(&b.0.abs()))?;
        (elapsed.abs() < REACH_NS).then(|| RankTime(ours + elapsed as i64))
    }
}

#[cfg(target_arch = "x86_64")]
fn cycles() -> i64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { std::arch::x86_64::_rdtsc() as i64 }
}

#[cfg(target_arch = "aarch64")]
fn cycles() -> i64 {
    let ticks: i64;
    // SAFETY: Linux lets every process read the virtual counter, and the read changes nothing else.
    unsafe { std::arch::asm!("mrs {}, cntvct_el0", out(reg) ticks, options(nostack, preserves_flags)) };
    ticks
}

/// On other processors, torch.profiler installs the wall clock.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn cycles() -> i64 {
    read(libc::CLOCK_REALTIME)
}
