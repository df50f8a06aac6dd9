//! Work that is shared out badly: between peers, with another one heaviest in each step, or between stages.

use std::collections::BTreeMap;
use std::sync::Arc;

use marey_format::internal::Nanos;
use marey_graph::{Edits, OperatorTotal, StepProfile, median};
use marey_text::{numbered, time};

use crate::findings::{Cause, Description, Persistence, sorted};
use crate::peers::Peers;
use crate::suspects::{EXACT_THRESHOLD, FEWEST_STEPS, Suspect, reshape, set_cost};
use crate::work::WorkComparison;
use crate::{mean, ratio, share};

/// Forward and backward passes that vary together this closely follow the length of their inputs.
const TOGETHER: f64 = 0.9;

/// A stage that works this many times as long as the others is more than a little uneven.
pub(crate) const UNEVEN_STAGE: f64 = 1.5;

pub(crate) struct UnevenWork {
    /// Each without its suspects.
    classes: Vec<Vec<usize>>,
    /// For each rank, the steps in which it has clearly the most.
    pub heaviest: BTreeMap<usize, Vec<usize>>,
    /// Means over the steps, in the class where they are furthest apart.
    most: Nanos,
    usual: Nanos,
    evidence: String,
}

impl UnevenWork {
    pub(crate) fn find(peers: &Peers, suspects: &[Suspect]) -> Option<Self> {
        let is_sound = |&rank: &usize| suspects.iter().all(|it| it.rank != rank || it.cost != peers.work());
        let classes = peers.classes.iter().map(|class| class.iter().copied().filter(is_sound).collect::<Vec<_>>());
        let mut found: Vec<_> = classes.filter_map(|class| Self::among(peers, class)).collect();
        found.sort_by_key(|uneven| uneven.most - uneven.usual);
        let mut worst = found.pop()?;
        for other in found {
            worst.classes.extend(other.classes);
            worst.heaviest.extend(other.heaviest);
        }
        Some(worst)
    }

    fn among(peers: &Peers, class: Vec<usize>) -> Option<Self> {
        let (cost, steps) = (peers.work(), peers.ranks[0].steps.len());
        if class.len() < 2 || steps < FEWEST_STEPS {
            return None;
        }
        let profile = |rank: usize, step: usize| peers.ranks[rank].steps[step].1;
        let (mut heaviest, mut pairs, mut means) = (BTreeMap::<_, Vec<_>>::new(), Vec::new(), Vec::new());
        for step in 0..steps {
            let mut ranked = class.clone();
            ranked.sort_by_key(|&rank| profile(rank, step).costs[cost]);
            let (top, middle) = (ranked[ranked.len() - 1], ranked[(ranked.len() - 1) / 2]);
            let (most, even) =
                (profile(top, step).costs[cost], mean(ranked.iter().map(|&it| profile(it, step).costs[cost])));
            means.push((most, even));
            if most - even >= share(peers.median_step, EXACT_THRESHOLD) {
                heaviest.entry(top).or_default().push(step);
                pairs.push([profile(top, step), profile(middle, step)]);
            }
        }
        if heaviest.len() < 2 || pairs.len() < FEWEST_STEPS {
            return None;
        }
        let comparison = WorkComparison::of(pairs, cost, "a middling rank".to_owned());
        let evidence = if comparison.cause() == Cause::MoreWork {
            format!("on the heaviest rank, {}", comparison.evidence())
        } else {
            let profiles: Vec<_> =
                class.iter().flat_map(|&rank| (0..steps).map(move |step| profile(rank, step))).collect();
            let (names, correlation) =
                vary_together(&profiles).filter(|&(_, it)| peers.lacks_hosts && it >= TOGETHER)?;
            format!(
                "input sizes are not recorded, but {} and {} vary together (correlation {correlation:.2}), as they do \
                 with the length of sequences",
                names[0], names[1]
            )
        };
        let (most, usual) = (mean(means.iter().map(|it| it.0)), mean(means.iter().map(|it| it.1)));
        Some(Self { classes: vec![class], heaviest, most, usual, evidence })
    }

    pub(crate) fn fix(&self, peers: &Peers, edits: &mut Edits) {
        for class in &self.classes {
            match peers.lacks_hosts {
                true => even_out_kernels(peers, class, edits),
                false => spread(peers, class, 0..peers.ranks[0].steps.len(), edits),
            }
        }
    }

    pub(crate) fn describe(&self, peers: &Peers) -> Description {
        let ranks: Vec<_> = self.heaviest.keys().map(|&rank| peers.ranks[rank].number).collect();
        Description {
            claim: format!("{} take turns to have the most work, and the others wait", numbered("rank", &ranks)),
            remedy: "spreading the work",
            behind: sorted(self.heaviest.values().flatten().copied()),
            persistence: Persistence::Moving,
            evidence: vec![
                format!(
                    "a step's heaviest rank works {}, against a mean of {} on its peers",
                    time(self.most),
                    time(self.usual)
                ),
                self.evidence.clone(),
            ],
            advice: "Even out sequence lengths between ranks and microbatches, by packing or by bucketing.",
        }
    }
}

/// The two kinds of kernel that take the most time, and how closely their totals follow each other.
fn vary_together(profiles: &[&StepProfile]) -> Option<([Arc<str>; 2], f64)> {
    let mut totals: Vec<_> = sum_by_name(profiles.iter().copied()).into_iter().collect();
    totals.sort_by_key(|(_, total)| total.time);
    let names = [totals.pop()?.0, totals.pop()?.0];
    let [a, b] = names.each_ref().map(|name| {
        let time = |profile: &&StepProfile| {
            profile.kernels.iter().find(|it| it.0 == *name).map_or(0.0, |it| it.1.time.0 as f64)
        };
        let mean = profiles.iter().map(time).sum::<f64>() / profiles.len() as f64;
        profiles.iter().map(|profile| time(profile) - mean).collect::<Vec<_>>()
    });
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    Some((names, dot(&a, &b) / (dot(&a, &a) * dot(&b, &b)).sqrt()))
}

fn sum_by_name<'a>(profiles: impl Iterator<Item = &'a StepProfile>) -> BTreeMap<Arc<str>, OperatorTotal> {
    let mut totals = BTreeMap::<_, OperatorTotal>::new();
    profiles
        .flat_map(|profile| &profile.kernels)
        .for_each(|(name, total)| *totals.entry(name.clone()).or_default() += *total);
    totals
}

/// Where a kernel is a whole pass over one microbatch, each takes the mean of its kind on these ranks.
pub(crate) fn even_out_kernels(peers: &Peers, ranks: &[usize], edits: &mut Edits) {
    let steps = || ranks.iter().flat_map(|&rank| &peers.ranks[rank].steps);
    let totals = sum_by_name(steps().map(|&(_, profile)| profile)).into_iter();
    let lengths: BTreeMap<_, _> =
        totals.map(|(name, total)| (name, Nanos(total.time.0 / total.calls.max(1)))).collect();
    for part in sorted(steps().map(|&(part, _)| part)) {
        edits.parts.entry(part).or_default().kernel_lengths.clone_from(&lengths);
    }
}

/// Work cannot be removed, only shared. Gives these ranks their mean in each of these steps.
pub(crate) fn spread(peers: &Peers, ranks: &[usize], steps: impl IntoIterator<Item = usize>, edits: &mut Edits) {
    let cost = peers.work();
    let mut work: Vec<_> = ranks.iter().map(|&rank| peers.ranks[rank].each_step(|step| step.costs[cost])).collect();
    for step in steps {
        let even = mean(work.iter().map(|own| own[step]));
        work.iter_mut().for_each(|own| own[step] = even);
        even_out_phases(peers, ranks, step, edits);
    }
    ranks.iter().zip(work).for_each(|(&rank, work)| set_cost(edits, peers, rank, cost, work));
}

/// Equal totals are not enough: a rank that has more before one collective holds up the others there.
pub(crate) fn even_out_phases(peers: &Peers, ranks: &[usize], step: usize, edits: &mut Edits) {
    let Some(shape) = peers.phases(ranks, step, |lengths| mean(lengths.iter().copied())) else { return };
    ranks.iter().for_each(|&rank| reshape(edits, peers, rank, step, &shape));
}

pub(crate) struct StageImbalance {
    /// Those of the heaviest stage.
    pub ranks: Vec<usize>,
    /// For each stage, a step's work on its middling rank.
    work: Vec<Nanos>,
    heaviest: usize,
    evidence: String,
}

impl StageImbalance {
    pub(crate) fn find(peers: &Peers, suspects: &[Suspect]) -> Option<Self> {
        let work_of = |rank: usize| mean(peers.ranks[rank].each_step(|step| step.costs[peers.work()]));
        let middling = |stage: &Vec<usize>| median(stage.iter().map(|&rank| (work_of(rank), rank)));
        let (work, middling): (Vec<_>, Vec<_>) = peers.stages.iter().filter_map(middling).unzip();
        let heaviest = (0..work.len()).max_by_key(|&stage| work[stage])?;
        let (ranks, even) = (peers.stages[heaviest].clone(), mean(work.iter().copied()));
        let is_slow = suspects.iter().any(|it| it.rank == middling[heaviest] && it.cost == peers.work());
        if is_slow || work[heaviest] - even < share(peers.mean_step, EXACT_THRESHOLD) {
            return None;
        }
        let (_, other) = median((0..work.len()).filter(|&stage| stage != heaviest).map(|stage| (work[stage], stage)))?;
        let [own, other] = [heaviest, other].map(|stage| &peers.ranks[middling[stage]]);
        let pairs = own.steps.iter().zip(&other.steps).map(|(own, other)| [own.1, other.1]);
        let comparison = WorkComparison::of(pairs, peers.work(), format!("rank {}", other.number));
        // One rank with too much to do looks just like one on a slow machine, unless its operators tell.
        let evidence = match (comparison.cause(), ranks.len()) {
            (Cause::MoreWork, _) => comparison.evidence(),
            (Cause::SlowDevice, _) | (_, 1) if comparison.has_sizes() || ranks.len() == 1 => return None,
            (_, count) if ranks.iter().all(|&rank| work_of(rank) > even) => {
                format!("each of that stage's {count} ranks works longer than the mean, so it is no one machine")
            }
            _ => return None,
        };
        Some(Self { ranks, work, heaviest, evidence })
    }

    pub(crate) fn is_lopsided(&self) -> bool {
        let others = self.work.iter().enumerate().filter(|&(stage, _)| stage != self.heaviest);
        median(others.map(|(_, &work)| work))
            .is_some_and(|usual| ratio(self.work[self.heaviest], usual) >= UNEVEN_STAGE)
    }

    pub(crate) fn fix(&self, peers: &Peers, edits: &mut Edits) {
        let even = mean(self.work.iter().copied());
        for (stage, &work) in peers.stages.iter().zip(&self.work) {
            for &(part, profile) in stage.iter().flat_map(|&rank| &peers.ranks[rank].steps) {
                edits.parts.entry(part).or_default().scale(profile.number, peers.work(), ratio(even, work));
            }
        }
    }

    pub(crate) fn describe(&self, peers: &Peers) -> Description {
        let ranks: Vec<_> = self.ranks.iter().map(|&rank| peers.ranks[rank].number).collect();
        let (stage, work) = (self.heaviest, self.work[self.heaviest]);
        let each: Vec<_> = self.work.iter().take(16).map(|&work| time(work)).collect();
        Description {
            claim: format!(
                "stage {stage} ({}) has {} more work a step than the stages' mean, and the others wait",
                numbered("rank", &ranks),
                time(work - mean(self.work.iter().copied()))
            ),
            remedy: "evening out the stages",
            behind: (0..peers.ranks[0].steps.len()).collect(),
            persistence: Persistence::Persistent,
            evidence: vec![format!("work in a step, from stage 0: {}", each.join(", ")), self.evidence.clone()],
            advice: "Move layers from that stage to the others. The last also computes the logits and the loss.",
        }
    }
}
