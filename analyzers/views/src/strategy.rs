//! How the job is split over its ranks, in words.

use std::collections::BTreeMap;

use marey_diagnose::{Split, splits};
use marey_text::numbered;
use serde::Serialize;

use crate::scene::Scene;

const MOST_GROUPS: usize = 8;

#[derive(Serialize)]
pub(crate) struct Strategy {
    name: &'static str,
    reason: &'static str,
    group_count: usize,
    /// The first few, in words.
    groups: Vec<String>,
}

/// From one step, which should have operators.
pub(crate) fn strategies(scene: &Scene, step: usize) -> Vec<Strategy> {
    let mut found = BTreeMap::<_, Vec<String>>::new();
    for Split { ranks, kind, reason } in splits(scene.job, &scene.analysis.stages, step) {
        found.entry((kind.in_words(), reason)).or_default().push(in_words(&ranks));
    }
    if scene.has_stages() {
        let stages = scene.analysis.stages.iter().enumerate();
        let stages = stages.map(|(stage, ranks)| format!("stage {stage}: {}", in_words(ranks)));
        found.insert(("pipeline parallel", "ranks pass messages along a chain"), stages.collect());
    }
    let strategy = |((name, reason), mut groups): (_, Vec<_>)| {
        let group_count = groups.len();
        groups.truncate(MOST_GROUPS);
        Strategy { name, reason, group_count, groups }
    };
    found.into_iter().map(strategy).collect()
}

/// Groups are mostly strided, and then can be given whole.
fn in_words(ranks: &[i32]) -> String {
    match ranks {
        [first, second, _, _, .., last]
            if ranks.windows(2).all(|pair| pair[1] - pair[0] == second - first) && second - first > 1 =>
        {
            format!("ranks {first}, {second} … {last}")
        }
        _ => numbered("rank", ranks),
    }
}
