//! The faults that cost the job time, with the gain, the evidence and what to try.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt::{self, Formatter};

use marey_format::internal::Nanos;
use marey_graph::{Edits, Job};
use marey_text::{count, from_to, numbered, paragraph};
use serde::Serialize;

use crate::faults::Fault;
use crate::machines::{self, Gpu};
use crate::peers::Peers;
use crate::{mean, share};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    SlowDevice,
    SlowOperator,
    MoreWork,
    StageImbalance,
    DataLoading,
    Gc,
    CpuContention,
    HostStall,
    SlowLink,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Persistence {
    /// In most steps from its first one on.
    Persistent,
    /// It comes and goes.
    Intermittent,
    /// The ranks take turns.
    Moving,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub ranks: Vec<i32>,
    pub hosts: Vec<String>,
    pub devices: Vec<Gpu>,
    pub cause: Cause,
    /// The steady steps in which any of the ranks is behind.
    pub steps: Vec<i64>,
    pub persistence: Persistence,
    /// Null if it is there in the first steady step.
    pub from_step: Option<i64>,
    /// Mean per steady step.
    pub gain_ns: Nanos,
    pub text: String,
    pub evidence: Vec<Evidence>,
    pub advice: &'static str,
    /// What its gain is the replay of.
    #[serde(skip)]
    pub fix: Edits,
    /// In a long run, the block of steps in which it costs most.
    #[serde(skip)]
    pub(crate) worst_block: usize,
}

#[derive(Debug, Serialize)]
pub struct Evidence {
    pub text: String,
}

/// What a fault says of itself.
pub(crate) struct Description {
    /// Such as `rank 1 spends 50 ms a step loading data while the others wait`.
    pub claim: String,
    /// Such as `fixing it`.
    pub remedy: &'static str,
    /// As indices among the steady steps, in order.
    pub behind: Vec<usize>,
    pub persistence: Persistence,
    pub evidence: Vec<String>,
    pub advice: &'static str,
}

impl Persistence {
    /// Of one rank that is behind in these of so many steps. A fault that has just begun may yet go away.
    pub(crate) fn of(behind: &[usize], steps: usize) -> Self {
        let since = steps - behind.first().unwrap_or(&0);
        if behind.len() * 5 >= since * 4 && since >= steps.min(4) { Self::Persistent } else { Self::Intermittent }
    }
}

/// Ordered by gain.
pub(crate) fn findings(job: &Job, peers: &Peers, faults: &[Fault]) -> Vec<Finding> {
    let gain = |is_fixed: &dyn Fn(usize) -> bool| {
        let mut edits = Edits::default();
        let fixed = faults.iter().enumerate().filter(|&(index, _)| is_fixed(index));
        fixed.for_each(|(_, fault)| fault.fix(peers, &|_| true, &mut edits));
        peers.mean_step - mean(job.steady_durations(&job.replay(&edits)))
    };
    let together = (faults.len() > 1).then(|| gain(&|_| true));
    let clock_error = (0..job.parts.len()).filter_map(|part| Some(job.clock(part)?.error)).max().unwrap_or_default();

    let mut findings = Vec::new();
    for (index, fault) in faults.iter().enumerate() {
        let (alone, needed) =
            (gain(&|other| other == index), share(peers.mean_step, fault.threshold(peers)).max(clock_error));
        // One fault can hide another: it counts if it matters once the others are fixed.
        let together = together.filter(|&together| together - alone >= needed);
        if alone >= needed || together.is_some_and(|together| together - gain(&|other| other != index) >= needed) {
            findings.push(describe(job, peers, fault, alone.max(Nanos(0)), alone < needed, together));
        }
    }
    findings.sort_by_key(|finding| Reverse(finding.gain_ns));
    findings
}

fn describe(job: &Job, peers: &Peers, fault: &Fault, gain: Nanos, is_hidden: bool, together: Option<Nanos>) -> Finding {
    let Description { claim, remedy, behind, persistence, mut evidence, advice } = fault.describe(peers);
    let (members, steady) = (sorted(fault.ranks()), peers.ranks[0].steps.len());
    let steps: Vec<_> = behind.iter().map(|&step| peers.step_number(step)).collect();
    let step =
        if behind.len() * 5 >= steady * 4 && persistence != Persistence::Moving { "step" } else { "average step" };
    let step_after = |gain: Nanos| format!("the {step} {}", from_to(peers.mean_step, peers.mean_step - gain));
    let outcome = match together.filter(|_| is_hidden) {
        Some(together) => format!("another fault hides it, and fixing them all takes {}", step_after(together)),
        None => format!("{remedy} takes {}", step_after(gain)),
    };
    evidence.push(format!("behind in {}, of {}", numbered("step", &steps), count(steady, "steady step")));
    if persistence != Persistence::Moving {
        evidence.extend(machines::evidence(job, peers, &members, fault));
    }
    evidence.extend(together.filter(|_| !is_hidden).map(|all| format!("fixing every fault takes {}", step_after(all))));
    let mut fix = Edits::default();
    fault.fix(peers, &|_| true, &mut fix);
    Finding {
        ranks: members.iter().map(|&rank| peers.ranks[rank].number).collect(),
        hosts: sorted(members.iter().filter_map(|&rank| peers.ranks[rank].process.host.clone())),
        devices: members.iter().flat_map(|&rank| machines::gpus(job, peers, rank, fault)).collect(),
        cause: fault.cause(),
        from_step: steps.first().copied().filter(|_| behind[0] > 0),
        steps,
        persistence,
        gain_ns: gain,
        text: format!("{claim}; {outcome}"),
        evidence: evidence.into_iter().map(|text| Evidence { text }).collect(),
        advice,
        fix,
        worst_block: 0,
    }
}

pub(crate) fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    items.into_iter().collect::<BTreeSet<_>>().into_iter().collect()
}

impl Finding {
    pub(crate) fn write_details(&self, out: &mut Formatter) -> fmt::Result {
        for evidence in &self.evidence {
            paragraph(out, "  - ", &evidence.text)?;
        }
        paragraph(out, "  Try: ", self.advice)
    }
}
