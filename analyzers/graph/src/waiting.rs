//! Who waited for whom.

use std::ops::Range;

use marey_format::internal::Nanos;

use crate::clocks::JobTime;
use crate::job::Job;

/// Blame is passed along a chain of waiting ranks at most this far.
const LONGEST_CHAIN: usize = 64;

/// Totals over the steady steps.
#[derive(Clone, Copy, Debug, Default)]
pub struct Waiting {
    /// The training thread slept for a communication that another rank had not yet launched.
    pub wait: Nanos,
    /// The waiting of others that began here.
    pub blame: Nanos,
}

#[derive(Clone)]
struct Wait {
    time: Range<JobTime>,
    late_part: usize,
    steady: bool,
}

impl Job<'_> {
    /// In the order of [`Job::parts`].
    pub fn waiting(&self) -> Vec<Waiting> {
        let mut waits = vec![Vec::new(); self.parts.len()];
        for meeting in &self.meetings {
            let launches = meeting.iter().map(|at| (self.clocks.align(at.part, at.of(&self.parts).launch), at.part));
            let Some((last_launch, late_part)) = launches.max() else { continue };
            for member in meeting.iter().filter(|member| member.part != late_part) {
                let call = member.of(&self.parts);
                let Some(wait) = &call.wait else { continue };
                let [start, end] = [wait.start, wait.end].map(|time| self.clocks.align(member.part, time));
                let (time, steady) = (start..end.min(last_launch), self.is_steady(member.part, call.step));
                if !time.is_empty() {
                    waits[member.part].push(Wait { time, late_part, steady });
                }
            }
        }
        waits.iter_mut().for_each(|waits| waits.sort_by_key(|wait| wait.time.start));

        let mut totals = vec![Waiting::default(); self.parts.len()];
        for (part, own) in waits.iter().enumerate() {
            for wait in own.iter().filter(|wait| wait.steady) {
                totals[part].wait += wait.time.end - wait.time.start;
                charge(wait.late_part, wait.time.clone(), LONGEST_CHAIN, &waits, &mut totals);
            }
        }
        totals
    }
}

/// While the late part was itself waiting, the blame belongs to whom it waited for.
fn charge(part: usize, time: Range<JobTime>, hops: usize, waits: &[Vec<Wait>], totals: &mut [Waiting]) {
    let mut own = time.end - time.start;
    let later = &waits[part][waits[part].partition_point(|wait| wait.time.end <= time.start)..];
    for wait in later.iter().take_while(|wait| hops > 0 && wait.time.start < time.end) {
        let shared = wait.time.start.max(time.start)..wait.time.end.min(time.end);
        own = own - (shared.end - shared.start);
        charge(wait.late_part, shared, hops - 1, waits, totals);
    }
    totals[part].blame += own;
}
