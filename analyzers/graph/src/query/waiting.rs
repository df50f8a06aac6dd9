//! Who waited for whom, and with whom that began.
//!
//! A rank may be late only because it had to wait itself. So a wait is first set against what the late rank waited,
//! beyond what the waiting one did, since their last collective together. That part goes to wherever those waits began.

use std::cmp::Reverse;
use std::ops::Range;

use marey_format::internal::{Nanos, RankTime};
use typed_index_collections::{TiVec, ti_vec};

use crate::base::{CallIndex, CollectiveIndex, JobTime, ProcessIndex, StepIndex, intersection, length, ratio, scaled};
use crate::job::Job;
use crate::join::{JoinedRanks, Member, StepMember};

/// Two ranks that have shared no collective in this many calls are compared over those.
const LOOK_BACK: usize = 64;
/// Of the ranks with which a wait began, the lesser ones' shares stay with the late rank.
const MOST_ORIGINS: usize = 8;

#[derive(Clone, Copy, Debug, Default)]
pub struct Waiting {
    /// How long the host slept, or a kernel spun, for a collective that another rank had not yet reached.
    pub wait: Nanos,
    /// The waiting of other ranks that began here. It is summed over those ranks, so it can be longer than a step.
    pub blame: Nanos,
    /// The longest that another rank waited for this one before it began to record. That is in neither of the above.
    pub late_start: Nanos,
}

type WaitingByStep = TiVec<ProcessIndex, TiVec<StepIndex, Waiting>>;

/// Each process's totals over the steady steps.
pub fn waiting(job: &Job) -> TiVec<ProcessIndex, Waiting> {
    let mut totals = TiVec::with_capacity(job.processes().len());
    for (process, steps) in waiting_by_step(job).into_iter_enumerated() {
        let mut total = Waiting::default();
        for (step, in_step) in steps.into_iter_enumerated() {
            if job.is_steady(StepMember { process, step }) {
                total.wait += in_step.wait;
                total.blame += in_step.blame;
                total.late_start += in_step.late_start;
            }
        }
        totals.push(total);
    }
    totals
}

/// The waiting of each process in each of its steps. Blame counts in the step in which the others waited.
pub fn waiting_by_step(job: &Job) -> WaitingByStep {
    let processes = job.processes();
    let mut totals: WaitingByStep =
        processes.iter().map(|process| ti_vec![Waiting::default(); process.profile.len()]).collect();
    let mut waits = find_waits(job.joined(), &mut totals);
    let mut by_end = Vec::new();
    for (process, waits) in waits.iter_mut_enumerated() {
        make_disjoint(waits);
        excuse_leads_after_breaks(job, process, waits);
        by_end.extend((0..waits.len()).map(|position| (process, position)));
    }
    // In this order, the waits that a wait can have begun with are traced before it.
    by_end.sort_by_key(|&(process, position)| waits[process][position].time.end);

    for (process, position) in by_end {
        let wait = &waits[process][position];
        let origins = trace_back(wait, &waits[process][..position], &waits[wait.late_process]);
        totals[process][wait.step].wait += length(&wait.time);
        let number = processes[process].profile[wait.step].number;
        for origin in &origins {
            if let Some(step) = processes[origin.process].step_numbered(number) {
                totals[origin.process][step].blame += origin.share;
            }
        }
        waits[process][position].origins = origins;
    }
    totals
}

/// One process waits for another to reach a collective.
#[derive(Clone)]
struct Wait {
    time: Range<JobTime>,
    /// The step that launched the call.
    step: StepIndex,
    late_process: ProcessIndex,
    /// When the two processes last left a collective together.
    last_together: JobTime,
    /// Their shares add up to its length. This is empty until the wait is traced back.
    origins: Vec<Origin>,
}

/// A process with which some of a wait began.
#[derive(Clone, Copy)]
struct Origin {
    process: ProcessIndex,
    share: Nanos,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Arrival {
    time: JobTime,
    member: Member,
}

/// The waits of each process, in no order. This notes late starts in `totals`.
fn find_waits(ranks: &JoinedRanks, totals: &mut WaitingByStep) -> TiVec<ProcessIndex, Vec<Wait>> {
    let memberships = Memberships::new(ranks);
    let mut waits: TiVec<ProcessIndex, _> = ti_vec![Vec::new(); ranks.processes.len()];
    for collective in ranks.collectives.iter().filter(|collective| collective.members.len() > 1) {
        let arrivals = arrivals_in_order(ranks, &collective.members);
        for &member in &collective.members {
            let call = ranks.call(member);
            let held = match &call.wait {
                Some(sleep) => sleep,
                None if call.is_on_host() => continue,
                None => &call.run,
            };
            let released = ranks.align(member.process, held.end);
            let late = arrivals[call.pattern.last_needed(&arrivals, |arrival| arrival.time <= released)];
            let mut time = ranks.align(member.process, held.start)..released.min(late.time);
            // Profilers start at different times, and a rank is not late while its own has yet to.
            let late_step = ranks.step_of(late.member);
            if let Some(seen_since) = ranks.recording_start(late_step) {
                let late_start = &mut totals[late_step.process][late_step.step].late_start;
                *late_start = (seen_since.min(time.end) - time.start).max(*late_start);
                time.start = time.start.max(seen_since);
            }
            let late_process = late.member.process;
            if time.is_empty() || late_process == member.process {
                continue;
            }
            let last_together = memberships.last_together(ranks, member, late_process, held.start);
            let last_together = ranks.align(member.process, last_together).min(time.start);
            waits[member.process].push(Wait {
                time,
                step: call.step,
                late_process,
                last_together,
                origins: Vec::new(),
            });
        }
    }
    waits
}

fn arrivals_in_order(ranks: &JoinedRanks, members: &[Member]) -> Vec<Arrival> {
    let mut arrivals = Vec::with_capacity(members.len());
    for &member in members {
        // A thread is there once it has launched, and a device once its kernel runs.
        let call = ranks.call(member);
        let time = if call.is_on_host() { call.launch } else { call.run.start };
        arrivals.push(Arrival { time: ranks.align(member.process, time), member });
    }
    arrivals.sort_unstable();
    arrivals
}

/// Which processes took part in the collective of each call.
struct Memberships {
    collective_of: TiVec<ProcessIndex, TiVec<CallIndex, CollectiveIndex>>,
    /// Each collective's are sorted.
    processes_in: TiVec<CollectiveIndex, Vec<ProcessIndex>>,
}

impl Memberships {
    fn new(ranks: &JoinedRanks) -> Self {
        let mut collective_of: TiVec<ProcessIndex, TiVec<CallIndex, _>> =
            ranks.processes.iter().map(|process| ti_vec![CollectiveIndex::FIRST; process.calls.len()]).collect();
        let mut processes_in = TiVec::with_capacity(ranks.collectives.len());
        for (index, collective) in ranks.collectives.iter_enumerated() {
            let mut processes = Vec::with_capacity(collective.members.len());
            for member in &collective.members {
                collective_of[member.process][member.call] = index;
                processes.push(member.process);
            }
            processes.sort_unstable();
            processes_in.push(processes);
        }
        Self { collective_of, processes_in }
    }

    /// The end of the last call before `member`'s in which `other` took part, and which had ended by `time`.
    fn last_together(&self, ranks: &JoinedRanks, member: Member, other: ProcessIndex, time: RankTime) -> RankTime {
        let process = &ranks.processes[member.process];
        let earliest = member.call.get().saturating_sub(LOOK_BACK);
        for earlier in (earliest..member.call.get()).rev().map(CallIndex::from) {
            let end = process.calls[earlier].end();
            let collective = self.collective_of[member.process][earlier];
            if end <= time && self.processes_in[collective].binary_search(&other).is_ok() {
                return end;
            }
        }
        if earliest == 0 { process.start() } else { process.calls[CallIndex::from(earliest)].launch }
    }
}

/// Sorts one process's waits. Kernels on several streams may wait at once, and that time goes to the longest wait only.
fn make_disjoint(waits: &mut Vec<Wait>) {
    waits.sort_by_key(|wait| (wait.time.start, Reverse(wait.time.end)));
    let mut covered_until = JobTime(i64::MIN);
    waits.retain_mut(|wait| {
        wait.time.start = wait.time.start.max(covered_until);
        covered_until = covered_until.max(wait.time.end);
        !wait.time.is_empty()
    });
}

/// A process that is ahead because another took a break waits that time out in the next step. It belongs to the break.
fn excuse_leads_after_breaks(job: &Job, process: ProcessIndex, waits: &mut Vec<Wait>) {
    for in_step in waits.chunk_by_mut(|a, b| a.step == b.step) {
        let mut lead = lead_after_break(job, process, in_step[0].step).unwrap_or_default();
        for wait in in_step {
            let excused = lead.min(length(&wait.time));
            wait.time.start = wait.time.start + excused;
            lead = lead - excused;
        }
    }
    waits.retain(|wait| !wait.time.is_empty());
}

/// How far a process is ahead as it enters a step, if the step before had an unusual break.
fn lead_after_break(job: &Job, process: ProcessIndex, step: StepIndex) -> Option<Nanos> {
    let previous = step.previous()?;
    let index = job.joined().step_numbered(job.process(process).profile[previous].number)?;
    if !job.step(index).has_break || job.step(index).steady {
        return None;
    }
    let finished = job.baseline().time_of(process, job.process(process).skeleton.steps[previous].end);
    Some(length(&(finished..job.baseline().step_time(index).end)))
}

/// Divides a wait between the processes with which it began.
fn trace_back(wait: &Wait, earlier_waits: &[Wait], waits_of_late: &[Wait]) -> Vec<Origin> {
    let since = wait.last_together..wait.time.end;
    let waited = |waits| overlapping(waits, &since).map(|(_, overlap)| overlap).sum::<Nanos>();
    let late_waited = waited(waits_of_late);
    let passed_on = (late_waited - waited(earlier_waits)).clamp(Nanos(0), length(&wait.time));

    let mut origins = Vec::<Origin>::new();
    if passed_on > Nanos(0) {
        for (earlier, overlap) in overlapping(waits_of_late, &since) {
            let fraction = ratio(passed_on, late_waited) * overlap.0 as f64 / length(&earlier.time).0 as f64;
            for &Origin { process, share } in &earlier.origins {
                let share = scaled(share, fraction);
                match origins.iter_mut().find(|known| known.process == process) {
                    Some(known) => known.share += share,
                    None => origins.push(Origin { process, share }),
                }
            }
        }
    }
    origins.sort_by_key(|origin| Reverse(origin.share));
    origins.truncate(MOST_ORIGINS);
    let mut rest = length(&wait.time);
    for origin in &mut origins {
        origin.share = origin.share.min(rest);
        rest = rest - origin.share;
    }
    origins.push(Origin { process: wait.late_process, share: rest });
    origins
}

/// The waits that overlap `time`, each with the length of its overlap.
fn overlapping<'a>(waits: &'a [Wait], time: &Range<JobTime>) -> impl Iterator<Item = (&'a Wait, Nanos)> {
    let later = &waits[waits.partition_point(|wait| wait.time.end <= time.start)..];
    let overlapping = later.iter().take_while(|wait| wait.time.start < time.end).take(4 * LOOK_BACK);
    overlapping.map(|wait| (wait, length(&intersection(&wait.time, time))))
}
