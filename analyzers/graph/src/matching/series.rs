//! The calls of one recording that seem to share an unnamed group, and how they compare with another rank's.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;

use marey_format::internal::{Nanos, RankTime};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::calls::{Call, Pattern};
use crate::median;
use crate::part::Part;

/// The members of a group finish a call within this of each other.
const TOGETHER: Nanos = Nanos(200_000);
/// Two hosts' clocks drift apart by about this much in each nanosecond.
const DRIFT: f64 = 20e-6;
/// Two series are compared in at most this many calls.
const SAMPLED: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    Collectives,
    Sends,
    Receives,
}

/// A hash of what every member knows of a call: its step, its kind and its place among the step's calls of that kind.
type CallKey = u64;

#[derive(Clone, Copy)]
struct Timed {
    /// Index into its part's calls.
    call: usize,
    end: RankTime,
}

pub(super) struct Series {
    pub part: usize,
    pub rank: i32,
    pub role: Role,
    /// For collectives this rank's place in the group, and for messages the peer's.
    pub place: Option<i32>,
    /// Indices into the part's calls, in order.
    pub calls: Vec<usize>,
    /// How far from another member's its ends may be.
    pub tolerance: Nanos,
    by_key: FxHashMap<CallKey, Timed>,
    sample: Vec<(CallKey, Timed)>,
}

/// Ordered by rank.
pub(super) fn all_series(parts: &[Part]) -> Vec<Series> {
    let mut all = Vec::new();
    for (index, part) in parts.iter().enumerate() {
        let unnamed = || part.calls.iter().enumerate().filter_map(|(at, call)| Some((at, call, call.clues.as_ref()?)));
        // Only some operations give the group's handle, so it counts only where it divides a stream.
        let mut handles_on_stream = BTreeMap::<_, BTreeSet<_>>::new();
        for (.., clues) in unnamed() {
            handles_on_stream.entry(clues.stream).or_default().extend(&clues.handle);
        }
        let mut alike = BTreeMap::<_, Vec<usize>>::new();
        for (at, call, clues) in unnamed() {
            let handle = clues.handle.as_ref().filter(|_| handles_on_stream[&clues.stream].len() > 1);
            let (role, peer_place) = match call.pattern {
                Pattern::Barrier | Pattern::Rooted => (Role::Collectives, None),
                _ if call.peer.is_some() => continue,
                Pattern::Send => (Role::Sends, clues.peer_place),
                Pattern::Receive => (Role::Receives, clues.peer_place),
            };
            alike.entry((role, peer_place, clues.stream, handle)).or_default().push(at);
        }
        for ((role, peer_place, ..), calls) in alike {
            all.push(Series::new(index, part, role, peer_place, calls));
        }
    }
    all
}

impl Series {
    fn new(index: usize, part: &Part, role: Role, peer_place: Option<i32>, calls: Vec<usize>) -> Self {
        let own_place = calls.iter().find_map(|&call| part.calls[call].clues.as_ref()?.place);
        // The members of a broadcast need not finish together, so barriers are preferred.
        let is_barrier = |&call: &usize| part.calls[call].pattern == Pattern::Barrier;
        let mut telling: Vec<_> = calls.iter().copied().filter(is_barrier).collect();
        if telling.is_empty() {
            telling.clone_from(&calls);
        }
        let mut by_kind = FxHashMap::<_, Vec<Timed>>::default();
        for at in telling {
            let call = &part.calls[at];
            let kind = (part.profile[call.step].number, kind_of(call));
            by_kind.entry(kind).or_default().push(Timed { call: at, end: call.run.end });
        }
        let mut keyed = Vec::new();
        for (kind, alike) in by_kind {
            for (ordinal, &timed) in alike.iter().enumerate() {
                keyed.push((FxBuildHasher.hash_one((kind, alike.len(), ordinal)), timed));
            }
        }
        keyed.sort_by_key(|(_, timed)| (timed.end, timed.call));
        let length = keyed[keyed.len() - 1].1.end - keyed[0].1.end;
        Self {
            part: index,
            rank: part.rank,
            role,
            place: if role == Role::Collectives { own_place } else { peer_place },
            calls,
            tolerance: TOGETHER + Nanos((length.0 as f64 * DRIFT) as i64),
            sample: keyed.iter().copied().step_by(keyed.len().div_ceil(SAMPLED)).collect(),
            by_key: keyed.into_iter().collect(),
        }
    }

    pub(super) fn compared_calls(&self) -> usize {
        self.sample.len()
    }

    /// Two members of a group have different places, and so have the peers that the two ends of a message name.
    pub(super) fn may_meet(&self, other: &Self) -> bool {
        let counterpart = match self.role {
            Role::Collectives => Role::Collectives,
            Role::Sends => Role::Receives,
            Role::Receives => Role::Sends,
        };
        other.role == counterpart && other.rank != self.rank && (self.place.is_none() || self.place != other.place)
    }

    /// How much later than the other's its calls end, if that is the same for nearly all of them.
    pub(super) fn steady_lead_over(&self, other: &Self) -> Option<Nanos> {
        let lead = median(self.pair_up(other)?.iter().map(|(own, theirs)| own.end - theirs.end))?;
        (self.distance_from(other, lead)? <= self.tolerance).then_some(lead)
    }

    /// How far apart four in five of their ends are at most, if this clock is ahead by `lead`.
    pub(super) fn distance_from(&self, other: &Self, lead: Nanos) -> Option<Nanos> {
        let apart = |(own, theirs): &(Timed, Timed)| Nanos((own.end - theirs.end - lead).0.saturating_abs());
        let mut distances: Vec<_> = self.pair_up(other)?.iter().map(apart).collect();
        distances.sort_unstable();
        Some(distances[distances.len() * 4 / 5])
    }

    /// Whether each of its calls ran at some moment together with the other's, if this clock is ahead by `lead`.
    pub(super) fn overlaps(&self, other: &Self, lead: Nanos, parts: &[Part]) -> bool {
        let overlap = |(own, theirs): &(Timed, Timed)| {
            let own = &parts[self.part].calls[own.call].run;
            let theirs = &parts[other.part].calls[theirs.call].run;
            own.start - lead <= theirs.end + self.tolerance && theirs.start <= own.end - lead + self.tolerance
        };
        self.pair_up(other).is_some_and(|pairs| pairs.iter().all(overlap))
    }

    /// The sampled calls that the other made too. `None` unless the two have most of their calls in common.
    fn pair_up(&self, other: &Self) -> Option<Vec<(Timed, Timed)>> {
        if other.by_key.len() >= 2 * self.by_key.len() {
            return None;
        }
        let (mut pairs, mut missing) = (Vec::new(), 0);
        for (key, own) in &self.sample {
            match other.by_key.get(key) {
                Some(theirs) => pairs.push((*own, *theirs)),
                None => missing += 1,
            }
            if 2 * missing >= self.sample.len() {
                return None;
            }
        }
        Some(pairs)
    }
}

/// A hash of what all who take part in a call agree on.
fn kind_of(call: &Call) -> u64 {
    if call.pattern.is_message() {
        return FxBuildHasher.hash_one(call.bytes);
    }
    FxBuildHasher.hash_one((&call.op, call.telling_kernel(), call.shared_bytes(), call.sequence))
}
