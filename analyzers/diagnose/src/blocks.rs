//! One verdict from those on the blocks of a long run.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use marey_format::internal::{Nanos, WarningKind, Warnings};
use marey_graph::{Edits, Job};
use marey_text::{count, time};

use crate::bandwidth::{CollectiveKind, MOST_KINDS};
use crate::findings::{Evidence, Finding, Persistence, sorted};
use crate::peers::Peers;
use crate::stragglers::{RankWaiting, Stragglers, Verdict, late_among, most_blamed};
use crate::suspects::EXACT_THRESHOLD;
use crate::{ratio, share};

const MOST_EPISODES: usize = 3;

pub(crate) struct Block {
    pub result: Stragglers,
    /// Of the steady steps.
    first_step: i64,
    last_step: i64,
    pub steady_steps: usize,
    /// The steady steps beside it that were not replayed, and are taken to be like its own.
    pub skipped_steps: usize,
    /// Its place among all blocks of the run.
    index: usize,
    mean_step: Nanos,
    has_doubts: bool,
    has_stages: bool,
}

impl Block {
    pub(crate) fn judge(job: &Job, peers: &Peers, index: usize) -> Self {
        let steady = || job.steady_steps().map(|step| step.number);
        Self {
            result: Stragglers::of(job, peers),
            first_step: steady().min().unwrap_or(0),
            last_step: steady().max().unwrap_or(0),
            steady_steps: steady().count(),
            skipped_steps: 0,
            index,
            mean_step: peers.mean_step,
            has_doubts: !job.doubts.is_empty(),
            has_stages: peers.stages.len() > 1,
        }
    }

    /// The number of steady steps whose figures are taken from this block.
    pub(crate) fn stands_for(&self) -> usize {
        self.steady_steps + self.skipped_steps
    }

    /// Whether both have the same verdict, with the same causes on the same ranks.
    pub(crate) fn agrees_with(&self, other: &Self) -> bool {
        let culprits = |block: &Self| sorted(block.result.findings.iter().map(|it| (it.cause, it.ranks.clone())));
        self.result.verdict == other.result.verdict && culprits(self) == culprits(other)
    }

    /// They hold for this block's job only, and grow with its steps.
    pub(crate) fn forget_fixes(&mut self) {
        for finding in &mut self.result.findings {
            finding.fix = Edits::default();
        }
    }
}

/// There must be at least one.
pub(crate) fn merge(mut blocks: Vec<Block>) -> Stragglers {
    if blocks.len() == 1 {
        return blocks.remove(0).result;
    }
    let steady: usize = blocks.iter().map(|block| block.steady_steps).sum();
    let all_steady: usize = blocks.iter().map(Block::stands_for).sum();
    let weights: Vec<_> = blocks.iter().map(|block| block.stands_for() as f64 / all_steady as f64).collect();
    let mean_step = blocks.iter().zip(&weights).map(|(block, &weight)| share(block.mean_step, weight)).sum();
    let even =
        |(block, weight): (&Block, &f64)| block.mean_step.0 as f64 * weight / block.result.slowdown.unwrap_or(1.0);
    let slowdown = ratio(mean_step, Nanos(blocks.iter().zip(&weights).map(even).sum::<f64>() as i64));
    let (findings, episodes): (Vec<_>, Vec<_>) =
        findings(&mut blocks, &weights).into_iter().partition(|it| it.gain_ns >= share(mean_step, EXACT_THRESHOLD));
    let ranks = ranks(&blocks, &weights);

    let can_name_late = !blocks.iter().any(|block| block.has_doubts || block.has_stages);
    let late_ranks = if can_name_late { late_among(&ranks, mean_step) } else { Vec::new() };
    let in_block =
        |block: &Block| format!("in steps {} to {}, {}", block.first_step, block.last_step, block.result.reason);
    let unsettled: Vec<_> = blocks.iter().filter(|block| block.result.verdict == Verdict::Inconclusive).collect();
    let (verdict, reason) = match (blocks.iter().find(|block| block.has_doubts), findings.first()) {
        (Some(block), _) => (Verdict::Inconclusive, in_block(block)),
        (None, Some(first)) => (Verdict::Stragglers, first.text.clone()),
        (None, None) if unsettled.len() * 4 > blocks.len() => (Verdict::Inconclusive, in_block(unsettled[0])),
        (None, None) => {
            let (steps, ranks) = (count(steady, "steady step"), count(ranks.len(), "rank"));
            (
                Verdict::Healthy,
                format!("no rank holds up the others for long, over {steps} on {ranks}{}", most_blamed(&late_ranks)),
            )
        }
    };
    let mut warnings = Warnings::default();
    for block in &blocks {
        merge_warnings(&mut warnings, &block.result.warnings);
    }
    if all_steady > steady {
        let text = format!(
            "{steady} of {all_steady} steady steps were replayed. The others take as long as those on both sides of \
             them, and are taken to be alike; `marey stragglers` replays all"
        );
        warnings.add(WarningKind::StepsLeftOut, text);
    }
    for episode in episodes.iter().take(MOST_EPISODES) {
        warnings.add(WarningKind::BriefStraggler, format!("too brief to count for the whole run: {}", episode.text));
    }
    Stragglers {
        verdict,
        reason,
        slowdown: Some(slowdown),
        findings,
        ranks,
        late_ranks,
        collectives: collectives(blocks),
        warnings,
    }
}

/// Each block gives the same warnings with other counts, so only those of a new kind are added.
pub(crate) fn merge_warnings(earlier: &mut Warnings, of_block: &Warnings) {
    let new: Vec<_> = of_block.iter().filter(|warning| !earlier.has(warning.kind)).cloned().collect();
    earlier.extend(new);
}

/// Those with the same cause on the same ranks are one. It is told in the words of the block where it cost most.
fn findings(blocks: &mut [Block], weights: &[f64]) -> Vec<Finding> {
    let mut alike = BTreeMap::<_, Vec<(usize, Finding)>>::new();
    for (index, block) in blocks.iter_mut().enumerate() {
        for finding in block.result.findings.drain(..) {
            let ranks = (finding.persistence != Persistence::Moving).then(|| finding.ranks.clone());
            alike.entry((finding.cause, ranks)).or_default().push((index, finding));
        }
    }
    let join = |mut found: Vec<(usize, Finding)>| {
        let (first, all) = (found[0].0, || found.iter().map(|(_, finding)| finding));
        let steps = sorted(all().flat_map(|it| it.steps.iter().copied()));
        let since = blocks[first..].iter().map(|block| block.steady_steps).sum::<usize>();
        let before_onset =
            steps.first().map_or(0, |step| step.saturating_sub(blocks[first].first_step).max(0) as usize);
        let is_lasting = steps.len() * 5 >= since.saturating_sub(before_onset) * 4;
        let from_step = if first == 0 { found[0].1.from_step } else { steps.first().copied() };
        let (ranks, hosts) =
            (sorted(all().flat_map(|it| it.ranks.clone())), sorted(all().flat_map(|it| it.hosts.clone())));
        let gain_ns = found.iter().map(|(block, finding)| share(finding.gain_ns, weights[*block])).sum();
        let summary = format!(
            "over the whole run it is behind in {}, and fixing it gains {} a step",
            count(
                steps.len(),
                if blocks.iter().any(|block| block.skipped_steps > 0) { "replayed step" } else { "step" }
            ),
            time(gain_ns)
        );
        found.sort_by_key(|(_, finding)| finding.gain_ns);
        let (block, mut worst) = found.pop()?;
        worst.evidence.push(Evidence { text: summary });
        let persistence = match worst.persistence {
            Persistence::Moving => Persistence::Moving,
            _ if is_lasting => Persistence::Persistent,
            _ => Persistence::Intermittent,
        };
        let text = format!("{}, in steps {} to {}", worst.text, blocks[block].first_step, blocks[block].last_step);
        Some(Finding {
            ranks,
            hosts,
            steps,
            persistence,
            from_step,
            gain_ns,
            text,
            worst_block: blocks[block].index,
            fix: Edits::default(),
            ..worst
        })
    };
    let mut findings: Vec<_> = alike.into_values().filter_map(join).collect();
    findings.sort_by_key(|finding| Reverse(finding.gain_ns));
    findings
}

fn ranks(blocks: &[Block], weights: &[f64]) -> Vec<RankWaiting> {
    let mut totals = BTreeMap::new();
    for (block, &weight) in blocks.iter().zip(weights) {
        for own in &block.result.ranks {
            let total = totals.entry(own.rank).or_insert(RankWaiting { wait_ns: Nanos(0), blame_ns: Nanos(0), ..*own });
            total.wait_ns += share(own.wait_ns, weight);
            total.blame_ns += share(own.blame_ns, weight);
            total.clock_error_ns = total.clock_error_ns.max(own.clock_error_ns);
        }
    }
    totals.into_values().collect()
}

/// A kind's transfer is the median of its blocks'.
fn collectives(blocks: Vec<Block>) -> Vec<CollectiveKind> {
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for kind in blocks.into_iter().flat_map(|block| block.result.collectives) {
        alike.entry((kind.op.clone(), kind.group_name.clone(), kind.group_size, kind.bytes)).or_default().push(kind);
    }
    let join = |mut kinds: Vec<CollectiveKind>| {
        let count = kinds.iter().map(|kind| kind.count).sum();
        let wait_ns = kinds.iter().map(|kind| share(kind.wait_ns, kind.count as f64 / count as f64)).sum();
        kinds.sort_by_key(|kind| kind.transfer_ns);
        CollectiveKind { count, wait_ns, ..kinds.swap_remove((kinds.len() - 1) / 2) }
    };
    let mut kinds: Vec<_> = alike.into_values().map(join).collect();
    kinds.sort_by_key(|kind| Reverse(kind.transfer_ns.0.saturating_mul(kind.count as i64)));
    kinds.truncate(MOST_KINDS);
    kinds
}
