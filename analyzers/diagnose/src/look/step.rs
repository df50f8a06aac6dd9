//! One step of one process, as a rule sees it.

use std::cell::RefCell;
use std::ops::Range;

use marey_format::internal::{Nanos, RankTime};
use marey_gpus::KernelName;
use marey_graph::{
    CallIndex, CollectiveCall, HostPiece, HostScope, HostState, Intervals, Job, KernelIndex, ProcessDetail,
    ProcessIndex, StepIndex, StepProfile, Synchronisation, TimeKind, length,
};
use rustc_hash::FxHashMap;

/// Parts of the names of operators that do arithmetic.
const ARITHMETIC_OPERATORS: [&str; 6] = ["mm", "matmul", "linear", "conv", "attention", "einsum"];

/// A kernel that begins this soon after its launch was not queued.
const JUST_IN_TIME: Nanos = Nanos(50_000);

pub(crate) struct Step<'a> {
    pub process: ProcessIndex,
    pub index: StepIndex,
    /// From the previous mark to its own.
    pub time: Range<RankTime>,
    pub profile: &'a StepProfile,
    pub detail: &'a ProcessDetail,
    pub is_on_gpu: bool,
    /// In the order in which the host asked for it. Collectives are left out.
    pub work: Vec<Work<'a>>,
    /// In order.
    pub waits: Vec<Synchronisation<'a>>,
    pub calls: Vec<(CallIndex, &'a CollectiveCall)>,
    pub scopes: Vec<HostScope<'a>>,
    pub backward: Intervals,
    /// The optimizer's `step` and `zero_grad`.
    pub optimizer: Intervals,
}

/// A kernel or a copy on a GPU, and in a job with no GPU an outermost operator.
pub(crate) struct Work<'a> {
    pub name: &'a str,
    /// These two are empty if it has none.
    pub operator: &'a str,
    pub innermost_operator: &'a str,
    pub by_name: KernelName,
    pub is_copy: bool,
    /// A moment inside the host's call for it.
    pub asked_at: RankTime,
    pub time: Range<RankTime>,
    /// `None` for an operator.
    pub kernel: Option<KernelIndex>,
}

impl Work<'_> {
    pub(crate) fn length(&self) -> Nanos {
        length(&self.time)
    }

    /// Whether it is a copy between the host and the device.
    pub(crate) fn crosses_the_bus(&self) -> bool {
        self.is_copy && (self.name.contains("HtoD") || self.name.contains("DtoH"))
    }
}

impl<'a> Step<'a> {
    /// The steps must be in order.
    pub(super) fn read_all(
        job: &'a Job,
        of: ProcessIndex,
        detail: &'a ProcessDetail,
        indices: &[StepIndex],
    ) -> Vec<Self> {
        let process = job.process(of);
        let mut steps: Vec<_> = indices.iter().map(|&index| Self::new(job, of, detail, index)).collect();
        let position = |step: Option<StepIndex>| indices.binary_search(&step?).ok();
        let mut names = FxHashMap::default();

        for kernel in detail.kernels().filter(|kernel| kernel.kind != TimeKind::Transfer && !kernel.is_merged) {
            let Some(position) = position(kernel.step) else { continue };
            steps[position].work.push(Work {
                name: kernel.name,
                operator: kernel.operator.unwrap_or_default(),
                innermost_operator: kernel.innermost_operator.unwrap_or_default(),
                // Names are interned, and hashing their addresses spares reading a thousand letters.
                by_name: *names.entry(kernel.name.as_ptr()).or_insert_with(|| KernelName::read(kernel.name)),
                is_copy: kernel.kind == TimeKind::Memory,
                // A launch is timed by the end of its call.
                asked_at: kernel.asked_at - Nanos(1),
                time: kernel.time,
                kernel: Some(kernel.index),
            });
        }
        for wait in detail.synchronisations() {
            if let Some(position) = position(process.step_at(wait.time.start)) {
                steps[position].waits.push(wait);
            }
        }
        for (index, call) in process.calls.iter_enumerated().filter(|(_, call)| !call.is_background) {
            if let Some(position) = position(Some(call.step)) {
                steps[position].calls.push((index, call));
            }
        }
        for step in &mut steps {
            step.work.sort_by_key(|work| work.asked_at);
        }
        steps
    }

    fn new(job: &'a Job, of: ProcessIndex, detail: &'a ProcessDetail, index: StepIndex) -> Self {
        let process = job.process(of);
        let time = process.step_time(index);
        let scopes: Vec<_> = detail.host_scopes(time.clone()).collect();
        let times_of = |is_wanted: fn(Option<&str>) -> bool| {
            scopes.iter().filter(|scope| is_wanted(scope.annotation)).map(|scope| scope.time.clone()).collect()
        };
        Self {
            process: of,
            index,
            profile: &process.profile[index],
            detail,
            is_on_gpu: process.has_kernels(),
            work: if process.has_kernels() { Vec::new() } else { operators(detail, time.clone()) },
            waits: Vec::new(),
            calls: Vec::new(),
            backward: times_of(|annotation| annotation.is_none()),
            optimizer: times_of(|annotation| annotation.is_some_and(|name| name.starts_with("Optimizer."))),
            scopes,
            time,
        }
    }

    /// What the host did, in order.
    pub(crate) fn host(&self) -> impl Iterator<Item = HostPiece<'a>> + use<'a> {
        self.detail.host_pieces(self.time.clone())
    }

    /// The host's time in calls into CUDA or HIP, without any in which it waited for the device.
    pub(crate) fn api_calls(&self) -> impl Iterator<Item = HostPiece<'a>> + use<'a> {
        self.host().filter(|piece| piece.is_api_call() && piece.state != HostState::Waiting)
    }

    /// The annotations whose names begin like this, each with the rest of its name.
    pub(crate) fn annotations(&self, start: &str) -> impl Iterator<Item = (&'a str, Range<RankTime>)> {
        self.scopes.iter().filter_map(move |scope| Some((scope.annotation?.strip_prefix(start)?, scope.time.clone())))
    }

    /// The work that the host asked for during `time`.
    pub(crate) fn work_in(&self, time: &Range<RankTime>) -> &[Work<'a>] {
        let later = &self.work[self.work.partition_point(|work| work.asked_at < time.start)..];
        &later[..later.partition_point(|work| work.asked_at < time.end)]
    }

    /// How long the GPU stood idle for kernels that the host launched during `time`, and that then began at once.
    pub(crate) fn starved_in(&self, time: &Range<RankTime>) -> Nanos {
        let mut free_at = time.start;
        let mut starved = Nanos(0);
        for work in self.work_in(time) {
            if work.time.start - work.asked_at < JUST_IN_TIME {
                starved += (work.time.start - free_at).max(Nanos(0));
            }
            free_at = free_at.max(work.time.end);
        }
        starved
    }

    /// Makes a test of a name into a test of work, which reads each distinct name only once.
    pub(crate) fn by_name(&self, test: impl Fn(&str) -> bool) -> impl Fn(&Work) -> bool {
        let known = RefCell::new(FxHashMap::default());
        move |work| *known.borrow_mut().entry(work.name.as_ptr()).or_insert_with(|| test(work.name))
    }

    pub(crate) fn work_named(&self, test: impl Fn(&str) -> bool) -> impl Iterator<Item = &Work<'a>> {
        let test = self.by_name(test);
        self.work.iter().filter(move |work| test(work))
    }

    pub(crate) fn calls_in(&self, time: &Range<RankTime>) -> &[(CallIndex, &'a CollectiveCall)] {
        let later = &self.calls[self.calls.partition_point(|(_, call)| call.launch < time.start)..];
        &later[..later.partition_point(|(_, call)| call.launch < time.end)]
    }

    pub(crate) fn waits_in(&self, time: &Range<RankTime>) -> &[Synchronisation<'a>] {
        let later = &self.waits[self.waits.partition_point(|wait| wait.time.start < time.start)..];
        &later[..later.partition_point(|wait| wait.time.start < time.end)]
    }

    pub(crate) fn is_in_backward(&self, moment: RankTime) -> bool {
        self.backward.position_at(moment).is_some()
    }

    pub(crate) fn is_in_optimizer(&self, moment: RankTime) -> bool {
        self.optimizer.position_at(moment).is_some()
    }
}

fn operators(detail: &ProcessDetail, time: Range<RankTime>) -> Vec<Work<'_>> {
    let mut is_arithmetic = FxHashMap::default();
    let mut work = Vec::new();
    for piece in detail.host_pieces(time) {
        let (Some(name), HostState::Working) = (piece.operator, piece.state) else { continue };
        let does_arithmetic = || ARITHMETIC_OPERATORS.iter().any(|part| name.contains(part));
        let is_arithmetic = *is_arithmetic.entry(name.as_ptr()).or_insert_with(does_arithmetic);
        work.push(Work {
            name,
            operator: name,
            innermost_operator: name,
            by_name: KernelName { is_arithmetic, precision: None },
            is_copy: false,
            asked_at: piece.time.start,
            time: piece.time,
            kernel: None,
        });
    }
    work
}
