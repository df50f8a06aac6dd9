//! When each rank waited in a step, and for whom. A rank's waits add up to the figure that the terminal gives.

use std::collections::BTreeMap;
use std::ops::Range;

use marey_format::internal::Nanos;
use marey_graph::{CallIndex, CollectiveIndex, JobStepIndex, JobTime, ProcessIndex, RankNumber, intersection, length};

use super::lookup::{Call, Member, Scene};

/// The part of a collective that held a rank up: its thread slept, or its kernel spun, until another rank arrived.
pub(crate) struct Wait {
    pub call: CallIndex,
    pub collective: CollectiveIndex,
    pub time: Range<JobTime>,
    /// The rank whose arrival ended it.
    pub late_rank: RankNumber,
    /// That rank, or the one that it was late for having waited for itself.
    pub origin: RankNumber,
    late_process: ProcessIndex,
}

/// One rank's waits, in order and with no overlaps. They are not traced back to their origins.
pub(crate) fn own_waits(scene: &Scene, member: &Member) -> Vec<Wait> {
    let mut waits: Vec<_> = scene.calls(member.process, member.step).filter_map(|call| wait_in(scene, call)).collect();
    waits.sort_by_key(|wait| wait.time.start);
    let mut covered_until = JobTime(i64::MIN);
    for wait in &mut waits {
        wait.time.start = wait.time.start.max(covered_until);
        covered_until = covered_until.max(wait.time.end);
    }
    // The diagnosis excuses a step's first waits where another rank had yet to start recording, or to end a break.
    let mut excused = waits.iter().map(|wait| length(&wait.time)).sum::<Nanos>() - member.waiting.wait;
    for wait in &mut waits {
        let part = excused.clamp(Nanos(0), length(&wait.time));
        wait.time.start = wait.time.start + part;
        excused = excused - part;
    }
    waits.retain(|wait| !wait.time.is_empty());
    waits
}

fn wait_in(scene: &Scene, Call { own, collective }: Call) -> Option<Wait> {
    let held = match &own.call.wait {
        Some(sleep) => sleep,
        None if own.call.is_on_host() => return None,
        None => &own.call.run,
    };
    let start = scene.job.align(own.process, held.start);
    let released = scene.job.align(own.process, held.end);
    let (arrival, late) = scene.last_needed(collective, own, released);
    (late.process != own.process && start < arrival).then_some(Wait {
        call: own.index,
        collective: collective.index,
        time: start..arrival.min(released),
        late_rank: late.rank,
        origin: late.rank,
        late_process: late.process,
    })
}

/// The waits of all ranks in one step, each traced back to its origin.
pub(crate) struct StepWaits(BTreeMap<ProcessIndex, Vec<Wait>>);

impl StepWaits {
    pub(crate) fn new(scene: &Scene, step: JobStepIndex) -> Self {
        let members = scene.members(step);
        let mut all = Self(members.iter().map(|member| (member.process, own_waits(scene, member))).collect());
        let mut by_end = Vec::new();
        for member in &members {
            let waits = all.of(member.process).iter().enumerate();
            by_end.extend(waits.map(|(position, wait)| (wait.time.end, member, position)));
        }
        // In this order, the waits that a wait can have begun with are traced before it.
        by_end.sort_by_key(|&(end, ..)| end);
        for (_, member, position) in by_end {
            if let Some(origin) = all.earlier_origin(scene, member, &all.of(member.process)[position]) {
                all.0.entry(member.process).or_default()[position].origin = origin;
            }
        }
        all
    }

    pub(crate) fn of(&self, process: ProcessIndex) -> &[Wait] {
        self.0.get(&process).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Wait> {
        self.0.values().flatten()
    }

    /// The rank that the late one waited for most, if its waiting explains at least half of this wait.
    fn earlier_origin(&self, scene: &Scene, member: &Member, wait: &Wait) -> Option<RankNumber> {
        let waits_of_late = self.of(wait.late_process);
        if waits_of_late.is_empty() {
            return None;
        }
        let since = last_together(scene, member, wait)..wait.time.end;
        let overlap = |other: &Wait| length(&intersection(&other.time, &since));
        let mut by_origin = BTreeMap::<RankNumber, Nanos>::new();
        for earlier in waits_of_late.iter().filter(|earlier| overlap(earlier) > Nanos(0)) {
            *by_origin.entry(earlier.origin).or_default() += overlap(earlier);
        }
        // What both ranks waited does not make one of them later than the other.
        let own_earlier = self.of(member.process).iter().take_while(|own| own.time.end <= wait.time.start);
        let passed_on = by_origin.values().copied().sum::<Nanos>() - own_earlier.map(overlap).sum::<Nanos>();
        let (origin, _) = by_origin.into_iter().max_by_key(|&(_, time)| time)?;
        (passed_on.0 >= length(&wait.time).0 / 2 && origin != member.rank).then_some(origin)
    }
}

/// When the waiting rank last left a collective that the late one was in too.
fn last_together(scene: &Scene, member: &Member, wait: &Wait) -> JobTime {
    let calls = scene.calls(member.process, member.step).rev();
    let mut finished = calls.filter(|call| call.own.index < wait.call && call.own.end <= wait.time.start);
    let is_shared = |call: &Call| call.collective.members.iter().rev().any(|other| other.process == wait.late_process);
    finished.find(is_shared).map_or(JobTime(i64::MIN), |call| call.own.end)
}
