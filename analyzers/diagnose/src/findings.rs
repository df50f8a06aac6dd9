//! Suspects whose faults cost the job time, with the gain, the evidence and what to try.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Formatter};

use marey_format::internal::Nanos;
use marey_graph::{Cost, Job};
use serde::Serialize;

use crate::peers::Peers;
use crate::suspects::{Suspect, fix};
use crate::text::{count, from_to, numbered, paragraph, time};
use crate::{mean, share};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    SlowDevice,
    MoreWork,
    DataLoading,
    Gc,
    CpuContention,
    HostStall,
    Unknown,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub ranks: Vec<i32>,
    pub hosts: Vec<String>,
    pub cause: Cause,
    /// The steady steps in which any of the ranks is behind.
    pub steps: Vec<i64>,
    /// Mean per steady step.
    pub gain_ns: Nanos,
    pub text: String,
    pub evidence: Vec<Evidence>,
    pub advice: &'static str,
}

#[derive(Debug, Serialize)]
pub struct Evidence {
    pub text: String,
}

/// Ordered by gain.
pub(crate) fn findings(job: &Job, peers: &Peers, suspects: &[Suspect]) -> Vec<Finding> {
    let gain = |fixed: &mut dyn Iterator<Item = &Suspect>| {
        peers.mean_step - mean(job.steady_durations(&job.replay(&fix(peers, fixed))))
    };
    // Two equally slow ranks gain nothing one at a time, so a finding holds all ranks with its cause.
    let mut groups = BTreeMap::<_, Vec<&Suspect>>::new();
    suspects.iter().for_each(|suspect| groups.entry((suspect.cause, suspect.cost)).or_default().push(suspect));
    let together = (groups.len() > 1).then(|| gain(&mut suspects.iter()));

    let mut findings = Vec::new();
    for (key, mut group) in groups {
        let threshold = group.iter().map(|suspect| suspect.threshold).fold(1.0, f64::min);
        let (alone, needed) = (gain(&mut group.iter().copied()), share(peers.mean_step, threshold));
        // One fault can hide another: it counts if it matters once the others are fixed.
        let others = || gain(&mut suspects.iter().filter(|suspect| (suspect.cause, suspect.cost) != key));
        let together = together.filter(|&together| together - alone >= needed);
        if alone >= needed || together.is_some_and(|together| together - others() >= needed) {
            group.sort_by_cached_key(|suspect| Reverse(suspect.excess()));
            findings.push(describe(job, peers, &group, alone.max(Nanos(0)), together));
        }
    }
    findings.sort_by_key(|finding| Reverse(finding.gain_ns));
    findings
}

/// The group is ordered worst first.
fn describe(job: &Job, peers: &Peers, group: &[&Suspect], gain: Nanos, together: Option<Nanos>) -> Finding {
    const RANKS_WITH_EVIDENCE: usize = 3;
    let worst = group[0];
    let rank_of = |suspect: &Suspect| &peers.ranks[suspect.rank];
    let ranks = sorted(group.iter().map(|suspect| rank_of(suspect).number));
    let host_of =
        |suspect: &&Suspect| job.trace.processes()[job.parts[rank_of(suspect).steps[0].0].process].host.clone();
    let hosts = sorted(group.iter().filter_map(host_of));
    let steps = sorted(group.iter().flat_map(|suspect| suspect.behind_numbers(peers)));

    let (spend, others) = match (ranks.len(), worst.references.is_empty()) {
        (1, _) => ("spends", "while the others wait"),
        (_, false) => ("spend up to", "while the others wait"),
        (_, true) => ("take turns to spend", "and wait for each other"),
    };
    let (how_often, step) = match worst.behind.len() * 5 >= worst.own.len() * 4 {
        true => ("a step".to_owned(), "step"),
        false => (format!("in {} of {} steps", worst.behind.len(), worst.own.len()), "average step"),
    };
    let lag = mean(worst.behind.iter().map(|&step| worst.own[step] - worst.usual[step]));
    let remedy = if worst.cause == Cause::MoreWork { "spreading the work" } else { "fixing it" };
    let step_after = |gain: Nanos| format!("the {step} {}", from_to(peers.mean_step, peers.mean_step - gain));
    let is_hidden = gain < share(peers.mean_step, worst.threshold);
    let outcome = match together.filter(|_| is_hidden) {
        Some(together) => format!("another fault hides it, and fixing them all takes {}", step_after(together)),
        None => format!("{remedy} takes {}", step_after(gain)),
    };
    let (who, doing) = (numbered("rank", &ranks), worst.doing());
    let text = format!("{who} {spend} {} {how_often} {doing} {others}; {outcome}", time(lag));

    let mut evidence: Vec<_> =
        group.iter().take(RANKS_WITH_EVIDENCE).flat_map(|suspect| suspect.evidence(peers)).collect();
    evidence.push(format!("behind in {}, of {}", numbered("step", &steps), count(worst.own.len(), "steady step")));
    evidence.extend(together.filter(|_| !is_hidden).map(|all| format!("fixing every fault takes {}", step_after(all))));
    let evidence = evidence.into_iter().map(|text| Evidence { text }).collect();
    Finding { ranks, hosts, cause: worst.cause, steps, gain_ns: gain, text, evidence, advice: worst.advice() }
}

fn sorted<T: Ord>(items: impl Iterator<Item = T>) -> Vec<T> {
    items.collect::<BTreeSet<_>>().into_iter().collect()
}

impl Suspect {
    fn behind_numbers<'a>(&'a self, peers: &'a Peers) -> impl Iterator<Item = i64> + 'a {
        self.behind.iter().map(|&step| peers.ranks[self.rank].steps[step].1.number)
    }

    pub(crate) fn doing(&self) -> &'static str {
        match (self.cost, self.cause) {
            (Cost::Work, Cause::MoreWork) => "on extra work",
            (Cost::Work, Cause::SlowDevice) => "more on the same work",
            (Cost::Work, Cause::HostStall) => "in code outside PyTorch's operators",
            (Cost::Work, _) => "more on its work",
            (cost, _) => spent_on(cost),
        }
    }

    fn evidence(&self, peers: &Peers) -> Vec<String> {
        let rank = &peers.ranks[self.rank];
        let [own, usual] =
            [&self.own, &self.usual].map(|costs| time(mean(self.behind.iter().map(|&step| costs[step]))));
        let references: Vec<_> = self.references.iter().map(|&peer| peers.ranks[peer].number).collect();
        let whom = match (references.is_empty(), self.has_peers) {
            (true, _) => "the quickest rank".to_owned(),
            (false, true) => numbered("rank", &references),
            (false, false) => format!("{}, whose work differs", numbered("rank", &references)),
        };
        let mut evidence =
            vec![format!("rank {}: {own} {}, against {usual} on {whom}", rank.number, spent_on(self.cost))];
        evidence.extend(self.work.as_ref().map(|work| work.evidence()));
        if self.cost == Cost::Stall {
            let mut places = BTreeMap::<&str, Nanos>::new();
            for (length, name) in self.behind.iter().filter_map(|&step| rank.steps[step].1.longest_stall.as_ref()) {
                *places.entry(name).or_default() += *length;
            }
            evidence.extend(places.into_iter().max_by_key(|&(_, length)| length).map(|(name, _)| match name {
                "" => "it sleeps outside any recorded span, and not for a communication".to_owned(),
                name => format!("it sleeps inside {name}, and not for a communication"),
            }));
        }
        evidence
    }

    fn advice(&self) -> &'static str {
        match (self.cause, self.cost) {
            (Cause::DataLoading, _) => {
                "Give its DataLoader more workers or more prefetching, and check the storage and the shard that it reads."
            }
            (Cause::Gc, _) => {
                "Call gc.freeze() after set-up, or turn automatic collection off and collect on all ranks in the same step."
            }
            (Cause::HostStall, _) => {
                "Look for logging, file or network access, locks or Python code that only this rank runs. Wrap what you \
                 suspect in marey.span(name) to see it by name."
            }
            (Cause::MoreWork, _) => {
                "Even out batch sizes or sequence lengths between ranks, by packing or by bucketing."
            }
            (Cause::CpuContention, _) => {
                "Find what else runs on its cores, such as another job, loader workers or too many OpenMP threads, and \
                 give the rank cores of its own."
            }
            (Cause::SlowDevice, _) => {
                "Compare its machine with its peers': clock speed, throttling, thread count, memory placement and \
                 neighbours on the same physical core."
            }
            (Cause::Unknown, Cost::Work) => "Record these steps with --detail full, and compare the ranks' operators.",
            (Cause::Unknown, _) => {
                "This kernel gives no run-queue times, so check both for blocking calls and for other users of its cores."
            }
        }
    }
}

pub(crate) fn spent_on(cost: Cost) -> &'static str {
    match cost {
        Cost::Work => "working",
        Cost::Loading => "loading data",
        Cost::Gc => "collecting garbage",
        Cost::Stall => "stalled off the CPU",
        Cost::RunQueue => "queueing for a CPU",
    }
}

impl Finding {
    pub(crate) fn write_details(&self, out: &mut Formatter) -> fmt::Result {
        for evidence in &self.evidence {
            paragraph(out, "  - ", &evidence.text)?;
        }
        paragraph(out, "  Try: ", self.advice)
    }
}
