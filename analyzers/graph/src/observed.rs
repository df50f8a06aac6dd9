//! One recording's rows, interpreted: all that its graph, its profile and the names on its paths come from.

use std::collections::BTreeMap;
use std::ops::Range;

use marey_format::internal::{NameId, Names, Nanos, RankTime, Table, Tables, interrupts_training};
use rustc_hash::FxHashMap;

use crate::blocking::Scheduling;
use crate::calls::{self, Call};
use crate::costs::{Cost, Costs, scaled};
use crate::device::{DeviceWork, WorkKind};
use crate::marks::Marks;
use crate::profile::{DeviceProfile, OperatorTotal, StepProfile};
use crate::timeline::{Activity, Piece, Timeline};

/// A host that feeds a GPU does nothing for this long, unless something holds it up.
const PAUSE: Nanos = Nanos::from_millis(2);

#[derive(Debug)]
pub(crate) struct Observed {
    pub names: Names,
    pub marks: Marks,
    pub timeline: Timeline,
    pub scheduling: Scheduling,
    pub device: DeviceWork,
    /// Only the device was recorded.
    pub lacks_host: bool,
    /// For each step, when it launched its communications, in order.
    launches: Vec<Vec<RankTime>>,
}

/// An outermost computing operator.
pub(crate) struct Operator {
    pub time: Range<RankTime>,
    pub name: NameId,
    pub input_elements: i64,
}

impl Observed {
    /// The profile lacks the host's costs, which the graph adds.
    pub(crate) fn of(tables: Tables) -> (Self, Vec<Call>, Vec<StepProfile>) {
        let marks = Marks::of(&tables);
        let mut device = DeviceWork::of(&tables, &marks);
        let lacks_host = !device.works.is_empty()
            && tables.spans.is_empty()
            && tables.thread_times.is_empty()
            && device.works.iter().all(|work| work.launch.is_none());
        let (mut timeline, operators) = Timeline::of(&tables, &marks, &device.threads);
        let waits: Vec<_> = match lacks_host {
            true => marks.steps.iter().map(|step| step.time.clone()).collect(),
            false => device.host_waits.iter().map(|wait| wait.time.clone()).collect(),
        };
        timeline.paint(&waits, Activity::Wait);
        let mut calls = calls::on_host(&tables, &marks, &device.threads);
        let scheduling = Scheduling::infer(&tables, &marks, &mut timeline, &mut calls);
        if !device.works.is_empty() && scheduling.intervals.is_empty() {
            timeline.find_pauses(PAUSE, &marks);
        }
        calls.extend(calls::on_device(&tables, &device));
        calls.sort_by_key(|call| (call.launch, call.sequence));
        calls.shrink_to_fit();
        for call in calls.iter_mut().filter(|call| !call.background) {
            call.in_break = timeline.nesting[timeline.launching_context(call.launch)].in_break;
        }
        device.forget_lookups();
        let by_device = DeviceProfile::of(&device, &tables.names, marks.steps.len());
        // Other sizes choose other kernels, so kernels are compared by the operator that they serve, and its inputs.
        for work in device.works.iter_mut().filter(|work| work.kind != WorkKind::Merged) {
            let Some(launch) = work.launch.filter(|_| !work.is_background) else { continue };
            let earlier = &operators[..operators.partition_point(|operator| operator.time.start <= launch)];
            if let Some(operator) = earlier.last().filter(|operator| launch <= operator.time.end) {
                work.outermost_operator = Some(operator.name);
                work.size = if operator.input_elements > 0 { operator.input_elements } else { work.size };
            }
        }

        let mut launches = vec![Vec::new(); marks.steps.len()];
        calls.iter().filter(|call| !call.background).for_each(|call| launches[call.step].push(call.launch));
        let spans = &tables.spans;
        let breaks = (0..spans.len()).filter(|&row| interrupts_training(spans.kind.get(row)));
        let breaks = breaks.filter(|&row| spans.thread.get(row) == marks.thread);
        let interrupted: Vec<_> = breaks.filter_map(|row| marks.step_at(spans.start_ns.get(row))).collect();
        let observed = Self { names: tables.names, marks, timeline, scheduling, device, lacks_host, launches };
        let mut profile = observed.profile(&operators);
        profile.iter_mut().zip(by_device).for_each(|(step, devices)| step.devices = devices);
        interrupted.into_iter().for_each(|step| profile[step].is_interrupted = true);
        (observed, calls, profile)
    }

    /// Index into a step's [`StepProfile::phases`].
    pub(crate) fn phase_at(&self, step: usize, time: RankTime) -> usize {
        self.launches[step].partition_point(|&launch| launch <= time)
    }

    pub(crate) fn optimizer_starts(&self) -> Vec<RankTime> {
        let is_update = |name: NameId| self.names[name].starts_with("Optimizer.step#");
        let updates = self.timeline.scopes.iter().filter(|scope| scope.name.is_some_and(is_update));
        updates.map(|scope| scope.time.start).collect()
    }

    /// The host's costs in a time that lies between two neighbouring readings, with each piece scaled.
    pub(crate) fn costs(&self, time: Range<RankTime>, mut scale_of: impl FnMut(&Piece, RankTime) -> f64) -> Costs {
        let interval = self.scheduling.interval_at(time.start);
        let queue_share = interval.map_or(0.0, |index| self.scheduling.intervals[index].queue_share);
        let mut costs: Costs = Costs::default();
        for (time, piece) in self.timeline.within(time) {
            let length = scaled(time.end - time.start, scale_of(&piece, time.start));
            match piece.activity {
                Activity::Wait => {}
                Activity::Loading => costs[Cost::Loading] += length,
                Activity::Gc => costs[Cost::Gc] += length,
                Activity::Stall | Activity::Pause => costs[Cost::Stall] += length,
                _ => costs[Cost::Work] += length,
            }
        }
        for cost in [Cost::Work, Cost::Loading, Cost::Gc] {
            let queued = Nanos((costs[cost].0 as f64 * queue_share) as i64).min(costs[cost]);
            costs[cost] = costs[cost] - queued;
            costs[Cost::RunQueue] += queued;
        }
        costs
    }

    fn profile(&self, operators: &[Operator]) -> Vec<StepProfile> {
        let Self { names, marks, timeline, scheduling, device, .. } = self;
        let mut totals = vec![[(); 2].map(|()| FxHashMap::<NameId, OperatorTotal>::default()); marks.steps.len()];
        let mut profile: Vec<_> = (marks.steps.iter().zip(&self.launches))
            .map(|(step, launches)| {
                let pieces = timeline.within(step.time.clone());
                let stalls = pieces.filter(|(_, piece)| matches!(piece.activity, Activity::Stall | Activity::Pause));
                let longest = stalls.map(|(time, piece)| (time.end - time.start, piece.name)).max();
                StepProfile {
                    number: step.number,
                    has_operators: step.has_operators,
                    phases: vec![Nanos(0); launches.len() + 1],
                    longest_stall: longest.map(|(length, name)| (length, names.share(name))),
                    ..StepProfile::default()
                }
            })
            .collect();
        for &Operator { ref time, name, input_elements } in operators {
            if let Some(step) = marks.step_at(time.start) {
                let total = OperatorTotal { time: time.end - time.start, calls: 1, input_elements };
                *totals[step][0].entry(name).or_default() += total;
            }
        }
        for work in device.works.iter().filter(|work| work.kind != WorkKind::Communication && !work.is_background) {
            let Some(step) = work.step else { continue };
            profile[step].costs[Cost::Device] += work.busy;
            profile[step].phases[self.phase_at(step, work.asked_at())] += work.busy;
            if work.kind == WorkKind::Merged {
                continue;
            }
            let name = work.outermost_operator.or(work.operator).unwrap_or(work.name);
            let total = OperatorTotal { time: work.busy, calls: 1, input_elements: work.size };
            *totals[step][1].entry(name).or_default() += total;
        }
        for (profile, totals) in profile.iter_mut().zip(totals) {
            [profile.operators, profile.kernels] = totals.map(|totals| {
                let by_name: BTreeMap<_, _> =
                    totals.into_iter().map(|(name, total)| (names.share(name), total)).collect();
                by_name.into_iter().collect()
            });
        }
        for interval in &scheduling.intervals {
            let middle = interval.time.start + Nanos((interval.time.end - interval.time.start).0 / 2);
            if let Some(step) = marks.step_at(middle) {
                profile[step].foreign_queue += interval.foreign_queue;
            }
        }
        profile
    }
}
