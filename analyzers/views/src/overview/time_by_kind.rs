//! Each rank's average step, divided so that every moment has one kind.

use std::collections::BTreeMap;
use std::ops::Range;

use marey_graph::{Error, JobStepIndex, JobTime, RankNumber, TimeKind, query};
use rayon::prelude::*;

use crate::data::TimeByKind;
use crate::scene::{Member, Scene};

/// Where several kinds are under way, the first in this list counts.
type Precedence = [TimeKind; 10];

/// A device's idle time goes to what its host was doing.
const ON_DEVICE: Precedence = {
    use TimeKind::*;
    [Compute, Memory, Transfer, Unmatched, Waiting, DataLoading, Gc, Stall, Host, Untraced]
};
/// A collective in the background costs a thread nothing until it sleeps.
const ON_HOST: Precedence = {
    use TimeKind::*;
    [Compute, Memory, DataLoading, Gc, Stall, Host, Untraced, Transfer, Unmatched, Waiting]
};

pub(super) fn time_by_kind(scene: &Scene, steps: &[JobStepIndex]) -> Result<BTreeMap<RankNumber, TimeByKind>, Error> {
    let mut steps_by_rank = BTreeMap::<RankNumber, Vec<_>>::new();
    for &step in steps {
        for member in scene.members(step) {
            steps_by_rank.entry(member.rank).or_default().push((member, step));
        }
    }
    steps_by_rank.into_par_iter().map(|(rank, steps)| Ok((rank, mean_step(scene, &steps)?))).collect()
}

fn mean_step(scene: &Scene, steps: &[(Member, JobStepIndex)]) -> Result<TimeByKind, Error> {
    let mut totals = TimeByKind::new();
    for (member, step) in steps {
        let time = scene.job.baseline().step_time(*step);
        let precedence = if scene.job.process(member.process).has_kernels() { &ON_DEVICE } else { &ON_HOST };
        divide(&time, activities(scene, member, &time)?, precedence, &mut totals);
    }
    for total in totals.values_mut() {
        total.0 /= steps.len() as i64;
    }
    Ok(totals)
}

/// What a rank's host, device and collectives did around `time`. They overlap each other.
fn activities(scene: &Scene, member: &Member, time: &Range<JobTime>) -> Result<Vec<(TimeKind, Range<JobTime>)>, Error> {
    let timeline = query::load_timeline(scene.job, member.process)?;
    let mut bars = timeline.host_bars(time.clone());
    bars.retain(|bar| !matches!(bar.kind, TimeKind::Waiting | TimeKind::Blocked));
    bars.extend(timeline.device_bars(time.clone()));
    let mut activities: Vec<_> = bars.into_iter().map(|bar| (bar.kind, bar.time)).collect();

    // A rank that is ahead is in the next step's collectives already.
    let steps = scene.job.process(member.process).profile.keys().skip(member.step.get()).take(2);
    for call in steps.flat_map(|step| scene.calls(member.process, step)) {
        let after_waiting = if call.collective.is_matched { TimeKind::Transfer } else { TimeKind::Unmatched };
        activities.push((TimeKind::Waiting, call.own.start..call.own.transfer_start));
        activities.push((after_waiting, call.own.transfer_start..call.own.end));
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

/// Adds each moment of `time` to one kind. A moment with no activity goes to the last kind.
fn divide(
    time: &Range<JobTime>,
    activities: Vec<(TimeKind, Range<JobTime>)>,
    precedence: &Precedence,
    totals: &mut TimeByKind,
) {
    let mut edges = vec![Edge { moment: time.end, place: 0, change: 0 }];
    for (kind, Range { start, end }) in activities {
        let place = precedence.iter().position(|&other| other == kind).unwrap_or_default();
        let start = start.clamp(time.start, time.end);
        edges.push(Edge { moment: start, place, change: 1 });
        edges.push(Edge { moment: end.clamp(start, time.end), place, change: -1 });
    }
    edges.sort_unstable();

    let mut under_way = precedence.map(|_| 0);
    let mut since = time.start;
    for Edge { moment, place, change } in edges {
        if moment > since {
            let first = under_way.iter().position(|&count| count > 0).unwrap_or(precedence.len() - 1);
            *totals.entry(precedence[first]).or_default() += moment - since;
        }
        under_way[place] += change;
        since = moment;
    }
}
