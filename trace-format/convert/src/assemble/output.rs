//! One capture's finished rows. They come in on the source's clock, and leave with its base added.

use std::cell::Cell;

use marey_format::internal::{
    Allocation, Allocations, Collective, Collectives, DeviceSample, DeviceSamples, Kernel, Kernels, LiveBlock,
    LiveBlocks, Nanos, Process, RankTime, Span, Spans, StackSample, StackSamples, Step, Steps, Synchronization, Syncs,
    ThreadTime, ThreadTimes, words,
};

use super::parts::{Encoder, Held, Owner, Parts};
use crate::base::error::Error;
use crate::stage::{Call, Capture, Plausible, UNTIMED};

pub(super) struct Output<'a, 'b> {
    capture: Capture,
    owner: Owner<'a, 'b>,
    plausible: Plausible,
    base: Nanos,
    untimed: u64,
    /// The first and last moment of the rows, if they make up one step that the file does not mark.
    extent: Option<(RankTime, RankTime)>,
    launch_ids: i64,
    /// How many steps had begun by the time that was last looked up.
    steps_begun: Cell<usize>,
    pub first_launch: Option<FirstLaunch>,
    spans: Parts<Spans>,
    kernels: Parts<Kernels>,
    collectives: Parts<Collectives>,
    syncs: Parts<Syncs>,
    allocations: Parts<Allocations>,
    thread_times: Parts<ThreadTimes>,
    device_samples: Parts<DeviceSamples>,
    stack_samples: Parts<StackSamples>,
    live_blocks: Parts<LiveBlocks>,
}

/// The launch with the lowest correlation id.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FirstLaunch {
    pub correlation: i64,
    pub step: Option<i64>,
}

impl<'a, 'b> Output<'a, 'b> {
    pub(super) fn new(capture: Capture, held: Option<Held>, encoder: &'b Encoder<'a>) -> Self {
        let counts = capture.counts;
        Self {
            owner: Owner { rank: capture.process.rank, process: capture.process.name.clone(), held, encoder },
            plausible: capture.plausible(),
            base: capture.base.unwrap_or_default(),
            capture,
            untimed: 0,
            extent: None,
            launch_ids: 0,
            steps_begun: Cell::new(0),
            first_launch: None,
            spans: Parts::by_track(counts.spans, |rows, row| (rows.thread.get(row), rows.kind.get(row))),
            kernels: Parts::by_track(counts.kernels, |rows, row| (rows.stream.get(row), words::EMPTY)),
            collectives: Parts::in_order(),
            syncs: Parts::in_order(),
            thread_times: Parts::in_order(),
            device_samples: Parts::in_order(),
            stack_samples: Parts::in_order(),
            live_blocks: Parts::in_order(),
            allocations: Parts::by_track(counts.allocations, |rows, row| {
                (rows.device.get(row).map(i64::from), words::EMPTY)
            }),
        }
    }

    /// Whether a row with this time is to be kept. One that is not is counted.
    #[inline]
    pub(super) fn admits(&mut self, start: RankTime, duration: Option<Nanos>) -> bool {
        let is_possible = self.plausible.holds(start, duration);
        self.untimed += u64::from(!is_possible);
        if is_possible && self.capture.only_step.is_some() {
            let (first, last) = self.extent.unwrap_or((start, start));
            self.extent = Some((first.min(start), last.max(start + duration.unwrap_or_default() + Nanos(1))));
        }
        is_possible && !self.capture.is_skipped
    }

    #[inline]
    pub(super) fn step_at(&self, time: RankTime) -> Option<i64> {
        let steps = if self.capture.is_verbatim { &[][..] } else { &self.capture.steps };
        let (begun, later) = steps.split_at(self.steps_begun.get());
        if begun.last().is_some_and(|step| time < step.start_ns)
            || later.first().is_some_and(|step| step.start_ns <= time)
        {
            self.steps_begun.set(steps.partition_point(|step| step.start_ns <= time));
        }
        let latest = steps[..self.steps_begun.get()].last();
        let holding = latest.filter(|step| step.duration_ns.is_none_or(|duration| time < step.start_ns + duration));
        holding.map_or(self.capture.only_step, |step| step.step)
    }

    #[inline(always)]
    pub(super) fn span(&mut self, row: Span) -> Result<(), Error> {
        self.spans.push(Span { start_ns: row.start_ns + self.base, ..row }, &self.owner)
    }

    #[inline]
    pub(super) fn kernel(&mut self, row: Kernel) -> Result<(), Error> {
        self.kernels.push(Kernel { start_ns: row.start_ns.map(|start| start + self.base), ..row }, &self.owner)
    }

    pub(super) fn sync(&mut self, row: Synchronization) -> Result<(), Error> {
        let step = row.step.or(self.step_at(row.start_ns));
        self.syncs.push(Synchronization { step, start_ns: row.start_ns + self.base, ..row }, &self.owner)
    }

    #[inline]
    pub(super) fn allocation(&mut self, row: Allocation) -> Result<(), Error> {
        let step = row.step.or(self.step_at(row.start_ns));
        self.allocations.push(Allocation { step, start_ns: row.start_ns + self.base, ..row }, &self.owner)
    }

    pub(super) fn live_block(&mut self, row: LiveBlock) -> Result<(), Error> {
        self.live_blocks.push(LiveBlock { start_ns: row.start_ns + self.base, ..row }, &self.owner)
    }

    pub(super) fn thread_time(&mut self, row: ThreadTime) -> Result<(), Error> {
        let step = row.step.or(self.step_at(row.start_ns));
        self.thread_times.push(ThreadTime { step, start_ns: row.start_ns + self.base, ..row }, &self.owner)
    }

    pub(super) fn device_sample(&mut self, row: DeviceSample) -> Result<(), Error> {
        let step = row.step.or(self.step_at(row.start_ns));
        self.device_samples.push(DeviceSample { step, start_ns: row.start_ns + self.base, ..row }, &self.owner)
    }

    pub(super) fn stack_sample(&mut self, row: StackSample) -> Result<(), Error> {
        self.stack_samples.push(StackSample { start_ns: row.start_ns + self.base, ..row }, &self.owner)
    }

    pub(super) fn collective(&mut self, row: Collective) -> Result<(), Error> {
        let step = row.step.or_else(|| self.step_at(row.launch_ns.or(row.start_ns)?));
        let [start_ns, launch_ns] = [row.start_ns, row.launch_ns].map(|time| Some(time? + self.base));
        self.launch_ids += 1;
        let launch_id = row.launch_id.or(Some(self.launch_ids));
        self.collectives.push(Collective { step, start_ns, launch_ns, launch_id, ..row }, &self.owner)
    }

    /// Completes a call's group and peer from what the file says of its process groups.
    pub(super) fn call(&mut self, Call { mut row, peer_in_group, .. }: Call) -> Result<(), Error> {
        let groups = &self.capture.process.groups;
        let texts = self.owner.encoder.texts;
        // The number that came with a handle counts all messages of the group, so the two sides do not agree on it.
        if row.group_rank.is_some() && matches!(row.op, words::SEND | words::RECV) {
            row.sequence = None;
        }
        if row.group_name.is_none() {
            row.group_name = self.capture.only_group;
        }
        if let (None, Some(place), Some(name)) = (row.peer, peer_in_group, row.group_name) {
            row.peer = groups.get(&texts.get(name)?).and_then(|group| group.ranks.get(place as usize).copied());
        }
        if row.group_name.is_none() {
            row.peer_group_rank = peer_in_group;
        }
        self.collective(row)
    }

    /// Frees the memory of its rows, when the sweep moves on to another capture.
    pub(super) fn flush(&mut self) -> Result<(), Error> {
        self.flush_tables(false)
    }

    fn flush_tables(&mut self, is_end: bool) -> Result<(), Error> {
        self.spans.flush(is_end, &self.owner)?;
        self.kernels.flush(is_end, &self.owner)?;
        self.collectives.flush(is_end, &self.owner)?;
        self.syncs.flush(is_end, &self.owner)?;
        self.thread_times.flush(is_end, &self.owner)?;
        self.device_samples.flush(is_end, &self.owner)?;
        self.stack_samples.flush(is_end, &self.owner)?;
        self.live_blocks.flush(is_end, &self.owner)?;
        self.allocations.flush(is_end, &self.owner)
    }

    pub(super) fn finish(mut self) -> Result<Option<Process>, Error> {
        if self.capture.is_skipped {
            return Ok(None);
        }
        let step = self.capture.only_step;
        let whole = self.extent.map(|(start_ns, end)| Step {
            step,
            start_ns,
            duration_ns: Some(end - start_ns),
            ..Step::default()
        });
        let mut steps = Parts::<Steps>::in_order();
        for &step in self.capture.steps.iter().chain(&whole) {
            steps.push(Step { start_ns: step.start_ns + self.base, ..step }, &self.owner)?;
        }
        steps.flush(true, &self.owner)?;
        self.flush_tables(true)?;
        let counts = [
            steps.count(),
            self.spans.count(),
            self.kernels.count(),
            self.collectives.count(),
            self.syncs.count(),
            self.thread_times.count(),
            self.device_samples.count(),
            self.allocations.count(),
            self.stack_samples.count(),
            self.live_blocks.count(),
        ];
        self.capture.process.parts = counts.into_iter().flatten().collect();
        self.capture.count(UNTIMED, self.untimed);
        Ok(Some(self.capture.process))
    }
}
