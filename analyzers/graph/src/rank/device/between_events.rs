//! The steps whose device was timed by events.
//!
//! Their `busy` rows say when the main stream surely had work queued: from a row's launch to its end. Whether the host
//! worked or was held back meanwhile is not known. It cannot have held up the device then, so it is taken to keep pace
//! with it. The rest of the time is the host's, though the device may have been working in it too.

use std::ops::Range;

use marey_format::internal::{Nanos, RankTime, Table, Tables, interrupts_training, words};

use super::host_waits::HostWait;
use super::kernels::{Kernel, KernelKind, SortedKernels};
use crate::base::Intervals;
use crate::rank::extent::extent;
use crate::rank::marks::Marks;

/// Two events that a device reached at once may be put this far apart on the host's clock.
const CLOCK_ERROR: Nanos = Nanos(100_000);

/// What the host is known to have done in those steps.
pub(super) struct HostLandmarks {
    /// Launches, marks and the edges of pauses, in order. The host was awake at each.
    moments: Vec<RankTime>,
    /// Loading, collections and breaks from training, which take their time whatever the device does.
    pauses: Intervals,
}

pub(super) fn is_between_events(kernel: &Kernel, marks: &Marks) -> bool {
    kernel.step.is_some_and(|step| marks.steps[step].is_between_events())
}

/// Where work seems to begin just before work on another stream has ended, it is taken to have waited for that.
pub(super) fn mend_overlaps(kernels: &mut [Kernel], marks: &Marks) {
    let timed = kernels.iter().filter(|kernel| is_between_events(kernel, marks));
    let mut starts: Vec<_> = timed.map(|kernel| (kernel.time.start, kernel.stream)).collect();
    starts.sort_unstable();
    for kernel in kernels.iter_mut().filter(|kernel| is_between_events(kernel, marks)) {
        let earliest = (kernel.time.end - CLOCK_ERROR).max(kernel.time.start);
        let later = &starts[starts.partition_point(|&(start, _)| start <= earliest)..];
        let mut overlapping = later.iter().take_while(|&&(start, _)| start < kernel.time.end);
        if let Some(&(start, _)) = overlapping.find(|&&(_, stream)| stream != kernel.stream) {
            kernel.time.end = start;
        }
    }
}

impl HostLandmarks {
    /// `None` if no step was timed by events.
    pub(super) fn find(kernels: &[Kernel], tables: &Tables, marks: &Marks) -> Option<Self> {
        let mut timed_steps = marks.steps.iter().filter(|step| step.is_between_events()).peekable();
        timed_steps.peek()?;
        let spans = &tables.spans;
        let is_pause = |&row: &usize| {
            let kind = spans.kind.get(row);
            (matches!(kind, words::DATA_LOADING | words::GC) || interrupts_training(kind))
                && spans.thread.get(row) == marks.main_thread
        };
        let pause_rows = (0..spans.len()).filter(is_pause);
        let pauses: Intervals =
            pause_rows.filter_map(|row| extent(spans.start_ns.get(row), spans.duration_ns.get(row))).collect();

        let timed_kernels = kernels.iter().filter(|kernel| is_between_events(kernel, marks));
        let mut moments: Vec<_> = timed_kernels.filter_map(|kernel| kernel.launch).collect();
        moments.extend(
            timed_steps.map(|step| step.time.clone()).chain(pauses.iter()).flat_map(|time| [time.start, time.end]),
        );
        moments.sort_unstable();
        moments.dedup();
        Some(Self { moments, pauses })
    }

    /// Cuts a run at each landmark, so that the host has a piece to follow wherever it is next seen.
    pub(super) fn cut(&self, run: &Kernel) -> impl Iterator<Item = Kernel> {
        self.pieces_of(run.time.clone()).map(|time| Kernel { busy: time.end - time.start, time, ..run.clone() })
    }

    pub(super) fn add_waits(&self, sorted: &SortedKernels, marks: &Marks, waits: &mut Vec<HostWait>) {
        let runs = sorted
            .kernels
            .iter()
            .filter(|kernel| kernel.kind == KernelKind::Merged && is_between_events(kernel, marks));
        let queued: Intervals = runs.filter_map(|run| Some(run.launch?..run.time.end)).collect();
        for stretch in queued.iter().flat_map(|time| self.pieces_of(time)) {
            let Some(kernel) = sorted.ended_by(stretch.end).next() else { continue };
            // A host that was seen again before any kernel ended was not held back.
            let time = stretch.start..sorted.kernels[kernel].time.end;
            if !time.is_empty() && self.pauses.length_in(&stretch) == Nanos(0) {
                waits.push(HostWait { time, kernel, is_asked_for: false });
            }
        }
    }

    fn pieces_of(&self, time: Range<RankTime>) -> impl Iterator<Item = Range<RankTime>> {
        let later = &self.moments[self.moments.partition_point(|&moment| moment <= time.start)..];
        let inside = later[..later.partition_point(|&moment| moment < time.end)].iter().copied();
        let starts = std::iter::once(time.start).chain(inside.clone());
        starts.zip(inside.chain([time.end])).map(|(start, end)| start..end)
    }
}
