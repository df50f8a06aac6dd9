//! Prices the faults that the rank rules find, and makes findings of those that matter.

use std::cmp::Reverse;

use marey_format::internal::Nanos;
use marey_graph::{Edits, Error, Peers, SteadyIndex, share};
use marey_text::{count, from_to, numbered};

use super::machines;
use crate::model::{Evidence, Finding, Persistence, sorted};
use crate::rules::{Context, Description, Fault, find_faults};

/// What fixing a fault gains in the mean step.
struct Gain {
    alone: Nanos,
    /// The gain from fixing every fault, if that is clearly more.
    with_all_others: Option<Nanos>,
    /// It matters only once the other faults are fixed.
    is_hidden: bool,
}

/// The largest gain first.
pub(super) fn find_findings(context: &Context) -> Result<Vec<Finding>, Error> {
    let Context { job, peers, .. } = *context;
    let faults = find_faults(context);
    let all = || faults.iter().map(|fault| &**fault);
    let gain_of_all = if faults.len() > 1 { Some(context.gain(&fixing(peers, all()))?) } else { None };
    let clock_errors = job.processes().keys().filter_map(|process| Some(job.clock(process)?.error));
    let clock_error = clock_errors.max().unwrap_or_default();

    let mut findings = Vec::new();
    for (position, fault) in all().enumerate() {
        let needed = share(peers.mean_step, fault.least_gain(peers)).max(clock_error);
        let fix = fixing(peers, [fault]);
        let alone = context.gain(&fix)?;
        let with_all_others = gain_of_all.filter(|&of_all| of_all - alone >= needed);
        let is_hidden = alone < needed;
        if is_hidden {
            let Some(gain_of_all) = with_all_others else { continue };
            let others = all().take(position).chain(all().skip(position + 1));
            if gain_of_all - context.gain(&fixing(peers, others))? < needed {
                continue;
            }
        }
        findings.push(finding(peers, fault, fix, Gain { alone: alone.max(Nanos(0)), with_all_others, is_hidden })?);
    }
    findings.sort_by_key(|finding| Reverse(finding.gain_ns));
    Ok(findings)
}

/// The edits that remove these faults from all their ranks.
fn fixing<'a>(peers: &Peers, faults: impl IntoIterator<Item = &'a (dyn Fault + 'a)>) -> Edits {
    let mut edits = Edits::default();
    for fault in faults {
        fault.fix(peers, &fault.ranks(), &mut edits);
    }
    edits
}

fn finding(peers: &Peers, fault: &dyn Fault, fix: Edits, gain: Gain) -> Result<Finding, Error> {
    let Description { claim, remedy, behind, persistence, mut evidence, advice, hardware } = fault.describe(peers)?;
    let ranks = sorted(fault.ranks());
    let steps: Vec<_> = behind.iter().map(|&step| peers.step_numbers[step]).collect();
    evidence.push(format!("behind in {}, of {}", numbered("step", &steps), count(peers.step_count(), "steady step")));
    if persistence != Persistence::Moving {
        evidence.extend(machines::evidence(peers, fault, hardware));
    }

    let step_after = |gain: Nanos| format!("the average step {}", from_to(peers.mean_step, peers.mean_step - gain));
    let mut outcome = format!("{remedy} takes {}", step_after(gain.alone));
    match gain.with_all_others {
        Some(of_all) if gain.is_hidden => {
            outcome = format!("another fault hides it, and fixing them all takes {}", step_after(of_all));
        }
        Some(of_all) => evidence.push(format!("fixing every fault takes {}", step_after(of_all))),
        None => {}
    }

    let is_there_from_the_start = behind.first() == Some(&SteadyIndex::FIRST);
    Ok(Finding {
        ranks: peers.numbers(ranks.iter().copied()),
        hosts: sorted(ranks.iter().filter_map(|&rank| peers[rank].description.host.clone())),
        devices: ranks.iter().flat_map(|&rank| machines::gpus(peers, fault, rank)).collect(),
        cause: fault.cause(),
        from_step: if is_there_from_the_start { None } else { steps.first().copied() },
        steps,
        persistence,
        gain_ns: gain.alone,
        text: format!("{claim}; {outcome}"),
        evidence: evidence.into_iter().map(|text| Evidence { text }).collect(),
        advice,
        places: fault.places(peers)?,
        fix,
        worst_block: 0,
    })
}
