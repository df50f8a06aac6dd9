//! Who is late, and doing what, which is worth saying even where no fix is known.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use marey_diagnose::text::time;
use marey_format::internal::Nanos;
use marey_graph::{BarKind, median};

use crate::rank_time::Split;
use crate::scene::Scene;

const DOINGS: [(BarKind, &str); 7] = [
    (BarKind::Compute, "computing"),
    (BarKind::Memory, "copying"),
    (BarKind::DataLoading, "held up by data loading"),
    (BarKind::Gc, "held up by garbage collection"),
    (BarKind::Stall, "idle while its host stalls"),
    (BarKind::Host, "in host code with nothing computing"),
    (BarKind::Untraced, "outside anything recorded"),
];

/// Sentences. There are none for a pipeline, in which every stage is late for the next.
pub(crate) fn lateness(scene: &Scene, splits: &BTreeMap<i32, Split>) -> Vec<String> {
    let (ranks, step) = (&scene.analysis.stragglers.ranks, scene.analysis.measured_step_ns);
    let all: i64 = ranks.iter().map(|rank| rank.blame_ns.0).sum();
    let mut late: Vec<_> = ranks.iter().filter(|rank| rank.blame_ns.0 > all / 5).collect();
    late.sort_by_key(|rank| Reverse(rank.blame_ns));
    let (mean_wait, blamed) = (Nanos(all / ranks.len() as i64), late.iter().map(|rank| rank.blame_ns.0).sum::<i64>());
    let is_marked = blamed > all / 10 * 7 && late.len() * 2 <= ranks.len();
    if !is_marked || mean_wait.0 <= step.0 / 20 || !scene.job.doubts.is_empty() || scene.has_stages() {
        return Vec::new();
    }
    let lines = late.iter().map(|late| {
        let spent = |split: &Split, kind| split.get(&kind).copied().unwrap_or_default();
        let excess = |&(kind, doing): &(BarKind, &'static str)| {
            let usual = median(splits.values().map(|split| spent(split, kind)))?;
            Some((spent(splits.get(&late.rank)?, kind) - usual, doing))
        };
        let largest = DOINGS.iter().filter_map(excess).max().filter(|(excess, _)| excess.0 > step.0 / 20);
        let why =
            largest.map(|(excess, doing)| format!(", which spends {} more than the median rank {doing}", time(excess)));
        let share = late.blame_ns.0 as f64 * 100.0 / all as f64;
        format!("{share:.0}% of the waiting begins with rank {}{}", late.rank, why.unwrap_or_default())
    });
    lines.chain([format!("the average rank waits {} of a {} step", time(mean_wait), time(step))]).collect()
}
