//! Prices what the job rules propose, and keeps what is worth reporting.

use std::cmp::Reverse;

use marey_format::internal::Nanos;
use marey_graph::{Cores, Error, Job, mean, ratio, share};
use marey_text::{from_to, time};
use rayon::prelude::*;

use super::fix_replays::{Fix, FixReplays, Fixes};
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

/// The candidates, and what the leading fixes gain together. There are no candidates where rows are missing, since work
/// that was lost would look like time to be gained.
pub(crate) fn price_candidates(
    context: &Context,
    findings: &[Finding],
) -> Result<(Vec<PricedCandidate>, Option<Together>), Error> {
    let job = context.job;
    let mut pricer = Pricer {
        job,
        mean_step: mean(job.settled_durations(job.baseline())),
        replays: FixReplays::new(job),
        stragglers: (0..findings.len()).map(Fix::Finding).collect(),
        priced: Vec::new(),
    };
    for (position, finding) in findings.iter().enumerate() {
        pricer.replays.add(Fix::Finding(position), finding.fix.clone());
    }
    if !job.has_lost_work() {
        for (rule, candidate) in JOB_RULES.iter().zip(detect_all(context)?) {
            if let Some(candidate) = candidate {
                pricer.add(rule, candidate);
            }
        }
    }
    pricer.price_all()?;
    let together = pricer.price_together(findings)?;
    Ok((pricer.priced, together))
}

/// What each of the job rules proposes. With many ranks each rule keeps the cores busy by itself.
fn detect_all(context: &Context) -> Result<Vec<Option<Candidate>>, Error> {
    let detect = |rule: &JobRule| (rule.detect)(context);
    if Cores::for_processes(context.job.processes().len()) == Cores::OneEach {
        return JOB_RULES.iter().map(detect).collect();
    }
    context.prepare()?;
    JOB_RULES.par_iter().map(detect).collect()
}

struct Pricer<'a> {
    job: &'a Job<'a>,
    mean_step: Nanos,
    replays: FixReplays<'a>,
    /// The fixes of all the findings.
    stragglers: Fixes,
    priced: Vec<PricedCandidate>,
}

impl Pricer<'_> {
    /// One whose remedy is edits has no gain yet.
    fn add(&mut self, rule: &'static JobRule, Candidate { remedy, unrecorded, seen_in, statement }: Candidate) {
        let gain = match remedy {
            Remedy::Gain(gain) => gain,
            Remedy::Edits(edits) => {
                self.replays.add(Fix::Bottleneck(rule.kind), *edits);
                Nanos(0)
            }
        };
        if let Some(edits) = unrecorded {
            self.replays.add(Fix::Unrecorded(rule.kind), edits);
        }
        self.priced.push(PricedCandidate {
            rule,
            statement,
            seen_in,
            gain,
            priced_after: Vec::new(),
            gained_before: Nanos(0),
        });
    }

    fn price_all(&mut self) -> Result<(), Error> {
        let has_edits = |&position: &usize| self.replays.has(Fix::Bottleneck(self.priced[position].kind()));
        let with_edits: Vec<_> = (0..self.priced.len()).filter(has_edits).collect();
        // As a rule no narrower fix is worth making first, so these are most of the replays that will be needed.
        let likely =
            with_edits.iter().flat_map(|&position| self.before_and_after(&self.priced[position], &self.stragglers));
        self.replays.prepare(likely.collect())?;
        with_edits.into_iter().try_for_each(|position| self.price(position))
    }

    fn price(&mut self, position: usize) -> Result<(), Error> {
        let least = share(self.mean_step, LEAST_GAIN);
        let kind = self.priced[position].kind();
        let narrower =
            self.priced[..position].iter().filter(|other| other.gain >= least && other.rule.takes_from.contains(&kind));
        self.priced[position].priced_after = narrower.map(PricedCandidate::kind).collect();
        let seen_in = self.priced[position].seen_in;

        // A cause that only a straggler has is that rank's finding, and one that a straggler hides still counts.
        let mut gain = Nanos(0);
        if !self.stragglers.is_empty() {
            gain = self.gain(self.before_and_after(&self.priced[position], &self.stragglers), seen_in)?;
        }
        if self.stragglers.is_empty() || gain >= least {
            let [before, after] = self.before_and_after(&self.priced[position], &Fixes::new());
            gain = gain.max(self.gain([before.clone(), after], seen_in)?);
            self.priced[position].gained_before = self.gain([Fixes::new(), before], seen_in)?;
        }
        self.priced[position].gain = gain;
        Ok(())
    }

    /// The fixes without and with the candidate's own, on top of `given`.
    fn before_and_after(&self, candidate: &PricedCandidate, given: &Fixes) -> [Fixes; 2] {
        let earlier = candidate.priced_after.iter().map(|kind| Fix::Bottleneck(kind));
        let mut before = given.clone();
        before.extend(earlier.chain([Fix::Unrecorded(candidate.kind())]).filter(|&fix| self.replays.has(fix)));
        let mut after = before.clone();
        after.insert(Fix::Bottleneck(candidate.kind()));
        [before, after]
    }

    /// The share that is gained in the steps in which the cause can be seen, as a part of the mean of all.
    fn gain(&mut self, [before, after]: [Fixes; 2], seen_in: Steps) -> Result<Nanos, Error> {
        self.replays.prepare(vec![before.clone(), after.clone()])?;
        let total = |fixes: &Fixes| -> Nanos {
            let replay = self.replays.get(fixes);
            self.job
                .durations_where(replay, |step| step.settled && (seen_in == Steps::All || step.is_sampled))
                .into_iter()
                .sum()
        };
        let gained = ratio(total(&before) - total(&after), total(&Fixes::new()));
        Ok(Nanos((self.mean_step.0 as f64 * gained).round() as i64))
    }

    /// `None` unless there are at least two leading fixes, and all have edits.
    fn price_together(&mut self, findings: &[Finding]) -> Result<Option<Together>, Error> {
        let worthwhile = self.priced.iter().filter(|candidate| candidate.gain >= share(self.mean_step, LEAST_GAIN));
        let of_candidates = worthwhile.map(|it| (it.gain, it.kind(), Fix::Bottleneck(it.kind()), it.seen_in));
        let of_findings = findings
            .iter()
            .enumerate()
            .map(|(position, it)| (it.gain_ns, it.cause, Fix::Finding(position), Steps::All));
        let mut leading: Vec<_> = of_findings.chain(of_candidates).collect();
        leading.sort_by_key(|&(gain, ..)| Reverse(gain));
        leading.truncate(LEADING_FIXES);
        let fixes: Fixes = leading.iter().map(|&(_, _, fix, _)| fix).collect();
        if fixes.len() < 2 || !fixes.iter().all(|&fix| self.replays.has(fix)) {
            return Ok(None);
        }
        let are_seen_in_all = leading.iter().all(|&(.., seen_in)| seen_in == Steps::All);
        let replayed =
            self.gain([Fixes::new(), fixes], if are_seen_in_all { Steps::All } else { Steps::WithOperators })?;
        // The steps with operators may miss a cause that comes only now and then.
        let (largest_gain, ..) = leading[0];
        Ok(Some(Together {
            gain_ns: replayed.max(largest_gain),
            fixes: leading.iter().map(|&(_, name, ..)| name).collect(),
        }))
    }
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
        text: format!("{claim}, the average step would go {outcome}"),
        evidence: evidence.into_iter().map(|text| Evidence { text }).collect(),
        advice: advice.text,
        example: advice.example,
        places,
    }
}
