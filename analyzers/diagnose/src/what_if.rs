//! The step time after some changes, by replay.

use std::fmt::{self, Display, Formatter};

use marey_format::Trace;
use marey_format::internal::{Nanos, WarningKind, Warnings, matches};
use marey_graph::{Break, Cost, Edits, Job, Selection, median};
use marey_text::{from_to, numbered, paragraph, time};
use serde::Serialize;

use crate::blocks::merge_warnings;
use crate::faults::{Fault, faults};
use crate::findings::sorted;
use crate::peers::Peers;
use crate::suspects::{set_cost, step_medians};
use crate::{Error, mean, ratio, share};

#[derive(Clone, Debug, Default)]
pub struct Changes {
    pub fixed_ranks: Vec<i32>,
    /// Factors on the durations of the kernels, spans and collectives whose names fit these patterns.
    pub scales: Vec<(String, f64)>,
    pub without_data_loading: bool,
    pub without_gc: bool,
    pub without_synchronisation: bool,
    pub without_breaks: Vec<Break>,
    /// How many times as fast all transfers are.
    pub transfer_speed: Option<f64>,
}

#[derive(Debug, Default, Serialize)]
pub struct WhatIf {
    pub fixed_ranks: Vec<i32>,
    /// Medians over the steady steps.
    pub measured_step_ns: Nanos,
    pub predicted_step_ns: Nanos,
    /// Means over the steady steps. With a pattern, or a break removed, the steps that have a break count too.
    pub measured_mean_step_ns: Nanos,
    pub predicted_mean_step_ns: Nanos,
    /// The difference of those means.
    pub gain_ns: Nanos,
    /// The trace may lack waits between streams, so the step can take longer than predicted, but not less long.
    pub is_best_case: bool,
    #[serde(flatten)]
    pub warnings: Warnings,
    #[serde(skip)]
    changes: Vec<String>,
    #[serde(skip)]
    only_fixes_ranks: bool,
    /// The changes aim at communications that could not be matched.
    #[serde(skip)]
    is_partly_priced: bool,
}

pub fn what_if(trace: &Trace, selection: &Selection, asked: &Changes) -> Result<WhatIf, Error> {
    let (mut measured, mut predicted, mut last) = (Vec::new(), Vec::new(), None::<WhatIf>);
    let (mut measured_all, mut predicted_all) = (Vec::new(), Vec::new());
    let counts_breaks = !asked.scales.is_empty() || !asked.without_breaks.is_empty();
    let mut unmatched: Vec<_> = asked.scales.iter().map(|(pattern, _)| pattern).collect();
    for block in selection.blocks(trace)? {
        let job = Job::new(trace, &block)?;
        unmatched.retain(|pattern| !job.parts.iter().any(|part| part.has_name_like(pattern)));
        let (mut result, edits) = edits_for(&job, asked)?;
        measured.extend(job.steady_durations(&job.recorded));
        let replay = job.replay(&edits);
        let changes_steps = !replay.durations().eq(job.recorded.durations());
        result.is_best_case = changes_steps && job.parts.iter().any(|part| part.may_lack_stream_waits());
        predicted.extend(job.steady_durations(&replay));
        let averaged = if counts_breaks { Job::settled_durations } else { Job::steady_durations };
        measured_all.extend(averaged(&job, &job.recorded));
        predicted_all.extend(averaged(&job, &replay));
        if let Some(earlier) = last {
            result.changes.retain(|line| !earlier.changes.contains(line));
            result.changes.splice(..0, earlier.changes);
            result.is_partly_priced |= earlier.is_partly_priced;
            result.is_best_case |= earlier.is_best_case;
            let of_block = std::mem::replace(&mut result.warnings, earlier.warnings);
            merge_warnings(&mut result.warnings, &of_block);
        }
        last = Some(result);
    }
    if let Some(&pattern) = unmatched.first() {
        return Err(Error::NothingToScale(pattern.clone()));
    }
    let (measured_mean_step_ns, predicted_mean_step_ns) = (mean(measured_all), mean(predicted_all));
    Ok(WhatIf {
        measured_mean_step_ns,
        predicted_mean_step_ns,
        gain_ns: measured_mean_step_ns - predicted_mean_step_ns,
        measured_step_ns: median(measured).unwrap_or_default(),
        predicted_step_ns: median(predicted).unwrap_or_default(),
        ..last.unwrap_or_default()
    })
}

/// The result lacks its figures.
fn edits_for(job: &Job, asked: &Changes) -> Result<(WhatIf, Edits), Error> {
    let peers = Peers::of(job);
    let (mut edits, mut changes, mut warnings) = (Edits::default(), Vec::new(), job.warnings.clone());
    let fixed_ranks = sorted(asked.fixed_ranks.iter().copied());
    let fixed = fixed_ranks.iter().map(|&number| peers.index_of(number).ok_or(Error::NothingToFix(number)));
    fix_ranks(job, &peers, &fixed.collect::<Result<Vec<_>, _>>()?, &mut edits, &mut changes, &mut warnings);
    let rank_changes = changes.len();

    for (pattern, factor) in &asked.scales {
        changes.push(format!("whatever is named {pattern} takes {factor} times as long"));
    }
    let has_light_steps = peers.ranks.iter().flat_map(|rank| &rank.steps).any(|(_, step)| !step.has_operators);
    if has_light_steps && !asked.scales.is_empty() {
        warnings.add(
            WarningKind::MissingDetail,
            "`light` steps name no operators and few kernels, so a pattern changes little in them",
        );
    }
    edits.scales.clone_from(&asked.scales);
    for (is_asked, cost, text) in [
        (asked.without_data_loading, Cost::Loading, "no time goes to loading data"),
        (asked.without_gc, Cost::Gc, "no time goes to collecting garbage"),
    ] {
        edits.removed.extend(is_asked.then_some(cost));
        changes.extend(is_asked.then(|| text.to_owned()));
    }
    edits.removed_breaks.clone_from(&asked.without_breaks);
    for kind in &asked.without_breaks {
        let text = match kind {
            Break::Recompilation => "nothing is compiled again",
            Break::Compilation => "nothing is compiled for the first time after warm-up",
            Break::Checkpoint => "no checkpoint holds up training",
            Break::Evaluation => "no time goes to evaluation",
        };
        changes.push(text.to_owned());
    }
    edits.without_synchronisation = asked.without_synchronisation;
    changes.extend(asked.without_synchronisation.then(|| "the host never asks to wait for the device".to_owned()));
    edits.transfer_factor = asked.transfer_speed.map(f64::recip);
    changes.extend(asked.transfer_speed.map(|speed| format!("transfers are {speed} times as fast")));

    let only_fixes_ranks = changes.len() == rank_changes;
    let is_partly_priced = aims_at_unmatched(job, asked);
    if is_partly_priced {
        let text = "communications that were not matched on all their ranks keep their time, since it may be waiting";
        warnings.add(WarningKind::UnmatchedCommunication, text);
    }
    Ok((WhatIf { fixed_ranks, warnings, only_fixes_ranks, is_partly_priced, changes, ..WhatIf::default() }, edits))
}

/// Whether more than a tenth of the communications' time that the changes aim at cannot be priced.
fn aims_at_unmatched(job: &Job, asked: &Changes) -> bool {
    if asked.transfer_speed.is_none() && asked.scales.is_empty() {
        return false;
    }
    let (mut all, mut unmatched) = (Nanos(0), Nanos(0));
    for communication in job.communications().filter(|it| it.is_steady) {
        let call = communication.members[0].call;
        let fits = |name: &str| asked.scales.iter().any(|(pattern, _)| matches(pattern, name));
        if asked.transfer_speed.is_some() || fits(&call.op) || call.kernel.as_deref().is_some_and(fits) {
            all += communication.transfer;
            unmatched += if communication.is_matched { Nanos(0) } else { communication.transfer };
        }
    }
    ratio(unmatched, all) > 0.1
}

fn fix_ranks(
    job: &Job,
    peers: &Peers,
    fixed: &[usize],
    edits: &mut Edits,
    changes: &mut Vec<String>,
    warnings: &mut Warnings,
) {
    if fixed.is_empty() {
        return;
    }
    let faults = faults(job, peers);
    faults.iter().for_each(|fault| fault.fix(peers, &|rank| fixed.contains(&rank), edits));
    let suspected = sorted(faults.iter().filter(|fault| matches!(fault, Fault::Ranks(_))).flat_map(Fault::ranks));
    for &rank in fixed {
        let (number, before) = (peers.ranks[rank].number, changes.len());
        let own = faults.iter().filter(|fault| fault.ranks().contains(&rank));
        changes.extend(own.map(|fault| format!("rank {number} no longer loses time {}", fault.doing())));
        if changes.len() > before {
            continue;
        }
        let sound = |peer: &usize| !fixed.contains(peer) && !suspected.contains(peer);
        let references: Vec<_> = peers.class_of(rank).iter().copied().filter(sound).collect();
        if references.is_empty() {
            warnings.add(
                WarningKind::Other,
                format!("rank {number} shows no fault and has no sound peer to match, so it is left as it is"),
            );
        } else {
            match_peers(edits, peers, rank, &references);
            changes.push(format!("rank {number} shows no fault, and only gives up what it costs beyond its peers"));
        }
    }
}

/// One factor for all steps, since taking the lower cost in each step would count chance as a gain.
fn match_peers(edits: &mut Edits, peers: &Peers, rank: usize, references: &[usize]) {
    for cost in [Cost::Work, Cost::Loading, Cost::Gc, Cost::Stall, Cost::Device] {
        let own = peers.ranks[rank].each_step(|step| step.costs[cost]);
        let factor = ratio(mean(step_medians(peers, references, |step| step.costs[cost])), mean(own.iter().copied()));
        if factor < 1.0 {
            set_cost(edits, peers, rank, cost, own.into_iter().map(|length| share(length, factor)));
        }
    }
}

impl Display for WhatIf {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let subject = match (self.only_fixes_ranks, self.fixed_ranks.is_empty()) {
            (true, true) => {
                return writeln!(out, "With nothing changed, the median step takes {}.", time(self.predicted_step_ns));
            }
            (true, false) => format!("Fixing {}", numbered("rank", &self.fixed_ranks)),
            (false, _) => "This".to_owned(),
        };
        let (step, gain) = (from_to(self.measured_step_ns, self.predicted_step_ns), self.gain_ns);
        let text = match gain.0 {
            0 if self.is_partly_priced => format!(
                "The trace cannot tell what this gains; record all ranks. The median step takes {}.",
                time(self.measured_step_ns)
            ),
            // What happens in only some steps hardly moves the median.
            1.. if gain > share(self.measured_step_ns - self.predicted_step_ns, 2.0) => {
                let mean = from_to(self.measured_mean_step_ns, self.predicted_mean_step_ns);
                if time(self.measured_step_ns) == time(self.predicted_step_ns) {
                    format!(
                        "{subject} takes the mean step {mean}. The median step stays at {}.",
                        time(self.measured_step_ns)
                    )
                } else {
                    format!("{subject} takes the mean step {mean}, and the median step {step}.")
                }
            }
            0 => format!("{subject} gains nothing. The median step takes {}.", time(self.measured_step_ns)),
            1.. => format!("{subject} takes the median step {step}, and gains {} a step on average.", time(gain)),
            _ => format!(
                "{subject} takes the median step {step}, and costs {} a step on average.",
                time(Nanos(0) - gain)
            ),
        };
        let caveat =
            if self.is_partly_priced && gain.0 != 0 { " That is only the part that can be priced." } else { "" };
        let bound = if self.is_best_case {
            " That is the best case, since the trace does not show every wait between GPU streams."
        } else {
            ""
        };
        paragraph(out, "", &format!("{text}{caveat}{bound}"))?;
        self.changes.iter().try_for_each(|change| paragraph(out, "  - ", change))
    }
}
