//! Which ranks share a row, when there are too many for one each.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use marey_format::internal::Nanos;
use marey_text::{count, numbered};

use crate::scene::{Member, Scene};

const MOST_UNFOLDED: usize = 16;
const MOST_SINGLED_OUT: usize = 8;
const FOLDED_ROWS: usize = 6;

/// The rows of a step's Marey graph, from the top. A row never mixes stages.
pub(crate) fn marey_rows(scene: &Scene, step: usize) -> Vec<Vec<Member>> {
    let members = scene.members(step);
    if members.len() <= MOST_UNFOLDED {
        return members.into_iter().map(|member| vec![member]).collect();
    }
    let (culprits, blame) = (scene.culprits().collect::<BTreeSet<_>>(), total_blame(&members));
    let stands_out = |member: &&Member| culprits.contains(&member.rank) || member.waiting.blame.0 > blame.0 / 10;
    let mut notable: Vec<_> = members.iter().filter(stands_out).collect();
    notable.sort_by_key(|member| Reverse(member.waiting.blame));
    // Where a whole stage or host is at fault, two of its ranks say as much as all of them.
    let most = if notable.len() > MOST_SINGLED_OUT { 2 } else { MOST_SINGLED_OUT };
    let mut singled: BTreeSet<_> = notable.iter().take(most).map(|member| member.rank).collect();
    let blamed = notable.iter().filter(|member| member.waiting.blame.0 > blame.0 / 10);
    singled.extend(blamed.take(MOST_SINGLED_OUT - 2).map(|member| member.rank));

    let stages: Vec<_> = members.chunk_by(|a, b| a.stage == b.stage).collect();
    let mut rows = Vec::new();
    for stage in &stages {
        let size = stage.len().div_ceil((FOLDED_ROWS / stages.len()).max(1));
        for group in chunks_of_hosts(stage, size, |member| scene.host(member.part)) {
            let (alone, folded): (Vec<Member>, _) = group.iter().partition(|member| singled.contains(&member.rank));
            rows.extend((!folded.is_empty()).then_some(folded));
            rows.extend(alone.into_iter().map(|member| vec![member]));
        }
    }
    rows
}

pub(crate) fn total_blame(members: &[Member]) -> Nanos {
    members.iter().map(|member| member.waiting.blame).sum()
}

/// Chunks of about this size, which end where a host does if one ends near.
pub(crate) fn chunks_of_hosts<T, H: PartialEq>(mut items: &[T], size: usize, host: impl Fn(&T) -> H) -> Vec<&[T]> {
    let mut chunks = Vec::new();
    while !items.is_empty() {
        let ends_host = |&end: &usize| end >= items.len() || host(&items[end - 1]) != host(&items[end]);
        let end = (size..size + size.div_ceil(2)).find(ends_host).unwrap_or(size);
        let (chunk, rest) = items.split_at(end.min(items.len()));
        chunks.push(chunk);
        items = rest;
    }
    chunks
}

/// Such as `rank 3`, `ranks 0-7` or `15 ranks, 0-60`.
pub(crate) fn label(ranks: impl IntoIterator<Item = i32>) -> String {
    const LONGEST: usize = 16;
    let ranks: Vec<_> = ranks.into_iter().collect::<BTreeSet<_>>().into_iter().collect();
    match (numbered("rank", &ranks), &ranks[..]) {
        (words, [first, .., last]) if words.len() > LONGEST => {
            format!("{}, {first}-{last}", count(ranks.len(), "rank"))
        }
        (words, _) => words,
    }
}
