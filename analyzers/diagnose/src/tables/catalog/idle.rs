//! The time in which no stream of a device works, by what its next kernel was waiting for.

use std::ops::Range;

use marey_format::internal::{Nanos, RankTime};
use marey_graph::{FinishedIndex, Intervals, intersection, length};

use crate::tables::input::{
    Claims, Input, Labels, Part, claim_pauses, device_periods, kernel_labels, waits_for_device,
};
use crate::tables::result::{Column, Unit, Value, values};
use crate::tables::summing::{Figures, Groups, Key, Row, Sample, Spec};

pub(super) const SPEC: Spec = Spec {
    name: "idle",
    keys: &[Key::Start, Key::Device, Key::Stream, Key::Cause, Key::Name, Key::Operator, Key::Module, Key::Annotation],
    default_keys: &[Key::Rank, Key::Cause],
    needed_keys: &[],
    weight: Some("idle_ns"),
    needs: "device work with gaps in it",
    build: |request| request.sum(measure),
};

// The causes, besides the host's pauses, which are named as their spans are.
pub(crate) const AFTER_SYNC: &str = "after_sync";
const HOST: &str = "host";
const LAUNCH: &str = "launch";
pub(crate) const BETWEEN_KERNELS: &str = "between_kernels";
pub(crate) const QUEUED: &str = "queued";
pub(crate) const UNKNOWN: &str = "unknown";

/// A kernel that is already launched takes no longer than this to begin, unless something holds it.
const USUAL_GAP: Nanos = Nanos(30_000);

#[derive(Default)]
pub(crate) struct Gaps {
    pub lengths: Sample,
}

pub(crate) fn measure(input: &Input, by: &[Key]) -> Vec<Row<Gaps>> {
    let mut groups = Groups::<Gaps>::new(input, by);
    let periods = device_periods(input);
    let host_waits: Intervals = waits_for_device(input).into_iter().collect();
    for (id, kernels) in input.kernels_by_device() {
        input.note_if_light("`light` steps have no launches, so the cause of most idle time is unknown there");
        let device = Device::new(input, kernels, &host_waits);
        // Where kernels ran unseen, a gap need not be idle time.
        for period in periods.iter().filter(|period| !input.has_unseen_work(period.step)) {
            for gap in device.busy.gaps_in(&period.time) {
                let next = device.kernel_after(&gap);
                let of_next = next.map(|next| kernel_labels(input, next)).unwrap_or_default();
                let mut labels = Labels { step: period.step, start: Some(gap.start), device: id, ..of_next };
                for part in device.causes(&gap, next) {
                    labels.kind = Some(part.kind);
                    if let Some(figures) = groups.figures_for(&labels) {
                        figures.lengths.push(part.length);
                    }
                }
            }
        }
    }
    groups.into_rows()
}

struct Device<'a> {
    input: &'a Input<'a>,
    /// The kernels that took any time, in the order of their starts.
    kernels: Vec<FinishedIndex>,
    busy: Intervals,
    /// A merged run says how long the device was idle in it, but not when. That time is put at the run's end.
    idle_in_merged_runs: Intervals,
    /// What explains a gap before the next kernel has been launched.
    claims: Claims,
    /// When the main thread was waiting for a device.
    host_waits: &'a Intervals,
}

impl<'a> Device<'a> {
    fn new(input: &'a Input<'a>, mut kernels: Vec<FinishedIndex>, host_waits: &'a Intervals) -> Self {
        kernels.retain(|&index| !input.kernels[index].time.is_empty());
        let rows = || kernels.iter().map(|&index| &input.kernels[index]);
        let busy = rows().map(|kernel| kernel.time.clone()).collect();
        let idle_in_merged_runs: Intervals = rows().map(|kernel| kernel.time.end..kernel.end).collect();
        let mut claims = Claims::default();
        claims.add(UNKNOWN, idle_in_merged_runs.as_slice().iter().cloned());
        claim_pauses(input, &mut claims);
        Self { input, kernels, busy, idle_in_merged_runs, claims, host_waits }
    }

    fn kernel_after(&self, gap: &Range<RankTime>) -> Option<FinishedIndex> {
        let position = self.kernels.partition_point(|&index| self.input.kernels[index].time.start < gap.end);
        self.kernels.get(position).copied()
    }

    /// Divides a gap by what the `next` kernel was waiting for.
    fn causes(&self, gap: &Range<RankTime>, next: Option<FinishedIndex>) -> Vec<Part> {
        let Some(next) = next else { return self.claims.divide(gap, HOST) };
        let is_in_merged_run = self.idle_in_merged_runs.within(gap).next().is_some();
        match self.input.launch_of(next) {
            Some(launch) if !is_in_merged_run => self.causes_around_launch(gap, &launch.time),
            _ => self.claims.divide(gap, UNKNOWN),
        }
    }

    /// Before the launch the host is the cause. Then comes the usual time to start, and the rest is spent in the queue.
    fn causes_around_launch(&self, gap: &Range<RankTime>, launch: &Range<RankTime>) -> Vec<Part> {
        let follows_sync = self.host_waits.within(&(gap.start..gap.start + USUAL_GAP)).next().is_some();
        let before_launch = intersection(gap, &(gap.start..launch.start));
        let mut parts = self.claims.divide(&before_launch, if follows_sync { AFTER_SYNC } else { HOST });

        let due = launch.end.max(gap.start) + USUAL_GAP;
        let starting = intersection(gap, &(launch.start..due));
        let queued = intersection(gap, &(due..gap.end));
        let was_launched_in_time = launch.end <= gap.start;
        parts.push(Part {
            kind: if was_launched_in_time { BETWEEN_KERNELS } else { LAUNCH },
            length: length(&starting),
        });
        parts.push(Part { kind: QUEUED, length: length(&queued) });
        parts.retain(|part| part.length > Nanos(0));
        parts
    }
}

impl Figures for Gaps {
    const COLUMNS: &[Column] = &[
        Column::new("count", Unit::Count, "gaps"),
        Column::new("idle_ns", Unit::Time, "idle"),
        Column::new("median_ns", Unit::Time, "median"),
        Column::new("max_ns", Unit::Time, "longest"),
    ];

    fn merge(&mut self, other: Self) {
        self.lengths.merge(other.lengths);
    }

    fn values(self) -> Vec<Value> {
        values![self.lengths.count(), self.lengths.total(), self.lengths.median(), self.lengths.max()]
    }
}
