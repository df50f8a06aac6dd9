//! A job: its joined ranks, their replay with no edit, and what to doubt about them.

use std::collections::BTreeMap;

use marey_format::Trace;
use marey_format::internal::{Nanos, Process, RankTime, Recording, WarningKind, Warnings};
use rayon::prelude::*;
use typed_index_collections::{TiSlice, TiVec};

use crate::base::{Error, JobStepIndex, JobTime, ProcessIndex, RankNumber};
use crate::doubts::{find_doubts, leave_out_lossy_steps};
use crate::edit::Edits;
use crate::join::{ClockFit, JobStep, JoinedRanks, StepMember, classify_steps, flag_sampled};
use crate::load::{JobProcess, KEPT_ROWS, Loaded, Selection, load_processes, load_with_extracts, reduce_edited};
use crate::rank::graph::{Keep, Skeleton};
use crate::rank::profile::StepProfile;
use crate::replay::{Decisions, Replay, Rerun, replay};

pub struct Job<'a> {
    ranks: JoinedRanks<'a>,
    baseline: Replay,
    decisions: Decisions,
    warnings: Warnings,
    doubts: Warnings,
}

impl<'a> Job<'a> {
    /// Reads the selected ranks and steps. It holds the rows of only as many processes at once as there are threads.
    pub fn new(trace: &'a Trace, selection: &Selection) -> Result<Self, Error> {
        Self::within_budget(trace, selection, KEPT_ROWS)
    }

    /// Keeps the detail of about this many rows, and reads the other processes again when their detail is needed.
    pub fn within_budget(trace: &'a Trace, selection: &Selection, rows: usize) -> Result<Self, Error> {
        let loaded = load_processes(selection.narrow(trace)?, &selection.processes(trace)?, rows)?;
        Self::join(trace, selection, loaded)
    }

    /// Also gives what `extract` finds in each process's recording, which for that is read with all its columns.
    pub fn with_extracts<T: Send>(
        trace: &'a Trace,
        selection: &Selection,
        extract: impl Sync + Fn(&Recording) -> T,
    ) -> Result<(Self, TiVec<ProcessIndex, T>), Error> {
        let narrowed = selection.narrow(trace)?;
        let chosen = selection.processes(trace)?;
        let (loaded, extracts): (Vec<_>, Vec<_>) = load_with_extracts(&narrowed, &chosen, extract)?.into_iter().unzip();
        let job = Self::join(trace, selection, loaded)?;
        // The job may have left some processes out.
        let mut extracts: BTreeMap<_, _> = chosen.into_iter().zip(extracts).collect();
        let kept = job.processes().iter().filter_map(|process| extracts.remove(&process.index_in_trace)).collect();
        Ok((job, kept))
    }

    fn join(trace: &'a Trace, selection: &Selection, loaded: Vec<Loaded>) -> Result<Self, Error> {
        let mut warnings = trace.typed_warnings().clone();
        let mut processes = TiVec::with_capacity(loaded.len());
        let mut all_damage = Vec::new();
        for Loaded { process, damage } in loaded {
            processes.extend(process);
            all_damage.extend(damage);
        }
        warnings.extend(all_damage);
        let mut ranks = JoinedRanks::new(trace, selection, processes)?;
        let skeletons = ranks.processes.iter().map(|process| &process.skeleton).collect();
        let (baseline, decisions) = replay(&ranks, &skeletons, &Edits::default());

        leave_out_lossy_steps(&mut ranks, &mut warnings);
        let durations: Vec<_> = baseline.durations().collect();
        let first_kept = trace.processes().iter().filter_map(Process::first_whole_step).max();
        let incomplete = classify_steps(&mut ranks.steps, &ranks.processes, &durations, first_kept);
        flag_sampled(&mut ranks.steps.raw, &durations);
        if ranks.processes.iter().any(|process| process.marks.has_untimed_gaps) {
            let text = "some steps are left out of the figures, because the GPU was not timed closely in them";
            warnings.add(WarningKind::StepsLeftOut, text);
        }
        if incomplete > 0 {
            let text = format!(
                "{incomplete} step(s) are left out of the figures, because some rank lacks them or has another detail"
            );
            warnings.add(WarningKind::StepsLeftOut, text);
        }
        let doubts = find_doubts(&ranks, decisions.broken_cycles > 0, &mut warnings);
        Ok(Self { ranks, baseline, decisions, warnings, doubts })
    }

    /// The replay with no edit, which gives back the recording.
    pub fn baseline(&self) -> &Replay {
        &self.baseline
    }

    /// Replays the job with edited costs. The edited processes are reduced again, for which their files may be read.
    pub fn replay(&self, edits: &Edits) -> Result<Replay, Error> {
        Ok(self.replay_each(&[edits])?.swap_remove(0))
    }

    /// Like [`Self::replay`] for each set of edits, but files are read once for all.
    pub fn replay_each(&self, sets: &[&Edits]) -> Result<Vec<Replay>, Error> {
        let edited = reduce_edited(&self.ranks.processes, sets, self.trace().engine())?;
        let replayed = edited
            .into_par_iter()
            .zip(sets)
            .map(|(edited, edits)| replay(&self.ranks, &self.skeletons_with(&edited), edits).0);
        Ok(replayed.collect())
    }

    /// Like [`Self::replay`], and also gives the time of every call.
    pub fn rerun(&self, edits: &Edits) -> Result<Rerun, Error> {
        let edited = reduce_edited(&self.ranks.processes, &[edits], self.trace().engine())?.swap_remove(0);
        let skeletons = self.skeletons_with(&edited);
        let (replay, _) = replay(&self.ranks, &skeletons, edits);
        Ok(Rerun::new(replay, &skeletons))
    }

    /// Like [`Self::replay`], on the processes' whole graphs. This is slow, and is what skeletons are tested against.
    pub fn replay_unreduced(&self, edits: &Edits) -> Result<Replay, Error> {
        let mut graphs = BTreeMap::new();
        for (index, process) in self.processes().iter_enumerated() {
            graphs.insert(index, process.load_detail_briefly()?.reduce(edits, index, Keep::AllNodes));
        }
        let (replay, _) = replay(&self.ranks, &self.skeletons_with(&graphs), edits);
        Ok(replay)
    }

    fn skeletons_with<'s>(&'s self, edited: &'s BTreeMap<ProcessIndex, Skeleton>) -> TiVec<ProcessIndex, &'s Skeleton> {
        let processes = self.processes().iter_enumerated();
        processes.map(|(index, process)| edited.get(&index).unwrap_or(&process.skeleton)).collect()
    }

    /// The durations of the steady steps in a replay. There is at least one.
    pub fn steady_durations(&self, replay: &Replay) -> Vec<Nanos> {
        self.durations_where(replay, |step| step.steady)
    }

    /// The durations of the steady steps, and of those that would be steady but for a break from training.
    pub fn settled_durations(&self, replay: &Replay) -> Vec<Nanos> {
        self.durations_where(replay, |step| step.settled)
    }

    pub fn durations_where(&self, replay: &Replay, counts: impl Fn(&JobStep) -> bool) -> Vec<Nanos> {
        let steps = self.steps().iter().zip(replay.durations());
        steps.filter(|(step, _)| counts(step)).map(|(_, duration)| duration).collect()
    }

    pub fn trace(&self) -> &'a Trace {
        self.ranks.trace
    }

    /// The ranks that have a step, in order.
    pub fn ranks(&self) -> Vec<RankNumber> {
        self.ranks.ranks()
    }

    /// In the order of their ranks, and each rank's in order of time.
    pub fn processes(&self) -> &TiSlice<ProcessIndex, JobProcess> {
        &self.ranks.processes
    }

    pub fn process(&self, process: ProcessIndex) -> &JobProcess {
        &self.ranks.processes[process]
    }

    /// What the trace says about a process: its host, its devices, its groups and the like.
    pub fn description(&self, process: ProcessIndex) -> &'a Process {
        &self.trace().processes()[self.process(process).index_in_trace]
    }

    pub fn has_kernels(&self) -> bool {
        self.processes().iter().any(JobProcess::has_kernels)
    }

    /// In the order of their numbers. Some on either side of the selected steps are among them.
    pub fn steps(&self) -> &TiSlice<JobStepIndex, JobStep> {
        &self.ranks.steps
    }

    pub fn step(&self, step: JobStepIndex) -> &JobStep {
        &self.ranks.steps[step]
    }

    pub fn steady_steps(&self) -> impl Iterator<Item = &JobStep> + Clone {
        self.steps().iter().filter(|step| step.steady)
    }

    pub fn profile(&self, member: StepMember) -> &StepProfile {
        self.ranks.profile(member)
    }

    pub fn is_steady(&self, member: StepMember) -> bool {
        self.ranks.is_steady(member)
    }

    /// What [`JobTime`] counts from, on the lowest rank's clock.
    pub fn origin(&self) -> RankTime {
        self.ranks.clocks.origin
    }

    /// Puts a time of one process on the job's clock.
    #[inline]
    pub fn align(&self, process: ProcessIndex, time: RankTime) -> JobTime {
        self.ranks.align(process, time)
    }

    /// `None` if the process's clock could not be fitted.
    pub fn clock(&self, process: ProcessIndex) -> Option<ClockFit> {
        self.ranks.clocks.fit_of(process)
    }

    /// The rank's clock minus the lowest rank's at its first step, if it could be fitted.
    pub fn clock_offset(&self, rank: RankNumber) -> Option<Nanos> {
        let first = self.processes().partition_point(|process| process.rank < rank);
        let process = self.processes().get(first).filter(|process| process.rank == rank)?;
        Some(self.clock(first)?.offset_at(process.start()))
    }

    /// The trace's own warnings, the damage met while reading it, what was left out here, and the doubts.
    pub fn warnings(&self) -> &Warnings {
        &self.warnings
    }

    /// Why the graph may not be the whole story. A verdict needs there to be none.
    pub fn doubts(&self) -> &Warnings {
        &self.doubts
    }

    /// Whether work that ran is missing from the graph.
    pub fn has_lost_work(&self) -> bool {
        self.doubts.has_data_loss()
    }

    pub(crate) fn joined(&self) -> &JoinedRanks<'a> {
        &self.ranks
    }

    /// Why each node of the baseline got its time.
    pub(crate) fn decisions(&self) -> &Decisions {
        &self.decisions
    }
}
