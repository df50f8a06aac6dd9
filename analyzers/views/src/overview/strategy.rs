//! How the job is split over its ranks, in words.

use std::collections::BTreeMap;

use marey_graph::{Error, JobStepIndex, RankNumber, Split, query};
use marey_text::numbered;

use crate::data::Strategy;
use crate::scene::Scene;

const MOST_GROUPS: usize = 8;

/// The strategies that one step shows, which should be one with operators.
pub(super) fn strategies(scene: &Scene, step: JobStepIndex) -> Result<Vec<Strategy>, Error> {
    let stages = &scene.analysis.stages;
    let mut groups_by_strategy = BTreeMap::<_, Vec<String>>::new();
    for Split { ranks, kind, reason } in query::splits(scene.job, stages, step)? {
        groups_by_strategy.entry((kind.in_words(), reason)).or_default().push(group_in_words(&ranks));
    }
    if scene.has_stages() {
        let groups =
            stages.iter().enumerate().map(|(stage, ranks)| format!("stage {stage}: {}", group_in_words(ranks)));
        groups_by_strategy.insert(("pipeline parallel", "ranks pass messages along a chain"), groups.collect());
    }
    let mut strategies = Vec::new();
    for ((name, reason), mut groups) in groups_by_strategy {
        let group_count = groups.len();
        groups.truncate(MOST_GROUPS);
        strategies.push(Strategy { name, reason, group_count, groups });
    }
    Ok(strategies)
}

/// Groups are mostly strided, and then can be given whole.
fn group_in_words(ranks: &[RankNumber]) -> String {
    if let [first, second, _, _, .., last] = ranks {
        let stride = second.0 - first.0;
        if stride > 1 && ranks.windows(2).all(|pair| pair[1].0 - pair[0].0 == stride) {
            return format!("ranks {first}, {second} … {last}");
        }
    }
    numbered("rank", ranks)
}
