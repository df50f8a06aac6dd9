//! A job: the skeletons of its recordings, joined.

use std::collections::BTreeMap;

use marey_format::Trace;
use marey_format::internal::{Nanos, RankTime, Recording, printable};
use rayon::prelude::*;

use crate::clocks::{ClockFit, Clocks};
use crate::costs::Edits;
use crate::job_steps::{self, JobStep};
use crate::matching::{self, Meeting};
use crate::part::Part;
use crate::reduction::{self, Made};
use crate::replay::{Replay, Rerun};
use crate::selection::Selection;
use crate::skeleton::Skeleton;

/// With more of the steady steps' communications unmatched than this, the graph does not describe the job.
const MOST_UNMATCHED: f64 = 0.1;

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
    pub warnings: Vec<String>,
    /// Why the graph may not be the whole story. A verdict needs there to be none.
    pub doubts: Vec<String>,
    pub(crate) meetings: Vec<Meeting>,
    pub(crate) clocks: Clocks,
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
        let meetings = matching::propose(&parts, trace.processes());
        let clocks = Clocks::fit(&parts, trace.processes(), &meetings);
        let meetings = matching::verify(meetings, &parts, &clocks);
        let damage = damage.concat();
        let warnings = trace.warnings().iter().cloned().chain(damage.iter().map(|line| printable(line))).collect();
        let recorded = Replay::default();
        let mut job = Self { trace, parts, steps, warnings, doubts: Vec::new(), meetings, clocks, recorded };

        job.recorded = job.replay(&Edits::default());
        let uneven = job_steps::classify(&mut job.steps, &job.parts, &job.recorded.durations().collect::<Vec<_>>());
        if uneven > 0 {
            job.warnings.push(format!(
                "{uneven} step(s) are left out of the figures, because some rank lacks them or has another detail"
            ));
        }
        job.doubts = job.find_doubts(!damage.iter().all(|line| line.contains("torn")));
        job.warnings.extend(job.doubts.iter().cloned());
        if let ((calls, unmatched @ 1..), true) =
            (job.count_unmatched(), job.doubts.is_empty() && job.ranks().len() > 1)
        {
            job.warnings
                .push(format!("{unmatched} of {calls} communications could not be matched, and count as transfer"));
        }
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

    pub fn is_steady(&self, part: usize, step: usize) -> bool {
        let number = self.parts[part].profile[step].number;
        self.steps.binary_search_by_key(&number, |step| step.number).is_ok_and(|index| self.steps[index].steady)
    }

    /// The number of the window of one of a part's steps.
    pub(crate) fn window_of(&self, part: usize, step: usize) -> usize {
        self.parts[part].marks.steps[step].window
    }

    /// The calls of the steady steps that had other members to meet, and how many of them met none.
    fn count_unmatched(&self) -> (usize, usize) {
        let (mut calls, mut unmatched) = (0, 0);
        for meeting in &self.meetings {
            for member in meeting.iter().filter(|member| self.is_steady(member.part, member.of(&self.parts).step)) {
                let groups = &self.trace.processes()[self.parts[member.part].process].groups;
                let group = member.of(&self.parts).group.as_deref().and_then(|name| groups.get(name));
                if group.is_none_or(|group| group.ranks.len() != 1) {
                    calls += 1;
                    unmatched += usize::from(meeting.len() == 1);
                }
            }
        }
        (calls, unmatched)
    }

    fn find_doubts(&self, damaged: bool) -> Vec<String> {
        let mut doubts = Vec::new();
        let present = self.steady_steps().map(|step| step.members.len()).max().unwrap_or(0);
        let world = self.trace.processes().iter().filter_map(|process| process.world_size).max().unwrap_or(0);
        let world = self.trace.ranks().len().max(world.max(0) as usize);
        if present < world {
            doubts.push(format!(
                "only {present} of {world} ranks are in the analysis, and waiting for the others looks like transfer"
            ));
        }
        if damaged {
            doubts.push("rows are missing, so some work may look like a stall or a wait".to_owned());
        }
        // Operators bound where a thread can have waited, and a device's waits are in its kernels.
        let shows_waits = |part: &Part| {
            part.has_readings() || part.has_device_work() || part.profile.iter().any(|step| !step.operators.is_empty())
        };
        if !self.parts.iter().all(shows_waits) {
            doubts
                .push("the trace lacks operators and CPU times, so waiting cannot be told from other time".to_owned());
        }
        let unfitted = (0..self.parts.len()).filter(|&part| self.clocks.of(part).is_none());
        if let Some(rank) = unfitted.map(|part| self.parts[part].rank).next() {
            doubts.push(format!(
                "the clock of rank {rank} could not be fitted: it shares too few barriers or messages with others"
            ));
        }
        let (calls, unmatched) = self.count_unmatched();
        if present > 1 && calls == 0 {
            doubts.push("the ranks were not seen to communicate, so nothing shows who waits for whom".to_owned());
        } else if present > 1 && unmatched as f64 > calls as f64 * MOST_UNMATCHED {
            doubts.push(format!("{unmatched} of {calls} communications could not be matched with another rank's"));
        }
        if self.recorded.broken_cycles > 0 {
            doubts.push("the ranks' communications contradict each other's order".to_owned());
        }
        doubts
    }
}
