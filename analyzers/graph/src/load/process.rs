//! What is kept of one process: always its skeleton and profile, and its detail while there is room.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use marey_format::Trace;
use marey_format::internal::{RankTime, Recording, Ticket, Warning, WarningKind, matches};
use serde::{Deserialize, Serialize};
use typed_index_collections::TiVec;

use crate::base::{CallIndex, Cores, Error, ProcessIndex, RankNumber, StepIndex, StepNumber};
use crate::edit::Edits;
use crate::rank::calls::CollectiveCall;
use crate::rank::detail::{Built, ProcessDetail};
use crate::rank::graph::{Keep, Skeleton};
use crate::rank::marks::Marks;
use crate::rank::profile::StepProfile;
use crate::rank::throttling::Throttling;
use crate::rank::unseen::unseen_kernels;

pub(crate) type Processes = TiVec<ProcessIndex, JobProcess>;

/// One recorded process. A rank that recorded several times has several.
#[derive(Debug, Serialize, Deserialize)]
pub struct JobProcess {
    /// Its position in [`Trace::processes`].
    pub index_in_trace: usize,
    pub rank: RankNumber,
    /// Never empty.
    pub profile: TiVec<StepIndex, StepProfile>,
    /// In the order of their launches.
    pub calls: TiVec<CallIndex, CollectiveCall>,
    /// Its skeleton with no edit.
    pub skeleton: Skeleton,
    pub throttling: Throttling,
    /// The devices that ran any kernel.
    pub devices: BTreeSet<i32>,
    /// Only its device was recorded.
    pub lacks_host: bool,
    /// It has the scheduler's counters, which tell sleep from work.
    pub has_cpu_times: bool,
    /// The counters tell a stall from time in the run queue.
    pub has_run_queue: bool,
    /// Its graph may lack waits between streams. A replay with edits can then end too early.
    pub may_lack_stream_waits: bool,
    pub(crate) marks: Marks,
    /// The size of its graph. If the graph is built again and has another size, the files have changed.
    pub(super) node_count: usize,
    #[serde(skip)]
    detail: OnceLock<Arc<ProcessDetail>>,
    /// Where the detail can be read again. It is set whenever that is dropped.
    #[serde(skip)]
    source: Option<Arc<Trace>>,
    /// Held while the detail is read to be kept, so that threads which need it at once read it only once.
    #[serde(skip)]
    loading: Mutex<()>,
}

/// The outcome of reading one process.
#[derive(Serialize, Deserialize)]
pub(crate) struct Loaded {
    /// `None` if it has no step.
    pub process: Option<JobProcess>,
    pub damage: Vec<Warning>,
}

impl Loaded {
    pub(super) fn new(index_in_trace: usize, recording: &Recording, cores: Cores) -> Self {
        let rank = RankNumber(recording.process.rank);
        let mut damage = recording.damage.clone();
        let throttling = Throttling::read(&recording.tables);
        let Built { detail, calls, profile } = ProcessDetail::build(&recording.tables, cores);
        let reading = &detail.reading;
        let (skeleton, (unseen, may_lack_stream_waits)) = cores.join(
            // With no edit, it does not matter what the job will call this process.
            || (!profile.is_empty()).then(|| detail.reduce(&Edits::default(), ProcessIndex::FIRST, Keep::NeededNodes)),
            || (unseen_kernels(&recording.tables), reading.device.may_lack_stream_waits()),
        );
        damage.extend(unseen.map(|unseen| unseen.warning));
        if let count @ 1.. = reading.marks.left_out {
            let text =
                format!("rank {rank}: {count} step(s) are left out, because their times or numbers are out of order");
            damage.push(Warning::new(WarningKind::DamagedFile, text));
        }
        let Some(skeleton) = skeleton else { return Self { process: None, damage } };
        let process = JobProcess {
            index_in_trace,
            rank,
            profile,
            calls,
            skeleton,
            throttling,
            devices: reading.device.streams.iter().map(|stream| stream.device).collect(),
            lacks_host: reading.lacks_host,
            has_cpu_times: !reading.scheduling.periods.is_empty(),
            has_run_queue: reading.scheduling.has_run_queue,
            may_lack_stream_waits,
            marks: reading.marks.clone(),
            node_count: detail.graph.times.len(),
            detail: Arc::new(detail).into(),
            source: None,
            loading: Mutex::default(),
        };
        Self { process: Some(process), damage }
    }
}

impl JobProcess {
    pub fn has_kernels(&self) -> bool {
        !self.devices.is_empty()
    }

    /// The step that holds this moment.
    pub fn step_at(&self, time: RankTime) -> Option<StepIndex> {
        self.marks.step_at(time)
    }

    /// From the previous mark to this step's own.
    pub fn step_time(&self, step: StepIndex) -> Range<RankTime> {
        self.marks.steps[step].time.clone()
    }

    /// False if one step stands for its whole recording.
    pub fn is_marked(&self) -> bool {
        self.marks.is_marked
    }

    pub fn step_numbered(&self, number: StepNumber) -> Option<StepIndex> {
        self.profile.binary_search_by_key(&number, |step| step.number).ok()
    }

    /// When its first step began.
    pub(crate) fn start(&self) -> RankTime {
        self.marks.steps[StepIndex::FIRST].time.start
    }

    /// Its kernels, host and graph. If they were dropped, this reads the process's files again and keeps the result.
    pub fn load_detail(&self) -> Result<&Arc<ProcessDetail>, Error> {
        if let Some(detail) = self.detail.get() {
            return Ok(detail);
        }
        // The lock guards no data, so a thread that was interrupted while it held the lock has broken nothing.
        let _loading = self.loading.lock().unwrap_or_else(PoisonError::into_inner);
        let detail = self.load_detail_briefly()?;
        Ok(self.detail.get_or_init(|| detail))
    }

    /// Like [`Self::load_detail`], but what has to be read is not kept.
    pub fn load_detail_briefly(&self) -> Result<Arc<ProcessDetail>, Error> {
        if let Some(detail) = self.detail.get() {
            return Ok(detail.clone());
        }
        let source = self.source.as_ref().ok_or(Error::Changed(self.rank.0))?;
        Ok(Arc::new(rebuild_detail(&*source.read_times(self.index_in_trace)?, self.node_count)?))
    }

    /// Whether a factor for this pattern would change anything. This may read the process's files again.
    pub fn search_names(&self, pattern: &str) -> Result<bool, Error> {
        let fits_a_call = self.calls.iter().any(|call| matches(pattern, &call.op));
        Ok(fits_a_call || self.load_detail_briefly()?.has_name_like(pattern))
    }

    pub(super) fn drop_detail(&mut self, source: &Arc<Trace>) {
        self.detail = OnceLock::new();
        self.source = Some(source.clone());
    }

    /// What another machine needs to read this process. `None` if its detail is in memory here.
    pub(super) fn ticket_for_detail(&self) -> Option<Ticket> {
        if self.detail.get().is_some() {
            return None;
        }
        self.source.as_ref()?.ticket(self.index_in_trace)
    }
}

/// Builds a detail again, from rows that once gave a graph of `node_count` nodes.
pub(super) fn rebuild_detail(recording: &Recording, node_count: usize) -> Result<ProcessDetail, Error> {
    let detail = ProcessDetail::build(&recording.tables, Cores::OneEach).detail;
    if detail.graph.times.len() != node_count {
        return Err(Error::Changed(recording.process.rank));
    }
    Ok(detail)
}
