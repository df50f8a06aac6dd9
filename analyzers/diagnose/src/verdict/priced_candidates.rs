//! Prices what the job rules propose, and keeps what is worth reporting.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use marey_format::internal::Nanos;
use marey_graph::{Edits, Error, Job, Replay, mean, ratio, share};
use marey_text::{from_to, time};

use crate::look::Steps;
use crate::model::{Bottleneck, Evidence, Finding, Together};
use crate::rules::{Candidate, Context, JOB_RULES, JobRule, Remedy, Statement};

/// The share of a step that a bottleneck must cost.
const LEAST_GAIN: f64 = 0.05;
/// So many fixes lead the answer, and are replayed together.
pub(crate) const LEADING_FIXES: usize = 3;

/// Its times are means over the steps after warm-up.
pub(crate) struct PricedCandidate {
    rule: &'static JobRule,
    statement: Statement,
    pub seen_in: Steps,
    pub gain: Nanos,
    /// What was taken out before it was priced, and what that gained.
    priced_after: Vec<&'static str>,
    gained_before: Nanos,
    /// `None` if no edit stands for its remedy, or once they are no longer needed.
    pub edits: Option<Edits>,
}

impl PricedCandidate {
    pub(crate) fn kind(&self) -> &'static str {
        self.rule.kind
    }

    /// How much of the cause there is, for comparing two runs.
    pub(crate) fn size(&self) -> Nanos {
        self.statement.time.unwrap_or(self.gain)
    }

    /// For a block that is this share of the run.
    pub(crate) fn weigh(&mut self, weight: f64) {
        self.gain = share(self.gain, weight);
        self.gained_before = share(self.gained_before, weight);
    }
}

/// There are none where rows are missing, since work that was lost would look like time to be gained.
pub(crate) fn price_candidates(context: &Context, findings: &[Finding]) -> Result<Vec<PricedCandidate>, Error> {
    let mut pricer = Pricer::new(context.job, findings);
    if context.job.has_lost_work() {
        return Ok(Vec::new());
    }
    for rule in JOB_RULES {
        if let Some(candidate) = (rule.detect)(context)? {
            pricer.add(rule, candidate)?;
        }
    }
    Ok(pricer.priced)
}

struct Pricer<'a> {
    job: &'a Job<'a>,
    mean_step: Nanos,
    /// The edits that remove all the findings' faults, if there are any.
    without_stragglers: Option<Edits>,
    /// With those edits and the fixes of these kinds. Most candidates are priced against the same few.
    replays_without_stragglers: BTreeMap<Vec<&'static str>, Replay>,
    priced: Vec<PricedCandidate>,
}

impl<'a> Pricer<'a> {
    fn new(job: &'a Job<'a>, findings: &[Finding]) -> Self {
        Self {
            job,
            mean_step: mean(job.settled_durations(job.baseline())),
            without_stragglers: (!findings.is_empty()).then(|| combined(findings.iter().map(|finding| &finding.fix))),
            replays_without_stragglers: BTreeMap::new(),
            priced: Vec::new(),
        }
    }

    fn add(&mut self, rule: &'static JobRule, candidate: Candidate) -> Result<(), Error> {
        let Candidate { remedy, unrecorded, seen_in, statement } = candidate;
        let mut priced = PricedCandidate {
            rule,
            statement,
            seen_in,
            gain: Nanos(0),
            priced_after: Vec::new(),
            gained_before: Nanos(0),
            edits: None,
        };
        let edits = match remedy {
            Remedy::Edits(edits) => *edits,
            Remedy::Gain(gain) => {
                self.priced.push(PricedCandidate { gain, ..priced });
                return Ok(());
            }
        };
        let least = share(self.mean_step, LEAST_GAIN);
        let narrower =
            self.priced.iter().filter(|other| other.gain >= least && other.rule.takes_from.contains(&rule.kind));
        priced.priced_after = narrower.clone().map(PricedCandidate::kind).collect();
        let before = combined(narrower.filter_map(|other| other.edits.as_ref()).chain(&unrecorded));
        let is_as_recorded = priced.priced_after.is_empty() && unrecorded.is_none();

        // A cause that only a straggler has is that rank's finding, and one that a straggler hides still counts.
        if let Some(fixes) = &self.without_stragglers {
            let fixed = combined([&before, fixes]);
            let key: Vec<_> =
                priced.priced_after.iter().copied().chain(unrecorded.is_some().then_some(rule.kind)).collect();
            if !self.replays_without_stragglers.contains_key(&key) {
                self.replays_without_stragglers.insert(key.clone(), self.job.replay(&fixed)?);
            }
            let after = self.job.replay(&combined([&fixed, &edits]))?;
            priced.gain = self.gain(&self.replays_without_stragglers[&key], &after, seen_in);
            if priced.gain < least {
                self.priced.push(priced);
                return Ok(());
            }
        }
        let edited_before = if is_as_recorded { None } else { Some(self.job.replay(&before)?) };
        let replay_before = edited_before.as_ref().unwrap_or(self.job.baseline());
        let replay_after = self.job.replay(&combined([&before, &edits]))?;
        priced.gain = priced.gain.max(self.gain(replay_before, &replay_after, seen_in));
        priced.gained_before = self.gain(self.job.baseline(), replay_before, seen_in);
        priced.edits = Some(edits);
        self.priced.push(priced);
        Ok(())
    }

    /// The share that is gained in the steps in which the cause can be seen, as a part of the mean of all.
    fn gain(&self, before: &Replay, after: &Replay, seen_in: Steps) -> Nanos {
        let total = |replay: &Replay| -> Nanos {
            let steps = self.job.steps().iter().zip(replay.durations());
            let counted = steps.filter(|(step, _)| step.settled && (seen_in == Steps::All || step.has_operators));
            counted.map(|(_, duration)| duration).sum()
        };
        let gained = ratio(total(before) - total(after), total(self.job.baseline()));
        Nanos((self.mean_step.0 as f64 * gained).round() as i64)
    }
}

fn combined<'a>(fixes: impl IntoIterator<Item = &'a Edits>) -> Edits {
    let mut edits = Edits::default();
    for fix in fixes {
        edits.add_fix(fix);
    }
    edits
}

/// `None` unless at least two of the leading fixes have edits.
pub(crate) fn price_together(
    job: &Job,
    findings: &[Finding],
    candidates: &[PricedCandidate],
) -> Result<Option<Together>, Error> {
    let mean_step = mean(job.settled_durations(job.baseline()));
    let worthwhile = candidates.iter().filter(|candidate| candidate.gain >= share(mean_step, LEAST_GAIN));
    let of_candidates = worthwhile.map(|candidate| (candidate.gain, candidate.kind(), candidate.edits.as_ref()));
    let mut fixes: Vec<_> = findings
        .iter()
        .map(|finding| (finding.gain_ns, finding.cause, Some(&finding.fix)))
        .chain(of_candidates)
        .collect();
    fixes.sort_by_key(|&(gain, ..)| Reverse(gain));
    fixes.truncate(LEADING_FIXES);
    let Some(edits) = fixes.iter().map(|&(.., edits)| edits).collect::<Option<Vec<_>>>().filter(|all| all.len() > 1)
    else {
        return Ok(None);
    };
    let replayed = mean_step - mean(job.settled_durations(&job.replay(&combined(edits))?));
    // Steps that do not show a cause are not edited, so the replay may fall short of the largest gain alone.
    Ok(Some(Together { gain_ns: replayed.max(fixes[0].0), fixes: fixes.iter().map(|&(_, name, _)| name).collect() }))
}

/// The largest gain first. The gains of one rule's candidates add up, so each must be weighed already.
pub(crate) fn worthwhile_bottlenecks(candidates: &[PricedCandidate], mean_step: Nanos) -> Vec<Bottleneck> {
    let least = share(mean_step, LEAST_GAIN).max(Nanos(1));
    let mut bottlenecks = Vec::new();
    for rule in JOB_RULES {
        let of_rule = || candidates.iter().filter(|candidate| candidate.kind() == rule.kind);
        let gain: Nanos = of_rule().map(|candidate| candidate.gain).sum();
        let gained_before: Nanos = of_rule().map(|candidate| candidate.gained_before).sum();
        if gain >= least
            && let Some(costliest) = of_rule().max_by_key(|candidate| candidate.gain)
        {
            bottlenecks.push(bottleneck(costliest, gain, (mean_step - gained_before).max(gain)));
        }
    }
    bottlenecks.sort_by_key(|bottleneck| Reverse(bottleneck.gain_ns));
    bottlenecks
}

fn bottleneck(candidate: &PricedCandidate, gain: Nanos, step_before: Nanos) -> Bottleneck {
    let Statement { claim, mut evidence, advice, assumption, places, .. } = candidate.statement.clone();
    let least_gain = assumption.map(|assumption| share(gain, assumption.sure_share));
    let outcome = match least_gain {
        Some(least) => {
            format!(
                "from {} to between {} and {}",
                time(step_before),
                time(step_before - gain),
                time(step_before - least)
            )
        }
        None => from_to(step_before, step_before - gain),
    };
    evidence.extend(assumption.map(|assumption| format!("this assumes that {}", assumption.text)));
    if !candidate.priced_after.is_empty() {
        evidence.push(format!("this is what is left after the fix for {}", candidate.priced_after.join(" and ")));
    }
    Bottleneck {
        kind: candidate.kind(),
        gain_ns: gain,
        least_gain_ns: least_gain,
        assumption: assumption.map(|assumption| assumption.text),
        priced_after: candidate.priced_after.clone(),
        text: format!("{claim}, the step would go {outcome}"),
        evidence: evidence.into_iter().map(|text| Evidence { text }).collect(),
        advice: advice.text,
        example: advice.example,
        places,
    }
}
