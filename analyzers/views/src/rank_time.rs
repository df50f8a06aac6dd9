//! Each rank's average step, divided so that every moment has one kind.

use std::collections::BTreeMap;
use std::ops::Range;

use marey_format::internal::Nanos;
use marey_graph::{BarKind, JobTime};
use rayon::prelude::*;

use crate::scene::{Member, Scene};

pub(crate) type Split = BTreeMap<BarKind, Nanos>;

/// Where several are under way, the first counts. A device's idle time so goes to what its host was doing.
const ON_DEVICE: [BarKind; 10] = {
    use BarKind::*;
    [Compute, Memory, Transfer, Unmatched, Waiting, DataLoading, Gc, Stall, Host, Untraced]
};
/// A communication in the background costs a thread nothing until it sleeps.
const ON_HOST: [BarKind; 10] = {
    use BarKind::*;
    [Compute, Memory, DataLoading, Gc, Stall, Host, Untraced, Transfer, Unmatched, Waiting]
};

/// Over these steps, given as indices into the job's.
pub(crate) fn time_by_kind(scene: &Scene, steps: &[usize]) -> BTreeMap<i32, Split> {
    let mut by_rank = BTreeMap::<i32, Vec<_>>::new();
    for &step in steps {
        for member in scene.members(step) {
            by_rank.entry(member.rank).or_default().push((member, scene.job.recorded.step_time(step)));
        }
    }
    let average = |(rank, steps): (i32, Vec<(Member, Range<JobTime>)>)| {
        let mut split = Split::new();
        steps.iter().for_each(|(member, time)| divide(scene, member, time, &mut split));
        split.values_mut().for_each(|total| total.0 /= steps.len() as i64);
        (rank, split)
    };
    by_rank.into_par_iter().map(average).collect()
}

fn divide(scene: &Scene, member: &Member, time: &Range<JobTime>, split: &mut Split) {
    let (job, part) = (scene.job, &scene.job.parts[member.part]);
    let order = if part.has_device_work() { ON_DEVICE } else { ON_HOST };
    let rest = if part.has_device_work() { BarKind::Untraced } else { BarKind::Waiting };
    let host = job
        .host_bars(member.part, time.clone())
        .into_iter()
        .filter(|bar| !matches!(bar.kind, BarKind::Waiting | BarKind::Blocked));
    let bars = host.chain(job.device_bars(member.part, time.clone())).map(|bar| (bar.kind, bar.time));
    // A rank that is ahead is in the next step's communications already.
    let next = (member.step + 1 < part.profile.len()).then(|| Member { step: member.step + 1, ..*member });
    let calls = [member].into_iter().chain(&next).flat_map(|member| scene.calls(member)).flat_map(|(index, call)| {
        let rest = if scene.communications[index].is_matched { BarKind::Transfer } else { BarKind::Unmatched };
        [(BarKind::Waiting, call.start..call.transfer_start), (rest, call.transfer_start..call.end)]
    });
    let mut edges = vec![(time.end, 0, 0)];
    for (kind, span) in bars.chain(calls) {
        let place = order.iter().position(|&other| other == kind).unwrap_or_default();
        let [start, end] = [span.start, span.end].map(|at| at.clamp(time.start, time.end));
        edges.extend([(start, place, 1), (end.max(start), place, -1)]);
    }
    edges.sort_unstable();
    let (mut open, mut since) = ([0; 10], time.start);
    for (at, place, change) in edges {
        if at > since {
            let kind = open.iter().position(|&count| count > 0).map_or(rest, |place| order[place]);
            *split.entry(kind).or_default() += at - since;
        }
        (open[place], since) = (open[place] + change, at);
    }
}
