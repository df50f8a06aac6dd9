//! Which ranks are stages of a pipeline, judged by the messages that they pass.

use std::collections::{BTreeMap, BTreeSet};

use crate::base::RankNumber;
use crate::job::Job;
use crate::rank::calls::{CollectiveCall, Pattern};

/// The place of each rank in its pipeline, counted from 0. Ranks that pass messages to each other are one pipeline.
pub(super) fn pipeline_places(job: &Job) -> BTreeMap<RankNumber, usize> {
    let mut partners = message_partners(job);
    let mut places = BTreeMap::new();
    while let Some((&lowest, _)) = partners.first_key_value() {
        let mut pipeline = BTreeSet::new();
        let mut unvisited = vec![lowest];
        while let Some(rank) = unvisited.pop() {
            pipeline.insert(rank);
            unvisited.extend(partners.remove(&rank).unwrap_or_default());
        }
        places.extend(pipeline.into_iter().zip(0..));
    }
    places
}

/// The calls of the steady steps, each with its rank.
pub(super) fn steady_calls<'a>(job: &'a Job) -> impl Iterator<Item = (RankNumber, &'a CollectiveCall)> {
    let steady: BTreeSet<_> = job.steady_steps().map(|step| step.number).collect();
    let all = job.processes().iter().flat_map(|process| process.calls.iter().map(move |call| (process, call)));
    all.filter(move |(process, call)| steady.contains(&process.profile[call.step].number))
        .map(|(process, call)| (process.rank, call))
}

fn message_partners(job: &Job) -> BTreeMap<RankNumber, BTreeSet<RankNumber>> {
    let rings = ring_groups(job);
    let mut partners = BTreeMap::<_, BTreeSet<_>>::new();
    for (rank, call) in steady_calls(job) {
        if call.pattern.is_message()
            && !rings.contains(&call.group.as_deref())
            && let Some(peer) = call.peer.map(RankNumber)
        {
            partners.entry(rank).or_default().insert(peer);
            partners.entry(peer).or_default().insert(rank);
        }
    }
    partners
}

/// The groups in which every rank sends before it has received anything, as in ring attention. In a pipeline only the
/// first stage can do that. The first steady step tells.
fn ring_groups<'a>(job: &'a Job) -> BTreeSet<Option<&'a str>> {
    let mut rings = BTreeSet::new();
    let mut others = BTreeSet::new();
    for member in job.steady_steps().take(1).flat_map(|step| &step.members) {
        let mut messages_by_group = BTreeMap::<_, Vec<_>>::new();
        for call in &job.process(member.process).calls {
            if call.step == member.step && call.pattern.is_message() {
                messages_by_group.entry(call.group.as_deref()).or_default().push(call);
            }
        }
        for (group, messages) in messages_by_group {
            let groups = if sends_before_receiving(&messages) { &mut rings } else { &mut others };
            groups.insert(group);
        }
    }
    &rings - &others
}

fn sends_before_receiving(messages: &[&CollectiveCall]) -> bool {
    let with_pattern = |pattern| messages.iter().filter(move |call| call.pattern == pattern);
    let first_sent = with_pattern(Pattern::Send).map(|call| call.run.start).min();
    let first_received = with_pattern(Pattern::Receive).map(|call| call.run.end).min();
    matches!((first_sent, first_received), (Some(sent), Some(received)) if sent < received)
}
