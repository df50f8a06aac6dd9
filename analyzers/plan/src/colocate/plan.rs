//! The entry point: from traces and tables to speeds, an assignment, and the pair to measure next.

use std::collections::BTreeMap;

use marey_format::Trace;
use marey_graph::Selection;
use typed_index_collections::TiVec;

use super::pairs::{Pairs, all_pairs};
use super::problem::{Assignment, NodeId, PairSpeeds, Problem, Slot, Tenant, TenantId};
use super::request::ColocateRequest;
use super::result::{AssignedJob, Colocation, JobSummary, OnNode, Pair, Source};
use super::roster::{Job, JobId, Roster};
use super::search::assign;
use super::solo::Solo;
use crate::base::{Bytes, Error, Notes, Rate, check_count, refuse};
use crate::measure::Run;

const MOST_GPUS: i64 = 1024;
/// 100 Gbit/s.
const USUAL_NETWORK: Rate = Rate(12.5e9);
const USUAL_SPREAD_COST: f64 = 0.01;

pub fn colocate(traces: &[&Trace], selection: &Selection, request: &ColocateRequest) -> Result<Colocation, Error> {
    let mut notes = Notes::with_warnings(&request.warnings);
    let runs = read_traces(traces, selection, request, &mut notes)?;
    let (solos, shared) = runs.split_at(request.solo.len().min(runs.len()));
    let smallest_recorded = solos.iter().filter_map(|solo| solo.device_memory).reduce(Bytes::min);
    let capacity = request.memory_bytes.or(smallest_recorded);
    let roster = Roster::new(request, solos, &mut notes)?;
    let pairs = all_pairs(&roster, request, shared, capacity, &mut notes)?;
    let wanted = Wanted { roster: &roster, pairs: &pairs, ids: roster.wanted().into() };

    let mut result = Colocation { jobs: roster.jobs.iter().map(summary).collect(), ..Colocation::default() };
    let mut promising = Vec::new();
    if request.gpus_per_node.is_some() {
        let problem = wanted.problem(request, capacity, &mut notes)?;
        wanted.report(&problem, &assign(&problem), &mut result);
        promising = wanted.promising_pairs(problem);
    } else if request.nodes.is_some() || request.max_slowdown.is_some() {
        refuse!("an assignment needs --gpus-per-node");
    }
    let next_pair = most_doubtful(&pairs, promising).or_else(|| most_doubtful(&pairs, wanted.unordered_pairs()));
    result.next_pair = next_pair.map(|pair| pair.map(|job| roster.jobs[job].name.clone()));
    result.pairs = pairs.into_iter().flatten().collect();
    Ok(Colocation { assumptions: notes.assumptions, warnings: notes.warnings, ..result })
}

/// The solo runs, and then the shared ones. Each trace's errors and warnings get its job's name.
fn read_traces(
    traces: &[&Trace],
    selection: &Selection,
    request: &ColocateRequest,
    notes: &mut Notes,
) -> Result<Vec<Solo>, Error> {
    let names = request.solo.iter().chain(request.shared.iter().map(|run| &run.job));
    let mut runs = Vec::new();
    for (trace, name) in traces.iter().zip(names) {
        let run = Run::read(trace, selection, None).map_err(|error| error.with_context(name))?;
        for warning in run.job.warnings().texts() {
            notes.warn(format!("{name}: {warning}"));
        }
        runs.push(Solo::measure(&run));
    }
    if runs.iter().any(|run| run.is_on_gpus != runs[0].is_on_gpus) {
        refuse!("some of the traces ran on GPUs and some did not, so they would not share a device");
    }
    if runs.first().is_some_and(|run| !run.is_on_gpus) {
        notes.assume("the jobs, whose traces have no kernels, share a core where this says GPU");
    }
    Ok(runs)
}

fn summary(job: &Job) -> JobSummary {
    JobSummary {
        job: job.name.clone(),
        gpus: job.workers,
        busy_share: job.solo.map(|solo| solo.busy),
        memory_bytes: job.memory.map(Bytes::whole),
    }
}

/// The pair with the widest ranges of speed, if any could still be measured.
fn most_doubtful(pairs: &Pairs, candidates: Vec<[JobId; 2]>) -> Option<[JobId; 2]> {
    let width = |pair: &Pair| {
        let is_open = pair.source != Source::Measured && pair.may_fit();
        if is_open { 1e-9 + pair.high - pair.low } else { 0.0 }
    };
    let doubt = |&[job, partner]: &[JobId; 2]| width(&pairs[job][partner]) + width(&pairs[partner][job]);
    candidates.into_iter().filter(|pair| doubt(pair) > 0.0).max_by(|a, b| doubt(a).total_cmp(&doubt(b)))
}

/// The jobs that are to be given GPUs.
struct Wanted<'a> {
    roster: &'a Roster,
    pairs: &'a Pairs,
    ids: TiVec<TenantId, JobId>,
}

impl Wanted<'_> {
    fn problem(&self, request: &ColocateRequest, capacity: Option<Bytes>, notes: &mut Notes) -> Result<Problem, Error> {
        let nodes = request.nodes.unwrap_or(1);
        let gpus_per_node = request.gpus_per_node.unwrap_or(1);
        let gpus = nodes.saturating_mul(gpus_per_node);
        check_count("number of GPUs", gpus, MOST_GPUS)?;
        if let Some(slowdown) = request.max_slowdown
            && !(1.0..=1e6).contains(&slowdown)
        {
            refuse!(
                "the largest slowdown is {slowdown}; it is how many times as long a step may take, so it must be at least 1"
            );
        }
        let network = request.bandwidth_bytes_per_second.unwrap_or(USUAL_NETWORK);
        let mut tenants = TiVec::new();
        for job in self.ids.iter().map(|&id| &self.roster.jobs[id]) {
            check_room(job, gpus, capacity, notes)?;
            let can_spread = job.workers > 1 && nodes > 1;
            let spread_cost = if can_spread { spread_cost(job, network, notes) } else { 0.0 };
            tenants.push(Tenant { workers: job.workers as usize, spread_cost });
        }
        notes.assume("the GPUs are like those that were measured, and each takes two jobs at most");
        Ok(Problem {
            nodes: nodes as usize,
            gpus_per_node: gpus_per_node as usize,
            tenants,
            speeds: self.speeds(|pair| pair.speed),
            least_speed: request.max_slowdown.map_or(0.0, f64::recip),
        })
    }

    fn speeds(&self, speed_of: fn(&Pair) -> f64) -> PairSpeeds {
        let speed = |pair: &Pair| pair.may_fit().then(|| speed_of(pair).min(1.0));
        let row = |&job: &JobId| self.ids.iter().map(|&partner| speed(&self.pairs[job][partner])).collect();
        self.ids.iter().map(row).collect()
    }

    /// The pairs that would be chosen if every doubt turned out well. Measuring one of those can change the choice.
    fn promising_pairs(&self, problem: Problem) -> Vec<[JobId; 2]> {
        let hopeful = Problem { speeds: self.speeds(|pair| pair.high), ..problem };
        let assignment = assign(&hopeful);
        let mut pairs = Vec::new();
        for [first, second] in (0..hopeful.gpus()).map(Slot::on_gpu) {
            if let (Some(job), Some(partner)) = (assignment[first], assignment[second]) {
                pairs.push([self.ids[job], self.ids[partner]]);
            }
        }
        pairs
    }

    fn unordered_pairs(&self) -> Vec<[JobId; 2]> {
        let mut pairs = Vec::new();
        for (tenant, &job) in self.ids.iter_enumerated() {
            pairs.extend(self.ids[tenant.next()..].iter().map(|&partner| [job, partner]));
        }
        pairs
    }

    fn report(&self, problem: &Problem, assignment: &Assignment, result: &mut Colocation) {
        let outcome = problem.outcome(assignment);
        for (tenant, &speed) in outcome.speeds.iter_enumerated() {
            match speed {
                Some(speed) => result.assignment.push(self.assigned_job(problem, assignment, tenant, speed)),
                None => result.waiting.push(self.name(tenant)),
            }
        }
        result.assignment.sort_by_key(|job| (job.nodes[0].node, job.nodes[0].gpus[0]));

        let workers: usize = problem.tenants.iter().map(|tenant| tenant.workers).sum();
        let unshared = workers.min(problem.gpus()) as f64;
        let total = problem.total_speed(&outcome);
        result.total_speed = Some(total);
        result.unshared_speed = Some(unshared);
        result.gain = Some(total / unshared - 1.0);
    }

    fn assigned_job(&self, problem: &Problem, assignment: &Assignment, tenant: TenantId, speed: f64) -> AssignedJob {
        let mut gpus_by_node = BTreeMap::<NodeId, Vec<usize>>::new();
        let mut partners = Vec::new();
        for slot in assignment.keys().filter(|&slot| assignment[slot] == Some(tenant)) {
            gpus_by_node.entry(problem.node_of(slot)).or_default().push(slot.gpu() % problem.gpus_per_node);
            if let Some(partner) = assignment[slot.neighbour()].map(|partner| self.name(partner))
                && !partners.contains(&partner)
            {
                partners.push(partner);
            }
        }
        let mut nodes = Vec::new();
        for (node, gpus) in gpus_by_node {
            let numbers: Vec<_> = gpus.iter().map(usize::to_string).collect();
            let environment = format!("CUDA_VISIBLE_DEVICES={}", numbers.join(","));
            nodes.push(OnNode { node: node.get(), gpus, environment });
        }
        AssignedJob { job: self.name(tenant), speed, partners, nodes }
    }

    fn name(&self, tenant: TenantId) -> String {
        self.roster.jobs[self.ids[tenant]].name.clone()
    }
}

/// Refuses a job that could not run even with all GPUs to itself.
fn check_room(job: &Job, gpus: i64, capacity: Option<Bytes>, notes: &mut Notes) -> Result<(), Error> {
    if job.workers > gpus {
        refuse!("{} needs {} GPUs, and there are only {gpus}", job.name, job.workers);
    }
    let (Some(needed), Some(capacity)) = (job.memory, capacity) else {
        notes.warn(
            "memory is not checked for every job; it takes traces with readings, or --memory and a column `memory` in \
             --jobs",
        );
        return Ok(());
    };
    if needed > capacity {
        refuse!("{} needs {}, and a GPU has only {}", job.name, needed.in_words(), capacity.in_words());
    }
    Ok(())
}

/// As the table of jobs gives it, or else from what the job's trace sends.
fn spread_cost(job: &Job, network: Rate, notes: &mut Notes) -> f64 {
    let mut by_trace = None;
    if let Some(solo) = job.solo {
        notes.assume(format!("a job that spans nodes waits for its transfers at {}", network.in_words()));
        by_trace = Some(network.time_for(solo.sent) / solo.step);
    }
    job.spread_cost.or(by_trace).unwrap_or_else(|| {
        notes.assume("a job with no trace and no `network_slowdown` loses 1% when it spans nodes");
        USUAL_SPREAD_COST
    })
}
