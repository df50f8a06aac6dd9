//! What the late ranks do instead, which is worth saying even where no fix is known.

use std::collections::BTreeMap;

use marey_format::internal::Nanos;
use marey_graph::{RankNumber, TimeKind, mean, median, ratio};
use marey_text::{percent, time};

use crate::data::AverageStep;
use crate::scene::Scene;

/// Each ends the sentence `it spends 5 ms more than the median rank`.
const ACTIVITIES: [(TimeKind, &str); 8] = [
    (TimeKind::Compute, "computing"),
    (TimeKind::Memory, "copying"),
    (TimeKind::DataLoading, "held up by data loading"),
    (TimeKind::Gc, "held up by garbage collection"),
    (TimeKind::Stall, "idle while its host stalls"),
    (TimeKind::Launch, "launching work with nothing computing"),
    (TimeKind::Host, "in host code with nothing computing"),
    (TimeKind::Untraced, "outside anything recorded"),
];
/// An activity is named if a rank spends this share of a step more on it.
const LEAST_EXCESS: f64 = 0.05;

/// Sentences on the ranks that the verdict calls late.
pub(super) fn late_ranks_in_words(scene: &Scene, by_rank: &BTreeMap<RankNumber, AverageStep>) -> Vec<String> {
    let verdict = &scene.analysis.stragglers;
    let step = mean(scene.analysis.steps.iter().filter(|step| step.steady).map(|step| step.duration));
    if verdict.late_ranks.is_empty() {
        return Vec::new();
    }
    let blames = || verdict.ranks.iter().map(|rank| rank.blame_ns);
    let mut sentences = Vec::new();
    for &rank in &verdict.late_ranks {
        let Some(waiting) = verdict.ranks.iter().find(|waiting| waiting.rank == rank) else { continue };
        let share = percent(ratio(waiting.blame_ns, blames().sum()));
        let mut sentence = format!("{share} of the waiting begins with rank {rank}");
        if let Some((excess, activity)) = largest_excess(by_rank, rank)
            && ratio(excess, step) > LEAST_EXCESS
        {
            sentence += &format!(", which spends {} more than the median rank {activity}", time(excess));
        }
        sentences.push(sentence);
    }
    sentences.push(format!("the average rank waits {} of the average step of {}", time(mean(blames())), time(step)));
    sentences
}

fn largest_excess(by_rank: &BTreeMap<RankNumber, AverageStep>, rank: RankNumber) -> Option<(Nanos, &'static str)> {
    let own = by_rank.get(&rank)?;
    // The others compute no less for doing some of it while they wait.
    let spent = |step: &AverageStep, kind| {
        let while_waiting = if kind == TimeKind::Compute { step.work_while_waiting_ns } else { Nanos(0) };
        step.kinds.get(&kind).copied().unwrap_or_default() + while_waiting
    };
    let usual = |kind| median(by_rank.values().map(|times| spent(times, kind))).unwrap_or_default();
    ACTIVITIES.into_iter().map(|(kind, activity)| (spent(own, kind) - usual(kind), activity)).max()
}
