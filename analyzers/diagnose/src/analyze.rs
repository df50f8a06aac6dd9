//! The whole diagnosis on one screen: what changed, the verdict, then where a step's time goes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use marey_format::Trace;
use marey_format::internal::{Nanos, WarningKind};
use marey_graph::{Job, SegmentKind, Selection, median};
use marey_text::{count, numbered, paragraph, percent, table, time};
use serde::Serialize;

use crate::blocks::{Block, merge};
use crate::bottlenecks::{Bottleneck, Gains, bottlenecks, gains};
use crate::critical_path::{KindShare, Totals, kind_in_words, paths};
use crate::history::{Attempt, StepTime, history};
use crate::onsets::{Onset, onsets};
use crate::peers::Peers;
use crate::sampling::{marked_steps, stretches};
use crate::stragglers::Stragglers;
use crate::wall_time::WallTime;
use crate::{Error, mean, ratio, share};

/// The path of a long run is taken from about this many steps, to bound its time and memory.
const MOST_PATHS: usize = 500;
/// They are taken in stretches of this many, since single steps at a stride could fall in with a periodic pause.
const STRETCH: usize = 50;
const SHOWN_CHANGES: usize = 3;

#[derive(Debug, Serialize)]
pub struct Analysis {
    #[serde(flatten)]
    pub stragglers: Stragglers,
    /// Lasting changes in the step time, in order.
    pub changes: Vec<Onset>,
    /// Null if the trace marks no steps.
    pub wall_time: Option<WallTime>,
    pub measured_step_ns: Nanos,
    pub warm_up_steps: Vec<i64>,
    /// The critical path of an average steady step, largest kind first.
    pub path: Vec<KindShare>,
    /// Empty where there is a straggler, which comes first and distorts the rest.
    pub bottlenecks: Vec<Bottleneck>,
    /// The ranks at each place of the pipelines, if there are any.
    #[serde(skip)]
    pub stages: Vec<Vec<i32>>,
    /// All that were selected, in order.
    #[serde(skip)]
    pub steps: Vec<StepTime>,
    #[serde(skip)]
    steps_on_path: usize,
    #[serde(skip)]
    is_mostly_light: bool,
}

pub fn analyze(trace: &Trace, selection: &Selection) -> Result<Analysis, Error> {
    Ok(Analysis::of(trace, selection, &selection.blocks(trace)?)?.0)
}

/// What the replay of one block shows.
struct Replayed {
    block: Block,
    steps: Vec<StepTime>,
    /// Here and in `gains`, means per steady step.
    path: Vec<KindShare>,
    gains: Gains,
    steps_on_path: usize,
    light_steps: usize,
    stages: Vec<Vec<i32>>,
}

impl Replayed {
    fn new(job: &Job, index: usize, most_paths: usize) -> Self {
        let steady: Vec<_> = (0..job.steps.len()).filter(|&index| job.steps[index].steady).collect();
        let sampled = sample(&steady, most_paths);
        let peers = Peers::of(job);
        let block = Block::judge(job, &peers, index);
        let is_light = |step: &&marey_graph::JobStep| {
            step.members.iter().any(|&(part, step)| !job.parts[part].profile[step].has_operators)
        };
        Self {
            steps: StepTime::of_selected(job).collect(),
            path: Totals::of(&paths(job, &sampled)).kinds(),
            gains: if block.result.findings.is_empty() { gains(job, &peers) } else { Gains::new() },
            block,
            steps_on_path: sampled.len(),
            light_steps: job.steady_steps().filter(is_light).count(),
            stages: peers.stage_numbers(),
        }
    }
}

/// About `most` of these steps, in stretches that are spread over them.
fn sample(steps: &[usize], most: usize) -> Vec<usize> {
    if steps.len() <= most {
        return steps.to_vec();
    }
    let mut sampled = Vec::new();
    for share in steps.chunks(steps.len().div_ceil(most.div_ceil(STRETCH))) {
        let start = share.len().saturating_sub(STRETCH) / 2;
        sampled.extend(share[start..].iter().take(STRETCH));
    }
    sampled
}

impl Analysis {
    /// Also gives one block of the run to draw, with its job: where the first finding costs most, or else the last.
    pub fn with_job<'a>(trace: &'a Trace, selection: &Selection) -> Result<(Self, Job<'a>, Selection), Error> {
        let mut blocks = selection.blocks(trace)?;
        let (mut analysis, (held, mut job)) = Self::of(trace, selection, &blocks)?;
        let findings = &mut analysis.stragglers.findings;
        let last = blocks.len() - 1;
        let shown = findings.first().map_or(last, |first| first.worst_block);
        if shown != held {
            drop(job);
            job = Job::new(trace, &blocks[shown])?;
        }
        if last > 0 && !findings.is_empty() {
            // An edit holds for one block's job only.
            for own in Stragglers::of(&job, &Peers::of(&job)).findings {
                let is_same = |ranks: &[i32]| own.ranks.iter().all(|rank| ranks.contains(rank));
                if let Some(merged) = findings.iter_mut().find(|it| it.cause == own.cause && is_same(&it.ranks)) {
                    merged.fix = own.fix;
                }
            }
        }
        Ok((analysis, job, blocks.swap_remove(shown)))
    }

    /// Also gives the job of the block that was replayed last, with its index. Only one block's is held at a time.
    fn of<'a>(
        trace: &'a Trace,
        selection: &Selection,
        blocks: &[Selection],
    ) -> Result<(Self, (usize, Job<'a>)), Error> {
        let history = history(trace, selection)?;
        let attempt = history.last().ok_or(marey_graph::Error::Empty)?;
        let stretches = stretches(blocks, attempt);
        let edge_count: usize = stretches.iter().map(|stretch| stretch.len().min(2)).sum();
        let most_paths = (MOST_PATHS / edge_count.max(1)).max(STRETCH);

        let mut held = None;
        let mut replay = |index: usize| -> Result<Replayed, Error> {
            held = None;
            let (_, job) = held.insert((index, Job::new(trace, &blocks[index])?));
            let mut replayed = Replayed::new(job, index, most_paths);
            if blocks.len() > 1 {
                replayed.block.forget_fixes();
            }
            Ok(replayed)
        };
        let mut replayed = Vec::new();
        for stretch in stretches {
            let mut first = replay(stretch.start)?;
            if stretch.len() == 1 {
                replayed.push(first);
                continue;
            }
            let mut last = replay(stretch.end - 1)?;
            let between = stretch.start + 1..stretch.end - 1;
            if first.block.agrees_with(&last.block) {
                let skipped: Vec<_> = blocks[between].iter().flat_map(|block| marked_steps(block, attempt)).collect();
                let steady = skipped.iter().filter(|step| step.steady).count();
                first.block.skipped_steps = steady / 2;
                last.block.skipped_steps = steady - steady / 2;
                first.steps.extend(skipped);
                replayed.push(first);
            } else {
                replayed.push(first);
                for index in between {
                    replayed.push(replay(index)?);
                }
            }
            replayed.push(last);
        }
        let held = held.ok_or(marey_graph::Error::Empty)?;

        let steps: Vec<_> = replayed.iter().flat_map(|block| block.steps.iter().copied()).collect();
        let steady: Vec<_> = steps.iter().filter(|step| step.steady).map(|step| step.duration).collect();
        let (mut path, mut gains) = (BTreeMap::<_, Nanos>::new(), Gains::new());
        for Replayed { block, path: own_path, gains: own_gains, .. } in &replayed {
            let weight = block.stands_for() as f64 / steady.len() as f64;
            for &KindShare { kind, duration_ns } in own_path {
                *path.entry(kind).or_default() += share(duration_ns, weight);
            }
            for (&kind, &gain) in own_gains {
                *gains.entry(kind).or_default() += share(gain, weight);
            }
        }
        let steps_on_path = replayed.iter().map(|block| block.steps_on_path).sum();
        let light_steps: usize = replayed.iter().map(|block| block.light_steps).sum();
        let replayed_steps: usize = replayed.iter().map(|replayed| replayed.block.steady_steps).sum();
        let stages = replayed.last().map(|last| last.stages.clone()).unwrap_or_default();
        let mut path: Vec<_> = path.into_iter().map(|(kind, duration_ns)| KindShare { kind, duration_ns }).collect();
        path.sort_by_key(|part| Reverse(part.duration_ns));

        let mut stragglers = merge(replayed.into_iter().map(|replayed| replayed.block).collect());
        if let Some(text) = history.last().and_then(gaps) {
            stragglers.warnings.add(WarningKind::MissingDetail, text);
        }
        if !stragglers.findings.is_empty() {
            gains.clear();
        }
        let analysis = Self {
            bottlenecks: bottlenecks(gains, mean(steady.iter().copied())),
            stragglers,
            changes: onsets(&history, Some(&held.1), None),
            wall_time: WallTime::of(&history, &steps),
            warm_up_steps: steps.iter().filter(|step| step.warm_up).map(|step| step.number).collect(),
            path,
            stages,
            steps,
            steps_on_path,
            is_mostly_light: light_steps * 2 > replayed_steps,
            measured_step_ns: median(steady).unwrap_or_default(),
        };
        Ok((analysis, held))
    }
}

/// What the recorder saw nothing of, with the remedy.
fn gaps(own: &Attempt) -> Option<&'static str> {
    let processes = own.trace.processes();
    if !processes.iter().all(|process| process.source.is_none() && process.versions.contains_key("torch")) {
        return None;
    }
    if own.entries.is_empty() {
        return Some("no steps were seen, so the whole run counts as one; record with --step-on, or call marey.step()");
    }
    let is_known = own.entries.iter().all(|entry| entry.breaks.is_some()) && own.selection.ranks.is_none();
    (is_known && own.entries.len() > 1 && !own.entries.iter().any(|entry| entry.has_loading)).then_some(
        "no data loader was seen, so any loading counts as the host's time; name yours with --span data_loading=MODULE:FUNCTION",
    )
}

impl Display for Analysis {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let hidden = self.changes.len().saturating_sub(SHOWN_CHANGES);
        if hidden > 0 {
            writeln!(out, "--json lists {}.", count(hidden, "earlier change"))?;
        }
        for change in &self.changes[hidden..] {
            paragraph(out, "", &format!("Changed: {}.", change.text))?;
            writeln!(out)?;
        }
        self.stragglers.write_verdict(out)?;
        for (bottleneck, lead) in self.bottlenecks.iter().zip(["Bottleneck", "Also"]) {
            writeln!(out)?;
            paragraph(out, "", &format!("{lead}: {}.", bottleneck.text))?;
            paragraph(out, "  Try: ", bottleneck.advice)?;
        }
        if let Some(wall_time) = &self.wall_time {
            wall_time.write_losses(out)?;
        }
        writeln!(out)?;
        paragraph(out, "", &self.describe_steps())?;
        let whole = self.path.iter().map(|part| part.duration_ns).sum();
        let rows = self.path.iter().filter(|part| ratio(part.duration_ns, whole) >= 0.005).map(|part| {
            let note = if part.kind == SegmentKind::Untraced && self.is_mostly_light {
                " (light steps record no operators)"
            } else {
                ""
            };
            [
                time(part.duration_ns),
                percent(ratio(part.duration_ns, whole)),
                format!("{}{note}", kind_in_words(part.kind)),
            ]
        });
        table(out, ["time", "share", "<kind"], rows)?;
        self.stragglers.write_waiting(out, 4)
    }
}

impl Analysis {
    fn describe_steps(&self) -> String {
        let steady = self.steps.iter().filter(|step| step.steady).count();
        let mut text = format!("The median step takes {}, over {}", time(self.measured_step_ns), count(steady, "step"));
        if !self.warm_up_steps.is_empty() {
            text += &format!(" (left out as warm-up: {})", numbered("step", &self.warm_up_steps));
        }
        if let Some(wall_time) = self.wall_time.as_ref().filter(|wall_time| wall_time.step_count > 1) {
            let which = match wall_time.step_count {
                all if all == steady => "Their mean is".to_owned(),
                all => format!("Over all {all} steps after warm-up the mean is"),
            };
            let (mean, p99) = (time(wall_time.mean_step_ns), time(wall_time.p99_step_ns));
            text += &format!(". {which} {mean}, and the 99th percentile {p99}");
        }
        match self.steps_on_path {
            all if all == steady => format!("{text}. The critical path, averaged over the steady steps:"),
            some => format!("{text}. The critical path, averaged over {some} steady steps from all over the run:"),
        }
    }
}
