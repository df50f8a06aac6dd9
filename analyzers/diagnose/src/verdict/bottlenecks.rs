//! Prices what the job rules propose, and keeps what is worth reporting.

use std::cmp::Reverse;

use marey_format::internal::Nanos;
use marey_graph::{Error, ratio, share};
use marey_text::from_to;

use crate::model::Bottleneck;
use crate::rules::{Claim, Context, JOB_RULES, JobRule, Remedy};

/// The share of a step that a bottleneck must cost.
const LEAST_GAIN: f64 = 0.05;

pub(crate) struct PricedCandidate {
    rule: &'static JobRule,
    claim: Claim,
    /// The mean per steady step.
    pub gain: Nanos,
}

/// There are none where rows are missing, since work that was lost would look like time to be gained.
pub(crate) fn price_candidates(context: &Context) -> Result<Vec<PricedCandidate>, Error> {
    let mut priced = Vec::new();
    if context.job.has_lost_work() {
        return Ok(priced);
    }
    for rule in JOB_RULES {
        let Some(candidate) = (rule.detect)(context)? else { continue };
        let gain = match candidate.remedy {
            Remedy::Edits(edits) => context.gain(&edits)?,
            Remedy::Gain(gain) => gain,
        };
        priced.push(PricedCandidate { rule, claim: candidate.claim, gain });
    }
    Ok(priced)
}

/// The largest gain first. The gains of one rule's candidates add up, so each must be weighted by its block's share of
/// the run.
pub(crate) fn worthwhile_bottlenecks(candidates: &[PricedCandidate], mean_step: Nanos) -> Vec<Bottleneck> {
    let least = share(mean_step, LEAST_GAIN).max(Nanos(1));
    let mut bottlenecks = Vec::new();
    for rule in JOB_RULES {
        let of_rule = || candidates.iter().filter(|candidate| candidate.rule.kind == rule.kind);
        let gain: Nanos = of_rule().map(|candidate| candidate.gain).sum();
        if gain >= least
            && let Some(costliest) = of_rule().max_by_key(|candidate| candidate.gain)
        {
            let claim = (costliest.claim)(ratio(gain, mean_step));
            let text = format!("{claim}, the step would go {}", from_to(mean_step, mean_step - gain));
            bottlenecks.push(Bottleneck { kind: rule.kind, gain_ns: gain, text, advice: rule.advice });
        }
    }
    bottlenecks.sort_by_key(|bottleneck| Reverse(bottleneck.gain_ns));
    bottlenecks
}
