//! A job: the skeletons of its recordings, joined.

use std::collections::BTreeMap;

use marey_format::Trace;
use marey_format::internal::{Nanos, Process, RankTime, Recording, WarningKind, Warnings};
use rayon::prelude::*;

use crate::clocks::{ClockFit, Clocks, JobTime};
use crate::costs::Edits;
use crate::doubts;
use crate::job_steps::{self, JobStep};
use crate::matching::{self, Meeting};
use crate::part::Part;
use crate::reduction::{self, Made};
use crate::replay::{Replay, Rerun};
use crate::selection::Selection;
use crate::skeleton::Skeleton;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Format(#[from] marey_format::Error),
    #[error("the trace has no rank {asked}; its ranks are from {lowest} to {highest}")]
    NoSuchRank { asked: i32, lowest: i32, highest: i32 },
    #[error("the trace has none of the steps asked for; its steps are from {first} to {last}")]
    NoSuchStep { first: i64, last: i64 },
    #[error("the detail before step {first_whole} was retired, to keep within --max-size; ask for later steps")]
    Retired { first_whole: i64 },
    #[error("the trace holds no finished work to analyse; `marey check` says whether it is damaged")]
    Empty,
    #[error("the files of rank {0} changed while they were analysed; try again")]
    Changed(i32),
    #[error("{0}")]
    Engine(String),
}

pub struct Job<'a> {
    pub trace: &'a Trace,
    /// Ordered by rank, then by time.
    pub parts: Vec<Part>,
    pub steps: Vec<JobStep>,
    /// The trace's own, the damage met while reading it, and what was left out here.
    pub warnings: Warnings,
    /// Why the graph may not be the whole story. A verdict needs there to be none.
    pub doubts: Warnings,
    pub(crate) meetings: Vec<Meeting>,
    pub(crate) clocks: Clocks,
    /// Some ranks of the job are not in the analysis.
    lacks_ranks: bool,
    /// The replay with no edit.
    pub recorded: Replay,
}

impl<'a> Job<'a> {
    /// Holds the rows of only as many recordings at once as there are threads, and the graphs of only so many.
    pub fn new(trace: &'a Trace, selection: &Selection) -> Result<Self, Error> {
        Self::within_budget(trace, selection, reduction::KEPT_ROWS)
    }

    /// It keeps the graphs of about this many rows, and makes the others again when they are needed.
    pub fn within_budget(trace: &'a Trace, selection: &Selection, rows: usize) -> Result<Self, Error> {
        let made = reduction::make_parts(&selection.narrow(trace)?.into(), &selection.processes(trace)?, rows)?;
        Self::join(trace, selection, made)
    }

    /// Also gives what `extract` finds in each part's recording, which for that is read with all its columns.
    pub fn with_extracts<T: Send>(
        trace: &'a Trace,
        selection: &Selection,
        extract: impl Sync + Fn(&Recording) -> T,
    ) -> Result<(Self, Vec<T>), Error> {
        let narrowed = selection.narrow(trace)?;
        let read = |process| {
            let recording = narrowed.read(process)?;
            Ok::<_, Error>(((process, extract(&recording)), Part::of(process, recording)))
        };
        let (mut extracts, parts): (BTreeMap<_, _>, Vec<_>) =
            selection.processes(trace)?.into_par_iter().map(read).collect::<Result<_, _>>()?;
        let job = Self::join(trace, selection, parts)?;
        let extracts = job.parts.iter().filter_map(|part| extracts.remove(&part.process)).collect();
        Ok((job, extracts))
    }

    fn join(trace: &'a Trace, selection: &Selection, read: Vec<Made>) -> Result<Self, Error> {
        let (parts, damage): (Vec<_>, Vec<_>) = read.into_iter().unzip();
        let mut parts: Vec<Part> = parts.into_iter().flatten().collect();
        if parts.iter().any(|part| part.marks.marked) {
            parts.retain(|part| part.marks.marked);
        }
        let steps = job_steps::collect(&parts, selection);
        let (first, last) = steps.first().zip(steps.last()).ok_or(Error::Empty)?;
        if !steps.iter().any(|step| step.selected) {
            return Err(Error::NoSuchStep { first: first.number, last: last.number });
        }
        matching::groups::infer(&mut parts);
        let meetings = matching::propose(&parts, trace.processes());
        let clocks = Clocks::fit(&parts, trace.processes(), &meetings);
        let meetings = matching::verify(meetings, &parts, &clocks);
        let mut warnings = trace.typed_warnings().clone();
        warnings.extend(damage.into_iter().flatten());
        let recorded = Replay::default();
        let lacks_ranks = parts.chunk_by(|a, b| a.rank == b.rank).count() < doubts::world_size(trace);
        let mut job = Self {
            trace,
            parts,
            steps,
            warnings,
            doubts: Warnings::default(),
            meetings,
            clocks,
            lacks_ranks,
            recorded,
        };

        job.recorded = job.replay(&Edits::default());
        let durations: Vec<_> = job.recorded.durations().collect();
        let first_kept = trace.processes().iter().filter_map(Process::first_whole_step).max();
        doubts::leave_out_lossy_steps(&mut job);
        let uneven = job_steps::classify(&mut job.steps, &job.parts, &durations, first_kept);
        if uneven > 0 {
            job.warnings.add(
                WarningKind::StepsLeftOut,
                format!(
                    "{uneven} step(s) are left out of the figures, because some rank lacks them or has another detail"
                ),
            );
        }
        doubts::note(&mut job);
        Ok(job)
    }

    /// Replays the job with edited costs. Only the edited parts are reduced again.
    pub fn replay(&self, edits: &Edits) -> Replay {
        self.with_skeletons(edits, |skeletons| Replay::run(self, skeletons, edits))
    }

    pub fn rerun(&self, edits: &Edits) -> Rerun {
        self.with_skeletons(edits, |skeletons| {
            let replay = Replay::run(self, skeletons, edits);
            let calls_of = |(skeleton, &first): (&&Skeleton, &usize)| {
                let times = &replay.times[first..];
                skeleton.call_nodes.iter().map(|call| times[call.start]..times[call.end]).collect()
            };
            Rerun { calls: skeletons.iter().zip(&replay.firsts).map(calls_of).collect(), replay }
        })
    }

    fn with_skeletons<T>(&self, edits: &Edits, run: impl FnOnce(&[&Skeleton]) -> T) -> T {
        let edited = reduction::reduce_edited(self.trace, &self.parts, edits);
        let skeletons = edited.iter().zip(&self.parts).map(|(edited, part)| edited.as_ref().unwrap_or(&part.skeleton));
        run(&skeletons.collect::<Vec<_>>())
    }

    /// The same as [`Self::replay`], on the ranks' whole graphs.
    #[cfg(feature = "sketch")]
    pub fn replay_unreduced(&self, edits: &Edits) -> Replay {
        let whole = |(index, part): (usize, &Part)| part.detail().reduce(edits, index, true);
        let graphs: Vec<_> = self.parts.iter().enumerate().map(whole).collect();
        Replay::run(self, &graphs.iter().collect::<Vec<_>>(), edits)
    }

    /// The ranks that have a step, in order.
    pub fn ranks(&self) -> Vec<i32> {
        let mut ranks: Vec<_> = self.parts.iter().map(|part| part.rank).collect();
        ranks.dedup();
        ranks
    }

    /// What [`crate::JobTime`] counts from, on the lowest rank's clock.
    pub fn origin(&self) -> RankTime {
        self.clocks.origin
    }

    /// The rank's clock minus the lowest rank's at its first step, if it could be fitted.
    pub fn clock_offset(&self, rank: i32) -> Option<Nanos> {
        let first = self.parts.partition_point(|part| part.rank < rank);
        let part = self.parts.get(first).filter(|part| part.rank == rank)?;
        Some(self.clock(first)?.offset_at(part.start()))
    }

    pub fn clock(&self, part: usize) -> Option<ClockFit> {
        self.clocks.of(part)
    }

    /// Whether work that ran is missing from the graph.
    pub fn has_lost_work(&self) -> bool {
        self.doubts.has_data_loss()
    }

    pub fn has_device_work(&self) -> bool {
        self.parts.iter().any(Part::has_device_work)
    }

    pub fn steady_steps(&self) -> impl Iterator<Item = &JobStep> + Clone {
        self.steps.iter().filter(|step| step.steady)
    }

    /// The durations of the steady steps in a replay. There is at least one.
    pub fn steady_durations(&self, replay: &Replay) -> Vec<Nanos> {
        self.steps.iter().zip(replay.durations()).filter(|(step, _)| step.steady).map(|(_, length)| length).collect()
    }

    /// The same for the steady steps and those that a break from training interrupts.
    pub fn settled_durations(&self, replay: &Replay) -> Vec<Nanos> {
        self.steps.iter().zip(replay.durations()).filter(|(step, _)| step.settled).map(|(_, length)| length).collect()
    }

    pub fn is_steady(&self, part: usize, step: usize) -> bool {
        let number = self.parts[part].profile[step].number;
        self.steps.binary_search_by_key(&number, |step| step.number).is_ok_and(|index| self.steps[index].steady)
    }

    /// Whether all members of a communication were found. Only then can its waiting be told from its transfer.
    pub(crate) fn is_matched(&self, meeting: usize) -> bool {
        let members = &self.meetings[meeting];
        let (part, call) = (&self.parts[members[0].part], members[0].of(&self.parts));
        if call.pattern.is_message() {
            return members.len() > 1;
        }
        let groups = &self.trace.processes()[part.process].groups;
        match call.group.as_deref().and_then(|name| groups.get(name)).map(|group| group.ranks.len()) {
            Some(size @ 1..) => members.len() >= size,
            _ => members.len() > 1 && !self.lacks_ranks,
        }
    }

    /// When a part began to record, if that was with this step. What it did before is not known.
    pub(crate) fn recording_start(&self, part: usize, step: usize) -> Option<JobTime> {
        let marked = &self.parts[part].marks.steps[step];
        let is_start = marked.opens_window && !self.parts[part].lacks_host();
        is_start.then(|| self.clocks.align(part, marked.time.start))
    }

    /// The number of the window of one of a part's steps.
    pub(crate) fn window_of(&self, part: usize, step: usize) -> usize {
        self.parts[part].marks.steps[step].window
    }
}
