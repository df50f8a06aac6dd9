//! What is kept of one recording: always its skeleton and profile, and its graph while there is room.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use marey_format::Trace;
use marey_format::internal::{Nanos, RankTime, Recording, Warning, WarningKind, matches};
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use crate::bars::BarKind;
use crate::calls::Call;
use crate::costs::{Cost, Edits};
use crate::device::{WorkKind, stream_waits};
use crate::job::Error;
use crate::marks::Marks;
use crate::observed::Observed;
use crate::profile::{StepProfile, Throttling};
use crate::rank_graph::RankGraph;
use crate::reduction::{Made, give_up};
use crate::skeleton::Skeleton;
use crate::unseen::unseen_work;

/// A rank that recorded several times has several.
#[derive(Debug, Serialize, Deserialize)]
pub struct Part {
    /// Index into [`Trace::processes`].
    pub process: usize,
    pub rank: i32,
    /// Never empty.
    pub profile: Vec<StepProfile>,
    /// With no edit.
    pub skeleton: Skeleton,
    /// In the order of their launches.
    pub calls: Vec<Call>,
    pub throttling: Throttling,
    pub(crate) marks: Marks,
    devices: BTreeSet<i32>,
    has_device_work: bool,
    lacks_host: bool,
    has_readings: bool,
    has_run_queue: bool,
    may_lack_stream_waits: bool,
    node_count: usize,
    #[serde(skip)]
    detail: OnceLock<Box<Detail>>,
    /// Where the detail can be read again. It is set whenever that is dropped.
    #[serde(skip)]
    source: Option<Arc<Trace>>,
}

/// As large as the recording's events.
#[derive(Debug)]
pub(crate) struct Detail {
    pub observed: Observed,
    pub graph: RankGraph,
}

/// A piece of work on a device.
pub struct Task<'a> {
    pub name: &'a str,
    pub operator: Option<&'a str>,
    /// Compute, memory or transfer.
    pub kind: BarKind,
    /// It stands for a run of a `light` step's kernels.
    pub is_merged: bool,
    /// Index into [`Part::profile`]; `None` if no step waits for it.
    pub step: Option<usize>,
    pub asked_at: RankTime,
    pub busy: Nanos,
}

impl Detail {
    /// The rows must be those that a graph of so many nodes was made from.
    pub(crate) fn again(recording: Recording, node_count: usize) -> Result<Self, Error> {
        let (observed, calls, mut profile) = Observed::of(recording.tables);
        let graph = RankGraph::of(&observed, &calls, &mut profile);
        (graph.times.len() == node_count)
            .then_some(Self { observed, graph })
            .ok_or(Error::Changed(recording.process.rank))
    }

    pub(crate) fn reduce(&self, edits: &Edits, index: usize, keeps_all: bool) -> Skeleton {
        self.graph.reduce(&self.observed, edits, index, keeps_all)
    }
}

impl Part {
    pub(crate) fn of(process: usize, recording: Recording) -> Made {
        let (rank, mut damage) = (recording.process.rank, recording.damage);
        damage.extend(unseen_work(&recording.tables).map(|unseen| unseen.warning));
        let throttling = Throttling::of(&recording.tables);
        let (observed, calls, mut profile) = Observed::of(recording.tables);
        if observed.marks.left_out > 0 {
            let count = observed.marks.left_out;
            let text =
                format!("rank {rank}: {count} step(s) are left out, because their times or numbers are out of order");
            damage.push(Warning::new(WarningKind::DamagedFile, text));
        }
        let part = (!profile.is_empty()).then(|| {
            let graph = RankGraph::of(&observed, &calls, &mut profile);
            let skeleton = graph.reduce(&observed, &Edits::default(), 0, false);
            Self {
                process,
                rank,
                profile,
                skeleton,
                calls,
                throttling,
                marks: observed.marks.clone(),
                devices: observed.device.streams.iter().map(|stream| stream.device).collect(),
                has_device_work: !observed.device.works.is_empty(),
                lacks_host: observed.lacks_host,
                has_readings: !observed.scheduling.intervals.is_empty(),
                has_run_queue: observed.scheduling.has_run_queue,
                may_lack_stream_waits: stream_waits::may_be_missing(&observed.device),
                node_count: graph.times.len(),
                detail: Box::new(Detail { observed, graph }).into(),
                source: None,
            }
        });
        (part, damage)
    }

    pub(crate) fn drop_detail(&mut self, source: &Arc<Trace>) {
        (self.detail, self.source) = (OnceLock::new(), Some(source.clone()));
    }

    /// The trace that its detail is in, if it does not hold that, and the size of its graph.
    pub(crate) fn absent_detail(&self) -> Option<(&Trace, usize)> {
        self.source.as_deref().filter(|_| self.detail.get().is_none()).map(|source| (source, self.node_count))
    }

    /// Once asked for, it stays.
    #[inline]
    pub(crate) fn detail(&self) -> &Detail {
        self.detail.get_or_init(|| Box::new(self.read_detail()))
    }

    /// For a look that leaves memory as it was.
    pub(crate) fn with_detail<T>(&self, look: impl FnOnce(&Detail) -> T) -> T {
        match self.detail.get() {
            Some(detail) => look(detail),
            None => look(&self.read_detail()),
        }
    }

    fn read_detail(&self) -> Detail {
        let read = || {
            let source = self.source.as_ref().ok_or(Error::Changed(self.rank))?;
            Detail::again(source.read_times(self.process)?, self.node_count)
        };
        read().unwrap_or_else(|error| give_up(error))
    }

    #[inline]
    pub(crate) fn observed(&self) -> &Observed {
        &self.detail().observed
    }

    pub fn tasks(&self) -> impl Iterator<Item = Task<'_>> {
        self.observed().device.works.iter().map(|work| Task {
            name: &self.observed().names[work.name],
            operator: self.text(work.outermost_operator.or(work.operator)),
            kind: match work.kind {
                WorkKind::Compute | WorkKind::Merged => BarKind::Compute,
                WorkKind::Memory => BarKind::Memory,
                WorkKind::Communication => BarKind::Transfer,
            },
            is_merged: work.kind == WorkKind::Merged,
            step: work.step.filter(|_| !work.is_background),
            asked_at: work.asked_at(),
            busy: work.busy,
        })
    }

    /// The index of the step that holds this moment.
    pub fn step_at(&self, time: RankTime) -> Option<usize> {
        self.marks.step_at(time)
    }

    /// The host's work in this time, with what it spent in the run queue meanwhile.
    pub fn host_work(&self, time: Range<RankTime>) -> Nanos {
        let costs = self.observed().costs(time, |_, _| 1.0);
        costs[Cost::Work] + costs[Cost::RunQueue]
    }

    pub fn has_device_work(&self) -> bool {
        self.has_device_work
    }

    /// Those that did any work.
    pub fn devices(&self) -> BTreeSet<i32> {
        self.devices.clone()
    }

    /// Only its device was recorded.
    pub fn lacks_host(&self) -> bool {
        self.lacks_host
    }

    /// Whether it has the scheduler's counters, which tell sleep from work.
    pub fn has_readings(&self) -> bool {
        self.has_readings
    }

    /// Without it, a stall cannot be told from time in the run queue.
    pub fn has_run_queue(&self) -> bool {
        self.has_run_queue
    }

    /// Whether its graph may lack waits between streams. A replay with edits can then end too early.
    pub fn may_lack_stream_waits(&self) -> bool {
        self.may_lack_stream_waits
    }

    /// Whether a factor for this pattern would change anything.
    pub fn has_name_like(&self, pattern: &str) -> bool {
        self.with_detail(|Detail { observed: Observed { device, timeline, names, .. }, .. }| {
            let on_device =
                device.works.iter().flat_map(|work| [Some(work.name), work.operator, work.outermost_operator]);
            let on_host = timeline.nesting.names();
            let used: FxHashSet<_> = on_device.flatten().chain(on_host).collect();
            let mut texts = used.into_iter().map(|name| &names[name]).chain(self.calls.iter().map(|call| &*call.op));
            texts.any(|name| matches(pattern, name))
        })
    }

    pub(crate) fn start(&self) -> RankTime {
        self.marks.steps[0].time.start
    }
}
