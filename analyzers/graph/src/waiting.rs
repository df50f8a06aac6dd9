//! Who waited for whom, and with whom that began.
//!
//! A rank may be late only because it had to wait itself. So a wait is first set against what the late rank waited,
//! beyond what the waiting one did, since the two last met. That part goes to wherever those waits began.

use std::cmp::Reverse;
use std::ops::Range;

use marey_format::internal::Nanos;

use crate::calls::{Call, Pattern};
use crate::clocks::JobTime;
use crate::costs::scaled;
use crate::job::Job;

/// Two ranks that have not met in this many calls are compared over those.
const LOOK_BACK: usize = 64;
/// Of the ranks with which a wait began, the lesser ones' shares stay with the late rank.
const MOST_ORIGINS: usize = 8;

#[derive(Clone, Copy, Debug, Default)]
pub struct Waiting {
    /// The host slept, or a kernel spun, for a communication that another rank had not yet reached.
    pub wait: Nanos,
    /// The waiting of others that began here.
    /// It is summed over those ranks, so it can be longer than a step.
    pub blame: Nanos,
    /// The longest that another rank waited for this one before it began to record. That is in neither of the above.
    pub late_start: Nanos,
}

#[derive(Clone)]
struct Wait {
    time: Range<JobTime>,
    late_part: usize,
    last_met: JobTime,
    /// Index of the step that launched the call.
    step: usize,
    /// The parts with which it began, and their shares, which add up to its length.
    origins: Vec<(usize, Nanos)>,
}

impl Job<'_> {
    /// Totals over the steady steps, in the order of [`Job::parts`].
    pub fn waiting(&self) -> Vec<Waiting> {
        let total = |(part, steps): (usize, Vec<Waiting>)| {
            let mut total = Waiting::default();
            for (_, own) in steps.iter().enumerate().filter(|&(step, _)| self.is_steady(part, step)) {
                total.wait += own.wait;
                total.blame += own.blame;
                total.late_start += own.late_start;
            }
            total
        };
        self.waiting_by_step().into_iter().enumerate().map(total).collect()
    }

    /// For each part and each of its steps. Blame counts in the step in which the others waited.
    pub fn waiting_by_step(&self) -> Vec<Vec<Waiting>> {
        let mut totals: Vec<_> = self.parts.iter().map(|part| vec![Waiting::default(); part.profile.len()]).collect();
        let mut waits = self.waits(&mut totals);
        let each = waits.iter().enumerate().flat_map(|(part, own)| (0..own.len()).map(move |index| (part, index)));
        let mut in_order: Vec<_> = each.collect();
        in_order.sort_by_key(|&(part, index)| waits[part][index].time.end);

        for (part, index) in in_order {
            let (wait, length) = (&waits[part][index], waits[part][index].time.end - waits[part][index].time.start);
            let origins = trace_back(wait, &waits[part][..index], &waits[wait.late_part]);
            totals[part][wait.step].wait += length;
            let number = self.parts[part].profile[wait.step].number;
            for &(origin, share) in &origins {
                if let Ok(step) = self.parts[origin].profile.binary_search_by_key(&number, |step| step.number) {
                    totals[origin][step].blame += share;
                }
            }
            waits[part][index].origins = origins;
        }
        totals
    }

    /// Each part's, disjoint and in order. It notes late starts in `totals`.
    fn waits(&self, totals: &mut [Vec<Waiting>]) -> Vec<Vec<Wait>> {
        let mut meeting_of: Vec<_> = self.parts.iter().map(|part| vec![0; part.calls.len()]).collect();
        let mut attendees = Vec::with_capacity(self.meetings.len());
        for (index, meeting) in self.meetings.iter().enumerate() {
            meeting.iter().for_each(|member| meeting_of[member.part][member.call] = index);
            attendees.push(meeting.iter().map(|member| member.part).collect::<Vec<_>>());
            attendees[index].sort_unstable();
        }
        let mut waits = vec![Vec::new(); self.parts.len()];
        for meeting in self.meetings.iter().filter(|meeting| meeting.len() > 1) {
            // A thread is there once it has launched, and a device once its kernel runs.
            let arrival = |call: &Call| if call.work.is_some() { call.run.start } else { call.launch };
            let arrivals =
                meeting.iter().map(|at| (self.clocks.align(at.part, arrival(at.of(&self.parts))), at.part, at.call));
            let mut arrivals: Vec<_> = arrivals.collect();
            arrivals.sort_unstable();
            for member in meeting {
                let (call, align) = (member.of(&self.parts), |time| self.clocks.align(member.part, time));
                let Some(wait) = call.wait.as_ref().or(call.work.map(|_| &call.run)) else { continue };
                let needed = match call.pattern {
                    Pattern::Barrier | Pattern::Receive => arrivals.len(),
                    Pattern::Rooted | Pattern::Send => {
                        arrivals.partition_point(|&(at, ..)| at <= align(wait.end)).max(1)
                    }
                };
                let (last_arrival, late_part, late_call) = arrivals[needed - 1];
                let mut time = align(wait.start)..align(wait.end).min(last_arrival);
                // Profilers start at different times, and a rank is not late while its own has yet to.
                let late_step = self.parts[late_part].calls[late_call].step;
                if let Some(seen_since) = self.recording_start(late_part, late_step) {
                    let late_start = &mut totals[late_part][late_step].late_start;
                    *late_start = (seen_since.min(time.end) - time.start).max(*late_start);
                    time.start = time.start.max(seen_since);
                }
                if time.is_empty() || late_part == member.part {
                    continue;
                }
                let (calls, earliest) = (&self.parts[member.part].calls, member.call.saturating_sub(LOOK_BACK));
                let met = |&earlier: &usize| {
                    calls[earlier].end() <= wait.start
                        && attendees[meeting_of[member.part][earlier]].binary_search(&late_part).is_ok()
                };
                let last_met = match (earliest..member.call).rev().find(met) {
                    Some(earlier) => calls[earlier].end(),
                    None if earliest == 0 => self.parts[member.part].start(),
                    None => calls[earliest].launch,
                };
                let (last_met, step) = (align(last_met).min(time.start), call.step);
                waits[member.part].push(Wait { time, late_part, last_met, step, origins: Vec::new() });
            }
        }
        for (part, waits) in waits.iter_mut().enumerate() {
            // Kernels on several streams may wait at once, and that time passes once. The longest wait has it.
            waits.sort_by_key(|wait| (wait.time.start, Reverse(wait.time.end)));
            let mut covered = JobTime(i64::MIN);
            waits.retain_mut(|wait| {
                (wait.time.start, covered) = (wait.time.start.max(covered), wait.time.end.max(covered));
                !wait.time.is_empty()
            });
            for in_step in waits.chunk_by_mut(|a, b| a.step == b.step) {
                let mut excused = self.lead_after_break(part, in_step[0].step);
                for wait in in_step {
                    let length = excused.min(wait.time.end - wait.time.start);
                    wait.time.start = wait.time.start + length;
                    excused = excused - length;
                }
            }
            waits.retain(|wait| !wait.time.is_empty());
        }
        waits
    }

    /// How far a part is ahead as it enters a step, if another took a break in the step before. It waits that time
    /// out here, though it belongs to the break.
    fn lead_after_break(&self, part: usize, step: usize) -> Nanos {
        let Some(before) = step.checked_sub(1) else { return Nanos(0) };
        let own = &self.parts[part];
        let index = self.steps.binary_search_by_key(&own.profile[before].number, |step| step.number);
        let Some(index) = index.ok().filter(|&index| self.steps[index].has_break && !self.steps[index].steady) else {
            return Nanos(0);
        };
        let own_end = self.recorded.times[self.recorded.firsts[part] + own.skeleton.step_nodes[before].end];
        (self.recorded.step_time(index).end - own_end).max(Nanos(0))
    }
}

fn trace_back(wait: &Wait, own_earlier: &[Wait], of_the_late: &[Wait]) -> Vec<(usize, Nanos)> {
    let (length, since) = (wait.time.end - wait.time.start, wait.last_met..wait.time.end);
    let [own, theirs] =
        [own_earlier, of_the_late].map(|waits| within(waits, &since).map(|(_, part)| part).sum::<Nanos>());
    let passed_on = (theirs - own).clamp(Nanos(0), length).0 as f64 / theirs.0.max(1) as f64;
    let mut origins = Vec::<(usize, Nanos)>::new();
    for (earlier, part) in within(of_the_late, &since).filter(|_| passed_on > 0.0) {
        let fraction = passed_on * part.0 as f64 / (earlier.time.end - earlier.time.start).0 as f64;
        for &(origin, share) in &earlier.origins {
            match origins.iter_mut().find(|(known, _)| *known == origin) {
                Some((_, total)) => *total += scaled(share, fraction),
                None => origins.push((origin, scaled(share, fraction))),
            }
        }
    }
    origins.sort_by_key(|&(_, share)| Reverse(share));
    origins.truncate(MOST_ORIGINS);
    let mut left = length;
    for (_, share) in &mut origins {
        *share = left.min(*share);
        left = left - *share;
    }
    origins.push((wait.late_part, left));
    origins
}

/// The waits that overlap this time, each with how much of it does.
fn within<'a>(waits: &'a [Wait], time: &Range<JobTime>) -> impl Iterator<Item = (&'a Wait, Nanos)> {
    let later = waits[waits.partition_point(|wait| wait.time.end <= time.start)..].iter();
    let overlapping = later.take_while(|wait| wait.time.start < time.end).take(4 * LOOK_BACK);
    overlapping.map(|wait| (wait, wait.time.end.min(time.end) - wait.time.start.max(time.start)))
}
