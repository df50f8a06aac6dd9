//! A dump's entries, one for each communication, with the state that each was really in.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::{NameId, Nanos, RankTime, words};

use crate::readers::communication::operation;
use crate::readers::plain_data::Value;

const MAX_ENTRIES: usize = 1 << 20;

pub(super) struct Entry<'a> {
    /// For the facts that only its row needs.
    pub raw: Value<'a>,
    pub id: Option<i64>,
    pub group: Cow<'a, str>,
    /// The process's own number for the group, by which `pg_status` goes.
    pub group_id: Option<i64>,
    pub backend: &'a str,
    pub op: NameId,
    /// For a message, the places in the group of this rank and of the other.
    pub places: (Option<usize>, Option<usize>),
    /// The group's counts of collectives and of messages. A batch counts as one.
    pub collectives: Option<i64>,
    pub messages: Option<i64>,
    /// Its number among all the group's calls, messages included, where `pg_status` counts by that.
    pub op_id: Option<i64>,
    pub created: RankTime,
    pub progress: Progress,
    is_batch_end: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Progress {
    pub state: State,
    pub started: Option<RankTime>,
    pub completed: Option<RankTime>,
    /// As CUDA's events measured it, under `TORCH_NCCL_ENABLE_TIMING`.
    pub duration: Option<Nanos>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    Scheduled,
    Started,
    Completed,
    /// No longer watched, with no word of its end. Older versions say no more of Gloo's work, nor newer ones of a
    /// backend whose work has no result to wait for.
    Retired,
}

/// Returns them in order, and how many could not be read.
pub(super) fn read<'a>(listed: Value<'a>, status: Value<'a>) -> (Vec<Entry<'a>>, u64) {
    let (mut entries, mut unreadable) = (Vec::new(), 0);
    for raw in listed.items() {
        match Entry::of(raw).filter(|_| entries.len() < MAX_ENTRIES) {
            Some(entry) => entries.push(entry),
            None => unreadable += 1,
        }
    }
    if entries.iter().all(|entry| entry.id.is_some()) {
        entries.sort_by_key(|entry| entry.id);
    }
    forget_earlier_members(&mut entries);
    let knows_gloos_end = entries.iter().any(|it| it.backend == "gloo" && it.progress.state == State::Completed);
    for entry in &mut entries {
        let has_no_end = match entry.backend {
            "gloo" => !knows_gloos_end,
            // These retire work that has timed out, too. The hook that records all other backends never does.
            "nccl" | "xccl" | "" => false,
            _ => entry.progress.state == State::Scheduled,
        };
        if has_no_end && entry.raw.get("retired").integer() == Some(1) {
            entry.progress.state = State::Retired;
        }
    }
    settle_batches(&mut entries, status);
    (entries, unreadable)
}

impl<'a> Entry<'a> {
    fn of(raw: Value<'a>) -> Option<Self> {
        let label = raw.get("profiling_name").text()?;
        let (backend, call) = label.rsplit_once(':').unwrap_or(("", label));
        let (function, ends) = call.split_once(' ').unwrap_or((call, ""));
        let (ours, theirs) = ends.split_once("->").or(ends.split_once("<-")).unwrap_or_default();
        let number = |key| raw.get(key).integer().filter(|&number| number >= 0);
        // JSON has 0 where a pickle has None.
        let time = |key| number(key).filter(|&time| time > 0).map(RankTime);
        let state = match raw.get("state").text()? {
            "scheduled" => State::Scheduled,
            "started" => State::Started,
            "completed" => State::Completed,
            _ => return None,
        };
        let duration = raw.get("duration_ms").float().filter(|&millis| millis >= 0.0);
        let progress = Progress {
            state,
            started: time("time_discovered_started_ns"),
            completed: time("time_discovered_completed_ns"),
            duration: duration.map(|millis| Nanos((millis * 1e6).round() as i64)),
        };
        let collectives = number("collective_seq_id").or_else(|| number("seq_id"));
        let messages = number("p2p_seq_id");
        // PyTorch's hook numbers calls from 0. A backend that records by itself starts at 1, and but for Gloo puts its
        // count of collectives or of messages in `pg_status`.
        let calls = collectives.unwrap_or(0).saturating_add(messages.unwrap_or(0));
        let counts_by_op_id = |op_id: &i64| matches!(backend, "gloo" | "nccl2" | "nccl-lazy") || *op_id < calls;
        Some(Self {
            raw,
            id: number("record_id"),
            group: raw.get("process_group").items().next().unwrap_or(raw.get("pg_id")).name()?,
            group_id: number("pg_id"),
            backend,
            op: operation(function),
            places: (ours.parse().ok(), theirs.parse().ok()),
            collectives,
            messages,
            op_id: number("op_id").filter(counts_by_op_id),
            created: time("time_created_ns")
                .or_else(|| Some(RankTime(time("time_created_us")?.0.checked_mul(1000)?)))?,
            progress,
            is_batch_end: function.ends_with("coalesced"),
        })
    }

    pub(super) fn is_message(&self) -> bool {
        matches!(self.op, words::SEND | words::RECV)
    }

    fn batch(&self) -> (Cow<'a, str>, Option<i64>, Option<i64>) {
        (self.group.clone(), self.collectives, self.messages)
    }
}

/// A group that is reconfigured counts from 1 again, and the dump lists only its new members. So what went before is
/// left out.
fn forget_earlier_members(entries: &mut Vec<Entry>) {
    let mut latest_starts = BTreeMap::new();
    let mut has_begun = BTreeSet::new();
    for (at, entry) in entries.iter().enumerate() {
        if entry.op_id.is_none() || entry.is_message() {
            continue;
        }
        let is_first = has_begun.insert(entry.group.clone());
        if !is_first && entry.collectives == Some(1) {
            latest_starts.insert(entry.group.clone(), at);
        }
    }
    let mut places = 0..;
    entries.retain(|entry| places.next() >= latest_starts.get(&entry.group).copied());
}

/// NCCL's calls in a batch stay `scheduled` for ever. Only the entry that ends the batch has its progress.
fn settle_batches(entries: &mut Vec<Entry>, status: Value) {
    let mut batches = BTreeMap::<_, Vec<usize>>::new();
    for (at, entry) in entries.iter().enumerate() {
        if entry.backend != "gloo" && entry.collectives.is_some() {
            batches.entry(entry.batch()).or_default().push(at);
        }
    }
    let finished: BTreeMap<_, _> = status
        .members()
        .map(|(id, counts)| (id.integer(), counts.get("last_completed_collective").integer()))
        .collect();
    // A collective, and the batch of messages after it, share both counts in some versions.
    let batches: Vec<_> =
        batches.values().flat_map(|same| same.split_inclusive(|&at| entries[at].is_batch_end)).collect();
    let messages_in = |batch: &[usize]| batch.iter().filter(|&&at| entries[at].is_message()).count();
    let batching: BTreeSet<_> =
        batches.iter().filter(|batch| messages_in(batch) > 1).map(|batch| entries[batch[0]].group.clone()).collect();
    let mut is_dropped = vec![false; entries.len()];
    for batch in batches {
        let last = batch[batch.len() - 1];
        let Entry { progress, is_batch_end, op, .. } = entries[last];
        if is_batch_end {
            let has_messages = batch.iter().any(|&at| entries[at].is_message());
            for &at in &batch[..batch.len() - 1] {
                if entries[at].is_message() {
                    entries[at].progress = progress;
                } else if !has_messages {
                    is_dropped[at] = true;
                    entries[last].op = if op == words::UNKNOWN { entries[at].op } else { op };
                }
            }
            is_dropped[last] = has_messages;
            continue;
        }
        // A dump of only the unfinished entries leaves out the end of a batch once that has finished.
        for &at in batch {
            let entry = &mut entries[at];
            let (is_part, count) = match entry.is_message() {
                true => (batching.contains(&entry.group), entry.messages),
                false => (batch.len() > 1 && entry.messages == Some(0), entry.collectives),
            };
            let is_past =
                count.zip(finished.get(&entry.group_id).copied().flatten()).is_some_and(|(at, last)| at <= last);
            if is_part && is_past && entry.progress.state == State::Scheduled {
                entry.progress.state = State::Completed;
            }
        }
    }
    let mut is_dropped = is_dropped.into_iter();
    entries.retain(|_| is_dropped.next() == Some(false));
}
