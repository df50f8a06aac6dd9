//! The verdict on whether some ranks hold the others up.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use marey_format::Trace;
use marey_format::internal::{Nanos, Recording};
use marey_graph::{Cost, Edits, Job, Selection, Waiting, median};
use serde::Serialize;

use crate::findings::{Finding, findings, spent_on};
use crate::peers::Peers;
use crate::suspects::{set_cost, step_medians, suspects};
use crate::text::{count, numbered, paragraph, percent, table, time};
use crate::{Error, mean, ratio};

const FEWEST_STEPS: usize = 4;

/// A job that loses this much to uneven ranks is not called healthy, even if no rank and cause can be named.
const UNEXPLAINED_SLOWDOWN: f64 = 1.2;

/// Nor is one in which a rank with no peer works this many times as long as the others.
const UNEVEN_STAGE: f64 = 1.5;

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
    pub warnings: Vec<String>,
}

/// Means per steady step, unknown where device work is not followed.
#[derive(Debug, Serialize)]
pub struct RankWaiting {
    pub rank: i32,
    pub wait_ns: Option<Nanos>,
    pub blame_ns: Option<Nanos>,
    pub clock_offset_ns: Option<Nanos>,
}

pub fn stragglers(trace: &Trace, selection: &Selection) -> Result<Stragglers, Error> {
    Ok(Stragglers::of(&Job::new(trace, selection)?))
}

/// For a running job, from the latest steps of the ranks that answered. Whatever goes wrong is an `inconclusive`.
pub fn stragglers_so_far(recordings: Vec<Recording>, missing_ranks: &[i32], warnings: Vec<String>) -> Stragglers {
    let trace = Trace::from_recordings(recordings);
    let mut result = stragglers(&trace, &Selection::default()).unwrap_or_else(|_| Stragglers {
        verdict: Verdict::Inconclusive,
        reason: "no rank has finished a recorded step".to_owned(),
        slowdown: None,
        findings: Vec::new(),
        ranks: Vec::new(),
        warnings: trace.warnings().to_vec(),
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
    pub(crate) fn of(job: &Job) -> Self {
        let (peers, steady) = (Peers::of(job), job.steady_steps().count());
        let followed = !job.has_device_work();
        let comparable = followed && steady >= FEWEST_STEPS && !peers.ranks.is_empty();
        let findings = if comparable { findings(job, &peers, &suspects(&peers)) } else { Vec::new() };
        let slowdown = |median_transfers| {
            let even = job.replay(&Edits { median_transfers, ..spread_evenly(&peers) });
            ratio(peers.mean_step, mean(job.steady_durations(&even)))
        };

        let (verdict, reason) = if !job.doubts.is_empty() {
            (Verdict::Inconclusive, job.doubts.join("; "))
        } else if job.ranks().len() == 1 {
            (Verdict::Healthy, "the job has one rank, so nobody waits for another".to_owned())
        } else if !comparable {
            let have = count(steady, "steady step");
            (Verdict::Inconclusive, format!("{have} cannot tell a straggler from chance; it takes {FEWEST_STEPS}"))
        } else if let Some(first) = findings.first() {
            (Verdict::Stragglers, first.text.clone())
        } else {
            without_findings(&peers, slowdown(false))
        };

        let mut totals = BTreeMap::<i32, Waiting>::new();
        for (part, waiting) in job.parts.iter().zip(job.waiting()) {
            let total = totals.entry(part.rank).or_default();
            total.wait += waiting.wait;
            total.blame += waiting.blame;
        }
        let per_step = |total: Nanos| followed.then(|| Nanos(total.0 / steady.max(1) as i64));
        let ranks = totals.into_iter().map(|(rank, total)| RankWaiting {
            rank,
            wait_ns: per_step(total.wait),
            blame_ns: per_step(total.blame),
            clock_offset_ns: job.clock_offset(rank),
        });
        let (slowdown, warnings) = (followed.then(|| slowdown(true)), job.warnings.clone());
        Self { verdict, reason, slowdown, findings, ranks: ranks.collect(), warnings }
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
        let mut rows: Vec<_> =
            self.ranks.iter().filter_map(|row| Some((row.rank, row.wait_ns?, row.blame_ns?))).collect();
        if rows.len() < 2 {
            return Ok(());
        }
        let which = if rows.len() > most { format!(", for the {most} most blamed ranks") } else { String::new() };
        rows.sort_by_key(|&(_, _, blame)| Reverse(blame));
        rows.truncate(most);
        rows.sort();
        writeln!(out, "\nWaiting in an average step{which}:")?;
        let rows = rows.into_iter().map(|(rank, wait, blame)| [rank.to_string(), time(wait), time(blame)]);
        table(out, ["rank", "waits for others", "keeps others waiting"], rows)
    }
}

fn without_findings(peers: &Peers, unevenness: f64) -> (Verdict, String) {
    if let Some(reason) = busiest_stage(peers) {
        return (Verdict::Inconclusive, reason);
    }
    if unevenness >= UNEXPLAINED_SLOWDOWN {
        let longer = percent(unevenness - 1.0);
        let reason = format!(
            "steps take {longer} longer than with even ranks, but no rank is behind for one cause often enough to be named"
        );
        return (Verdict::Inconclusive, reason);
    }
    let steps = count(peers.ranks[0].steps.len(), "steady step");
    let mut reason = format!("no rank holds up the others, over {steps} on {} ranks", peers.ranks.len());
    if peers.classes.iter().any(|class| class.len() == 1) {
        reason += ". Ranks whose work differs, such as a pipeline's stages, were compared only in their pauses";
    }
    reason.extend(longest_pause(peers));
    (Verdict::Healthy, reason)
}

/// Without a peer, a stage that has too much to do looks just like one on a slow machine.
fn busiest_stage(peers: &Peers) -> Option<String> {
    let work: Vec<_> = peers.ranks.iter().map(|rank| mean(rank.each_step(|step| step.costs[Cost::Work]))).collect();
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
    let profiles = || peers.ranks.iter().flat_map(|rank| &rank.steps).map(|(_, profile)| profile);
    let means = [false, true].map(|has_operators| {
        let alike = || profiles().filter(move |profile| profile.has_operators == has_operators);
        Cost::ALL.map(|cost| mean(alike().map(|profile| profile.costs[cost])))
    });
    let mut edits = Edits::default();
    for (index, rank) in peers.ranks.iter().enumerate() {
        for cost in Cost::ALL {
            let targets = rank.each_step(|step| {
                let means = means[usize::from(step.has_operators)];
                let capped = |cost: Cost| step.costs[cost].min(means[cost as usize]);
                // A pause that a rank never had has no place in its graph, so its work takes that time instead.
                let shortfall = Cost::ALL.into_iter().map(|other| means[other as usize] - capped(other)).sum();
                capped(cost) + if cost == Cost::Work { shortfall } else { Nanos(0) }
            });
            set_cost(&mut edits, peers, index, cost, targets);
        }
    }
    edits
}

impl Display for Stragglers {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        self.write_verdict(out)?;
        self.write_waiting(out, 16)?;
        match self.slowdown.filter(|_| self.ranks.len() > 1) {
            Some(slowdown) => {
                writeln!(out, "\nSteps take {slowdown:.2} times as long as with all costs spread evenly.")
            }
            None => Ok(()),
        }
    }
}
