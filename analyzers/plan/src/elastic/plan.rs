//! The entry point: a plan for the recorded ranks and, with a schedule, for the rest of the job.

use std::collections::{BTreeMap, BTreeSet};

use marey_format::Trace;
use marey_format::internal::Nanos;
use marey_graph::Selection;

use super::calendar::{Calendar, Ranks};
use super::fleet::Fleet;
use super::request::ElasticRequest;
use super::restarts::{Constraint, Leg, RestartProblem};
use super::result::{Elastic, Period, Resize};
use crate::base::{Error, LONGEST, Notes, check_length, refuse};
use crate::measure::read_runs;

pub fn elastic(traces: &[&Trace], selection: &Selection, request: &ElasticRequest) -> Result<Elastic, Error> {
    request.check()?;
    let mut notes = Notes::with_warnings(&request.warnings);
    let runs = read_runs(traces, selection, &request.recorded_batch_sizes, &mut notes)?;
    request.check_limits(runs.iter().map(|run| run.layout.cluster.ranks as usize).max().unwrap_or(0))?;
    let fleet = Fleet::new(&runs, request, &mut notes)?;
    notes.assume("each rank stays as fast as it was recorded");

    let recorded: Ranks = fleet.run.steady_workers().map(|worker| worker.rank).collect();
    let plan = fleet.best_plan(&recorded, &mut notes)?.unwrap_or_default();
    let even_step_ns = fleet.even_plan(&recorded, &mut notes)?.predicted_step_ns;
    check_length("run that way, the trace's steps", even_step_ns)?;

    let mut course = Course::default();
    if let Some(steps_left) = request.steps_left {
        let calendar = Calendar::new(&recorded, &request.schedule)?;
        course = follow(&fleet, &calendar, steps_left, request.restart_ns.unwrap_or_default(), &mut notes)?;
    }
    Ok(Elastic {
        global_batch: request.global_batch,
        plan,
        even_step_ns,
        finish_ns: course.periods.last().map(|period| period.end_ns),
        periods: course.periods,
        resizes: course.resizes,
        assumptions: notes.assumptions,
        warnings: notes.warnings,
    })
}

/// The rest of the job.
#[derive(Default)]
struct Course {
    periods: Vec<Period>,
    resizes: Vec<Resize>,
}

fn follow(
    fleet: &Fleet,
    calendar: &Calendar,
    steps_left: i64,
    restart_cost: Nanos,
    notes: &mut Notes,
) -> Result<Course, Error> {
    let moments = &calendar.moments;
    if fleet.run.layout.cluster.ranks == 1 && moments.iter().any(|moment| moment.present.len() > 1) {
        refuse!("the trace has one rank, so nothing shows what communication costs; record two or more");
    }
    let staying = calendar.staying();
    let problem = RestartProblem {
        times: moments.iter().map(|moment| moment.time).collect(),
        step_times: step_times(fleet, &staying, notes)?,
        steps_left,
        restart_cost,
    };
    let Some(legs) = problem.best(Constraint::Free) else {
        refuse!("the job cannot finish: the schedule leaves it no device before its last step")
    };

    let mut periods = Vec::new();
    for leg in &legs {
        check_length("the job", leg.end)?;
        let plan = fleet.best_plan(&staying[leg.from][leg.through - leg.from], notes)?.unwrap_or_default();
        periods.push(Period { start_ns: moments[leg.from].time, end_ns: leg.end, steps: leg.steps, plan });
    }
    if moments.len() > 1 {
        notes.assume("a restart loses no finished step, and new ranks have links like the recorded ones");
    }
    let resizes = (1..moments.len()).map(|moment| resize(calendar, &problem, &legs, moment)).collect();
    Ok(Course { periods, resizes })
}

/// There may be two thousand sets of ranks, so only their step times are kept, and the few that are chosen are planned
/// again.
fn step_times(fleet: &Fleet, staying: &[Vec<Ranks>], notes: &mut Notes) -> Result<Vec<Vec<Option<Nanos>>>, Error> {
    let distinct: BTreeSet<&Ranks> = staying.iter().flatten().collect();
    let mut step_of = BTreeMap::new();
    for ranks in distinct {
        step_of.insert(ranks, fleet.best_plan(ranks, notes)?.map(|plan| plan.predicted_step_ns));
    }
    Ok(staying.iter().map(|sets| sets.iter().map(|ranks| step_of[ranks]).collect()).collect())
}

fn resize(calendar: &Calendar, problem: &RestartProblem, chosen: &[Leg], moment: usize) -> Resize {
    let finish = |constraint: Constraint| {
        let end = problem.best(constraint)?.last()?.end;
        (end <= LONGEST).then_some(end)
    };
    let gain_ns = match (finish(Constraint::NoRestartAt(moment)), finish(Constraint::RestartAt(moment))) {
        (Some(without), Some(with)) => Some(without - with),
        _ => None,
    };
    Resize {
        time_ns: calendar.moments[moment].time,
        joining: calendar.joining(moment),
        leaving: calendar.moments[moment].left.iter().copied().collect(),
        pays: chosen.iter().any(|leg| leg.from == moment),
        gain_ns,
    }
}
