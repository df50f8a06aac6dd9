//! Every rank that the job may ever have, recorded or new, with a closed form for its time.

use std::collections::BTreeMap;

use marey_format::internal::Nanos;
use marey_graph::RankNumber;
use marey_text::numbered;

use super::limits::Limits;
use super::request::{ElasticRequest, Event};
use super::split::{Device, LinearCost};
use crate::base::{Error, Notes, refuse};
use crate::measure::{Run, Worker};
use crate::model::{Curves, History};

/// Splitting a batch takes time with the square of the ranks, and is done for every run of periods.
const MOST_NEWCOMERS: usize = 1024;

pub(super) type Members<'a> = BTreeMap<RankNumber, Member<'a>>;

#[derive(Clone, Copy)]
pub(super) struct Member<'a> {
    /// The recorded rank that this one is, or is like.
    pub worker: &'a Worker,
    pub curves: Curves,
    /// `None` if the rank cannot hold one sample.
    pub device: Option<Device>,
    limits: Limits,
}

/// The ranks of `run`, and those that the schedule brings. All of `runs` tell how their time grows with the batch.
pub(super) fn all_members<'a>(
    run: &'a Run,
    runs: &[Run],
    request: &ElasticRequest,
    notes: &mut Notes,
) -> Result<Members<'a>, Error> {
    let sizing = Sizing {
        history: History::new(runs),
        even_share: request.global_batch as f64 / run.layout.cluster.ranks as f64,
        is_on_gpus: run.layout.is_on_gpus,
    };
    let mut members = Members::new();
    for worker in run.steady_workers() {
        members.insert(worker.rank, sizing.recorded(worker, Limits::for_rank(request, worker.rank), notes)?);
    }
    check_recorded(&members, notes)?;

    let recorded_count = members.len();
    let middle = middle_by_speed(&members, request.global_batch);
    for event in request.schedule.iter().filter(|event| event.joins()) {
        let model = model_of(event, &members)?;
        if let Some(known) = members.get(&event.rank()) {
            check_rejoining(event, known, model)?;
            continue;
        }
        if members.len() - recorded_count == MOST_NEWCOMERS {
            refuse!("{}: a schedule may bring {MOST_NEWCOMERS} new ranks; record the job on more", event.origin);
        }
        if model.is_none() {
            notes.assume("a new rank with no `like` is as fast as the middle one of those recorded");
        }
        members.insert(event.rank(), sizing.newcomer(event, model.unwrap_or(middle), notes)?);
    }
    Ok(members)
}

fn check_recorded(members: &Members, notes: &mut Notes) -> Result<(), Error> {
    if members.values().any(|member| member.curves.variable.second.is_none()) {
        notes.warn(
            "with one recorded batch size, or none at which the work differs, all work but that on parameters is taken to \
             grow with the batch; a trace at another size would show how much does",
        );
    }
    let unfit: Vec<_> = members.keys().copied().filter(|rank| members[rank].device.is_none()).collect();
    if unfit.len() == members.len() {
        refuse!("no device has the memory for the model and one sample; `marey place` splits a model over devices");
    }
    if !unfit.is_empty() {
        notes.warn(format!("{} cannot hold the model and one sample", numbered("rank", &unfit)));
    }
    Ok(())
}

/// Of two in the middle, the slower.
fn middle_by_speed<'a>(members: &Members<'a>, batch: i64) -> Member<'a> {
    let mut by_speed: Vec<_> = members.values().collect();
    by_speed.sort_by_key(|member| member.device.map_or(Nanos(i64::MAX), |device| device.time(batch)));
    *by_speed[by_speed.len() / 2]
}

/// The member that a joining rank is said to be like.
fn model_of<'a>(event: &Event, members: &Members<'a>) -> Result<Option<Member<'a>>, Error> {
    let Some(like) = event.like() else { return Ok(None) };
    let Some(&model) = members.get(&like) else {
        refuse!("{}: rank {} is to be like rank {like}, which the traces lack", event.origin, event.rank())
    };
    Ok(Some(model))
}

/// A rank that comes back is the device that it was.
fn check_rejoining(event: &Event, known: &Member, model: Option<Member>) -> Result<(), Error> {
    let origin = &event.origin;
    let rank = event.rank();
    if model.is_some_and(|model| model.worker.rank != known.worker.rank) {
        refuse!("{origin}: rank {rank} has a speed already; give another device a rank of its own");
    }
    if known.limits.with(event) != known.limits {
        refuse!(
            "{origin}: rank {rank} is no new device, so its limits stay; set them with --memory or --max-batch-size, or \
             give another device a rank of its own"
        );
    }
    Ok(())
}

/// What is the same for all members.
struct Sizing<'a> {
    history: History<'a>,
    /// The samples that each recorded rank would get of an even split.
    even_share: f64,
    is_on_gpus: bool,
}

impl Sizing<'_> {
    fn recorded<'a>(&self, worker: &'a Worker, limits: Limits, notes: &mut Notes) -> Result<Member<'a>, Error> {
        let pass_limit = limits.pass_limit(worker, &self.history, self.even_share, notes)?;
        let Curves { variable, loading } = self.history.curves(worker, self.even_share.min(pass_limit.max(1) as f64));
        let curves = Curves { variable: variable.without_negative_base(), loading: loading.without_negative_base() };
        Ok(Member { worker, curves, device: self.device(worker, curves, pass_limit), limits })
    }

    /// A newcomer shares its model's place in the replay, and so its curves. Only its limits may be its own.
    fn newcomer<'a>(&self, event: &Event, model: Member<'a>, notes: &mut Notes) -> Result<Member<'a>, Error> {
        let limits = model.limits.with(event);
        if limits == model.limits {
            return Ok(model);
        }
        let pass_limit = limits
            .pass_limit(model.worker, &self.history, self.even_share, notes)
            .map_err(|error| error.with_context(&event.origin))?;
        let device = self.device(model.worker, model.curves, pass_limit);
        if device.is_none() {
            notes.warn(format!("rank {} cannot hold the model and one sample", event.rank()));
        }
        Ok(Member { device, limits, ..model })
    }

    fn device(&self, worker: &Worker, Curves { variable, loading }: Curves, pass_limit: i64) -> Option<Device> {
        if pass_limit <= 0 {
            return None;
        }
        let load = &worker.load;
        let work = LinearCost { per_step: load.fixed, per_pass: variable.base, per_sample: variable.per_sample };
        let host = LinearCost {
            per_step: load.pauses,
            per_pass: loading.base + load.feeding / load.passes as f64,
            per_sample: loading.per_sample,
        };
        if self.is_on_gpus {
            return Some(Device { work, host, pass_limit });
        }
        // One thread does both, in turn.
        let both = LinearCost {
            per_step: work.per_step + host.per_step,
            per_pass: work.per_pass + host.per_pass,
            per_sample: work.per_sample + host.per_sample,
        };
        Some(Device { work: both, host: both, pass_limit })
    }
}
