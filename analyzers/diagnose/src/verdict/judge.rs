//! The verdict on one job: whether some ranks hold the others up, and whether the trace can tell.

use marey_format::internal::{Nanos, WarningKind, Warnings};
use marey_graph::{Cost, Error, Job, PeerIndex, Peers, RankNumber, SteadyIndex, mean, median, query, ratio};
use marey_text::{count, percent, time};

use super::bandwidth::collective_kinds;
use super::lateness::{late_among, late_at_no_cost, late_start, waiting_by_rank, where_waiting_begins};
use super::priced_faults::find_findings;
use super::slowdown::{slowdown, slowdown_from_ranks};
use crate::compare::spent_on;
use crate::compare::thresholds::{FEWEST_STEPS, UNEVEN_STAGE};
use crate::model::{Finding, Stragglers, Verdict};
use crate::rules::{Context, find_faults};

/// A step on GPUs has many collectives, and a rank that is last at most of so many is not so by chance.
const FEWEST_COLLECTIVES: usize = 10;

// A job that loses this much to uneven ranks is not called healthy, even if no rank and cause can be named.
const UNEXPLAINED_SLOWDOWN_ON_CPUS: f64 = 1.2;
const UNEXPLAINED_SLOWDOWN_ON_GPUS: f64 = 1.1;

pub(crate) fn judge(context: &Context) -> Result<Stragglers, Error> {
    let Context { job, peers, .. } = *context;
    let sample = Sample::new(job, peers);
    let (findings, (slowdown, waiting, collectives)) = rayon::join(
        || if sample.allows_comparing { find_findings(context) } else { Ok(Vec::new()) },
        || (slowdown(context), query::waiting(job), collective_kinds(job)),
    );
    let findings = findings?;

    let ranks = waiting_by_rank(job, &waiting);
    let can_name_late = job.doubts().is_empty() && peers.stages.len() <= 1;
    let late_ranks = if can_name_late { late_among(&ranks, peers.mean_step) } else { Vec::new() };

    let mut warnings = job.warnings().clone();
    let (verdict, mut reason) = match findings.first() {
        _ if !job.doubts().is_empty() => (Verdict::Inconclusive, job.doubts().texts().join("; ")),
        Some(largest) => verdict_with_finding(peers, &sample, largest, &mut warnings),
        None => verdict_without_findings(context, &sample)?,
    };
    if findings.is_empty() {
        reason +=
            &if sample.allows_comparing { late_at_no_cost(&late_ranks) } else { where_waiting_begins(&late_ranks) };
    }
    match late_start(job, &waiting) {
        Some(text) if verdict == Verdict::Stragglers => warnings.add(WarningKind::LateStart, text),
        Some(text) => reason += &format!(". Also, {text}"),
        None => {}
    }
    Ok(Stragglers { verdict, reason, slowdown: Some(slowdown?), findings, ranks, late_ranks, collectives, warnings })
}

/// How much there is to judge by.
struct Sample {
    /// The last rank to arrive at each steady collective on GPUs.
    last_arrivals: Vec<RankNumber>,
    /// The job is one process with several devices, which are compared over many kernels.
    has_only_devices: bool,
    allows_comparing: bool,
}

impl Sample {
    fn new(job: &Job, peers: &Peers) -> Self {
        let mut last_arrivals = Vec::new();
        for collective in query::collectives(job) {
            if collective.is_steady && collective.members.len() > 1 && !collective.first_call().is_on_host() {
                last_arrivals.push(collective.last_to_arrive());
            }
        }
        let has_only_devices = match &peers.ranks.raw[..] {
            [only] => only.profile(SteadyIndex::FIRST).devices.len() > 1,
            _ => false,
        };
        let is_enough =
            peers.step_count() >= FEWEST_STEPS || last_arrivals.len() >= FEWEST_COLLECTIVES || has_only_devices;
        Self { last_arrivals, has_only_devices, allows_comparing: is_enough && !peers.ranks.is_empty() }
    }

    /// Whether these ranks are the last to arrive far more often than chance would have it.
    fn are_mostly_last(&self, ranks: &[RankNumber], peers: &Peers) -> bool {
        let times_last = self.last_arrivals.iter().filter(|rank| ranks.contains(rank)).count();
        let by_chance = ranks.len() as f64 / peers.ranks.len() as f64;
        times_last as f64 >= self.last_arrivals.len() as f64 * (by_chance + 0.4).min(0.95)
    }
}

fn verdict_with_finding(
    peers: &Peers,
    sample: &Sample,
    largest: &Finding,
    warnings: &mut Warnings,
) -> (Verdict, String) {
    if peers.step_count() < FEWEST_STEPS {
        if !sample.are_mostly_last(&largest.ranks, peers) {
            return too_few_steps(peers, "tell a straggler from chance");
        }
        let steps = count(peers.step_count(), "steady step");
        warnings
            .add(WarningKind::FewSteps, format!("the verdict rests on {steps}; record more to see whether it lasts"));
    }
    (Verdict::Stragglers, largest.text.clone())
}

fn too_few_steps(peers: &Peers, purpose: &str) -> (Verdict, String) {
    let steps = count(peers.step_count(), "steady step");
    (Verdict::Inconclusive, format!("{steps} cannot {purpose}; it takes {FEWEST_STEPS}"))
}

fn verdict_without_findings(context: &Context, sample: &Sample) -> Result<(Verdict, String), Error> {
    let peers = context.peers;
    if sample.has_only_devices {
        let reason =
            "the job has one rank, and none of its GPUs holds it up by being slower at kernels that they share";
        return Ok((Verdict::Healthy, reason.to_owned()));
    }
    if context.job.ranks().len() == 1 {
        return Ok((Verdict::Healthy, "the job has one rank, so nobody waits for another".to_owned()));
    }
    if !sample.allows_comparing {
        return Ok(too_few_steps(peers, "tell a straggler from chance"));
    }
    if peers.step_count() < FEWEST_STEPS {
        return Ok(too_few_steps(peers, "rule out a straggler"));
    }
    if let Some(reason) = busy_stage_without_peer(context) {
        return Ok((Verdict::Inconclusive, reason));
    }
    let slowdown = slowdown_from_ranks(context)?;
    let most_unexplained = if peers.has_kernels { UNEXPLAINED_SLOWDOWN_ON_GPUS } else { UNEXPLAINED_SLOWDOWN_ON_CPUS };
    if slowdown >= most_unexplained {
        let longer = percent(slowdown - 1.0);
        let reason = format!(
            "steps take {longer} longer than with even ranks, but no rank is behind for one cause often enough to be named"
        );
        return Ok((Verdict::Inconclusive, reason));
    }
    Ok((Verdict::Healthy, reason_for_health(peers)))
}

fn reason_for_health(peers: &Peers) -> String {
    let steps = count(peers.step_count(), "steady step");
    let mut reason = format!("no rank holds up the others, over {steps} on {} ranks", peers.ranks.len());
    if peers.classes.iter().any(|class| class.len() == 1) {
        reason += ". Ranks whose work differs, such as a pipeline's stages, were compared only in their pauses and in \
                   operators that they share";
    }
    // A single pause is no finding, but one that doubles a step is worth a word.
    if let Some(Pause { excess, rank, step, cost }) = longest_pause(peers)
        && excess >= peers.median_step
    {
        let step = peers.step_numbers[step];
        reason += &format!(". In step {step}, rank {} spent {} {}", peers[rank].number, time(excess), spent_on(cost));
    }
    reason
}

/// Without a peer, a stage that has too much to do looks just like one on a slow machine, unless its operators tell.
fn busy_stage_without_peer(context: &Context) -> Option<String> {
    let peers = context.peers;
    let work = |rank: PeerIndex| mean(peers[rank].costs(peers.model_cost()));
    let without_peer = peers.classes.iter().filter(|class| class.len() == 1).map(|class| class[0]);
    let busiest = without_peer.max_by_key(|&rank| work(rank))?;
    let usual = median(peers.ranks.keys().filter(|&rank| rank != busiest).map(work))?;
    if ratio(work(busiest), usual) < UNEVEN_STAGE {
        return None;
    }
    // Such a fault is no finding here, so the gain from evening out the stages was too small.
    let has_more_to_do =
        find_faults(context).iter().any(|fault| fault.cause() == "stage_imbalance" && fault.ranks() == [busiest]);
    let ending = if has_more_to_do {
        "since it has more to do. Moving work to other stages would gain little in this schedule, so check whether \
         all of it is needed"
    } else {
        "and has no peer to show whether it has more to do or is slow"
    };
    Some(format!(
        "rank {} works {} a step against {} on the others, {ending}",
        peers[busiest].number,
        time(work(busiest)),
        time(usual)
    ))
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Pause {
    /// How much longer it is than on the median rank in that step.
    excess: Nanos,
    rank: PeerIndex,
    step: SteadyIndex,
    cost: Cost,
}

fn longest_pause(peers: &Peers) -> Option<Pause> {
    let mut longest = None;
    for cost in [Cost::DataLoading, Cost::Gc, Cost::Stall] {
        let usual = peers.step_medians(&peers.all(), |step| step.costs[cost]);
        for rank in peers.ranks.keys() {
            for step in peers.steps() {
                let excess = peers[rank].profile(step).costs[cost] - usual[step];
                longest = longest.max(Some(Pause { excess, rank, step, cost }));
            }
        }
    }
    longest
}
