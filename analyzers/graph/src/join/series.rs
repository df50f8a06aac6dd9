//! The calls of one process that seem to share an unnamed group, and how they compare with another rank's.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;

use marey_format::internal::{Nanos, RankTime};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::base::{CallIndex, ProcessIndex, RankNumber, median, share};
use crate::load::{JobProcess, Processes};
use crate::rank::calls::{CollectiveCall, Pattern};

/// The members of a group finish a call within this of each other.
const TOGETHER: Nanos = Nanos(200_000);
/// Two hosts' clocks drift apart by about this much in each nanosecond.
const DRIFT: f64 = 20e-6;
/// Two series are compared in at most this many calls.
const MOST_SAMPLED: usize = 32;

pub(super) struct Series {
    pub process: ProcessIndex,
    pub rank: RankNumber,
    pub role: Role,
    /// For collectives this rank's place in the group, and for messages the peer's.
    pub place: Option<i32>,
    /// In order.
    pub calls: Vec<CallIndex>,
    /// How far its ends may be from another member's.
    pub tolerance: Nanos,
    by_key: FxHashMap<CallKey, KeyedCall>,
    /// The calls in which it is compared with others.
    sample: Vec<KeyedCall>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    Collectives,
    Sends,
    Receives,
}

/// A hash of what every member knows of a call: its step, its kind and its place among the step's calls of that kind.
type CallKey = u64;

#[derive(Clone, Copy)]
struct KeyedCall {
    key: CallKey,
    call: CallIndex,
    end: RankTime,
}

/// What the calls of one series have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SeriesKey<'a> {
    role: Role,
    peer_place: Option<i32>,
    stream: Option<i64>,
    handle: Option<&'a str>,
}

/// The series of all processes, in the order of their ranks.
pub(super) fn find_series(processes: &Processes) -> Vec<Series> {
    let mut series = Vec::new();
    for (index, process) in processes.iter_enumerated() {
        for (key, calls) in unnamed_calls_by_series(process) {
            series.push(Series::new(index, process, &key, calls));
        }
    }
    series
}

fn unnamed_calls_by_series(process: &JobProcess) -> BTreeMap<SeriesKey<'_>, Vec<CallIndex>> {
    let mut handles_on_stream = BTreeMap::<_, BTreeSet<_>>::new();
    for clues in process.calls.iter().filter_map(|call| call.clues.as_ref()) {
        handles_on_stream.entry(clues.stream).or_default().extend(&clues.handle);
    }
    let mut by_series = BTreeMap::<_, Vec<_>>::new();
    for (index, call) in process.calls.iter_enumerated() {
        let Some(clues) = &call.clues else { continue };
        let role = match call.pattern {
            Pattern::Barrier | Pattern::Rooted => Role::Collectives,
            _ if call.peer.is_some() => continue,
            Pattern::Send => Role::Sends,
            Pattern::Receive => Role::Receives,
        };
        let peer_place = if role == Role::Collectives { None } else { clues.peer_place };
        // Only some operations give the group's handle, so it counts only where it divides a stream.
        let handle = if handles_on_stream[&clues.stream].len() > 1 { clues.handle.as_deref() } else { None };
        by_series.entry(SeriesKey { role, peer_place, stream: clues.stream, handle }).or_default().push(index);
    }
    by_series
}

impl Series {
    fn new(index: ProcessIndex, process: &JobProcess, key: &SeriesKey, calls: Vec<CallIndex>) -> Self {
        let place = match key.role {
            Role::Collectives => calls.iter().find_map(|&call| process.calls[call].clues.as_ref()?.place),
            Role::Sends | Role::Receives => key.peer_place,
        };
        // The members of a broadcast need not finish together, so barriers are preferred.
        let is_barrier = |&call: &CallIndex| process.calls[call].pattern == Pattern::Barrier;
        let barriers: Vec<_> = calls.iter().copied().filter(is_barrier).collect();
        let keyed = keyed_in_order_of_ends(process, if barriers.is_empty() { &calls } else { &barriers });
        let duration = keyed[keyed.len() - 1].end - keyed[0].end;
        Self {
            process: index,
            rank: process.rank,
            role: key.role,
            place,
            calls,
            tolerance: TOGETHER + share(duration, DRIFT),
            sample: keyed.iter().copied().step_by(keyed.len().div_ceil(MOST_SAMPLED)).collect(),
            by_key: keyed.into_iter().map(|call| (call.key, call)).collect(),
        }
    }

    pub(super) fn compared_calls(&self) -> usize {
        self.sample.len()
    }

    /// Two members of a group have different places, and so have the peers that the two ends of a message name.
    pub(super) fn may_match(&self, other: &Self) -> bool {
        let counterpart = match self.role {
            Role::Collectives => Role::Collectives,
            Role::Sends => Role::Receives,
            Role::Receives => Role::Sends,
        };
        other.role == counterpart && other.rank != self.rank && (self.place.is_none() || self.place != other.place)
    }

    /// How much later than the other's its calls end, if that is the same for nearly all of them.
    pub(super) fn steady_lead_over(&self, other: &Self) -> Option<Nanos> {
        let lead = median(self.pair_up(other)?.iter().map(|(ours, theirs)| ours.end - theirs.end))?;
        (self.distance_from(other, lead)? <= self.tolerance).then_some(lead)
    }

    /// How far apart four in five of their ends are at most, if this series' clock is ahead by `lead`.
    pub(super) fn distance_from(&self, other: &Self, lead: Nanos) -> Option<Nanos> {
        let mut distances = Vec::new();
        for (ours, theirs) in self.pair_up(other)? {
            distances.push(Nanos((ours.end - theirs.end - lead).0.saturating_abs()));
        }
        distances.sort_unstable();
        Some(distances[distances.len() * 4 / 5])
    }

    /// Whether each of its calls ran at some moment together with the other's, if its clock is ahead by `lead`.
    pub(super) fn overlaps(&self, other: &Self, lead: Nanos, processes: &Processes) -> bool {
        let Some(pairs) = self.pair_up(other) else { return false };
        pairs.iter().all(|(ours, theirs)| {
            let ours = &processes[self.process].calls[ours.call].run;
            let theirs = &processes[other.process].calls[theirs.call].run;
            ours.start - lead <= theirs.end + self.tolerance && theirs.start <= ours.end - lead + self.tolerance
        })
    }

    /// Each sampled call with the same call of the other's. `None` unless the two have most of their calls in common.
    fn pair_up(&self, other: &Self) -> Option<Vec<(KeyedCall, KeyedCall)>> {
        if other.by_key.len() >= 2 * self.by_key.len() {
            return None;
        }
        let mut pairs = Vec::new();
        let mut missing = 0;
        for &ours in &self.sample {
            match other.by_key.get(&ours.key) {
                Some(&theirs) => pairs.push((ours, theirs)),
                None => missing += 1,
            }
            if 2 * missing >= self.sample.len() {
                return None;
            }
        }
        Some(pairs)
    }
}

fn keyed_in_order_of_ends(process: &JobProcess, calls: &[CallIndex]) -> Vec<KeyedCall> {
    let mut by_step_and_kind = FxHashMap::<_, Vec<CallIndex>>::default();
    for &index in calls {
        let call = &process.calls[index];
        by_step_and_kind.entry((process.profile[call.step].number, hash_of_kind(call))).or_default().push(index);
    }
    let mut keyed = Vec::new();
    for (step_and_kind, alike) in by_step_and_kind {
        for (ordinal, &call) in alike.iter().enumerate() {
            let key = FxBuildHasher.hash_one((step_and_kind, alike.len(), ordinal));
            keyed.push(KeyedCall { key, call, end: process.calls[call].run.end });
        }
    }
    keyed.sort_by_key(|keyed| (keyed.end, keyed.call));
    keyed
}

/// A hash of what all who take part in a call agree on.
fn hash_of_kind(call: &CollectiveCall) -> u64 {
    if call.pattern.is_message() {
        return FxBuildHasher.hash_one(call.bytes);
    }
    FxBuildHasher.hash_one((&call.op, call.telling_kernel_name(), call.shared_bytes(), call.sequence))
}
