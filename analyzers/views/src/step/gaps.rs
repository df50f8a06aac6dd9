//! The gaps in a GPU's lane, each with what the GPU was waiting for.

use std::cmp::Reverse;
use std::ops::Range;

use marey_format::internal::Nanos;
use marey_graph::{Error, Intervals, JobTime, length, query};

use super::scale::Ruler;
use crate::data::{Gap, GapCause};
use crate::scene::{Member, Scene, has_host_lane};

/// A kernel that has been launched takes no longer than this to begin, unless something holds it.
const USUAL_DELAY: Nanos = Nanos(30_000);

/// A kernel or a copy, whether it computes or communicates.
struct DeviceWork {
    time: Range<JobTime>,
    /// `None` if the trace lacks it.
    launch: Option<JobTime>,
    is_of_this_step: bool,
}

/// The longest `most`, in order. The usual moments between two queued kernels are left out.
pub(super) fn gaps(
    scene: &Scene,
    member: &Member,
    time: Range<JobTime>,
    most: usize,
    ruler: Ruler,
) -> Result<Vec<Gap>, Error> {
    let process = scene.job.process(member.process);
    if !process.has_kernels() {
        return Ok(Vec::new());
    }
    // What ends the last gap may lie in the next step.
    let work = device_work(scene, member, time.start..time.end + length(&time))?;
    let knows_causes = has_host_lane(scene, member.process)
        && process.profile[member.step].has_operators
        && !scene.job.has_lost_work();

    let mut parts = Vec::new();
    let busy: Intervals<JobTime> = work.iter().map(|work| work.time.clone()).collect();
    for gap in busy.gaps_in(&time) {
        let next = work.get(work.partition_point(|work| work.time.start < gap.end));
        match next.map(|next| next.launch) {
            Some(Some(launch)) if knows_causes => parts.extend(divide_at_launch(gap, launch)),
            None if knows_causes => parts.push((gap, GapCause::Host)),
            _ => parts.push((gap, GapCause::Unknown)),
        }
    }
    let own: Intervals<JobTime> = work.iter().filter(|work| work.is_of_this_step).map(|it| it.time.clone()).collect();
    for gap in own.gaps_in(&time) {
        parts.extend(busy.within(&gap).map(|time| (time, GapCause::OtherStep)));
    }

    parts.sort_by_key(|(time, _)| Reverse(length(time)));
    parts.truncate(most);
    parts.sort_by_key(|(time, _)| time.start);
    let in_ticks = |(time, cause): (Range<JobTime>, _)| {
        let start = ruler.at(time.start);
        Gap(start, ruler.at(time.end) - start, cause)
    };
    Ok(parts.into_iter().map(in_ticks).filter(|&Gap(_, length, _)| length > 0).collect())
}

/// In the order of the starts.
fn device_work(scene: &Scene, member: &Member, time: Range<JobTime>) -> Result<Vec<DeviceWork>, Error> {
    let mut work = Vec::new();
    // Where a launch is not known, the start stands in for it.
    let known = |launch: JobTime, start: JobTime| (launch != start).then_some(launch);
    for bar in query::load_timeline(scene.job, member.process)?.device_bars(time) {
        let launch = known(bar.asked_at, bar.time.start);
        work.push(DeviceWork { time: bar.time, launch, is_of_this_step: bar.step == Some(member.step) });
    }
    for call in scene.calls_around(member).map(|call| call.own).filter(|own| !own.call.is_on_host()) {
        let launch = known(call.launch, call.start);
        work.push(DeviceWork { time: call.start..call.end, launch, is_of_this_step: call.call.step == member.step });
    }
    work.retain(|work| !work.time.is_empty());
    work.sort_by_key(|work| work.time.start);
    Ok(work)
}

/// Until the next work is launched the host is the cause. What comes long after that is spent in the queue.
fn divide_at_launch(gap: Range<JobTime>, launch: JobTime) -> Vec<(Range<JobTime>, GapCause)> {
    let launch = launch.clamp(gap.start, gap.end);
    let is_held = gap.end - launch > USUAL_DELAY;
    match (launch > gap.start, is_held) {
        (true, true) => vec![(gap.start..launch, GapCause::Host), (launch..gap.end, GapCause::Queued)],
        (true, false) => vec![(gap, GapCause::Host)],
        (false, true) => vec![(gap, GapCause::Queued)],
        (false, false) => Vec::new(),
    }
}
