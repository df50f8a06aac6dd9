//! The step time with some ranks fixed, by replay.

use std::fmt::{self, Display, Formatter};

use marey_format::Trace;
use marey_format::internal::Nanos;
use marey_graph::{Cost, Edits, Job, Selection, median};
use serde::Serialize;

use crate::peers::Peers;
use crate::suspects::{Suspect, fix, set_cost, step_medians, suspects};
use crate::text::{from_to, numbered, paragraph, time};
use crate::{Error, mean, ratio, share};

#[derive(Debug, Serialize)]
pub struct WhatIf {
    pub fixed_ranks: Vec<i32>,
    /// Medians over the steady steps.
    pub measured_step_ns: Nanos,
    pub predicted_step_ns: Nanos,
    /// Mean per steady step.
    pub gain_ns: Nanos,
    pub warnings: Vec<String>,
    #[serde(skip)]
    changes: Vec<String>,
}

pub fn what_if(trace: &Trace, selection: &Selection, fix_ranks: &[i32]) -> Result<WhatIf, Error> {
    let job = Job::new(trace, selection)?;
    if job.has_device_work() {
        return Err(Error::DeviceWork);
    }
    let peers = Peers::of(&job);
    let mut fixed_ranks = fix_ranks.to_vec();
    fixed_ranks.sort_unstable();
    fixed_ranks.dedup();
    let index = |&number: &i32| {
        peers.ranks.binary_search_by_key(&number, |rank| rank.number).or(Err(Error::NothingToFix(number)))
    };
    let fixed = fixed_ranks.iter().map(index).collect::<Result<Vec<_>, _>>()?;

    let suspects = suspects(&peers);
    let faults: Vec<&Suspect> = suspects.iter().filter(|suspect| fixed.contains(&suspect.rank)).collect();
    let mut edits = fix(&peers, faults.iter().copied());
    let mut changes: Vec<_> = faults
        .iter()
        .map(|fault| format!("rank {} no longer loses time {}", peers.ranks[fault.rank].number, fault.doing()))
        .collect();
    let mut warnings = job.warnings.clone();
    for &rank in fixed.iter().filter(|&&rank| faults.iter().all(|fault| fault.rank != rank)) {
        let sound = |peer: &usize| !fixed.contains(peer) && suspects.iter().all(|suspect| suspect.rank != *peer);
        let references: Vec<_> = peers.class_of(rank).iter().copied().filter(sound).collect();
        let number = peers.ranks[rank].number;
        if references.is_empty() {
            warnings
                .push(format!("rank {number} shows no fault and has no sound peer to match, so it is left as it is"));
        } else {
            match_peers(&mut edits, &peers, rank, &references);
            changes.push(format!("rank {number} shows no fault, and only gives up what it costs beyond its peers"));
        }
    }

    let predicted = job.steady_durations(&job.replay(&edits));
    Ok(WhatIf {
        fixed_ranks,
        measured_step_ns: peers.median_step,
        gain_ns: peers.mean_step - mean(predicted.iter().copied()),
        predicted_step_ns: median(predicted).unwrap_or_default(),
        warnings,
        changes,
    })
}

/// One factor for all steps, since taking the lower cost in each step would count chance as a gain.
fn match_peers(edits: &mut Edits, peers: &Peers, rank: usize, references: &[usize]) {
    for cost in [Cost::Work, Cost::Loading, Cost::Gc, Cost::Stall] {
        let own = peers.ranks[rank].each_step(|step| step.costs[cost]);
        let factor = ratio(mean(step_medians(peers, references, |step| step.costs[cost])), mean(own.iter().copied()));
        if factor < 1.0 {
            set_cost(edits, peers, rank, cost, own.into_iter().map(|length| share(length, factor)));
        }
    }
}

impl Display for WhatIf {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        if self.fixed_ranks.is_empty() {
            return writeln!(out, "With nothing changed, the median step takes {}.", time(self.predicted_step_ns));
        }
        let (ranks, step) =
            (numbered("rank", &self.fixed_ranks), from_to(self.measured_step_ns, self.predicted_step_ns));
        let text = match self.gain_ns > Nanos(0) {
            true => format!(
                "Fixing {ranks} takes the median step {step}, and gains {} a step on average.",
                time(self.gain_ns)
            ),
            false => format!("Fixing {ranks} gains nothing. The median step takes {}.", time(self.measured_step_ns)),
        };
        paragraph(out, "", &text)?;
        self.changes.iter().try_for_each(|change| paragraph(out, "  - ", change))
    }
}
