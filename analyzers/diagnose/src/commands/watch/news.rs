//! Which of the things in a glance have not been said yet.

use std::collections::BTreeSet;

use marey_format::internal::Nanos;
use marey_graph::{RankNumber, StepNumber, ratio};
use marey_text::time;

use super::event::{Details, Event};
use super::glance::{Glance, LatestVerdict};
use crate::hang::{Hang, Outcome};
use crate::history::Onset;
use crate::model::Verdict;
use crate::verdict::{change_card, straggler_card};

/// Where no rank waits for another there is no verdict on a hang, but so long a silence is news all the same.
const LONG_STALL: Nanos = Nanos::from_millis(60_000);
// As more steps come in, a change's first step may move by this many steps, and its level by this share.
const SAME_CHANGE_STEPS: i64 = 20;
const SAME_CHANGE_SHARE: f64 = 0.05;

#[derive(Default)]
pub(super) struct News {
    last_change: Option<Onset>,
    attempt: Option<usize>,
    told: ToldOfAttempt,
}

#[derive(Default)]
struct ToldOfAttempt {
    hang: Option<(Outcome, Vec<i32>)>,
    has_ended: bool,
    has_leaked: bool,
    has_run_out: bool,
    /// The last step at the time of the last verdict that counted.
    judged_until: Option<StepNumber>,
    /// The findings of that verdict.
    suspected: BTreeSet<Culprit>,
    /// The findings that have been reported.
    stragglers: BTreeSet<Culprit>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Culprit {
    ranks: Vec<RankNumber>,
    cause: &'static str,
}

fn event(glance: &Glance, kind: &'static str, text: impl Into<String>, details: Option<Details>) -> Event {
    let warnings = glance.warnings.clone();
    Event { kind, attempt: glance.attempt, step: glance.step, warnings, details, text: text.into() }
}

impl News {
    pub(super) fn events_in(&mut self, glance: &Glance) -> Vec<Event> {
        let mut events = Vec::new();
        if self.attempt.replace(glance.attempt) != Some(glance.attempt) {
            self.told = ToldOfAttempt::default();
            events.push(event(glance, "attempt", format!("Following attempt {}.", glance.attempt), None));
        }
        for change in &glance.changes {
            if self.is_new(change) {
                self.last_change = Some(change.clone());
                events.push(change_event(glance, change));
            }
        }
        events.extend(self.told.straggler_events(glance));
        events.extend(self.told.leak_event(glance));
        events.extend(self.told.out_of_memory_event(glance));
        events.extend(self.told.hang_event(glance));
        events.extend(self.told.progress_event(glance));
        events
    }

    fn is_new(&self, change: &Onset) -> bool {
        let Some(last) = &self.last_change else { return true };
        let is_later = (change.attempt, change.step.0) > (last.attempt, last.step.0.saturating_add(SAME_CHANGE_STEPS));
        is_later && ratio(change.after_step_ns - last.after_step_ns, last.after_step_ns).abs() > SAME_CHANGE_SHARE
    }
}

fn change_event(glance: &Glance, change: &Onset) -> Event {
    let Onset { before_step_ns, after_step_ns, cause, .. } = *change;
    let details = Details::Change { before_step_ns, after_step_ns, cause, ranks: change.ranks.clone() };
    let text = change_card(&change.text).headline();
    Event { attempt: change.attempt, step: Some(change.step), ..event(glance, "change", text, Some(details)) }
}

impl ToldOfAttempt {
    /// A verdict is taken again and again, so chance is ruled out by asking for two that share no step.
    fn straggler_events(&mut self, glance: &Glance) -> Vec<Event> {
        let Some(LatestVerdict { first_step, result }) = &glance.latest_verdict else { return Vec::new() };
        if result.verdict == Verdict::Inconclusive || Some(*first_step) <= self.judged_until {
            return Vec::new();
        }
        self.judged_until = glance.step;

        let mut events = Vec::new();
        let mut found = BTreeSet::new();
        for finding in &result.findings {
            let culprit = Culprit { ranks: finding.ranks.clone(), cause: finding.cause };
            let is_confirmed = self.suspected.contains(&culprit) || !glance.is_recording;
            if is_confirmed && self.stragglers.insert(culprit.clone()) {
                let ranks = finding.ranks.clone();
                let hosts = finding.hosts.clone();
                let details = Details::Straggler { ranks, hosts, cause: finding.cause, gain_ns: finding.gain_ns };
                events.push(event(glance, "straggler", straggler_card(finding).headline(), Some(details)));
            }
            found.insert(culprit);
        }
        if !self.stragglers.is_empty() && found.is_empty() && self.suspected.is_empty() {
            self.stragglers.clear();
            events.push(event(glance, "recovered", "No rank holds up the others any more.", None));
        }
        self.suspected = found;
        events
    }

    fn leak_event(&mut self, glance: &Glance) -> Option<Event> {
        let leak = glance.memory.leak.as_ref().filter(|_| !self.has_leaked)?;
        self.has_leaked = true;
        let (bytes_per_step, runs_out_at_step) = (leak.growth.bytes_per_step, leak.growth.runs_out_at_step);
        let details = Details::Leak { ranks: leak.ranks.clone(), bytes_per_step, runs_out_at_step };
        Some(event(glance, "leak", leak.card().headline_with_place(), Some(details)))
    }

    fn out_of_memory_event(&mut self, glance: &Glance) -> Option<Event> {
        let ran_out = glance.memory.out_of_memory.as_ref().filter(|_| glance.has_run_out() && !self.has_run_out)?;
        self.has_run_out = true;
        let details = Details::OutOfMemory { ranks: vec![ran_out.rank] };
        Some(event(glance, "out_of_memory", ran_out.card().headline_with_place(), Some(details)))
    }

    fn hang_event(&mut self, glance: &Glance) -> Option<Event> {
        let Some(hang) = glance.hang.as_ref().filter(|hang| is_worth_telling(hang, glance)) else {
            let was_stuck = self.hang.take().is_some();
            return (was_stuck && glance.is_recording)
                .then(|| event(glance, "recovered", "The job is moving again.", None));
        };
        let state = Some((hang.verdict, hang.culprits.clone()));
        if self.hang == state {
            return None;
        }
        self.hang = state;
        let details = Details::Hang { verdict: hang.verdict, culprits: hang.culprits.clone() };
        Some(event(glance, "hang", hang.to_string().trim_end(), Some(details)))
    }

    fn progress_event(&mut self, glance: &Glance) -> Option<Event> {
        let had_ended = std::mem::replace(&mut self.has_ended, !glance.is_recording);
        if glance.is_recording {
            let text = match (glance.step, glance.pace) {
                (Some(step), Some(pace)) if pace > Nanos(0) => format!("Step {step}, {} a step.", time(pace)),
                (Some(step), _) => format!("Step {step}."),
                (None, _) => "No step has finished yet.".to_owned(),
            };
            return Some(event(glance, "progress", text, Some(Details::Progress { step_ns: glance.pace })));
        }
        let text = if glance.was_killed { "The job was killed." } else { "The recording has ended." };
        (!had_ended).then(|| event(glance, "ended", text, None))
    }
}

fn is_worth_telling(hang: &Hang, glance: &Glance) -> bool {
    match hang.verdict {
        Outcome::Hung | Outcome::Crashed => true,
        Outcome::Inconclusive => glance.is_recording && hang.waited_ns >= Some(LONG_STALL),
        Outcome::NotHung => false,
    }
}

#[cfg(test)]
mod tests {
    use marey_format::Trace;

    use super::*;
    use crate::testing::on_cpus;
    use crate::{Selection, stragglers};

    /// A look at a running job, whose verdict is about these steps.
    fn glance(first_step: i64, last_step: i64, load_ms: u32) -> Glance {
        let job = on_cpus(&["load 1, work 40, all_reduce 3", &format!("load {load_ms}, work 40, all_reduce 3")]);
        let result = stragglers(&Trace::from_recordings(job), &Selection::default()).unwrap();
        let latest_verdict = Some(LatestVerdict { first_step: StepNumber(first_step), result });
        Glance { is_recording: true, step: Some(StepNumber(last_step)), latest_verdict, ..Glance::default() }
    }

    #[test]
    fn a_straggler_and_its_end_are_each_told_once_and_after_two_verdicts_that_share_no_step() {
        let mut news = News::default();
        let mut told = |first_step: i64, load_ms| {
            let events = news.events_in(&glance(first_step, first_step + 19, load_ms));
            events.iter().map(|event| event.kind).filter(|&kind| kind != "progress").collect::<Vec<_>>().join(" ")
        };
        let looks = [told(0, 30), told(10, 30), told(20, 30), told(40, 30), told(60, 1), told(80, 1), told(100, 1)];
        assert_eq!(looks, ["attempt", "", "straggler", "", "", "recovered", ""]);
    }
}
