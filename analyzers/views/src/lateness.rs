//! Who is late, and doing what, which is worth saying even where no fix is known.

use std::collections::BTreeMap;

use marey_format::internal::Nanos;
use marey_graph::{BarKind, median};
use marey_text::time;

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

/// Sentences on the ranks that the verdict calls late.
pub(crate) fn lateness(scene: &Scene, splits: &BTreeMap<i32, Split>) -> Vec<String> {
    let (verdict, step) = (&scene.analysis.stragglers, scene.analysis.measured_step_ns);
    if verdict.late_ranks.is_empty() {
        return Vec::new();
    }
    let all: i64 = verdict.ranks.iter().map(|rank| rank.blame_ns.0).sum();
    let mean_wait = Nanos(all / verdict.ranks.len() as i64);
    let late = verdict.late_ranks.iter().filter_map(|&late| verdict.ranks.iter().find(|rank| rank.rank == late));
    let lines = late.map(|late| {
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
