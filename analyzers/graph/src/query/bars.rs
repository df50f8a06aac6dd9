//! What one process did when, on the job's clock, for those who draw it.

use std::ops::Range;

use marey_format::internal::RankTime;

use crate::base::{Error, JobTime, ProcessIndex, StepIndex, TimeKind};
use crate::job::Job;
use crate::join::StepMember;
use crate::rank::calls::CollectiveCall;
use crate::rank::detail::ProcessDetail;
use crate::rank::device::{Kernel, KernelKind};
use crate::rank::host::{Activity, Piece};

/// One process's host, kernels and scopes, on the job's clock.
#[derive(Clone, Copy)]
pub struct ProcessTimeline<'a> {
    job: &'a Job<'a>,
    process: ProcessIndex,
    detail: &'a ProcessDetail,
}

/// One thing that a host or a device did.
#[derive(Clone, Debug)]
pub struct Bar<'a> {
    pub kind: TimeKind,
    pub name: &'a str,
    /// False if the name does not tell it from the rest of its kind, as for a pause or a `light` step's merged kernels.
    pub is_named: bool,
    pub operator: Option<&'a str>,
    pub module: Option<&'a str>,
    /// For a kernel, the step that launched it.
    pub step: Option<StepIndex>,
    /// When the host began or launched it.
    pub asked_at: JobTime,
    pub time: Range<JobTime>,
}

/// An annotation or a backward pass.
pub struct Scope<'a> {
    pub name: &'a str,
    pub time: Range<JobTime>,
    pub is_in_module: bool,
    pub is_backward: bool,
}

impl Scope<'_> {
    /// The name of a backward pass.
    pub const BACKWARD: &'static str = "backward";
}

/// Reads the process's files again if the job has dropped its detail.
pub fn load_timeline<'a>(job: &'a Job, process: ProcessIndex) -> Result<ProcessTimeline<'a>, Error> {
    Ok(ProcessTimeline { job, process, detail: job.process(process).load_detail()? })
}

/// The time from a process's previous mark to that of this step.
pub fn marked_time(job: &Job, member: StepMember) -> Range<JobTime> {
    let time = &job.process(member.process).marks.steps[member.step].time;
    job.align(member.process, time.start)..job.align(member.process, time.end)
}

impl<'a> ProcessTimeline<'a> {
    /// What the CPU thread did during `time`, as bars with no gaps or overlaps.
    pub fn host_bars(&self, time: Range<JobTime>) -> Vec<Bar<'a>> {
        let reading = &self.detail.reading;
        let mut bars = Vec::<Bar>::new();
        for (time, piece) in reading.timeline.within(self.on_own_clock(time.start)..self.on_own_clock(time.end)) {
            let kind = self.kind_of(&piece, time.start);
            let name = &reading.names[piece.name];
            let module = reading.module_around(&piece);
            let time = self.aligned(&time);
            match bars.last_mut() {
                Some(last) if last.kind == kind && last.name == name && last.module == module => {
                    last.time.end = time.end;
                }
                _ => bars.push(Bar {
                    kind,
                    name,
                    is_named: kind == TimeKind::Compute,
                    operator: reading.text(piece.operator),
                    module,
                    step: None,
                    asked_at: time.start,
                    time,
                }),
            }
        }
        bars
    }

    /// The kernels that overlap `time` and communicate nothing, in the order of their starts.
    pub fn device_bars(&self, time: Range<JobTime>) -> impl Iterator<Item = Bar<'a>> + use<'a> {
        /// This many kernels may start on other streams while one is running.
        const LOOK_BACK: usize = 256;
        let kernels = &self.detail.reading.device.kernels.raw;
        let start = self.on_own_clock(time.start);
        let end = self.on_own_clock(time.end);
        let first = kernels.partition_point(|kernel| kernel.time.start < start);
        let past_last = kernels.partition_point(|kernel| kernel.time.start < end).max(first);
        let near = kernels[first.saturating_sub(LOOK_BACK)..past_last].iter();
        let shown = near.filter(move |kernel| kernel.kind != KernelKind::Communication && kernel.time.end > start);
        let timeline = *self;
        shown.map(move |kernel| timeline.kernel_bar(kernel))
    }

    /// The scopes that began in one of the process's steps, in order.
    pub fn scopes(&self, step: StepIndex) -> Vec<Scope<'a>> {
        let reading = &self.detail.reading;
        let time = &reading.marks.steps[step].time;
        let first = reading.scopes.partition_point(|scope| scope.time.start < time.start);
        let mut scopes = Vec::new();
        for scope in reading.scopes[first..].iter().take_while(|scope| scope.time.start < time.end) {
            scopes.push(Scope {
                name: scope.annotation.map_or(Scope::BACKWARD, |name| &reading.names[name]),
                time: self.aligned(&scope.time),
                is_in_module: scope.is_in_module,
                is_backward: scope.annotation.is_none(),
            });
        }
        scopes
    }

    /// The module of the kernel that carried one of the process's calls.
    pub fn module_of(&self, call: &CollectiveCall) -> Option<&'a str> {
        self.detail.module_of(call)
    }

    fn kind_of(&self, piece: &Piece, start: RankTime) -> TimeKind {
        let reading = &self.detail.reading;
        let has_kernels = reading.device.has_kernels();
        match piece.activity {
            Activity::Compute if !has_kernels => TimeKind::Compute,
            Activity::Compute | Activity::Launch => TimeKind::Host,
            Activity::Host if reading.marks.has_operators_at(start) => TimeKind::Host,
            Activity::Host | Activity::Untraced => TimeKind::Untraced,
            Activity::DataLoading => TimeKind::DataLoading,
            Activity::Gc => TimeKind::Gc,
            Activity::Stall | Activity::Pause => TimeKind::Stall,
            Activity::Wait if has_kernels => TimeKind::Blocked,
            Activity::Wait => TimeKind::Waiting,
        }
    }

    fn kernel_bar(&self, kernel: &Kernel) -> Bar<'a> {
        let reading = &self.detail.reading;
        Bar {
            kind: kernel.kind.time_kind(),
            name: &reading.names[kernel.name],
            is_named: kernel.kind != KernelKind::Merged,
            operator: reading.text(kernel.shown_operator()),
            module: reading.text(kernel.module),
            step: kernel.step,
            asked_at: self.job.align(self.process, kernel.asked_at()),
            time: self.aligned(&kernel.time),
        }
    }

    fn aligned(&self, time: &Range<RankTime>) -> Range<JobTime> {
        self.job.align(self.process, time.start)..self.job.align(self.process, time.end)
    }

    /// The inverse of aligning. Clocks drift so little that each correction leaves under a thousandth of the error.
    fn on_own_clock(&self, time: JobTime) -> RankTime {
        let mut guess = self.job.process(self.process).start();
        for _ in 0..4 {
            guess = guess + (time - self.job.align(self.process, guess));
        }
        guess
    }
}
