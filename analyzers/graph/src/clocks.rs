//! One clock for the whole job.
//!
//! The members of a barrier leave it together, so the differences between their ends give a clock's offset and rate.
//! Clocks are fitted outwards from the lowest rank's. One that shares no barrier with a fitted one is placed by its
//! messages, none of which can arrive before it was sent.

use std::collections::BTreeMap;
use std::ops::{Add, Sub};

use marey_format::internal::{Nanos, Process, RankTime};
use serde::Serialize;

use crate::calls::{Call, Pattern};
use crate::matching::{Meeting, Member};
use crate::median;
use crate::part::Part;

const FEWEST_BARRIERS: usize = 3;
const FEWEST_FOR_DRIFT: usize = 8;
/// NTP slews a clock by at most this much.
const MOST_DRIFT: f64 = 500e-6;
/// Where the group of a barrier is not known, only ends that agree this well show that it was the same barrier.
const COINCIDENT: Nanos = Nanos(250_000);
const COINCIDENT_ON_HOST: Nanos = Nanos::from_millis(3);

/// Nanoseconds since the job's first step began, on the lowest rank's clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct JobTime(pub i64);

impl Add<Nanos> for JobTime {
    type Output = Self;
    fn add(self, length: Nanos) -> Self {
        Self(self.0.saturating_add(length.0))
    }
}

impl Sub for JobTime {
    type Output = Nanos;
    fn sub(self, earlier: Self) -> Nanos {
        Nanos(self.0.saturating_sub(earlier.0))
    }
}

/// A clock against the lowest rank's.
#[derive(Clone, Copy, Debug, Default)]
pub struct ClockFit {
    /// How far ahead it is when it reads `at`.
    pub offset: Nanos,
    pub at: RankTime,
    /// What it gains in each nanosecond.
    pub drift: f64,
    /// How far off a time may still be once it is aligned.
    pub error: Nanos,
}

impl ClockFit {
    #[inline]
    pub fn offset_at(&self, time: RankTime) -> Nanos {
        self.offset + Nanos((self.drift * (time - self.at).0 as f64).round() as i64)
    }
}

#[derive(Debug)]
pub(crate) struct Clocks {
    fits: Vec<Option<ClockFit>>,
    pub origin: RankTime,
}

/// A moment on a clock that is to be fitted, and how far ahead of a fitted one that clock seemed to be.
#[derive(Clone, Copy)]
struct Sample {
    time: RankTime,
    lead: Nanos,
    inherited_error: Nanos,
}

/// Calls whose members finish together. All but the first are believed only if their ends agree closely.
#[derive(Clone, Copy, PartialEq)]
enum Evidence {
    BarriersOfGroups,
    OtherBarriers,
    /// One profiled step may hold no more between two replicas.
    TwoBarriersOnDevices,
    AllToAll,
}

impl Evidence {
    fn is_given_by(self, call: &Call) -> bool {
        let is_barrier = call.pattern == Pattern::Barrier;
        match self {
            Self::BarriersOfGroups => is_barrier && call.group.is_some(),
            Self::OtherBarriers => is_barrier && call.group.is_none(),
            Self::TwoBarriersOnDevices => is_barrier && call.group.is_some() && call.work.is_some(),
            Self::AllToAll => &*call.op == "all_to_all",
        }
    }
}

struct Fitter<'a> {
    parts: &'a [Part],
    meetings: &'a [Meeting],
    /// For each part, the first that shares its clock, and what it adds to that one's times.
    shared: Vec<(usize, Nanos)>,
    /// By the first part of each clock.
    fits: BTreeMap<usize, ClockFit>,
}

impl Clocks {
    pub(crate) fn fit(parts: &[Part], processes: &[Process], meetings: &[Meeting]) -> Self {
        let mut firsts = BTreeMap::new();
        let shared = parts.iter().enumerate().map(|(index, part)| {
            let process = &processes[part.process];
            // Parts under one boot id read one monotonic clock, and each says what it added to it.
            let boot = process.os_process.as_ref().map(|os| os.boot_id.as_str()).filter(|id| !id.is_empty());
            let (clock, added) = match (boot.zip(process.clock_origin_ns), &process.clock) {
                (Some((boot, added)), _) => (Ok(boot), added),
                (None, Some(named)) => (Ok(named.as_str()), 0),
                // The lowest rank's windows are the measure of all others.
                (None, None) => (Err(if part.rank == parts[0].rank { 0 } else { index }), 0),
            };
            let (first, first_added) = *firsts.entry(clock).or_insert((index, added));
            (first, Nanos(added) - Nanos(first_added))
        });
        let mut fitter = Fitter { parts, meetings, shared: shared.collect(), fits: [(0, ClockFit::default())].into() };
        while fitter.shared.iter().any(|(clock, _)| !fitter.fits.contains_key(clock)) {
            let attempts: [fn(&Fitter) -> _; 5] = [
                |it| it.by_ends(Evidence::BarriersOfGroups),
                |it| it.by_ends(Evidence::OtherBarriers),
                |it| it.by_ends(Evidence::TwoBarriersOnDevices),
                |it| it.by_messages(),
                |it| it.by_ends(Evidence::AllToAll),
            ];
            let Some(found) = attempts.iter().map(|attempt| attempt(&fitter)).find(|found: &Vec<_>| !found.is_empty())
            else {
                break;
            };
            fitter.fits.extend(found);
        }
        let own = |&(clock, added): &(usize, Nanos)| {
            fitter.fits.get(&clock).map(|fit| ClockFit { offset: fit.offset + added, at: fit.at + added, ..*fit })
        };
        let mut clocks = Self { fits: fitter.shared.iter().map(own).collect(), origin: RankTime(0) };
        let starts = parts.iter().enumerate().map(|(index, part)| clocks.align(index, part.start()));
        clocks.origin = RankTime(starts.min().unwrap_or_default().0);
        clocks
    }

    pub(crate) fn of(&self, part: usize) -> Option<ClockFit> {
        self.fits[part]
    }

    /// A clock that could not be fitted is taken as it is.
    #[inline]
    pub(crate) fn align(&self, part: usize, time: RankTime) -> JobTime {
        JobTime((time - self.origin - self.fits[part].map_or(Nanos(0), |fit| fit.offset_at(time))).0)
    }
}

impl Fitter<'_> {
    /// A time of this member's on its shared clock, and that clock's fit if it has one.
    fn read(&self, member: Member, time: RankTime) -> (usize, RankTime, Option<&ClockFit>) {
        let (clock, added) = self.shared[member.part];
        (clock, time - added, self.fits.get(&clock))
    }

    fn by_ends(&self, evidence: Evidence) -> Vec<(usize, ClockFit)> {
        let (mut samples, mut coincident) = (BTreeMap::<usize, Vec<Sample>>::new(), COINCIDENT);
        for meeting in self.meetings {
            let call = meeting[0].of(self.parts);
            if !evidence.is_given_by(call) {
                continue;
            }
            coincident = if call.work.is_none() { COINCIDENT_ON_HOST } else { coincident };
            let ends = meeting.iter().map(|&member| self.read(member, member.of(self.parts).run.end));
            let fitted = ends.clone().filter_map(|(_, end, fit)| Some((end - fit?.offset_at(end), fit?.error)));
            let Some((together, inherited_error)) = median(fitted) else { continue };
            for (clock, time, _) in ends.filter(|(.., fit)| fit.is_none()) {
                samples.entry(clock).or_default().push(Sample { time, lead: time - together, inherited_error });
            }
        }
        let fewest = if evidence == Evidence::TwoBarriersOnDevices { 2 } else { FEWEST_BARRIERS };
        let enough = samples.into_iter().filter(|(_, samples)| samples.len() >= fewest);
        enough
            .map(|(clock, samples)| (clock, line_through(samples)))
            .filter(|(_, fit)| evidence == Evidence::BarriersOfGroups || fit.error <= coincident)
            .collect()
    }

    /// A message that a clock receives bounds its lead from above, and one that it sends from below.
    fn by_messages(&self) -> Vec<(usize, ClockFit)> {
        let mut bounds = BTreeMap::<usize, [Vec<Sample>; 2]>::new();
        for meeting in self.meetings {
            let with = |pattern| meeting.iter().copied().find(|member| member.of(self.parts).pattern == pattern);
            let Some((send, receive)) = with(Pattern::Send).zip(with(Pattern::Receive)) else { continue };
            let sent = self.read(send, send.of(self.parts).run.start);
            let received = self.read(receive, receive.of(self.parts).run.end);
            for (side, own, other) in [(0, sent, received), (1, received, sent)] {
                if let ((clock, time, None), (_, theirs, Some(fit))) = (own, other) {
                    let lead = time - (theirs - fit.offset_at(theirs));
                    bounds.entry(clock).or_default()[side].push(Sample { time, lead, inherited_error: fit.error });
                }
            }
        }
        let fit = |(clock, [below, above]): (usize, [Vec<Sample>; 2])| {
            let (low, high) = (below.iter().max_by_key(|it| it.lead)?, above.iter().min_by_key(|it| it.lead)?);
            let half = Nanos((high.lead - low.lead).0 / 2);
            let error = Nanos(half.0.abs()) + low.inherited_error.max(high.inherited_error);
            Some((clock, ClockFit { offset: low.lead + half, at: low.time, drift: 0.0, error }))
        };
        bounds.into_iter().filter_map(fit).collect()
    }
}

/// Up to half of the samples may be wrong. A drift is believed only if it brings the others much closer together.
fn line_through(mut samples: Vec<Sample>) -> ClockFit {
    samples.sort_by_key(|sample| sample.time);
    let (at, half) = (samples[0].time, samples.len() / 2);
    let inherited = median(samples.iter().map(|sample| sample.inherited_error)).unwrap_or_default();
    let with_drift = |drift: f64| {
        let tilt = ClockFit { at, drift, ..ClockFit::default() };
        let mut leads: Vec<_> = samples.iter().map(|sample| sample.lead - tilt.offset_at(sample.time)).collect();
        leads.sort_unstable();
        let densest = leads.windows(half + 1).min_by_key(|run| run[half] - run[0]).unwrap_or(&leads);
        ClockFit { offset: densest[half / 2], error: densest[half] - densest[0], ..tilt }
    };
    let slope = |(a, b): (&Sample, &Sample)| (b.lead - a.lead).0 as f64 / (b.time - a.time).0.max(1) as f64;
    let mut slopes: Vec<_> = samples.iter().zip(&samples[half..]).map(slope).collect();
    slopes.sort_by(f64::total_cmp);
    let (steady, drift) = (with_drift(0.0), slopes[slopes.len() / 2]);
    let drifting = (samples.len() >= FEWEST_FOR_DRIFT && drift.abs() <= MOST_DRIFT).then(|| with_drift(drift));
    let best = drifting.filter(|fit| fit.error.0 < steady.error.0 / 2).unwrap_or(steady);
    ClockFit { error: best.error + inherited, ..best }
}
