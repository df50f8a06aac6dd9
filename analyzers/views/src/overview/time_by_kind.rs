//! Each rank's average step, divided so that every moment has one kind.

use std::collections::BTreeMap;
use std::ops::Range;

use marey_format::internal::Nanos;
use marey_graph::{Error, JobStepIndex, JobTime, RankNumber, TimeKind, length, query};
use rayon::prelude::*;

use crate::data::AverageStep;
use crate::scene::{Member, Scene, host_activity, own_waits};

/// Where several kinds are under way, the first in this list counts. Waiting comes first, so that it has the value here
/// that it has everywhere else.
type Precedence = [TimeKind; 11];

/// A device's idle time goes to what its host was doing.
const ON_DEVICE: Precedence = {
    use TimeKind::*;
    [Waiting, Compute, Memory, Transfer, Unmatched, DataLoading, Gc, Stall, Launch, Host, Untraced]
};
/// A collective in the background costs a thread nothing until it sleeps.
const ON_HOST: Precedence = {
    use TimeKind::*;
    [Waiting, Compute, Memory, DataLoading, Gc, Stall, Launch, Host, Untraced, Unmatched, Transfer]
};

pub(super) fn average_steps(scene: &Scene, steps: &[JobStepIndex]) -> Result<BTreeMap<RankNumber, AverageStep>, Error> {
    let mut steps_by_rank = BTreeMap::<RankNumber, Vec<_>>::new();
    for &step in steps {
        for member in scene.members(step) {
            steps_by_rank.entry(member.rank).or_default().push((member, step));
        }
    }
    steps_by_rank.into_par_iter().map(|(rank, steps)| Ok((rank, average_step(scene, rank, &steps)?))).collect()
}

fn average_step(scene: &Scene, rank: RankNumber, steps: &[(Member, JobStepIndex)]) -> Result<AverageStep, Error> {
    let mut totals = AverageStep { rank: rank.0, ..AverageStep::default() };
    for (member, step) in steps {
        let time = scene.job.baseline().step_time(*step);
        let precedence = if scene.job.process(member.process).has_kernels() { &ON_DEVICE } else { &ON_HOST };
        divide(&time, activities(scene, member, &time)?, precedence, &mut totals);
    }
    for total in totals.kinds.values_mut().chain([&mut totals.work_while_waiting_ns]) {
        total.0 /= steps.len() as i64;
    }
    Ok(totals)
}

/// What a rank's host, device and collectives did around `time`. They overlap each other.
fn activities(scene: &Scene, member: &Member, time: &Range<JobTime>) -> Result<Vec<(TimeKind, Range<JobTime>)>, Error> {
    let mut bars = host_activity(scene, member.process, time.clone())?;
    bars.retain(|bar| !matches!(bar.kind, TimeKind::Waiting | TimeKind::Blocked));
    bars.extend(query::load_timeline(scene.job, member.process)?.device_bars(time.clone()));
    let mut activities: Vec<_> = bars.into_iter().map(|bar| (bar.kind, bar.time)).collect();
    activities.extend(own_waits(scene, member).into_iter().map(|wait| (TimeKind::Waiting, wait.time)));
    for call in scene.calls_around(member) {
        let kind = if call.collective.is_matched { TimeKind::Transfer } else { TimeKind::Unmatched };
        activities.push((kind, call.own.transfer_start..call.own.end));
    }
    Ok(activities)
}

/// An activity begins or ends.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Edge {
    moment: JobTime,
    /// The position of its kind in the precedence.
    place: usize,
    change: i32,
}

/// Adds the length of `time` to the kinds. A moment with no activity goes to the last kind.
///
/// A rank that is ahead begins to wait before the step does. That counts, and as much of the step's end does not, since
/// by then the rank is in its next step.
fn divide(
    time: &Range<JobTime>,
    activities: Vec<(TimeKind, Range<JobTime>)>,
    precedence: &Precedence,
    totals: &mut AverageStep,
) {
    let mut edges = vec![Edge { moment: time.end, place: 0, change: 0 }];
    let mut waiting = Nanos(0);
    for (kind, activity) in activities {
        if kind == TimeKind::Waiting {
            waiting += length(&activity);
        }
        let place = precedence.iter().position(|&other| other == kind).unwrap_or(precedence.len() - 1);
        let start = activity.start.clamp(time.start, time.end);
        edges.push(Edge { moment: start, place, change: 1 });
        edges.push(Edge { moment: activity.end.clamp(start, time.end), place, change: -1 });
    }
    edges.sort_unstable();
    if waiting > Nanos(0) {
        *totals.kinds.entry(TimeKind::Waiting).or_default() += waiting;
    }

    let mut room = length(time) - waiting;
    let mut under_way = precedence.map(|_| 0);
    let mut since = time.start;
    for Edge { moment, place, change } in edges {
        let mut kinds = precedence.iter().zip(under_way).filter(|&(_, count)| count > 0).map(|(&kind, _)| kind);
        let first = kinds.next().unwrap_or(precedence[precedence.len() - 1]);
        if first == TimeKind::Waiting {
            if matches!(kinds.next(), Some(TimeKind::Compute | TimeKind::Memory)) {
                totals.work_while_waiting_ns += moment - since;
            }
        } else if moment > since && room > Nanos(0) {
            let part = room.min(moment - since);
            *totals.kinds.entry(first).or_default() += part;
            room = room - part;
        }
        under_way[place] += change;
        since = moment;
    }
}
