//! Which jobs may share a GPU.

mod assign;
mod interference;
mod roster;
mod solo;
mod text;

use std::collections::BTreeMap;

use marey_format::Trace;
use marey_graph::Selection;
use marey_text::{bytes, rate};
use serde::{Deserialize, Serialize};

use crate::base::config::check_count;
use crate::measure::run::Run;
use crate::{Error, Notes, refuse};
use assign::{Hall, Seats, Tenant};
use roster::Roster;
use solo::Solo;

const MOST_GPUS: i64 = 1024;
/// 100 Gbit/s.
const USUAL_NETWORK: f64 = 12.5e9;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ColocateRequest {
    /// The traces are those of these jobs alone, and then of these jobs beside their partners.
    pub solo: Vec<String>,
    pub shared: Vec<(String, String)>,
    pub pairs: Vec<PairRow>,
    /// The jobs to assign. With none, all are.
    pub jobs: Vec<JobRow>,
    pub nodes: Option<i64>,
    pub gpus_per_node: Option<i64>,
    pub memory_bytes: Option<f64>,
    pub bandwidth_bytes_per_second: Option<f64>,
    pub max_slowdown: Option<f64>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Deserialize)]
pub struct PairRow {
    job: String,
    partner: String,
    speed: Option<f64>,
    fits: Option<bool>,
    origin: String,
}

#[derive(Debug, Deserialize)]
pub struct JobRow {
    job: String,
    gpus: Option<i64>,
    memory_bytes: Option<f64>,
    /// How many times as long its step is when it spans nodes.
    network_slowdown: Option<f64>,
    origin: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Measured,
    /// From other pairs.
    Learned,
    /// From solo traces.
    Estimate,
}

/// Speeds are shares of the job's own when it is alone.
#[derive(Clone, Debug, Serialize)]
pub struct Pair {
    pub job: String,
    pub partner: String,
    pub speed: f64,
    pub low: f64,
    pub high: f64,
    pub source: Source,
    /// Whether the two fit in a GPU's memory, if that is known.
    pub fits: Option<bool>,
}

#[derive(Debug, Serialize)]
pub struct JobSummary {
    pub job: String,
    pub gpus: i64,
    pub busy_share: Option<f64>,
    pub memory_bytes: Option<i64>,
}

#[derive(Debug, Serialize)]
pub struct Seated {
    pub job: String,
    pub speed: f64,
    pub partners: Vec<String>,
    pub nodes: Vec<OnNode>,
}

#[derive(Debug, Serialize)]
pub struct OnNode {
    pub node: usize,
    pub gpus: Vec<usize>,
    pub environment: String,
}

#[derive(Debug, Default, Serialize)]
pub struct Colocation {
    pub jobs: Vec<JobSummary>,
    pub pairs: Vec<Pair>,
    pub next_pair: Option<[String; 2]>,
    pub assignment: Vec<Seated>,
    pub waiting: Vec<String>,
    /// In GPUs' worth of work: with the assignment, and if the jobs took turns.
    pub total_speed: Option<f64>,
    pub unshared_speed: Option<f64>,
    pub gain: Option<f64>,
    pub assumptions: Vec<String>,
    pub warnings: Vec<String>,
}

pub fn colocate(traces: &[&Trace], selection: &Selection, request: &ColocateRequest) -> Result<Colocation, Error> {
    let mut notes = Notes { warnings: request.warnings.clone(), ..Notes::default() };
    let mut solos = Vec::new();
    for (trace, name) in traces.iter().zip(request.solo.iter().chain(request.shared.iter().map(|it| &it.0))) {
        let mut own = Notes::default();
        solos.push(Solo::of(
            &Run::all(&[trace], selection, &[], &mut own)
                .map_err(|error| Error::Refused(format!("{name}: {error}")))?[0],
        ));
        own.warnings.into_iter().for_each(|warning| notes.warn(format!("{name}: {warning}")));
    }
    if solos.iter().any(|solo| solo.is_on_gpus != solos[0].is_on_gpus) {
        refuse!("some of the traces ran on GPUs and some did not, so they would not share a device");
    }
    if solos.first().is_some_and(|solo| !solo.is_on_gpus) {
        notes.assume("the jobs, whose traces have no kernels, share a core where this says GPU");
    }
    let shared: Vec<_> = solos.split_off(request.solo.len().min(solos.len())).iter().map(|run| run.step_ns).collect();
    let capacity = request.memory_bytes.or(solos.iter().filter_map(|solo| solo.device_bytes).reduce(f64::min));
    let roster = Roster::of(request, solos, &shared, capacity, &mut notes)?;
    let summary = |job: &roster::Job| JobSummary {
        job: job.name.clone(),
        gpus: job.workers,
        busy_share: job.solo.map(|solo| solo.busy),
        memory_bytes: job.memory_bytes.map(|bytes| bytes as i64),
    };
    let mut result = Colocation { jobs: roster.jobs.iter().map(summary).collect(), ..Colocation::default() };
    let wanted: Vec<_> = (0..roster.jobs.len()).filter(|&job| roster.jobs[job].is_wanted).collect();
    let mut promising = Vec::new();
    if request.gpus_per_node.is_some() {
        let hall = furnish(request, &roster, &wanted, capacity, &mut notes)?;
        describe(&mut result, &roster, &wanted, &hall, &hall.assign());
        // The pairs that would be chosen if every doubt turned out well are those whose measurement can change the choice.
        let hopeful = Hall { speeds: speeds(&roster, &wanted, |pair| pair.high), ..hall }.assign();
        promising = hopeful
            .chunks(2)
            .filter_map(|gpu| Some((wanted[usize::from(gpu[0]?)], wanted[usize::from(gpu[1]?)])))
            .collect();
    } else if request.nodes.is_some() || request.max_slowdown.is_some() {
        refuse!("an assignment needs --gpus-per-node");
    }
    let all =
        wanted.iter().flat_map(|&job| wanted.iter().filter(move |&&other| other > job).map(move |&other| (job, other)));
    let next = most_doubtful(&roster, promising).or_else(|| most_doubtful(&roster, all));
    result.next_pair = next.map(|pair| <[usize; 2]>::from(pair).map(|job| roster.jobs[job].name.clone()));
    Ok(Colocation { pairs: roster.pairs.concat(), assumptions: notes.assumptions, warnings: notes.warnings, ..result })
}

fn most_doubtful(roster: &Roster, pairs: impl IntoIterator<Item = (usize, usize)>) -> Option<(usize, usize)> {
    let width = |pair: &Pair| {
        if pair.source == Source::Measured || pair.fits == Some(false) { 0.0 } else { 1e-9 + pair.high - pair.low }
    };
    let doubts = pairs.into_iter().map(|(a, b)| (width(&roster.pairs[a][b]) + width(&roster.pairs[b][a]), (a, b)));
    doubts.filter(|it| it.0 > 0.0).max_by(|a, b| a.0.total_cmp(&b.0)).map(|it| it.1)
}

fn speeds(roster: &Roster, wanted: &[usize], pick: fn(&Pair) -> f64) -> Vec<Vec<Option<f64>>> {
    let speed = |pair: &Pair| (pair.fits != Some(false)).then(|| pick(pair).min(1.0));
    wanted.iter().map(|&job| wanted.iter().map(|&partner| speed(&roster.pairs[job][partner])).collect()).collect()
}

fn furnish(
    request: &ColocateRequest,
    roster: &Roster,
    wanted: &[usize],
    capacity: Option<f64>,
    notes: &mut Notes,
) -> Result<Hall, Error> {
    let (nodes, gpus_per_node) = (request.nodes.unwrap_or(1), request.gpus_per_node.unwrap_or(1));
    check_count("number of GPUs", nodes.saturating_mul(gpus_per_node), MOST_GPUS)?;
    if let Some(slowdown) = request.max_slowdown.filter(|it| !(1.0..=1e6).contains(it)) {
        refuse!(
            "the largest slowdown is {slowdown}; it is how many times as long a step may take, so it must be at least 1"
        );
    }
    let mut tenants = Vec::new();
    for job in wanted.iter().map(|&job| &roster.jobs[job]) {
        if job.workers > nodes * gpus_per_node {
            refuse!("{} needs {} GPUs, and there are only {}", job.name, job.workers, nodes * gpus_per_node);
        }
        match job.memory_bytes.zip(capacity) {
            Some((needed, capacity)) if needed > capacity => {
                refuse!("{} needs {}, and a GPU has only {}", job.name, bytes(needed as i64), bytes(capacity as i64))
            }
            Some(_) => {}
            None => notes.warn("memory is not checked for every job; it takes traces with readings, or --memory and a column `memory` in --jobs"),
        }
        let by_trace = job.solo.filter(|_| job.workers > 1 && nodes > 1).map(|solo| {
            let network = request.bandwidth_bytes_per_second.unwrap_or(USUAL_NETWORK);
            notes.assume(format!("a job that spans nodes waits for its transfers at {}", rate(network)));
            solo.sent_bytes / network * 1e9 / solo.step_ns
        });
        if job.spread_cost.or(by_trace).is_none() && job.workers > 1 && nodes > 1 {
            notes.assume("a job with no trace and no `network_slowdown` loses 1% when it spans nodes");
        }
        tenants
            .push(Tenant { workers: job.workers as usize, spread_cost: job.spread_cost.or(by_trace).unwrap_or(0.01) });
    }
    notes.assume("the GPUs are like those that were measured, and each takes two jobs at most");
    let (speeds, least_speed) =
        (speeds(roster, wanted, |pair| pair.speed), request.max_slowdown.map_or(0.0, f64::recip));
    Ok(Hall { nodes: nodes as usize, gpus_per_node: gpus_per_node as usize, tenants, speeds, least_speed })
}

fn describe(result: &mut Colocation, roster: &Roster, wanted: &[usize], hall: &Hall, seats: &Seats) {
    let (speeds, name) = (hall.speeds(seats).0, |tenant: usize| roster.jobs[wanted[tenant]].name.clone());
    for (tenant, speed) in speeds.iter().enumerate() {
        let Some(speed) = *speed else {
            result.waiting.push(name(tenant));
            continue;
        };
        let (mut by_node, mut partners) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for seat in (0..seats.len()).filter(|&seat| seats[seat] == Some(tenant as u16)) {
            by_node.entry(seat / 2 / hall.gpus_per_node).or_default().push(seat / 2 % hall.gpus_per_node);
            partners.extend(seats[seat ^ 1].map(|other| name(other.into())).filter(|other| !partners.contains(other)));
        }
        let on_node = |(node, gpus): (usize, Vec<usize>)| {
            let environment =
                format!("CUDA_VISIBLE_DEVICES={}", gpus.iter().map(usize::to_string).collect::<Vec<_>>().join(","));
            OnNode { node, gpus, environment }
        };
        result.assignment.push(Seated {
            job: name(tenant),
            speed,
            partners,
            nodes: by_node.into_iter().map(on_node).collect(),
        });
    }
    result.assignment.sort_by_key(|seated| (seated.nodes[0].node, seated.nodes[0].gpus[0]));
    let unshared = hall.tenants.iter().map(|tenant| tenant.workers).sum::<usize>().min(seats.len() / 2) as f64;
    let total = hall.total(&speeds);
    (result.total_speed, result.unshared_speed, result.gain) =
        (Some(total), Some(unshared), Some(total / unshared - 1.0));
}
