//! The host's part in the flow of a job on GPUs: long stretches that launch nothing, and the time between launches.

use std::ops::Range;

use marey_format::internal::Nanos;
use marey_graph::{Cost, Error, Intervals, JobTime, StepMember, TimeKind, intersection, length, median, query, ratio};

use crate::scene::{HostCall, Member, Scene, has_host_lane, host_activity, python_calls, span_calls};
use crate::step::items::Item;

/// Loading or garbage collection is a node of its own from this part of a step on.
const PAUSES_IN_STEP: i64 = 200;
/// Other host code is from this part on. Shorter stretches would break up the repeats of a model's layers.
const STRETCHES_IN_STEP: i64 = 20;

#[derive(Default)]
pub(super) struct HostWork<'a> {
    /// Each becomes a node.
    pub stretches: Vec<Item<'a>>,
    /// The rest of the time in which the host does not wait.
    pub between_launches: Intervals<JobTime>,
}

/// The items must be in the order in which the host asked for them.
pub(super) fn host_work<'a>(scene: &Scene<'a>, member: &Member, items: &[Item<'a>]) -> Result<HostWork<'a>, Error> {
    let mut work = HostWork::default();
    if !has_host_lane(scene, member.process) {
        return Ok(work);
    }
    let marked = query::marked_time(scene.job, StepMember { process: member.process, step: member.step });
    let part_of_step = |parts: i64| Nanos(length(&marked).0 / parts);
    let knows_launches = scene.job.process(member.process).profile[member.step].has_operators;
    let stacks =
        [python_calls(scene, member.process, marked.clone())?, span_calls(scene, member.process, marked.clone())?];

    let bars = host_activity(scene, member.process, marked.clone())?;
    for alike in bars.chunk_by(|a, b| flow_kind(a.kind) == flow_kind(b.kind)) {
        let time = alike[0].time.start..alike[alike.len() - 1].time.end;
        match flow_kind(alike[0].kind) {
            TimeKind::Blocked => {}
            TimeKind::Host if !knows_launches => {}
            TimeKind::Host => {
                for stretch in between_launches(time, items) {
                    if length(&stretch) > part_of_step(STRETCHES_IN_STEP) {
                        let name = stacks.iter().find_map(|calls| innermost_over_most_of(calls, &stretch));
                        let untraced = alike.iter().filter(|bar| bar.kind == TimeKind::Untraced);
                        let untraced: Nanos = untraced.map(|bar| length(&intersection(&bar.time, &stretch))).sum();
                        let kind =
                            if untraced.0 > length(&stretch).0 / 2 { TimeKind::Untraced } else { TimeKind::Host };
                        work.stretches.push(Item::of_host(
                            member.stage,
                            kind,
                            name.unwrap_or(kind.in_words()),
                            stretch,
                        ));
                    } else {
                        work.between_launches.push(stretch);
                    }
                }
            }
            pause if length(&time) > part_of_step(PAUSES_IN_STEP) => {
                work.stretches.push(Item::of_host(member.stage, pause, pause.in_words(), time));
            }
            _ => work.between_launches.push(time),
        }
    }
    Ok(work)
}

/// The share of a rank's time of this kind that the median rank of its stage does not spend.
pub(super) fn excess_share(scene: &Scene, member: &Member, stage: &[Member], kind: TimeKind) -> f64 {
    let spent = |member: &Member| {
        let costs = &scene.job.process(member.process).profile[member.step].costs;
        match kind {
            TimeKind::DataLoading => costs[Cost::DataLoading],
            TimeKind::Gc => costs[Cost::Gc],
            _ => costs[Cost::Cpu] + costs[Cost::Stall] + costs[Cost::RunQueue],
        }
    };
    let usual = median(stage.iter().map(spent)).unwrap_or_default();
    ratio((spent(member) - usual).max(Nanos(0)), spent(member))
}

fn flow_kind(kind: TimeKind) -> TimeKind {
    match kind {
        TimeKind::DataLoading | TimeKind::Gc | TimeKind::Blocked => kind,
        _ => TimeKind::Host,
    }
}

fn between_launches(time: Range<JobTime>, items: &[Item]) -> Vec<Range<JobTime>> {
    let later = &items[items.partition_point(|item| item.asked_at <= time.start)..];
    let launches = later.iter().map(|item| item.asked_at).take_while(|&launch| launch < time.end);
    let mut start = time.start;
    launches.chain([time.end]).map(|end| std::mem::replace(&mut start, end)..end).collect()
}

/// The innermost call that is under way for four fifths of `time`.
fn innermost_over_most_of<'a>(calls: &[HostCall<'a>], time: &Range<JobTime>) -> Option<&'a str> {
    let covers = |call: &&HostCall| length(&intersection(&call.time, time)).0 >= length(time).0 / 5 * 4;
    calls.iter().filter(covers).max_by_key(|call| call.depth).map(|call| call.frame.name)
}
