//! Which ranks share a row, when there are too many for one each.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use marey_format::internal::Nanos;
use marey_graph::{JobStepIndex, RankNumber};
use marey_text::{count, numbered};

use super::lookup::{Member, Scene};

const MOST_UNFOLDED: usize = 16;
const MOST_SINGLED_OUT: usize = 8;
/// Where a whole stage or host is at fault, this many of its ranks say as much as all of them.
const EXAMPLES: usize = 2;
const FOLDED_ROWS: usize = 6;
const LONGEST_LABEL: usize = 16;

/// The rows of a step's Marey graph, from the top. A row never mixes stages.
pub(crate) fn marey_rows(scene: &Scene, step: JobStepIndex) -> Vec<Vec<Member>> {
    let members = scene.members(step);
    if members.len() <= MOST_UNFOLDED {
        return members.into_iter().map(|member| vec![member]).collect();
    }
    let singled_out = ranks_with_own_rows(scene, &members);
    let stages: Vec<_> = members.chunk_by(|a, b| a.stage == b.stage).collect();
    let rows_per_stage = (FOLDED_ROWS / stages.len()).max(1);
    let mut rows = Vec::new();
    for stage in stages {
        for group in chunks_of_hosts(stage, stage.len().div_ceil(rows_per_stage), |member| scene.host(member.process)) {
            let (alone, folded): (Vec<Member>, _) = group.iter().partition(|member| singled_out.contains(&member.rank));
            if !folded.is_empty() {
                rows.push(folded);
            }
            rows.extend(alone.into_iter().map(|member| vec![member]));
        }
    }
    rows
}

/// The members whose hosts are drawn. There is at least one.
pub(crate) fn members_with_own_rows(scene: &Scene, step: JobStepIndex) -> Vec<Member> {
    marey_rows(scene, step).into_iter().filter(|row| row.len() == 1).flatten().collect()
}

/// The ranks that are in a finding, or with which over a tenth of the step's waiting begins. Where there are none, the
/// most blamed rank stands for all, since a folded row shows no host.
fn ranks_with_own_rows(scene: &Scene, members: &[Member]) -> BTreeSet<RankNumber> {
    let culprits = scene.culprits();
    let all_blame: Nanos = members.iter().map(|member| member.waiting.blame).sum();
    let is_blamed = |member: &Member| member.waiting.blame.0 > all_blame.0 / 10;
    let mut notable: Vec<_> =
        members.iter().filter(|member| culprits.contains(&member.rank) || is_blamed(member)).collect();
    if notable.is_empty() {
        notable.extend(members.iter().min_by_key(|member| Reverse(member.waiting.blame)));
    }
    notable.sort_by_key(|member| Reverse(member.waiting.blame));
    if notable.len() > MOST_SINGLED_OUT {
        let blamed_count = notable.iter().filter(|member| is_blamed(member)).count();
        notable.truncate(blamed_count.clamp(EXAMPLES, MOST_SINGLED_OUT - EXAMPLES));
    }
    notable.into_iter().map(|member| member.rank).collect()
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
pub(crate) fn ranks_in_words(ranks: impl IntoIterator<Item = RankNumber>) -> String {
    let ranks: Vec<_> = ranks.into_iter().collect::<BTreeSet<_>>().into_iter().collect();
    let in_full = numbered("rank", &ranks);
    match ranks[..] {
        [first, .., last] if in_full.len() > LONGEST_LABEL => format!("{}, {first}-{last}", count(ranks.len(), "rank")),
        _ => in_full,
    }
}
