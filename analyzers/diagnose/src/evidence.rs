//! The words for ranks that spend more on something than their peers do.

use std::collections::BTreeMap;

use marey_format::internal::Nanos;
use marey_graph::Cost;
use marey_text::{numbered, readable, time};

use crate::findings::{Cause, Description, Persistence, sorted};
use crate::mean;
use crate::peers::Peers;
use crate::suspects::Suspect;

const RANKS_WITH_EVIDENCE: usize = 3;

pub(crate) const CHECK_THE_GPU: &str = "Check that GPU's clocks, temperature, power cap and error counters with \
                                        nvidia-smi -q, and whether another process shares it. If it stays slow, drain it.";

/// The group is ordered worst first.
pub(crate) fn describe(peers: &Peers, group: &[Suspect]) -> Description {
    let (worst, steps) = (&group[0], group[0].own.len());
    let ranks = sorted(group.iter().map(|suspect| peers.ranks[suspect.rank].number));
    let behind = sorted(group.iter().flat_map(|suspect| suspect.behind.iter().copied()));
    let turns: usize = group.iter().map(|suspect| suspect.behind.len()).sum();
    let persistence = match Persistence::of(&worst.behind, steps) {
        Persistence::Intermittent if ranks.len() > 1 && turns * 2 < behind.len() * 3 => Persistence::Moving,
        persistence => persistence,
    };
    let (spend, others) = match (ranks.len(), persistence) {
        (1, _) => ("spends", "while the others wait"),
        (_, Persistence::Moving) => ("take turns to spend", "and wait for each other"),
        _ => ("spend up to", "while the others wait"),
    };
    let lag = time(mean(worst.behind.iter().map(|&step| worst.own[step] - worst.usual[step])));
    let (who, how_often, doing) = (numbered("rank", &ranks), how_often(peers, &worst.behind), worst.doing());
    let doing = worst.slow_place(peers).map_or(doing.to_owned(), |place| format!("more in {place}"));
    Description {
        claim: format!("{who} {spend} {lag} {how_often} {doing} {others}"),
        remedy: if worst.cause == Cause::MoreWork { "spreading the work" } else { "fixing it" },
        behind,
        persistence,
        evidence: group.iter().take(RANKS_WITH_EVIDENCE).flat_map(|suspect| suspect.evidence(peers)).collect(),
        advice: worst.advice(peers),
    }
}

pub(crate) fn how_often(peers: &Peers, behind: &[usize]) -> String {
    let steps = peers.ranks[0].steps.len();
    match Persistence::of(behind, steps) {
        _ if behind.len() * 5 >= steps * 4 => "a step".to_owned(),
        Persistence::Persistent => format!("a step, since step {},", peers.step_number(behind[0])),
        _ => format!("in {} of {steps} steps", behind.len()),
    }
}

impl Suspect {
    pub(crate) fn doing(&self) -> &'static str {
        match (self.cost, self.cause) {
            (_, Cause::MoreWork) => "on extra work",
            (_, Cause::SlowOperator) => "more in one operator",
            (Cost::Device, Cause::SlowDevice) if !self.lacks_sizes() => "more on the same kernels",
            (Cost::Device, _) => "more on its kernels",
            (Cost::Stall, _) if !self.has_readings => "in stalls of its host",
            (Cost::Work, Cause::SlowDevice) => "more on the same work",
            (Cost::Work, Cause::HostStall) => "in code outside PyTorch's operators",
            (Cost::Work, _) => "more on its work",
            (cost, _) => spent_on(cost),
        }
    }

    fn lacks_sizes(&self) -> bool {
        self.work.as_ref().is_some_and(|work| !work.has_sizes())
    }

    /// Where one operator stands alone: its costliest kernel, or without a device the operator itself.
    fn slow_place(&self, peers: &Peers) -> Option<String> {
        let operator = self.work.as_ref().filter(|_| self.cause == Cause::SlowOperator)?.lone_operator()?;
        let (part, _) = peers.ranks[self.rank].steps[self.behind[0]];
        let mut kernels = BTreeMap::<&str, Nanos>::new();
        for task in peers.parts[part].tasks().filter(|task| task.operator == Some(operator)) {
            *kernels.entry(task.name).or_default() += task.busy;
        }
        let name = kernels.into_iter().max_by_key(|&(_, busy)| busy).map_or(operator, |(name, _)| name);
        // Without a kernel's template arguments and parameters.
        Some(readable(name).split(['<', '(']).next()?.to_owned()).filter(|short| !short.is_empty())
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
        let spent = match self.cost {
            Cost::Stall => self.doing(),
            Cost::Work if peers.has_device_work => "working on the host",
            cost => spent_on(cost),
        };
        let mut evidence = vec![format!("rank {}: {own} {spent}, against {usual} on {whom}", rank.number)];
        evidence.extend(self.work.as_ref().map(|work| work.evidence()));
        let calls = &peers.parts[rank.steps[0].0].calls;
        if self.cost == Cost::RunQueue && calls.iter().any(|call| call.device.is_none()) {
            let unmeasured =
                "its Gloo threads queue too, for a time that the trace cannot tell, so the gain may be larger";
            evidence.push(unmeasured.to_owned());
        }
        if self.cost == Cost::Stall {
            let mut places = BTreeMap::<&str, Nanos>::new();
            for (length, name) in self.behind.iter().filter_map(|&step| rank.steps[step].1.longest_stall.as_ref()) {
                *places.entry(name).or_default() += *length;
            }
            evidence.extend(places.into_iter().max_by_key(|&(_, length)| length).map(|(name, _)| match name {
                "" if !self.has_readings => "its longest stalls are between operators".to_owned(),
                name if !self.has_readings => format!("its longest stalls are inside {name}"),
                "" => "it sleeps outside any recorded span, and not for a communication".to_owned(),
                name => format!("it sleeps inside {name}, and not for a communication"),
            }));
        }
        evidence
    }

    fn advice(&self, peers: &Peers) -> &'static str {
        match (self.cause, self.cost) {
            (Cause::DataLoading, _) => {
                "Give its DataLoader more workers or more prefetching, and check the storage and the shard that it reads."
            }
            (Cause::Gc, _) => {
                "Call gc.freeze() after set-up, or turn automatic collection off and collect on all ranks in the same step."
            }
            (Cause::HostStall, Cost::Stall) if !self.has_readings => {
                "The trace has no CPU times to say why. Look for other users of its cores, Python's garbage collector, \
                 logging and locks; `marey record` tells them apart."
            }
            (Cause::SlowOperator, _) => {
                "Compare that operator's input values between the ranks. Repeated indices (padding, or a masked share of \
                 a vocabulary), denormal numbers or another algorithm can slow one operator on sound hardware."
            }
            (Cause::SlowDevice, Cost::Device) if self.lacks_sizes() => {
                "Without input sizes the trace cannot tell a slow GPU from a batch that is always larger. Compare the \
                 batches, then check that GPU's clocks, temperature and power cap with nvidia-smi -q."
            }
            (Cause::SlowDevice, Cost::Device) => CHECK_THE_GPU,
            (Cause::Unknown, Cost::Work) if peers.has_device_work => {
                "Its host is slower to launch the work. Compare its CPU with its peers': clock speed, NUMA placement, \
                 and what else runs on its cores."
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
            (Cause::Unknown, Cost::Work | Cost::Device) => {
                "Record these steps with --detail full, and compare the ranks' operators."
            }
            _ => {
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
        Cost::Device => "in kernels",
    }
}
