//! The devices at hand, and the plan for any set of them.

use std::collections::BTreeMap;

use marey_format::internal::Nanos;
use marey_graph::{Cost, Edits, Parallelism, RankNumber};

use super::calendar::Ranks;
use super::members::{Members, all_members};
use super::request::ElasticRequest;
use super::result::{Plan, RankPlan};
use super::split::{Device, Devices, split};
use crate::base::{Bytes, Config, Error, Notes, Strategy, Time, log_distance, median, refuse};
use crate::measure::{Cluster, Reach, Run};
use crate::model::{Factors, MeasuredLink, Network, Traffic, measure_links, work_edit};

/// The samples for each rank that gets any.
type Shares = BTreeMap<RankNumber, i64>;

pub(super) struct Fleet<'a> {
    pub run: &'a Run<'a>,
    global_batch: i64,
    members: Members<'a>,
    links: Vec<MeasuredLink>,
    /// What communication adds to the recorded step.
    exposed_communication: Nanos,
    /// Holds the rate that the user gave.
    asked: Config,
}

impl<'a> Fleet<'a> {
    pub(super) fn new(runs: &'a [Run<'a>], request: &ElasticRequest, notes: &mut Notes) -> Result<Self, Error> {
        runs.iter().try_for_each(check_run)?;
        let run = choose_run(runs, request.global_batch);
        let free_transfers = Edits { transfer_factor: Some(0.0), ..Edits::default() };
        Ok(Self {
            run,
            global_batch: request.global_batch,
            members: all_members(run, runs, request, notes)?,
            links: measure_links(&[run]),
            exposed_communication: run.measured_step() - run.replay_step(&free_transfers)?,
            asked: Config { bandwidth_bytes_per_second: request.bandwidth_bytes_per_second, ..Config::default() },
        })
    }

    /// `None` if none of these ranks can work.
    pub(super) fn best_plan(&self, ranks: &Ranks, notes: &mut Notes) -> Result<Option<Plan>, Error> {
        let (able, devices): (Vec<RankNumber>, Devices) = self.able(ranks).unzip();
        if able.is_empty() {
            return Ok(None);
        }
        let shares = able.into_iter().zip(split(&devices, self.global_batch, self.communication())).collect();
        let balanced = self.replay(ranks, &shares, notes)?;
        // The split follows a closed form, which the replay may prove wrong where the ranks are nearly equal.
        let even = self.even_plan(ranks, notes)?;
        Ok(Some(if even.predicted_step_ns < balanced.predicted_step_ns { even } else { balanced }))
    }

    pub(super) fn even_plan(&self, ranks: &Ranks, notes: &mut Notes) -> Result<Plan, Error> {
        let count = self.able(ranks).count() as i64;
        let mut shares = Shares::new();
        for ((rank, _), position) in self.able(ranks).zip(0..) {
            let takes_one_more = position < self.global_batch % count;
            shares.insert(rank, self.global_batch / count + i64::from(takes_one_more));
        }
        self.replay(ranks, &shares, notes)
    }

    /// Those of the ranks that can hold a sample.
    fn able(&self, ranks: &Ranks) -> impl Iterator<Item = (RankNumber, Device)> {
        ranks.iter().filter_map(|&rank| Some((rank, self.members.get(&rank)?.device?)))
    }

    /// By the count of ranks: the exposed communication, if it follows a ring's cost. This only guides the search.
    fn communication(&self) -> impl Fn(usize) -> Nanos {
        let all_reduces =
            self.run.collectives.iter().filter(|collective| collective.is_steady && collective.is_all_reduce());
        let size = median(all_reduces.filter_map(|collective| collective.size)).max(Bytes::ONE);
        let link = self.links.last().map(|measured| measured.link);
        // Only the ratio of two of these is used, so with no link the bytes will do.
        let cost = move |ranks: i64| {
            let traffic = Traffic::new("all_reduce", ranks, size, Strategy::Ring);
            link.map_or(traffic.bytes.0, |link| link.price(traffic).total().0 as f64)
        };
        let recorded_cost = cost(self.run.layout.cluster.ranks).max(1e-9);
        let time_per_cost = Time::from(self.exposed_communication.max(Nanos(0))) / recorded_cost;
        move |ranks| (time_per_cost * cost(ranks as i64)).rounded()
    }

    fn replay(&self, ranks: &Ranks, shares: &Shares, notes: &mut Notes) -> Result<Plan, Error> {
        let mut plans: Vec<_> = ranks.iter().map(|&rank| self.rank_plan(rank, shares)).collect();
        let mut edits = self.work_edits(&plans);

        let layout = &self.run.layout;
        let working = plans.iter().filter(|plan| plan.batch_size > 0).count() as i64;
        let cluster = if working > layout.cluster.ranks {
            layout.resized(Some(working), None)
        } else {
            Cluster { ranks: working, nodes: layout.cluster.nodes.min(working) }
        };
        let network = Network {
            layout,
            measured: &self.links,
            asked: &self.asked,
            cluster,
            batch_ratio: 1.0,
            rated: Reach::BetweenNodes,
        };
        network.reprice(self.run, &mut edits, notes)?;

        let step = self.run.replay_step(&edits)?;
        // A rank's own time is a sum of medians, which may come to a little more than the median step that holds it.
        for plan in &mut plans {
            plan.busy_ns = plan.busy_ns.min(step);
        }
        Ok(Plan::new(plans, step))
    }

    fn rank_plan(&self, rank: RankNumber, shares: &Shares) -> RankPlan {
        let batch_size = shares.get(&rank).copied().unwrap_or(0);
        match self.members[&rank].device {
            Some(device) if batch_size > 0 => {
                RankPlan { rank, batch_size, accumulation: device.passes(batch_size), busy_ns: device.time(batch_size) }
            }
            _ => RankPlan { rank, batch_size, accumulation: 0, busy_ns: Nanos(0) },
        }
    }

    /// Each recorded rank stands for the busiest of those that are like it, and does nothing if there is none.
    fn work_edits(&self, plans: &[RankPlan]) -> Edits {
        let load = |plan: &RankPlan| (plan.busy_ns, plan.batch_size, plan.accumulation);
        let mut busiest = BTreeMap::<RankNumber, &RankPlan>::new();
        for plan in plans.iter().filter(|plan| plan.batch_size > 0) {
            let so_far = busiest.entry(self.members[&plan.rank].worker.rank).or_insert(plan);
            *so_far = std::cmp::max_by_key(*so_far, plan, |plan| load(plan));
        }

        let mut edits = Edits::default();
        for worker in self.run.steady_workers() {
            let process = self.run.job.process(worker.process);
            let edit = edits.process(worker.process);
            if let Some(plan) = busiest.get(&worker.rank) {
                let samples = plan.batch_size as f64 / plan.accumulation as f64;
                let curves = self.members[&worker.rank].curves;
                *edit =
                    work_edit(worker, process, Factors::for_batch(&worker.load, curves, samples, plan.accumulation));
            } else {
                for step in &process.profile {
                    Cost::ALL.into_iter().for_each(|cost| edit.scale(step.number, cost, 0.0));
                }
            }
        }
        edits
    }
}

fn check_run(run: &Run) -> Result<(), Error> {
    let layout = &run.layout;
    if layout.model_ranks > 1 || layout.has(Parallelism::Expert) || layout.has(Parallelism::ShardedData) {
        refuse!("the job splits its model over ranks, and only plain data parallelism can take unequal batches");
    }
    if let Some(worker) = run.steady_workers().find(|worker| worker.batch_size.is_none()) {
        refuse!(
            "the trace does not say what the batch size of rank {} was; give --recorded-batch-size, or record with \
             --batch-size",
            worker.rank
        );
    }
    let present = run.job.ranks().len() as i64;
    let highest = run.workers.iter().map(|worker| i64::from(worker.rank)).max().unwrap_or(0);
    let all = layout.cluster.ranks.max(highest + 1);
    if present < all {
        refuse!("the trace has only {present} of {all} ranks, and a plan needs the speed of each");
    }
    Ok(())
}

/// Of the runs with the most ranks, the one whose global batch is nearest.
fn choose_run<'a>(runs: &'a [Run<'a>], global_batch: i64) -> &'a Run<'a> {
    let ranks = |run: &Run| run.layout.cluster.ranks;
    let distance =
        |run: &Run| log_distance(run.batch_size().unwrap_or(1) as f64 * ranks(run) as f64, global_batch as f64);
    let nearest = runs.iter().min_by(|a, b| ranks(b).cmp(&ranks(a)).then(distance(a).total_cmp(&distance(b))));
    nearest.unwrap_or(&runs[0])
}
