//! One verdict from those on the blocks of a long run.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use marey_format::internal::{Nanos, WarningKind, Warnings};
use marey_graph::{Edits, Error, RankNumber, StepNumber, ratio, share};
use marey_text::{count, time};

use super::bandwidth::merge_kinds;
use super::judge::judge;
use super::lateness::{late_among, late_at_no_cost};
use crate::compare::thresholds;
use crate::model::{Evidence, Finding, Persistence, RankWaiting, Stragglers, Verdict, is_most, sorted};
use crate::rules::Context;

const MOST_EPISODES: usize = 3;

/// The verdict on some steps of a run.
pub(crate) struct Block {
    pub result: Stragglers,
    pub steady_steps: usize,
    /// The steady steps beside it that were not replayed, and are taken to be like its own.
    pub skipped_steps: usize,
    /// Its position among all the blocks of the run.
    position: usize,
    /// These two are of its steady steps.
    first_step: StepNumber,
    last_step: StepNumber,
    mean_step: Nanos,
    has_doubts: bool,
    has_stages: bool,
}

impl Block {
    pub(crate) fn judge(context: &Context, position: usize) -> Result<Self, Error> {
        let peers = context.peers;
        Ok(Self {
            result: judge(context)?,
            steady_steps: peers.step_count(),
            skipped_steps: 0,
            position,
            first_step: peers.step_numbers.first().copied().unwrap_or_default(),
            last_step: peers.step_numbers.last().copied().unwrap_or_default(),
            mean_step: peers.mean_step,
            has_doubts: !context.job.doubts().is_empty(),
            has_stages: peers.stages.len() > 1,
        })
    }

    /// The number of steady steps whose figures are taken from this block.
    pub(crate) fn stands_for(&self) -> usize {
        self.steady_steps + self.skipped_steps
    }

    /// Whether both have the same verdict, with the same causes on the same ranks.
    pub(crate) fn agrees_with(&self, other: &Self) -> bool {
        self.result.verdict == other.result.verdict && self.culprits() == other.culprits()
    }

    /// Frees the findings' edits, which hold for this block's job only and grow with its steps.
    pub(crate) fn forget_fixes(&mut self) {
        for finding in &mut self.result.findings {
            finding.fix = Edits::default();
        }
    }

    fn culprits(&self) -> Vec<(&str, &[RankNumber])> {
        sorted(self.result.findings.iter().map(|finding| (finding.cause, &finding.ranks[..])))
    }

    fn reason_with_steps(&self) -> String {
        format!("in steps {} to {}, {}", self.first_step, self.last_step, self.result.reason)
    }
}

/// There must be at least one block.
pub(crate) fn merge_blocks(mut blocks: Vec<Block>) -> Stragglers {
    if blocks.len() == 1 {
        return blocks.remove(0).result;
    }
    let found = take_findings(&mut blocks);
    let run = Run::new(blocks);
    let mean_step = run.blocks.iter().map(|block| share(block.mean_step, run.weight(block))).sum();

    let mut findings: Vec<_> = found.into_iter().filter_map(|alike| run.join_findings(alike)).collect();
    findings.sort_by_key(|finding| Reverse(finding.gain_ns));
    let lasting = findings.partition_point(|finding| finding.gain_ns >= share(mean_step, thresholds::EXACT));
    let episodes = findings.split_off(lasting);

    let ranks = run.waiting();
    let can_name_late = !run.blocks.iter().any(|block| block.has_doubts || block.has_stages);
    let late_ranks = if can_name_late { late_among(&ranks, mean_step) } else { Vec::new() };
    let (verdict, reason) = run.verdict(&findings, ranks.len(), &late_ranks);
    Stragglers {
        verdict,
        reason,
        slowdown: Some(ratio(mean_step, run.even_step())),
        findings,
        ranks,
        late_ranks,
        warnings: run.warnings(&episodes),
        collectives: merge_kinds(run.blocks.into_iter().flat_map(|block| block.result.collectives)),
    }
}

struct FindingInBlock {
    /// The block's position in [`Run::blocks`].
    block: usize,
    finding: Finding,
}

/// Groups the blocks' findings that have the same cause on the same ranks. Each group is in the order of the blocks.
fn take_findings(blocks: &mut [Block]) -> Vec<Vec<FindingInBlock>> {
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for (position, block) in blocks.iter_mut().enumerate() {
        for finding in block.result.findings.drain(..) {
            let ranks = if finding.persistence == Persistence::Moving { None } else { Some(finding.ranks.clone()) };
            alike.entry((finding.cause, ranks)).or_default().push(FindingInBlock { block: position, finding });
        }
    }
    alike.into_values().collect()
}

struct Run {
    /// Those that were replayed, in order.
    blocks: Vec<Block>,
    replayed_steps: usize,
    steady_steps: usize,
}

impl Run {
    fn new(blocks: Vec<Block>) -> Self {
        let replayed_steps = blocks.iter().map(|block| block.steady_steps).sum();
        let steady_steps = blocks.iter().map(Block::stands_for).sum();
        Self { blocks, replayed_steps, steady_steps }
    }

    fn weight(&self, block: &Block) -> f64 {
        block.stands_for() as f64 / self.steady_steps as f64
    }

    /// The mean step with all costs spread evenly.
    fn even_step(&self) -> Nanos {
        let part = |block: &Block| block.mean_step.0 as f64 * self.weight(block) / block.result.slowdown.unwrap_or(1.0);
        Nanos(self.blocks.iter().map(part).sum::<f64>() as i64)
    }

    fn verdict(&self, findings: &[Finding], rank_count: usize, late_ranks: &[RankNumber]) -> (Verdict, String) {
        if let Some(block) = self.blocks.iter().find(|block| block.has_doubts) {
            return (Verdict::Inconclusive, block.reason_with_steps());
        }
        if let Some(largest) = findings.first() {
            return (Verdict::Stragglers, largest.text.clone());
        }
        let unsettled: Vec<_> =
            self.blocks.iter().filter(|block| block.result.verdict == Verdict::Inconclusive).collect();
        if unsettled.len() * 4 > self.blocks.len() {
            return (Verdict::Inconclusive, unsettled[0].reason_with_steps());
        }
        let steps = count(self.replayed_steps, "steady step");
        let ranks = count(rank_count, "rank");
        let late = late_at_no_cost(late_ranks);
        (Verdict::Healthy, format!("no rank holds up the others for long, over {steps} on {ranks}{late}"))
    }

    /// The joined finding is told in the words of the block where it cost most.
    fn join_findings(&self, alike: Vec<FindingInBlock>) -> Option<Finding> {
        let all = || alike.iter().map(|found| &found.finding);
        let steps = sorted(all().flat_map(|finding| finding.steps.iter().copied()));
        let ranks = sorted(all().flat_map(|finding| finding.ranks.iter().copied()));
        let hosts = sorted(all().flat_map(|finding| finding.hosts.iter().cloned()));
        let weighted = |found: &FindingInBlock| share(found.finding.gain_ns, self.weight(&self.blocks[found.block]));
        let gain_ns = alike.iter().map(weighted).sum();

        let first = alike.first()?;
        let from_step = if first.block == 0 { first.finding.from_step } else { steps.first().copied() };
        let is_lasting = self.is_lasting(first.block, &steps);

        let FindingInBlock { block, finding: mut worst } =
            alike.into_iter().max_by_key(|found| found.finding.gain_ns)?;
        let block = &self.blocks[block];
        let behind = count(steps.len(), if self.steady_steps > self.replayed_steps { "replayed step" } else { "step" });
        let text = format!("over the whole run it is behind in {behind}, and fixing it gains {} a step", time(gain_ns));
        worst.evidence.push(Evidence { text });
        let persistence = match worst.persistence {
            Persistence::Moving => Persistence::Moving,
            _ if is_lasting => Persistence::Persistent,
            _ => Persistence::Intermittent,
        };
        Some(Finding {
            ranks,
            hosts,
            steps,
            persistence,
            from_step,
            gain_ns,
            text: format!("{}, in steps {} to {}", worst.text, block.first_step, block.last_step),
            worst_block: block.position,
            fix: Edits::default(),
            ..worst
        })
    }

    /// Whether `behind` holds most of the replayed steps since the first of them, which is in this block.
    fn is_lasting(&self, first_block: usize, behind: &[StepNumber]) -> bool {
        let since_block_began: usize = self.blocks[first_block..].iter().map(|block| block.steady_steps).sum();
        let block_start = self.blocks[first_block].first_step;
        let before_onset = behind.first().map_or(0, |onset| onset.0.saturating_sub(block_start.0).max(0) as usize);
        is_most(behind.len(), since_block_began.saturating_sub(before_onset))
    }

    fn waiting(&self) -> Vec<RankWaiting> {
        let mut totals = BTreeMap::new();
        for block in &self.blocks {
            for own in &block.result.ranks {
                let nothing_yet = RankWaiting { wait_ns: Nanos(0), blame_ns: Nanos(0), ..*own };
                let total = totals.entry(own.rank).or_insert(nothing_yet);
                total.wait_ns += share(own.wait_ns, self.weight(block));
                total.blame_ns += share(own.blame_ns, self.weight(block));
                total.clock_error_ns = total.clock_error_ns.max(own.clock_error_ns);
            }
        }
        totals.into_values().collect()
    }

    fn warnings(&self, episodes: &[Finding]) -> Warnings {
        let mut warnings = Warnings::default();
        for block in &self.blocks {
            warnings.add_new_kinds(&block.result.warnings);
        }
        let Self { replayed_steps, steady_steps, .. } = self;
        if steady_steps > replayed_steps {
            let text = format!(
                "{replayed_steps} of {steady_steps} steady steps were replayed. The others take as long as those on both \
                 sides of them, and are taken to be alike; `marey stragglers` replays all"
            );
            warnings.add(WarningKind::StepsLeftOut, text);
        }
        for episode in episodes.iter().take(MOST_EPISODES) {
            warnings
                .add(WarningKind::BriefStraggler, format!("too brief to count for the whole run: {}", episode.text));
        }
        warnings
    }
}
