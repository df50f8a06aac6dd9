//! The devices at hand, and the plan for any set of them.

use std::collections::{BTreeMap, BTreeSet};

use marey_diagnose::Parallelism;
use marey_format::internal::Nanos;
use marey_graph::{Cost, Edit, Edits};
use marey_text::{bytes, numbered};

use super::schedule::Event;
use super::split::{Device, Tariff, split};
use super::{ElasticRequest, Plan, RankPlan};
use crate::base::config::{Config, Strategy};
use crate::measure::collectives::{MeasuredLink, Network, Reach, measure_links};
use crate::measure::layout::Cluster;
use crate::measure::run::{Run, Worker};
use crate::model::batch::{Curves, Factors, History, Load};
use crate::model::link::Traffic;
use crate::model::memory::{USABLE_SHARE, activations};
use crate::{Error, Notes, middle, nanos, refuse};

/// Splitting a batch takes time with the square of the ranks, and is done for every run of periods.
const MOST_NEWCOMERS: usize = 1024;

/// What the user says that one pass may take.
#[derive(Clone, Copy, PartialEq)]
struct Limits {
    memory_bytes: Option<i64>,
    samples: Option<i64>,
}

impl Limits {
    fn of(request: &ElasticRequest, rank: i32) -> Self {
        let own = |values: &[i64]| values.get(if values.len() == 1 { 0 } else { rank as usize }).copied();
        Self { memory_bytes: own(&request.memory_bytes), samples: own(&request.max_batch_sizes) }
    }

    fn with(self, event: &Event) -> Self {
        Self {
            memory_bytes: event.memory_bytes.map(|bytes| bytes.round() as i64).or(self.memory_bytes),
            samples: event.max_batch_size.or(self.samples),
        }
    }
}

#[derive(Clone, Copy)]
struct Member {
    /// The recorded rank that it is, or is like.
    model: i32,
    curves: Curves,
    limits: Limits,
    /// `None` if it cannot hold one sample.
    device: Option<Device>,
}

pub(super) struct Fleet<'a> {
    pub run: &'a Run<'a>,
    batch: i64,
    members: BTreeMap<i32, Member>,
    links: Vec<MeasuredLink>,
    /// As recorded.
    exposed: Nanos,
    asked: Config,
}

impl<'a> Fleet<'a> {
    pub(super) fn of(runs: &'a [Run<'a>], request: &ElasticRequest, notes: &mut Notes) -> Result<Self, Error> {
        let run = choose_run(runs, request.global_batch)?;
        let (history, mut members) = (History::of(runs), BTreeMap::new());
        let even = even_share(run, request);
        for worker in run.steady_workers() {
            let limits = Limits::of(request, worker.rank);
            let limit = pass_limit(worker, &history, limits, even, notes)?;
            let Curves { variable, loading } = history.curves(worker, even.min(limit.max(1) as f64));
            let curves =
                Curves { variable: variable.without_negative_base(), loading: loading.without_negative_base() };
            let device =
                (limit > 0).then(|| Device { tariffs: tariffs(&worker.load, curves, run.layout.is_on_gpus), limit });
            members.insert(worker.rank, Member { model: worker.rank, curves, limits, device });
        }
        if members.values().any(|member| member.curves.variable.second.is_none()) {
            notes.warn("with one recorded batch size, or none at which the work differs, all work but that on parameters is taken to grow with the batch; a trace at another size would show how much does");
        }
        let unfit: Vec<_> =
            members.iter().filter(|(_, member)| member.device.is_none()).map(|(&rank, _)| rank).collect();
        if unfit.len() == members.len() {
            refuse!("no device has the memory for the model and one sample; `marey place` splits a model over devices");
        } else if !unfit.is_empty() {
            notes.warn(format!("{} cannot hold the model and one sample", numbered("rank", &unfit)));
        }
        let exposed = run.measured_step() - run.step(&Edits { transfer_factor: Some(0.0), ..Edits::default() });
        let asked = Config { bandwidth_bytes_per_second: request.bandwidth_bytes_per_second, ..Config::default() };
        let mut fleet =
            Self { run, asked, batch: request.global_batch, members, links: measure_links(&[run]), exposed };
        fleet.add_newcomers(&history, request, notes)?;
        Ok(fleet)
    }

    fn add_newcomers(&mut self, history: &History, request: &ElasticRequest, notes: &mut Notes) -> Result<(), Error> {
        let mut recorded: Vec<_> = self.members.values().copied().collect();
        recorded.sort_by_key(|member| member.device.map_or(Nanos(i64::MAX), |device| device.time(self.batch)));
        for event in request.schedule.iter().filter(|event| event.joins()) {
            let (rank, origin) = (event.rank as i32, &event.origin);
            let model = match event.like {
                Some(like) => match self.members.get(&(like as i32)) {
                    Some(&member) => Some(member),
                    None => refuse!("{origin}: rank {rank} is to be like rank {like}, which the traces lack"),
                },
                None => None,
            };
            if let Some(known) = self.members.get(&rank) {
                if model.is_some_and(|model| model.model != known.model) {
                    refuse!("{origin}: rank {rank} has a speed already; give another device a rank of its own");
                }
                if known.limits.with(event) != known.limits {
                    refuse!(
                        "{origin}: rank {rank} is no new device, so its limits stay; set them with --memory or \
                         --max-batch-size, or give another device a rank of its own"
                    );
                }
                continue;
            }
            if self.members.len() - recorded.len() == MOST_NEWCOMERS {
                refuse!("{origin}: a schedule may bring {MOST_NEWCOMERS} new ranks; record the job on more");
            }
            let mut member = model.unwrap_or_else(|| {
                notes.assume("a new rank with no `like` is as fast as the middle one of those recorded");
                recorded[recorded.len() / 2]
            });
            let limits = member.limits.with(event);
            if limits != member.limits
                && let Some(worker) = self.run.steady_workers().find(|worker| worker.rank == member.model)
            {
                // It shares its model's place in the replay, and so its curves.
                let limit = pass_limit(worker, history, limits, even_share(self.run, request), notes)
                    .map_err(|error| Error::Refused(format!("{origin}: {error}")))?;
                let tariffs = tariffs(&worker.load, member.curves, self.run.layout.is_on_gpus);
                member = Member { limits, device: (limit > 0).then_some(Device { tariffs, limit }), ..member };
                if member.device.is_none() {
                    notes.warn(format!("rank {rank} cannot hold the model and one sample"));
                }
            }
            self.members.insert(rank, member);
        }
        Ok(())
    }

    /// The recorded share of communication, following a ring's cost. It only guides the search.
    fn communication(&self) -> impl Fn(usize) -> Nanos {
        let steady = || self.run.exchanges.iter().filter(|it| it.is_steady && &*it.op == "all_reduce");
        let (size, link) = (middle(steady().filter_map(|it| it.size)), self.links.last().map(MeasuredLink::link));
        let cost = move |ranks: i64| {
            let traffic = Traffic::of("all_reduce", ranks, size.max(1.0), Strategy::Ring);
            link.map_or(traffic.bytes, |link| link.price(traffic).total().0 as f64)
        };
        let per_cost = self.exposed.0.max(0) as f64 / cost(self.run.layout.cluster.ranks).max(1e-9);
        move |ranks| nanos(per_cost * cost(ranks as i64))
    }

    /// `None` if none of these ranks can work.
    pub(super) fn plan(&self, ranks: &BTreeSet<i32>, notes: &mut Notes) -> Result<Option<Plan>, Error> {
        let (able, devices): (Vec<_>, Vec<_>) = self.able(ranks).unzip();
        if able.is_empty() {
            return Ok(None);
        }
        let shares = able.into_iter().zip(split(&devices, self.batch, self.communication())).collect();
        let planned = self.replay(ranks, &shares, notes)?;
        // The split follows a closed form, which the replay may prove wrong where the ranks are nearly equal.
        let even = self.even(ranks, notes)?;
        Ok(Some(if even.predicted_step_ns < planned.predicted_step_ns { even } else { planned }))
    }

    pub(super) fn even(&self, ranks: &BTreeSet<i32>, notes: &mut Notes) -> Result<Plan, Error> {
        let count = self.able(ranks).count() as i64;
        let shares = self
            .able(ranks)
            .zip(0..)
            .map(|((rank, _), at)| (rank, self.batch / count + i64::from(at < self.batch % count)));
        self.replay(ranks, &shares.collect(), notes)
    }

    fn able(&self, ranks: &BTreeSet<i32>) -> impl Iterator<Item = (i32, Device)> {
        ranks.iter().filter_map(|&rank| Some((rank, self.members.get(&rank)?.device?)))
    }

    /// Each recorded rank stands for the busiest of those that are like it, and does nothing if there is none.
    fn replay(&self, ranks: &BTreeSet<i32>, shares: &BTreeMap<i32, i64>, notes: &mut Notes) -> Result<Plan, Error> {
        let (mut plans, mut busiest) = (Vec::new(), BTreeMap::<i32, (Nanos, i64, i64)>::new());
        for &rank in ranks {
            let (member, batch_size) = (self.members[&rank], shares.get(&rank).copied().unwrap_or(0));
            let device = member.device.filter(|_| batch_size > 0);
            let (accumulation, busy_ns) =
                device.map_or((0, Nanos(0)), |it| (it.passes(batch_size), it.time(batch_size)));
            let most = busiest.entry(member.model).or_default();
            *most = (busy_ns, batch_size, accumulation).max(*most);
            plans.push(RankPlan { rank, batch_size, accumulation, busy_ns });
        }
        let (Run { job, layout, workers, .. }, mut edits) = (self.run, Edits::default());
        for (index, (worker, part)) in
            workers.iter().zip(&job.parts).enumerate().filter(|(_, it)| !it.0.steps.is_empty())
        {
            let mut edit = Edit::default();
            match busiest.get(&worker.rank) {
                Some(&(_, samples @ 1.., passes)) => {
                    let curves = self.members[&worker.rank].curves;
                    edit = worker.edit(part, Factors::of(&worker.load, curves, samples as f64 / passes as f64, passes));
                }
                _ => part
                    .profile
                    .iter()
                    .for_each(|step| Cost::ALL.into_iter().for_each(|cost| edit.scale(step.number, cost, 0.0))),
            }
            edits.parts.insert(index, edit);
        }
        let working = plans.iter().filter(|plan| plan.batch_size > 0).count() as i64;
        let cluster = match working > layout.cluster.ranks {
            true => layout.resized(Some(working), None),
            false => Cluster { ranks: working, nodes: layout.cluster.nodes.min(working) },
        };
        Network {
            layout,
            measured: &self.links,
            asked: &self.asked,
            cluster,
            batch_ratio: 1.0,
            rated: Reach::BetweenNodes,
        }
        .reprice(self.run, &mut edits, notes)?;
        // A rank's own time is a sum of medians, which may come to a little more than the median step that holds it.
        let step = self.run.step(&edits);
        for plan in &mut plans {
            plan.busy_ns = plan.busy_ns.min(step);
        }
        Ok(Plan::new(plans, step))
    }
}

/// Of those with the most ranks, the one whose batch is nearest.
fn choose_run<'a>(runs: &'a [Run<'a>], batch: i64) -> Result<&'a Run<'a>, Error> {
    for run in runs {
        if run.layout.model_ranks > 1 || run.layout.has(Parallelism::Expert) || run.layout.has(Parallelism::ShardedData)
        {
            refuse!("the job splits its model over ranks, and only plain data parallelism can take unequal batches");
        }
        if let Some(worker) = run.steady_workers().find(|worker| worker.batch_size.is_none()) {
            refuse!(
                "the trace does not say what the batch size of rank {} was; give --recorded-batch-size, or record with --batch-size",
                worker.rank
            );
        }
        let present = run.job.ranks().len() as i64;
        let highest = run.workers.iter().map(|worker| i64::from(worker.rank)).max().unwrap_or(0);
        let all = run.layout.cluster.ranks.max(highest + 1);
        if present < all {
            refuse!("the trace has only {present} of {all} ranks, and a plan needs the speed of each");
        }
    }
    let apart = |run: &Run| {
        ((run.batch_size().unwrap_or(1) as f64 * run.layout.cluster.ranks as f64) / batch as f64).ln().abs()
    };
    let nearest = runs
        .iter()
        .min_by(|a, b| b.layout.cluster.ranks.cmp(&a.layout.cluster.ranks).then(apart(a).total_cmp(&apart(b))));
    Ok(nearest.unwrap_or(&runs[0]))
}

fn even_share(run: &Run, request: &ElasticRequest) -> f64 {
    request.global_batch as f64 / run.layout.cluster.ranks as f64
}

fn tariffs(load: &Load, Curves { variable, loading }: Curves, is_on_gpus: bool) -> [Tariff; 2] {
    let work = Tariff { per_step: load.fixed, per_pass: variable.base, per_sample: variable.slope };
    let host = Tariff {
        per_step: load.pauses,
        per_pass: loading.base + load.feeding / load.passes as f64,
        per_sample: loading.slope,
    };
    let both = Tariff {
        per_step: work.per_step + host.per_step,
        per_pass: work.per_pass + host.per_pass,
        per_sample: work.per_sample + host.per_sample,
    };
    if is_on_gpus { [work, host] } else { [both; 2] }
}

/// The most samples that a worker can take in one pass.
fn pass_limit(worker: &Worker, history: &History, limits: Limits, near: f64, notes: &mut Notes) -> Result<i64, Error> {
    let Limits { memory_bytes: given, samples: counted } = limits;
    let capacity = given.or(worker.device.as_ref().and_then(|device| device.memory_bytes));
    let by_memory = match (capacity, worker.memory) {
        (Some(capacity), Some(memory)) => {
            let must_shrink = memory.peak > capacity as f64;
            let near = if must_shrink { worker.pass_size() / 2.0 } else { near.max(worker.pass_size()) };
            let line = activations(history, worker, near).without_negative_base();
            let room = capacity as f64 * USABLE_SHARE - memory.resting - line.base;
            // What it was seen to hold, it can hold.
            let seen = if must_shrink { 0.0 } else { worker.pass_size() };
            (room / line.slope.max(1e-9)).max(seen) as i64
        }
        (Some(capacity), None) if given.is_some() => refuse!(
            "the trace has no memory readings to hold against {}; give --max-batch-size instead, or `max_batch_size` for a rank that joins",
            bytes(capacity)
        ),
        _ => {
            if counted.is_none() {
                notes.assume("any batch fits in memory, since the trace has no readings; --max-batch-size sets limits");
            }
            i64::MAX
        }
    };
    Ok(by_memory.min(counted.unwrap_or(i64::MAX)))
}
