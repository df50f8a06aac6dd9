//! The verdict on whether some ranks hold the others up.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use marey_format::Trace;
use marey_format::internal::{Nanos, Recording, WarningKind, Warnings};
use marey_graph::{Cost, Edits, Job, Selection, Waiting, median};
use marey_text::{bytes, count, numbered, paragraph, percent, rate, table, time};
use serde::Serialize;

use crate::bandwidth::{CollectiveKind, collective_kinds};
use crate::blocks::{Block, merge};
use crate::evidence::spent_on;
use crate::faults::faults;
use crate::findings::{Finding, findings, sorted};
use crate::imbalance::{UNEVEN_STAGE, even_out_kernels, even_out_phases};
use crate::lateness::late_ranks;
use crate::peers::Peers;
use crate::suspects::{FEWEST_STEPS, set_cost, step_medians};
use crate::{Error, mean, ratio};

const FEWEST_COLLECTIVES: usize = 10;
/// As a share of all steady steps together.
const NOTABLE_LATE_START: f64 = 0.05;

/// A job that loses this much to uneven ranks is not called healthy, even if no rank and cause can be named.
const UNEXPLAINED_SLOWDOWN: f64 = 1.2;
const UNEXPLAINED_SLOWDOWN_ON_DEVICES: f64 = 1.1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Stragglers,
    Healthy,
    Inconclusive,
}

#[derive(Debug, Serialize)]
pub struct Stragglers {
    pub verdict: Verdict,
    pub reason: String,
    pub slowdown: Option<f64>,
    pub findings: Vec<Finding>,
    pub ranks: Vec<RankWaiting>,
    /// Those with which most waiting begins, the most blamed first. Every stage of a pipeline is late, so it has none.
    pub late_ranks: Vec<i32>,
    pub collectives: Vec<CollectiveKind>,
    #[serde(flatten)]
    pub warnings: Warnings,
}

/// Waiting and blame are means per steady step.
#[derive(Debug, Serialize)]
pub struct RankWaiting {
    pub rank: i32,
    pub wait_ns: Nanos,
    pub blame_ns: Nanos,
    pub clock_offset_ns: Option<Nanos>,
    pub clock_error_ns: Option<Nanos>,
}

pub fn stragglers(trace: &Trace, selection: &Selection) -> Result<Stragglers, Error> {
    let mut blocks = Vec::new();
    for block in selection.blocks(trace)? {
        let job = Job::new(trace, &block)?;
        let mut judged = Block::judge(&job, &Peers::of(&job), blocks.len());
        judged.forget_fixes();
        blocks.push(judged);
    }
    Ok(merge(blocks))
}

/// For a running job, from the latest steps of the ranks that answered. Whatever goes wrong is an `inconclusive`.
pub fn stragglers_so_far(recordings: Vec<Recording>, missing_ranks: &[i32], warnings: Warnings) -> Stragglers {
    let trace = Trace::from_recordings(recordings);
    let mut result = stragglers(&trace, &Selection::default()).unwrap_or_else(|error| Stragglers {
        verdict: Verdict::Inconclusive,
        reason: match error {
            Error::Graph(marey_graph::Error::Empty) => "no rank has finished a recorded step".to_owned(),
            error => error.to_string(),
        },
        slowdown: None,
        findings: Vec::new(),
        ranks: Vec::new(),
        late_ranks: Vec::new(),
        collectives: Vec::new(),
        warnings: trace.typed_warnings().clone(),
    });
    result.warnings.extend(warnings);
    if !missing_ranks.is_empty() {
        let mut missing = missing_ranks.to_vec();
        missing.sort_unstable();
        result.reason = format!("{} did not send a history in time", numbered("rank", &missing));
        result.verdict = Verdict::Inconclusive;
    }
    result
}

impl Stragglers {
    pub(crate) fn of(job: &Job, peers: &Peers) -> Self {
        let steady = job.steady_steps().count();
        // A step on GPUs has many collectives, and a rank that is last at most of them is not so by chance.
        let on_devices = job
            .communications()
            .filter(|it| it.is_steady && it.members.len() > 1 && it.members[0].call.device.is_some());
        let last_arrivals: Vec<_> = on_devices.map(|it| it.members[it.members.len() - 1].rank).collect();
        // The devices of a lone process are compared over many kernels.
        let has_only_devices = matches!(&peers.ranks[..], [only] if only.steps[0].1.devices.len() > 1);
        let comparable = (steady >= FEWEST_STEPS || last_arrivals.len() >= FEWEST_COLLECTIVES || has_only_devices)
            && !peers.ranks.is_empty();
        let is_mostly_last = |finding: &Finding| {
            let times = last_arrivals.iter().filter(|rank| finding.ranks.contains(rank)).count();
            let by_chance = finding.ranks.len() as f64 / peers.ranks.len() as f64;
            times as f64 >= last_arrivals.len() as f64 * (by_chance + 0.4).min(0.95)
        };
        let slowdown = |median_transfers| {
            let even = job.replay(&Edits { median_transfers, ..spread_evenly(peers) });
            ratio(peers.mean_step, mean(job.steady_durations(&even)))
        };
        let (findings, (spread, waiting, collectives)) = rayon::join(
            || if comparable { findings(job, peers, &faults(job, peers)) } else { Vec::new() },
            || (slowdown(true), job.waiting(), collective_kinds(job)),
        );

        let late_start = late_start(job, &waiting);
        let mut totals = BTreeMap::<i32, (Waiting, Option<Nanos>)>::new();
        for (index, (part, waiting)) in job.parts.iter().zip(waiting).enumerate() {
            let (total, clock_error) = totals.entry(part.rank).or_default();
            (total.wait, total.blame) = (total.wait + waiting.wait, total.blame + waiting.blame);
            *clock_error = (*clock_error).max(job.clock(index).map(|fit| fit.error));
        }
        let per_step = |total: Nanos| Nanos(total.0 / steady.max(1) as i64);
        let ranks = totals.into_iter().map(|(rank, (total, clock_error_ns))| RankWaiting {
            rank,
            wait_ns: per_step(total.wait),
            blame_ns: per_step(total.blame),
            clock_offset_ns: job.clock_offset(rank),
            clock_error_ns,
        });
        let ranks: Vec<_> = ranks.collect();

        let can_name_late = job.doubts.is_empty() && peers.stages.len() <= 1;
        let late_ranks = if can_name_late { late_among(&ranks, peers.mean_step) } else { Vec::new() };

        let (mut warnings, have) = (job.warnings.clone(), count(steady, "steady step"));
        let (verdict, mut reason) = match findings.first() {
            _ if !job.doubts.is_empty() => (Verdict::Inconclusive, job.doubts.texts().join("; ")),
            None if has_only_devices => (
                Verdict::Healthy,
                "the job has one rank, and none of its GPUs holds it up by being slower at kernels that they share"
                    .to_owned(),
            ),
            None if ranks.len() == 1 => {
                (Verdict::Healthy, "the job has one rank, so nobody waits for another".to_owned())
            }
            Some(first) if steady >= FEWEST_STEPS => (Verdict::Stragglers, first.text.clone()),
            Some(first) if is_mostly_last(first) => {
                warnings.add(
                    WarningKind::FewSteps,
                    format!("the verdict rests on {have}; record more to see whether it lasts"),
                );
                (Verdict::Stragglers, first.text.clone())
            }
            None if steady >= FEWEST_STEPS && comparable => without_findings(peers, slowdown(false)),
            None if comparable => {
                (Verdict::Inconclusive, format!("{have} cannot rule out a straggler; it takes {FEWEST_STEPS}"))
            }
            _ => {
                (Verdict::Inconclusive, format!("{have} cannot tell a straggler from chance; it takes {FEWEST_STEPS}"))
            }
        };
        if findings.is_empty() && comparable {
            reason += &most_blamed(&late_ranks);
        } else if findings.is_empty() && !late_ranks.is_empty() {
            reason += &format!(". Most waiting begins with {}", numbered("rank", &sorted(late_ranks.iter().copied())));
        }
        match late_start {
            Some(text) if verdict != Verdict::Stragglers => reason = format!("{reason}. Also, {text}"),
            Some(text) => warnings.add(WarningKind::LateStart, text),
            None => {}
        }
        Self { verdict, reason, slowdown: Some(spread), findings, ranks, late_ranks, collectives, warnings }
    }

    pub(crate) fn write_verdict(&self, out: &mut Formatter) -> fmt::Result {
        let word = match self.verdict {
            Verdict::Stragglers => "Straggler",
            Verdict::Healthy => "Healthy",
            Verdict::Inconclusive => "Inconclusive",
        };
        paragraph(out, "", &format!("{word}: {}.", self.reason))?;
        for (index, finding) in self.findings.iter().enumerate() {
            let lead = if self.verdict == Verdict::Stragglers { "Also" } else { "Possibly" };
            if index > 0 || self.verdict != Verdict::Stragglers {
                writeln!(out)?;
                paragraph(out, "", &format!("{lead}: {}.", finding.text))?;
            }
            finding.write_details(out)?;
        }
        Ok(())
    }

    /// Of a large job, only the most blamed ranks.
    pub(crate) fn write_waiting(&self, out: &mut Formatter, most: usize) -> fmt::Result {
        let mut rows: Vec<_> = self.ranks.iter().map(|row| (row.rank, row.wait_ns, row.blame_ns)).collect();
        if rows.len() < 2 {
            return Ok(());
        }
        let which = if rows.len() > most { format!(", for the {most} most blamed ranks") } else { String::new() };
        rows.sort_by_key(|&(_, _, blame)| Reverse(blame));
        rows.truncate(most);
        rows.sort();
        writeln!(out, "\nWaiting in an average step{which}:")?;
        let rows = rows.into_iter().map(|(rank, wait, blame)| [rank.to_string(), time(wait), time(blame)]);
        // With one other rank there is nothing to add up.
        let blame =
            if self.ranks.len() > 2 { "keeps others waiting, summed over them" } else { "keeps others waiting" };
        table(out, ["rank", "waits for others", blame], rows)
    }
}

fn without_findings(peers: &Peers, unevenness: f64) -> (Verdict, String) {
    if let Some(reason) = busiest_stage(peers) {
        return (Verdict::Inconclusive, reason);
    }
    if unevenness >= if peers.has_device_work { UNEXPLAINED_SLOWDOWN_ON_DEVICES } else { UNEXPLAINED_SLOWDOWN } {
        let longer = percent(unevenness - 1.0);
        let reason = format!(
            "steps take {longer} longer than with even ranks, but no rank is behind for one cause often enough to be named"
        );
        return (Verdict::Inconclusive, reason);
    }
    let steps = count(peers.ranks[0].steps.len(), "steady step");
    let mut reason = format!("no rank holds up the others, over {steps} on {} ranks", peers.ranks.len());
    if peers.classes.iter().any(|class| class.len() == 1) {
        reason += ". Ranks whose work differs, such as a pipeline's stages, were compared only in their pauses and in operators that they share";
    }
    reason.extend(longest_pause(peers));
    (Verdict::Healthy, reason)
}

pub(crate) fn late_among(ranks: &[RankWaiting], mean_step: Nanos) -> Vec<i32> {
    late_ranks(&ranks.iter().map(|rank| (rank.rank, rank.blame_ns)).collect::<Vec<_>>(), mean_step)
}

/// Ranks can be late without costing anything: if the others need as long, they would only wait elsewhere.
pub(crate) fn most_blamed(late_ranks: &[i32]) -> String {
    if late_ranks.is_empty() {
        return String::new();
    }
    let who = numbered("rank", &sorted(late_ranks.iter().copied()));
    format!(". Most waiting begins with {who}, but no one cause there would shorten the step if it were fixed")
}

/// Says so if much of the steady steps went to waiting for a rank whose profiler had yet to start.
fn late_start(job: &Job, waiting: &[Waiting]) -> Option<String> {
    let (part, latest) = waiting.iter().enumerate().max_by_key(|(_, own)| own.late_start)?;
    let all_steps = job.steady_durations(&job.recorded).into_iter().sum();
    (ratio(latest.late_start, all_steps) >= NOTABLE_LATE_START).then(|| {
        let (rank, length) = (job.parts[part].rank, time(latest.late_start));
        format!("{length} of waiting at the start is nobody's fault: the recording of rank {rank} had not yet begun")
    })
}

/// Without a peer, a stage that has too much to do looks just like one on a slow machine.
fn busiest_stage(peers: &Peers) -> Option<String> {
    let work: Vec<_> = peers.ranks.iter().map(|rank| mean(rank.each_step(|step| step.costs[peers.work()]))).collect();
    let alone = peers.classes.iter().filter(|class| class.len() == 1).map(|class| class[0]);
    let busiest = alone.max_by_key(|&rank| work[rank])?;
    let others = median((0..work.len()).filter(|&rank| rank != busiest).map(|rank| work[rank]))?;
    (ratio(work[busiest], others) >= UNEVEN_STAGE).then(|| {
        format!(
            "rank {} works {} a step against {} on the others, and has no peer to show whether it has more to do or is slow",
            peers.ranks[busiest].number,
            time(work[busiest]),
            time(others)
        )
    })
}

/// A single pause is no finding, but one that doubles a step is worth a word.
fn longest_pause(peers: &Peers) -> Option<String> {
    let everyone: Vec<_> = (0..peers.ranks.len()).collect();
    let mut longest = None;
    for cost in [Cost::Loading, Cost::Gc, Cost::Stall] {
        let usual = step_medians(peers, &everyone, |step| step.costs[cost]);
        for rank in &peers.ranks {
            let pauses = rank.steps.iter().zip(&usual);
            longest = longest.max(
                pauses.map(|((_, step), &usual)| (step.costs[cost] - usual, rank.number, step.number, cost)).max(),
            );
        }
    }
    let (length, rank, step, cost) = longest.filter(|&(length, ..)| length >= peers.median_step)?;
    Some(format!(". In step {step}, rank {rank} spent {} {}", time(length), spent_on(cost)))
}

/// Gives every rank, in every step, the mean cost of all ranks in steps of the same detail.
fn spread_evenly(peers: &Peers) -> Edits {
    let mut edits = Edits::default();
    if peers.lacks_hosts {
        even_out_kernels(peers, &(0..peers.ranks.len()).collect::<Vec<_>>(), &mut edits);
        return edits;
    }
    let profiles = || peers.ranks.iter().flat_map(|rank| &rank.steps).map(|(_, profile)| profile);
    let means = [false, true].map(|has_operators| {
        let alike = || profiles().filter(move |profile| profile.has_operators == has_operators);
        Cost::ALL.map(|cost| mean(alike().map(|profile| profile.costs[cost])))
    });
    for (index, rank) in peers.ranks.iter().enumerate() {
        for cost in Cost::ALL {
            let targets = rank.each_step(|step| {
                let means = means[usize::from(step.has_operators)];
                let capped = |cost: Cost| step.costs[cost].min(means[cost as usize]);
                // A pause that a rank never had has no place in its graph, so its work takes that time instead.
                let shortfall = Cost::ON_HOST.into_iter().map(|other| means[other as usize] - capped(other)).sum();
                match cost {
                    Cost::Work => capped(cost) + shortfall,
                    Cost::Device => means[cost as usize],
                    _ => capped(cost),
                }
            });
            set_cost(&mut edits, peers, index, cost, targets);
        }
    }
    for class in &peers.classes {
        (0..peers.ranks[0].steps.len()).for_each(|step| even_out_phases(peers, class, step, &mut edits));
    }
    edits
}

impl Display for Stragglers {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        self.write_verdict(out)?;
        self.write_waiting(out, 16)?;
        let collectives = self.collectives.iter().take(5).map(|kind| {
            let [size, bus] =
                [kind.bytes.map(bytes), kind.bus_bytes_per_second.map(rate)].map(|it| it.unwrap_or("-".to_owned()));
            let [ranks, count] = [kind.group_size, kind.count].map(|number| number.to_string());
            [kind.op.clone(), ranks, size, count, time(kind.wait_ns), time(kind.transfer_ns), bus]
        });
        if !self.collectives.is_empty() {
            writeln!(out, "\nThe collectives that take the most time, each:")?;
            table(out, ["<operation", "ranks", "size", "count", "waiting", "transfer", "bus bandwidth"], collectives)?;
        }
        if let Some(error) = self.ranks.iter().filter_map(|rank| rank.clock_error_ns).max().filter(|it| it.0 > 0) {
            writeln!(out, "\nThe ranks' clocks were aligned to within {}.", time(error))?;
        }
        match self.slowdown.filter(|_| self.ranks.len() > 1) {
            Some(slowdown) => {
                writeln!(out, "\nSteps take {slowdown:.2} times as long as with all costs spread evenly.")
            }
            None => Ok(()),
        }
    }
}
