//! The recording's clock, and the scheduler's counters of a thread.

use std::os::unix::fs::FileExt;

use marey_format::internal::{Nanos, RankTime};

use crate::base::descriptors::CheckedFile;

const SCHEDSTAT: &str = "/proc/thread-self/schedstat";

/// Counts from the Unix epoch but runs on the monotonic clock, so that setting the wall clock cannot bend a trace.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock {
    pub origin_ns: i64,
}

impl Clock {
    pub(crate) fn start() -> Self {
        let (monotonic, wall) = read_together(|| read(libc::CLOCK_MONOTONIC), || read(libc::CLOCK_REALTIME));
        Self { origin_ns: wall - monotonic }
    }

    #[inline]
    pub(crate) fn now(self) -> RankTime {
        RankTime(self.origin_ns + read(libc::CLOCK_MONOTONIC))
    }
}

/// Reads two clocks at one instant, and returns their times in the order of the arguments. It takes the tightest of a
/// few tries, since the thread may be preempted in any one.
pub(crate) fn read_together(ours: impl Fn() -> i64, theirs: impl Fn() -> i64) -> (i64, i64) {
    let mut tightest_gap = i64::MAX;
    let mut tightest = (0, 0);
    for _ in 0..5 {
        let before = ours();
        let their_time = theirs();
        let after = ours();
        if after - before < tightest_gap {
            tightest_gap = after - before;
            tightest = (before.midpoint(after), their_time);
        }
    }
    tightest
}

#[inline]
pub(crate) fn read(clock: libc::clockid_t) -> i64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a valid place for the result.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}

/// Reads the counters of the thread that made it.
#[derive(Default)]
pub(crate) struct SchedulerCounters {
    schedstat: Option<CheckedFile>,
    /// The file could not be opened, and is not tried again.
    is_unavailable: bool,
}

impl SchedulerCounters {
    /// Time on a CPU, and time waiting for one.
    pub(crate) fn read(&mut self) -> (Nanos, Option<Nanos>) {
        // schedstat has the CPU time too, but only as of the last tick. This comes first because it makes the
        // scheduler look at the thread, and often preempt it: that wait must be in the reading that follows.
        let cpu = Nanos(read(libc::CLOCK_THREAD_CPUTIME_ID));
        (cpu, self.run_queue())
    }

    fn run_queue(&mut self) -> Option<Nanos> {
        if self.is_unavailable {
            return None;
        }
        let mut text = [0; 80];
        let length = if let Some(file) = self.schedstat.as_ref().and_then(CheckedFile::get) {
            file.read_at(&mut text, 0).ok()?
        } else {
            // One that the job has closed goes first, or it would close a new one that got the same number.
            self.schedstat = None;
            self.schedstat = CheckedFile::open(SCHEDSTAT);
            self.is_unavailable = self.schedstat.is_none();
            self.schedstat.as_ref()?.get()?.read_at(&mut text, 0).ok()?
        };
        let mut fields = str::from_utf8(&text[..length]).ok()?.split_ascii_whitespace();
        let (queue, slices) = (fields.nth(1)?, fields.next()?);
        // A kernel that keeps no scheduler statistics shows "0 0 0".
        if slices == "0" { None } else { queue.parse().ok().map(Nanos) }
    }
}
