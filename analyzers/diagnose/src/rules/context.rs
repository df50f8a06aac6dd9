//! What a rule may look at. The comparisons that several rules need are made once, when one first asks.

use std::sync::OnceLock;

use marey_format::internal::Nanos;
use marey_gpus::Gpu;
use marey_graph::{Cost, Edits, Error, Job, PeerIndex, Peers, ProcessIndex, mean};

use crate::compare::{DeviceLag, Explanation, Lag, Starvation, find_device_lags, find_lags};
use crate::look::{Found, Sample, Step, Steps, Survey, Surveyor, rated_gpu};

pub(crate) struct Context<'a> {
    pub job: &'a Job<'a>,
    pub peers: &'a Peers<'a>,
    /// Set if most ranks are short of CPU.
    pub starvation: Option<Starvation>,
    lags: OnceLock<Vec<Lag>>,
    device_lags: OnceLock<Vec<DeviceLag>>,
    surveyor: OnceLock<Surveyor<'a>>,
    sample: OnceLock<Option<Sample>>,
}

impl<'a> Context<'a> {
    pub(crate) fn new(peers: &'a Peers<'a>) -> Self {
        let starvation = Starvation::find(peers);
        Self {
            job: peers.job,
            peers,
            starvation,
            lags: OnceLock::new(),
            device_lags: OnceLock::new(),
            surveyor: OnceLock::new(),
            sample: OnceLock::new(),
        }
    }

    /// Makes all the comparisons now, so that rules which run side by side neither repeat them nor wait for them.
    pub(crate) fn prepare(&self) -> Result<(), Error> {
        self.lags();
        self.device_lags();
        let (surveyor, sample) = rayon::join(|| self.surveyor().map(drop), || self.sample().map(drop));
        surveyor.and(sample)
    }

    /// Shows `look` the steps of every process, unless a few of them show that it finds next to nothing.
    pub(crate) fn survey(
        &self,
        steps: Steps,
        look: impl Sync + Fn(&Step, &mut Found),
    ) -> Result<Option<Survey>, Error> {
        self.surveyor()?.survey(steps, look)
    }

    pub(crate) fn surveyor(&self) -> Result<&Surveyor<'a>, Error> {
        get_or_try(&self.surveyor, || Surveyor::new(self.peers))
    }

    /// One step with the shapes and types of its operators. The first call reads it from the trace.
    pub(crate) fn sample(&self) -> Result<Option<&Sample>, Error> {
        Ok(get_or_try(&self.sample, || Sample::read(self.peers))?.as_ref())
    }

    /// The ratings of a process's GPU, if the table has them.
    pub(crate) fn gpu(&self, process: ProcessIndex) -> Option<Gpu> {
        rated_gpu(self.job, process)
    }

    /// How much shorter the mean steady step is with these edits. Each call replays the job.
    pub(crate) fn gain(&self, edits: &Edits) -> Result<Nanos, Error> {
        Ok(self.peers.mean_step - mean(self.job.steady_durations(&self.job.replay(edits)?)))
    }

    /// Whether any rank spends a hundredth of the time after warm-up on this cost.
    pub(crate) fn has_cost(&self, cost: Cost) -> bool {
        let least = Nanos(self.job.settled_durations(self.job.baseline()).iter().map(|step| step.0 / 100).sum());
        self.job
            .processes()
            .iter()
            .any(|process| process.profile.iter().map(|step| step.costs[cost]).sum::<Nanos>() > least)
    }

    /// Whether the trace shows both GPUs and the hosts that feed them.
    pub(crate) fn has_hosts_and_gpus(&self) -> bool {
        self.peers.has_kernels && !self.peers.lacks_hosts
    }

    /// DeepSpeed makes the job's collectives itself, so advice on them must speak of its settings.
    pub(crate) fn is_trained_by_deepspeed(&self) -> bool {
        self.job.description(ProcessIndex::FIRST).versions.contains_key("deepspeed")
    }

    /// Whether the times of transfers say nothing of the links, because the threads that make them lack a CPU.
    pub(crate) fn are_transfers_starved(&self) -> bool {
        self.starvation.as_ref().is_some_and(|starvation| starvation.slows_transfers)
    }

    /// The ranks that spend more on some cost than their peers.
    pub(crate) fn lags(&self) -> &[Lag] {
        self.lags.get_or_init(|| {
            let mut lags = find_lags(self.peers);
            // One slow device also makes its rank slower than its peers, and that is no second fault.
            let has_slow_device = |rank| self.device_lags().iter().any(|lag| lag.rank == rank);
            lags.retain(|lag| lag.explanation != Explanation::SlowerAtSameWork || !has_slow_device(lag.rank));
            lags
        })
    }

    pub(crate) fn lags_in(&self, rank: PeerIndex, cost: Cost) -> bool {
        self.lags().iter().any(|lag| lag.rank == rank && lag.cost == cost)
    }

    /// The devices that are slower than the others of their process, the worst first.
    pub(crate) fn device_lags(&self) -> &[DeviceLag] {
        self.device_lags.get_or_init(|| find_device_lags(self.peers))
    }
}

fn get_or_try<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T, Error>) -> Result<&T, Error> {
    if let Some(made) = cell.get() {
        return Ok(made);
    }
    let made = make()?;
    Ok(cell.get_or_init(|| made))
}
