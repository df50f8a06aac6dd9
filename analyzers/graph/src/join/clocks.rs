//! One clock for the whole job.
//!
//! The members of a barrier leave it together, so the differences between their ends give a clock's offset and rate.
//! Clocks are fitted outwards from the lowest rank's. One that shares no barrier with a fitted clock is placed by its
//! messages, none of which can arrive before it was sent.

use std::collections::BTreeMap;

use marey_format::Trace;
use marey_format::internal::{Nanos, RankTime};
use typed_index_collections::TiVec;

use super::matched::{Member, Proposal};
use crate::base::{JobTime, ProcessIndex, median, ratio};
use crate::load::Processes;
use crate::rank::calls::{CollectiveCall, Pattern};

const FEWEST_BARRIERS: usize = 3;
const FEWEST_FOR_DRIFT: usize = 8;
/// NTP slews a clock by at most this much.
const MOST_DRIFT: f64 = 500e-6;
/// Where the group of a barrier is not known, only ends that agree this well show that it was the same barrier.
const COINCIDENT_ON_DEVICE: Nanos = Nanos(250_000);
const COINCIDENT_ON_HOST: Nanos = Nanos::from_millis(3);

#[derive(Debug)]
pub(crate) struct Clocks {
    /// `None` for a process whose clock could not be fitted.
    fits: TiVec<ProcessIndex, Option<ClockFit>>,
    /// What [`JobTime`] counts from, on the lowest rank's clock.
    pub origin: RankTime,
}

/// A clock against the lowest rank's.
#[derive(Clone, Copy, Debug, Default)]
pub struct ClockFit {
    /// How far ahead the clock is when it reads `at`.
    pub offset: Nanos,
    pub at: RankTime,
    /// What the clock gains in each nanosecond.
    pub drift: f64,
    /// How far off a time may still be once it is aligned.
    pub error: Nanos,
}

impl ClockFit {
    #[inline]
    pub fn offset_at(&self, time: RankTime) -> Nanos {
        // Rounding is a call into libm, and this runs for every edge.
        if self.drift == 0.0 {
            return self.offset;
        }
        self.offset + Nanos((self.drift * (time - self.at).0 as f64).round() as i64)
    }
}

impl Clocks {
    pub(super) fn fit(trace: &Trace, processes: &Processes, proposals: &[Proposal]) -> Self {
        let mut fitter = Fitter {
            processes,
            proposals,
            shared: shared_clocks(trace, processes),
            fits: BTreeMap::from([(ProcessIndex::FIRST, ClockFit::default())]),
        };
        while fitter.shared.iter().any(|shared| !fitter.fits.contains_key(&shared.clock)) {
            let found = fitter.fit_neighbours();
            if found.is_empty() {
                break;
            }
            fitter.fits.extend(found);
        }
        let mut fits = TiVec::with_capacity(processes.len());
        for &SharedClock { clock, added } in &fitter.shared {
            let fit = fitter.fits.get(&clock);
            fits.push(fit.map(|fit| ClockFit { offset: fit.offset + added, at: fit.at + added, ..*fit }));
        }
        let mut clocks = Self { fits, origin: RankTime(0) };
        let starts = processes.iter_enumerated().map(|(index, process)| clocks.align(index, process.start()));
        clocks.origin = RankTime(starts.min().unwrap_or_default().0);
        clocks
    }

    pub(crate) fn fit_of(&self, process: ProcessIndex) -> Option<ClockFit> {
        self.fits[process]
    }

    /// A clock that could not be fitted is taken as it is.
    #[inline]
    pub(crate) fn align(&self, process: ProcessIndex, time: RankTime) -> JobTime {
        let offset = self.fits[process].map_or(Nanos(0), |fit| fit.offset_at(time));
        JobTime((time - self.origin - offset).0)
    }
}

/// A clock goes by the first process that reads it.
type Clock = ProcessIndex;

#[derive(Clone, Copy)]
struct SharedClock {
    clock: Clock,
    /// What this process adds to the times of that first one.
    added: Nanos,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum ClockName<'a> {
    /// A boot id, or the name that an import gave the clock.
    Named(&'a str),
    Unnamed(ProcessIndex),
}

fn shared_clocks(trace: &Trace, processes: &Processes) -> TiVec<ProcessIndex, SharedClock> {
    let mut first_readers = BTreeMap::new();
    let mut shared = TiVec::with_capacity(processes.len());
    for (index, process) in processes.iter_enumerated() {
        let description = &trace.processes()[process.index_in_trace];
        let boot_id = description.os_process.as_ref().map(|os| os.boot_id.as_str()).filter(|id| !id.is_empty());
        let (name, added) = match (boot_id, description.clock_origin_ns, &description.clock) {
            // Processes under one boot id read one monotonic clock, and each says what it added to that.
            (Some(boot_id), Some(origin), _) => (ClockName::Named(boot_id), Nanos(origin)),
            (_, _, Some(name)) => (ClockName::Named(name), Nanos(0)),
            // All the lowest rank's windows are the measure of the others.
            _ if process.rank == processes[ProcessIndex::FIRST].rank => {
                (ClockName::Unnamed(ProcessIndex::FIRST), Nanos(0))
            }
            _ => (ClockName::Unnamed(index), Nanos(0)),
        };
        let first = first_readers.entry(name).or_insert(SharedClock { clock: index, added });
        shared.push(SharedClock { clock: first.clock, added: added - first.added });
    }
    shared
}

/// What a clock can be fitted by.
#[derive(Clone, Copy, PartialEq)]
enum Evidence {
    BarriersOfGroups,
    OtherBarriers,
    /// One profiled step may hold no more than two barriers between two replicas.
    TwoBarriersOnDevices,
    Messages,
    AllToAll,
}

impl Evidence {
    const BEST_FIRST: [Self; 5] =
        [Self::BarriersOfGroups, Self::OtherBarriers, Self::TwoBarriersOnDevices, Self::Messages, Self::AllToAll];

    fn is_given_by(self, call: &CollectiveCall) -> bool {
        let is_barrier = call.pattern == Pattern::Barrier;
        match self {
            Self::BarriersOfGroups => is_barrier && call.group.is_some(),
            Self::OtherBarriers => is_barrier && call.group.is_none(),
            Self::TwoBarriersOnDevices => is_barrier && call.group.is_some() && !call.is_on_host(),
            Self::Messages => call.pattern.is_message(),
            Self::AllToAll => &*call.op == "all_to_all",
        }
    }
}

struct Fitter<'a> {
    processes: &'a Processes,
    proposals: &'a [Proposal],
    shared: TiVec<ProcessIndex, SharedClock>,
    fits: BTreeMap<Clock, ClockFit>,
}

/// A moment on one of the shared clocks.
#[derive(Clone, Copy)]
struct Stamp<'a> {
    clock: Clock,
    time: RankTime,
    /// The clock's fit, if it has one yet.
    fit: Option<&'a ClockFit>,
}

/// A moment on a clock that is to be fitted.
#[derive(Clone, Copy)]
struct Sample {
    time: RankTime,
    /// How far ahead of the lowest rank's the clock seemed to be.
    lead: Nanos,
    /// The error of the fitted clock that it was compared with.
    inherited_error: Nanos,
}

/// A message that a clock receives bounds its lead from above, and one that it sends from below.
#[derive(Default)]
struct LeadBounds {
    lower: Vec<Sample>,
    upper: Vec<Sample>,
}

impl Fitter<'_> {
    /// Fits the clocks that are tied to a fitted one, by the best kind of evidence that fits any.
    fn fit_neighbours(&self) -> BTreeMap<Clock, ClockFit> {
        for evidence in Evidence::BEST_FIRST {
            let found =
                if evidence == Evidence::Messages { self.fit_by_messages() } else { self.fit_by_ends(evidence) };
            if !found.is_empty() {
                return found;
            }
        }
        BTreeMap::new()
    }

    fn stamp(&self, member: Member, time: RankTime) -> Stamp<'_> {
        let SharedClock { clock, added } = self.shared[member.process];
        Stamp { clock, time: time - added, fit: self.fits.get(&clock) }
    }

    fn fit_by_ends(&self, evidence: Evidence) -> BTreeMap<Clock, ClockFit> {
        let mut samples = BTreeMap::<Clock, Vec<Sample>>::new();
        let mut coincident = COINCIDENT_ON_DEVICE;
        for members in self.proposals {
            let call = members[0].call_in(self.processes);
            if !evidence.is_given_by(call) {
                continue;
            }
            if call.is_on_host() {
                coincident = COINCIDENT_ON_HOST;
            }
            let ends = members.iter().map(|&member| self.stamp(member, member.call_in(self.processes).run.end));
            let aligned =
                ends.clone().filter_map(|end| Some((end.time - end.fit?.offset_at(end.time), end.fit?.error)));
            let Some((common_end, inherited_error)) = median(aligned) else { continue };
            for Stamp { clock, time, .. } in ends.filter(|end| end.fit.is_none()) {
                samples.entry(clock).or_default().push(Sample { time, lead: time - common_end, inherited_error });
            }
        }
        let fewest = if evidence == Evidence::TwoBarriersOnDevices { 2 } else { FEWEST_BARRIERS };
        let mut fits = BTreeMap::new();
        for (clock, samples) in samples.into_iter().filter(|(_, samples)| samples.len() >= fewest) {
            let fit = line_through(samples);
            // Any lesser evidence is believed only if the ends agree closely.
            if evidence == Evidence::BarriersOfGroups || fit.error <= coincident {
                fits.insert(clock, fit);
            }
        }
        fits
    }

    fn fit_by_messages(&self) -> BTreeMap<Clock, ClockFit> {
        let mut bounds = BTreeMap::<Clock, LeadBounds>::new();
        for members in self.proposals {
            let find =
                |pattern| members.iter().copied().find(|member| member.call_in(self.processes).pattern == pattern);
            let (Some(sender), Some(receiver)) = (find(Pattern::Send), find(Pattern::Receive)) else { continue };
            let sent = self.stamp(sender, sender.call_in(self.processes).run.start);
            let received = self.stamp(receiver, receiver.call_in(self.processes).run.end);
            match (sent.fit, received.fit) {
                (None, Some(fit)) => bounds.entry(sent.clock).or_default().lower.push(compare(sent, received, fit)),
                (Some(fit), None) => bounds.entry(received.clock).or_default().upper.push(compare(received, sent, fit)),
                _ => {}
            }
        }
        bounds.into_iter().filter_map(|(clock, bounds)| Some((clock, bounds.middle()?))).collect()
    }
}

/// Takes a moment on a clock with no fit to be the same as one on a fitted clock.
fn compare(unfitted: Stamp, fitted: Stamp, fit: &ClockFit) -> Sample {
    let aligned = fitted.time - fit.offset_at(fitted.time);
    Sample { time: unfitted.time, lead: unfitted.time - aligned, inherited_error: fit.error }
}

impl LeadBounds {
    /// Halfway between the tightest bounds. `None` unless there are some on both sides.
    fn middle(&self) -> Option<ClockFit> {
        let low = self.lower.iter().max_by_key(|sample| sample.lead)?;
        let high = self.upper.iter().min_by_key(|sample| sample.lead)?;
        let half = Nanos((high.lead - low.lead).0 / 2);
        let error = Nanos(half.0.abs()) + low.inherited_error.max(high.inherited_error);
        Some(ClockFit { offset: low.lead + half, at: low.time, drift: 0.0, error })
    }
}

/// Up to half of the samples may be wrong. A drift is believed only if it brings the others much closer together.
fn line_through(mut samples: Vec<Sample>) -> ClockFit {
    samples.sort_by_key(|sample| sample.time);
    let mut best = line_with_drift(&samples, 0.0);
    let drift = usual_slope(&samples);
    if samples.len() >= FEWEST_FOR_DRIFT && drift.abs() <= MOST_DRIFT {
        let drifting = line_with_drift(&samples, drift);
        if drifting.error.0 < best.error.0 / 2 {
            best = drifting;
        }
    }
    best.error += median(samples.iter().map(|sample| sample.inherited_error)).unwrap_or_default();
    best
}

/// The middle one of the slopes between samples that are half of all samples apart.
fn usual_slope(samples: &[Sample]) -> f64 {
    let pairs = samples.iter().zip(&samples[samples.len() / 2..]);
    let mut slopes: Vec<_> = pairs.map(|(early, late)| ratio(late.lead - early.lead, late.time - early.time)).collect();
    slopes.sort_by(f64::total_cmp);
    slopes[slopes.len() / 2]
}

/// The line of this slope through the densest half of the samples. Its error is the width of that half.
fn line_with_drift(samples: &[Sample], drift: f64) -> ClockFit {
    let tilt = ClockFit { at: samples[0].time, drift, ..ClockFit::default() };
    let mut leads: Vec<_> = samples.iter().map(|sample| sample.lead - tilt.offset_at(sample.time)).collect();
    leads.sort_unstable();
    let half = samples.len() / 2;
    let densest = leads.windows(half + 1).min_by_key(|run| run[half] - run[0]).unwrap_or(&leads);
    ClockFit { offset: densest[half / 2], error: densest[half] - densest[0], ..tilt }
}
