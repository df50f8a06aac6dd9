//! `marey analyze`: the whole diagnosis on one screen. It says what to change, the verdict, and where a step's time
//! goes.

mod replaying;
mod result;
mod sampling;
mod text;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use marey_format::Trace;
use marey_format::internal::{Nanos, WarningKind};
use marey_format::stored::{INJECTED_LIBRARY, MEMORY_SNAPSHOT};
use marey_graph::{Job, Peers, Selection, TimeKind, median, share};

use super::critical_path::KindShare;
use super::stragglers::no_verdict;
use crate::history::{Attempt, WallTime, cost_of_full_steps, find_onsets, read_history, timing_steps};
use crate::look::Steps;
use crate::memory::find_alarms;
use crate::model::{Error, Finding, Together, sorted};
use crate::rules::Context;
use crate::verdict::{judge, merge_blocks, worthwhile_bottlenecks};
use replaying::{HeldJob, ReplayedBlock, replay_run};
pub use result::Analysis;

#[derive(Clone, Copy, Default)]
pub struct AnalyzeOptions {
    /// The text shows every bottleneck and change, and not only the leading ones.
    pub shows_all: bool,
    /// The tokens that one rank trains on in a step.
    pub tokens: Option<f64>,
}

pub fn analyze(trace: &Trace, selection: &Selection) -> Result<Analysis, Error> {
    analyze_with(trace, selection, AnalyzeOptions::default())
}

pub fn analyze_with(trace: &Trace, selection: &Selection, options: AnalyzeOptions) -> Result<Analysis, Error> {
    let blocks = selection.blocks(trace).map_err(Error::from);
    match blocks.and_then(|blocks| analyze_blocks(trace, selection, &blocks, options)) {
        Ok((analysis, _)) => Ok(analysis),
        // A model that does not fit fails before any work is finished.
        Err(empty @ Error::Graph(marey_graph::Error::Empty)) => {
            let alarms = find_alarms(trace, selection).ok().filter(|alarms| alarms.out_of_memory.is_some());
            Ok(Analysis::without_steps(no_verdict(trace, "the job finished no work"), alarms.ok_or(empty)?))
        }
        Err(error) => Err(error),
    }
}

/// Also gives one block of the run to draw, with its job. It is where the first finding costs most, or else the last.
pub fn analyze_for_drawing<'a>(
    trace: &'a Trace,
    selection: &Selection,
) -> Result<(Analysis, Job<'a>, Selection), Error> {
    let mut blocks = selection.blocks(trace)?;
    let (mut analysis, HeldJob { position, mut job }) =
        analyze_blocks(trace, selection, &blocks, AnalyzeOptions { shows_all: true, tokens: None })?;
    let findings = &mut analysis.stragglers.findings;
    let drawn = findings.first().map_or(blocks.len() - 1, |largest| largest.worst_block);
    if drawn != position {
        drop(job);
        job = Job::new(trace, &blocks[drawn])?;
    }
    if blocks.len() > 1 && !findings.is_empty() {
        restore_fixes(findings, &job)?;
    }
    Ok((analysis, job, blocks.swap_remove(drawn)))
}

/// An edit holds for one block's job only, so the findings of a whole run have none.
fn restore_fixes(findings: &mut [Finding], job: &Job) -> Result<(), Error> {
    for in_block in judge(&Context::new(&Peers::new(job)))?.findings {
        let is_same = |of_run: &&mut Finding| {
            of_run.cause == in_block.cause && in_block.ranks.iter().all(|rank| of_run.ranks.contains(rank))
        };
        if let Some(of_run) = findings.iter_mut().find(is_same) {
            of_run.fix = in_block.fix;
        }
    }
    Ok(())
}

fn analyze_blocks<'a>(
    trace: &'a Trace,
    selection: &Selection,
    blocks: &[Selection],
    options: AnalyzeOptions,
) -> Result<(Analysis, HeldJob<'a>), Error> {
    if trace.processes().iter().any(|process| process.source.as_ref().is_some_and(|it| it.format == MEMORY_SNAPSHOT)) {
        return Err(Error::OnlyMemory);
    }
    let history = read_history(trace, selection)?;
    let attempt = history.last().ok_or(marey_graph::Error::Empty)?;
    let (replayed, held) = replay_run(trace, blocks, attempt)?;

    let steps: Vec<_> = replayed.iter().flat_map(|block| block.steps.iter().copied()).collect();
    let steady: Vec<_> = steps.iter().filter(|step| step.steady).map(|step| step.duration).collect();
    let path = mean_path(&replayed, steady.len(), |block| &block.path);
    let path_with_operators = mean_path(&replayed, steady.len(), |block| &block.path_with_operators);
    let steps_on_path = replayed.iter().map(|block| block.steps_on_path).sum();
    // A trace with no marks is one step, which may lack operators without being light.
    let has_light_steps = steps.len() > 1 && replayed.iter().any(|block| block.light_steps > 0);
    let stages = replayed.last().map(|last| last.stages.clone()).unwrap_or_default();

    let weighed = |time: fn(&ReplayedBlock) -> Nanos| -> Nanos {
        replayed.iter().map(|block| share(time(block), block.weight(steady.len()))).sum()
    };
    let mean_step = weighed(|block| block.mean_step);
    let together = together_in_all(&replayed).map(|fixes| Together {
        fixes,
        gain_ns: weighed(|block| block.together.as_ref().map_or(Nanos(0), |together| together.gain_ns)),
    });
    let arithmetic = replayed.iter().find_map(|block| block.arithmetic).unwrap_or_default();
    let has_lost_work = replayed.iter().any(|block| block.has_lost_work);
    // A cause that takes operators to see is taken to be in the other blocks too.
    let share_with_operators: f64 =
        replayed.iter().filter(|block| block.has_operators()).map(|block| block.weight(steady.len())).sum();

    let mut verdicts = Vec::new();
    let mut candidates = Vec::new();
    for block in replayed {
        let weight = block.weight(steady.len());
        verdicts.push(block.verdict);
        for mut candidate in block.candidates {
            let is_seen_in_all = candidate.seen_in == Steps::All;
            candidate.weigh(if is_seen_in_all { weight } else { (weight / share_with_operators).min(1.0) });
            candidates.push(candidate);
        }
    }
    let mut stragglers = merge_blocks(verdicts);
    let measured_step_ns = median(timing_steps(&steps).map(|step| step.duration)).unwrap_or_default();
    let batch_size = trace.processes().iter().find_map(|process| process.batch_size).filter(|&size| size > 0);
    if let Some(text) = unseen_by_recorder(attempt) {
        stragglers.warnings.add(WarningKind::MissingDetail, text);
    }
    let mut bottlenecks = worthwhile_bottlenecks(&candidates, mean_step);
    // The examples are PyTorch's code.
    if trace.processes().iter().any(|process| process.versions.contains_key(INJECTED_LIBRARY)) {
        bottlenecks.iter_mut().for_each(|bottleneck| bottleneck.example = "");
    }
    let analysis = Analysis {
        changes: find_onsets(&history, Some(&held.job), None, &mut stragglers.warnings),
        memory: find_alarms(trace, selection)?,
        stragglers,
        wall_time: WallTime::measure(&history, &steps),
        bottlenecks,
        together,
        efficiency: arithmetic.efficiency(measured_step_ns, batch_size, options.tokens),
        measured_step_ns,
        recording_cost_ns: cost_of_full_steps(&steps),
        mean_step,
        has_operators: share_with_operators > 0.0,
        has_lost_work,
        sizes: candidates.iter().map(|candidate| (candidate.kind(), candidate.size())).collect(),
        has_kernels: held.job.processes().iter().any(|process| process.has_kernels()),
        shows_all: options.shows_all,
        warm_up_steps: steps.iter().filter(|step| step.warm_up).map(|step| step.number).collect(),
        path,
        path_with_operators,
        stages,
        steps,
        steps_on_path,
        has_light_steps,
    };
    Ok((analysis, held))
}

/// The leading fixes, if they are the same in every block.
fn together_in_all(replayed: &[ReplayedBlock]) -> Option<Vec<&'static str>> {
    let fixes = |block: &ReplayedBlock| block.together.as_ref().map(|together| sorted(together.fixes.iter().copied()));
    let first = replayed.first()?;
    replayed.iter().all(|block| fixes(block) == fixes(first)).then_some(first.together.clone()?.fixes)
}

/// The largest kind first.
fn mean_path(
    replayed: &[ReplayedBlock],
    steady_steps: usize,
    path_of: fn(&ReplayedBlock) -> &[KindShare],
) -> Vec<KindShare> {
    let mut by_kind = BTreeMap::<TimeKind, Nanos>::new();
    for block in replayed {
        for part in path_of(block) {
            *by_kind.entry(part.kind).or_default() += share(part.duration_ns, block.weight(steady_steps));
        }
    }
    let mut path: Vec<_> = by_kind.into_iter().map(|(kind, duration_ns)| KindShare { kind, duration_ns }).collect();
    path.sort_by_key(|part| Reverse(part.duration_ns));
    path
}

/// What marey's own recorder saw nothing of, with the remedy.
fn unseen_by_recorder(attempt: &Attempt) -> Option<&'static str> {
    const NO_STEPS: &str =
        "no steps were seen, so the whole run counts as one; record with --step-on, or call marey.step()";
    const NO_LOADER: &str = "no data loader was seen, so any loading counts as the host's time; name yours with --span \
                             data_loading=MODULE:FUNCTION";
    let mut processes = attempt.trace.processes().iter();
    if !processes.all(|process| process.source.is_none() && process.versions.contains_key("torch")) {
        return None;
    }
    let steps = &attempt.steps;
    if steps.is_empty() {
        return Some(NO_STEPS);
    }
    let shows_all_loading = steps.iter().all(|step| step.breaks.is_some()) && attempt.selection.ranks.is_none();
    let has_loading = steps.iter().any(|step| step.has_loading);
    (shows_all_loading && steps.len() > 1 && !has_loading).then_some(NO_LOADER)
}
