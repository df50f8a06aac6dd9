//! Replays the blocks of a run, with only one block's job in memory at a time.

use std::collections::BTreeMap;

use marey_format::Trace;
use marey_format::internal::Nanos;
use marey_graph::{Cores, Error, Job, JobStep, JobStepIndex, Peers, RankNumber, Selection, TimeKind, mean, query};
use rayon::prelude::*;

use super::sampling::{marked_steps, paths_per_block, steps_for_paths, stretches};
use crate::commands::critical_path::KindShare;
use crate::history::{Attempt, StepTime};
use crate::model::Together;
use crate::rules::Context;
use crate::verdict::{Arithmetic, Block, PricedCandidate, price_candidates};

/// What the replay of one block shows.
pub(super) struct ReplayedBlock {
    pub verdict: Block,
    /// Its selected steps, and then those after it that were not replayed.
    pub steps: Vec<StepTime>,
    /// The means per steady step.
    pub path: Vec<KindShare>,
    pub steps_on_path: usize,
    /// The same over those of the steps that have operators, where untraced time is really unexplained.
    pub path_with_operators: Vec<KindShare>,
    pub candidates: Vec<PricedCandidate>,
    pub together: Option<Together>,
    /// Only the first block that has operators is counted.
    pub arithmetic: Option<Arithmetic>,
    /// Over the steps after warm-up.
    pub mean_step: Nanos,
    pub has_lost_work: bool,
    pub light_steps: usize,
    pub stages: Vec<Vec<RankNumber>>,
}

/// The job of the block that was replayed last.
pub(super) struct HeldJob<'a> {
    pub position: usize,
    pub job: Job<'a>,
}

impl ReplayedBlock {
    fn new(job: &Job, position: usize, most_paths: usize, counts_arithmetic: bool) -> Result<Self, Error> {
        let peers = Peers::new(job);
        let context = Context::new(&peers);
        let steady = job.steps().keys().filter(|&step| job.step(step).steady).collect();
        let sampled = steps_for_paths(steady, most_paths);
        let (judged, paths) = Cores::for_processes(job.processes().len()).join(
            || -> Result<_, Error> {
                let verdict = Block::judge(&context, position)?;
                let priced = price_candidates(&context, &verdict.result.findings)?;
                Ok((verdict, priced))
            },
            || mean_paths(job, &sampled),
        );
        let (verdict, (candidates, together)) = judged?;
        let (path, path_with_operators) = paths?;
        Ok(Self {
            candidates,
            together,
            arithmetic: if counts_arithmetic { Arithmetic::count(&context)? } else { None },
            mean_step: mean(job.settled_durations(job.baseline())),
            has_lost_work: job.has_lost_work(),
            steps: StepTime::replayed(job).collect(),
            path,
            path_with_operators,
            steps_on_path: sampled.len(),
            light_steps: job.steady_steps().filter(|step| !step.has_operators).count(),
            stages: peers.stage_numbers(),
            verdict,
        })
    }

    pub(super) fn has_operators(&self) -> bool {
        self.light_steps < self.verdict.steady_steps
    }

    /// Its share of a run that has this many steady steps.
    pub(super) fn weight(&self, steady_steps: usize) -> f64 {
        self.verdict.stands_for() as f64 / steady_steps as f64
    }
}

/// The mean path of these steps, and that of those among them that have operators.
fn mean_paths(job: &Job, steps: &[JobStepIndex]) -> Result<(Vec<KindShare>, Vec<KindShare>), Error> {
    let paths: Vec<_> = steps.par_iter().map(|&step| path_by_kind(job, step)).collect::<Result<_, _>>()?;
    let mean_where = |counts: fn(&JobStep) -> bool| {
        let counted = steps.iter().zip(&paths).filter(|&(&step, _)| counts(job.step(step)));
        let step_count = counted.clone().count() as i64;
        let mut totals = BTreeMap::<TimeKind, Nanos>::new();
        for (&kind, &time) in counted.flat_map(|(_, path)| path) {
            *totals.entry(kind).or_default() += time;
        }
        totals.into_iter().map(|(kind, total)| KindShare { kind, duration_ns: Nanos(total.0 / step_count) }).collect()
    };
    Ok((mean_where(|_| true), mean_where(|step| step.has_operators)))
}

fn path_by_kind(job: &Job, step: JobStepIndex) -> Result<BTreeMap<TimeKind, Nanos>, Error> {
    let mut totals = BTreeMap::<TimeKind, Nanos>::new();
    for segment in query::critical_path(job, step)? {
        *totals.entry(segment.label.kind).or_default() += segment.end - segment.start;
    }
    Ok(totals)
}

/// The blocks that were replayed, in order.
pub(super) fn replay_run<'a>(
    trace: &'a Trace,
    blocks: &[Selection],
    attempt: &Attempt,
) -> Result<(Vec<ReplayedBlock>, HeldJob<'a>), Error> {
    let stretches = stretches(blocks, attempt);
    let mut replayer =
        Replayer { trace, blocks, most_paths: paths_per_block(&stretches), has_arithmetic: false, held: None };
    let mut replayed = Vec::new();
    for stretch in stretches {
        let mut first = replayer.replay(stretch.start)?;
        if stretch.len() == 1 {
            replayed.push(first);
            continue;
        }
        let mut last = replayer.replay(stretch.end - 1)?;
        let between = stretch.start + 1..stretch.end - 1;
        if first.verdict.agrees_with(&last.verdict) {
            let skipped: Vec<_> = blocks[between].iter().flat_map(|block| marked_steps(block, attempt)).collect();
            let steady = skipped.iter().filter(|step| step.steady).count();
            first.verdict.skipped_steps = steady / 2;
            last.verdict.skipped_steps = steady - steady / 2;
            first.steps.extend(skipped);
            replayed.push(first);
        } else {
            replayed.push(first);
            for position in between {
                replayed.push(replayer.replay(position)?);
            }
        }
        replayed.push(last);
    }
    Ok((replayed, replayer.held.ok_or(Error::Empty)?))
}

struct Replayer<'a, 'b> {
    trace: &'a Trace,
    blocks: &'b [Selection],
    most_paths: usize,
    has_arithmetic: bool,
    held: Option<HeldJob<'a>>,
}

impl Replayer<'_, '_> {
    fn replay(&mut self, position: usize) -> Result<ReplayedBlock, Error> {
        // The last job is dropped before the next is read.
        self.held = None;
        let job = Job::new(self.trace, &self.blocks[position])?;
        let mut replayed = ReplayedBlock::new(&job, position, self.most_paths, !self.has_arithmetic)?;
        self.has_arithmetic |= replayed.arithmetic.is_some();
        if self.blocks.len() > 1 {
            replayed.verdict.forget_fixes();
        }
        self.held = Some(HeldJob { position, job });
        Ok(replayed)
    }
}
