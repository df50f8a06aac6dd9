//! How to share a global batch among unequal devices, and when to follow those that come and go.

mod fleet;
mod schedule;
mod split;
mod text;

use std::collections::{BTreeMap, BTreeSet};

use marey_format::Trace;
use marey_format::internal::Nanos;
use marey_graph::Selection;
use serde::{Deserialize, Serialize};

use crate::base::config::{MOST_SAMPLES, check_count, check_length};
use crate::measure::run::Run;
use crate::{Error, Notes, refuse};
use fleet::Fleet;
use schedule::{Calendar, Course, Event};

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ElasticRequest {
    pub global_batch: i64,
    /// Each of these is empty, or has one value for all ranks, or one for each.
    pub memory_bytes: Vec<i64>,
    pub max_batch_sizes: Vec<i64>,
    /// One for each trace, or none.
    pub recorded_batch_sizes: Vec<i64>,
    pub schedule: Vec<Event>,
    pub steps_left: Option<i64>,
    pub bandwidth_bytes_per_second: Option<f64>,
    pub restart_ns: Option<Nanos>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Plan {
    /// By rank, with zero for one that is absent or left out.
    pub batch_sizes: Vec<i64>,
    pub accumulation: Vec<i64>,
    pub left_out: Vec<i32>,
    pub predicted_step_ns: Nanos,
    pub ranks: Vec<RankPlan>,
}

#[derive(Clone, Debug, Serialize)]
pub struct RankPlan {
    pub rank: i32,
    pub batch_size: i64,
    pub accumulation: i64,
    /// Its own time in a step, with no waiting or communication.
    pub busy_ns: Nanos,
}

impl Plan {
    fn new(ranks: Vec<RankPlan>, predicted_step_ns: Nanos) -> Self {
        let by_rank = |value: fn(&RankPlan) -> i64| {
            let mut values = vec![0; ranks.last().map_or(0, |last| last.rank as usize + 1)];
            ranks.iter().for_each(|plan| values[plan.rank as usize] = value(plan));
            values
        };
        Self {
            batch_sizes: by_rank(|plan| plan.batch_size),
            accumulation: by_rank(|plan| plan.accumulation),
            left_out: ranks.iter().filter(|plan| plan.batch_size == 0).map(|plan| plan.rank).collect(),
            predicted_step_ns,
            ranks,
        }
    }
}

/// From a start or a restart to the next. Times count from now.
#[derive(Debug, Serialize)]
pub struct Period {
    pub start_ns: Nanos,
    pub end_ns: Nanos,
    pub steps: i64,
    #[serde(flatten)]
    pub plan: Plan,
}

#[derive(Debug, Serialize)]
pub struct Resize {
    pub time_ns: Nanos,
    pub joining: Vec<i32>,
    pub leaving: Vec<i32>,
    /// Whether the plan restarts here.
    pub pays: bool,
    /// How much sooner the job ends with a restart here than without. `None` if it cannot end without.
    pub gain_ns: Option<Nanos>,
}

#[derive(Debug, Serialize)]
pub struct Elastic {
    pub global_batch: i64,
    /// For the recorded ranks.
    #[serde(flatten)]
    pub plan: Plan,
    pub even_step_ns: Nanos,
    pub periods: Vec<Period>,
    pub resizes: Vec<Resize>,
    pub finish_ns: Option<Nanos>,
    pub assumptions: Vec<String>,
    pub warnings: Vec<String>,
}

pub fn elastic(traces: &[&Trace], selection: &Selection, request: &ElasticRequest) -> Result<Elastic, Error> {
    check_count("global batch", request.global_batch, MOST_SAMPLES)?;
    request.steps_left.map_or(Ok(()), |steps| check_count("number of steps left", steps, MOST_SAMPLES))?;
    if !request.schedule.is_empty() && (request.steps_left.is_none() || request.restart_ns.is_none()) {
        refuse!("whether a resize pays depends on --steps-left and --restart-cost; give both with a schedule");
    }
    request.schedule.iter().try_for_each(Event::check)?;
    for &size in &request.recorded_batch_sizes {
        check_count("recorded batch size", size, MOST_SAMPLES)?;
    }
    let mut notes = Notes { warnings: request.warnings.clone(), ..Notes::default() };
    let runs = Run::all(traces, selection, &request.recorded_batch_sizes, &mut notes)?;
    let world = runs.iter().map(|run| run.layout.cluster.ranks as usize).max().unwrap_or(0);
    for (name, given) in
        [("memory limits", request.memory_bytes.len()), ("largest batch sizes", request.max_batch_sizes.len())]
    {
        if given > 1 && given != world {
            refuse!("there are {given} {name} for {world} ranks; give one for all, or one for each");
        }
    }
    let fleet = Fleet::of(&runs, request, &mut notes)?;
    notes.assume("each rank stays as fast as it was recorded");
    let recorded: BTreeSet<_> = fleet.run.steady_workers().map(|worker| worker.rank).collect();
    let plan = fleet.plan(&recorded, &mut notes)?.unwrap_or_default();
    let even_step_ns = fleet.even(&recorded, &mut notes)?.predicted_step_ns;
    check_length("run that way, the trace's steps", even_step_ns)?;
    let (periods, resizes) = match request.steps_left {
        Some(steps_left) => follow(
            &fleet,
            &Calendar::of(recorded.into_iter(), &request.schedule)?,
            steps_left,
            request.restart_ns.unwrap_or_default(),
            &mut notes,
        )?,
        None => Default::default(),
    };
    let (finish_ns, Notes { assumptions, warnings }) = (periods.last().map(|period| period.end_ns), notes);
    Ok(Elastic {
        global_batch: request.global_batch,
        plan,
        even_step_ns,
        periods,
        resizes,
        finish_ns,
        assumptions,
        warnings,
    })
}

fn follow(
    fleet: &Fleet,
    calendar: &Calendar,
    steps_left: i64,
    restart: Nanos,
    notes: &mut Notes,
) -> Result<(Vec<Period>, Vec<Resize>), Error> {
    let (stays, moments) = (calendar.stays(), &calendar.0);
    if fleet.run.layout.cluster.ranks == 1 && moments.iter().any(|moment| moment.present.len() > 1) {
        refuse!("the trace has one rank, so nothing shows what communication costs; record two or more");
    }
    // There may be two thousand sets of ranks, so only their steps are kept, and the few that are chosen are planned again.
    let mut step_of = BTreeMap::new();
    for ranks in stays.iter().flatten().collect::<BTreeSet<_>>() {
        step_of.insert(ranks, fleet.plan(ranks, notes)?.map(|plan| plan.predicted_step_ns));
    }
    let steps = stays.iter().map(|later| later.iter().map(|ranks| step_of[ranks]).collect()).collect();
    let course = Course { times: moments.iter().map(|moment| moment.time).collect(), steps, steps_left, restart };
    let Some(legs) = course.best(None) else {
        refuse!("the job cannot finish: the schedule leaves it no device before its last step")
    };
    let mut periods = Vec::new();
    for leg in &legs {
        check_length("the job", leg.end)?;
        let plan = fleet.plan(&stays[leg.from][leg.through - leg.from], notes)?.unwrap_or_default();
        periods.push(Period { start_ns: course.times[leg.from], end_ns: leg.end, steps: leg.steps, plan });
    }
    let finish = |at: usize, restarts: bool| {
        let end = course.best(Some((at, restarts)))?.last()?.end;
        check_length("the job", end).is_ok().then_some(end)
    };
    let resize = |at: usize| Resize {
        time_ns: course.times[at],
        joining: moments[at]
            .present
            .iter()
            .copied()
            .filter(|rank| !moments[at - 1].present.contains(rank) || moments[at].left.contains(rank))
            .collect(),
        leaving: moments[at].left.iter().copied().collect(),
        pays: legs.iter().any(|leg| leg.from == at),
        gain_ns: finish(at, false).zip(finish(at, true)).map(|(without, with)| without - with),
    };
    if moments.len() > 1 {
        notes.assume("a restart loses no finished step, and new ranks have links like the recorded ones");
    }
    Ok((periods, (1..moments.len()).map(resize).collect()))
}
