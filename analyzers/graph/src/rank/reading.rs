//! One process's rows, interpreted. Its graph, its profile and the names on its paths all come from this.

use std::ops::Range;

use marey_format::internal::{NameId, Names, Nanos, RankTime, Table, Tables, words};
use typed_index_collections::{TiVec, ti_vec};

use super::calls::{CollectiveCall, calls_on_device, calls_on_host};
use super::device::{DeviceActivity, KernelKind, LaunchedKernels};
use super::host::{
    Activity, HostSpans, Operator, Piece, Scheduling, ScopeSpan, Stacks, Timeline, explain_sleep, outer_spans_first,
};
use super::marks::Marks;
use super::profile::{self, Profile, Stall};
use crate::base::{CallIndex, Cores, Hint, StepIndex, length, scaled, share};
use crate::edit::{Cost, Costs};

pub(crate) type Calls = TiVec<CallIndex, CollectiveCall>;

/// What a process did. It keeps none of the rows.
#[derive(Debug)]
pub(crate) struct Reading {
    pub names: Names,
    pub marks: Marks,
    pub device: DeviceActivity,
    pub timeline: Timeline,
    /// In the order of their starts.
    pub scopes: Vec<ScopeSpan>,
    pub scheduling: Scheduling,
    pub stacks: Stacks,
    /// Only the device was recorded.
    pub lacks_host: bool,
    /// For each step, when it launched its collectives, in order. These moments divide it into phases.
    phase_edges: TiVec<StepIndex, Vec<RankTime>>,
}

pub(super) struct Interpreted {
    pub reading: Reading,
    /// In the order of their launches.
    pub calls: Calls,
    /// It lacks the host's costs, which are added as the graph is built.
    pub profile: Profile,
}

pub(super) fn interpret(tables: &Tables, cores: Cores) -> Interpreted {
    let marks = Marks::read(tables);
    let (launched, (ordered_spans, mut profile)) = cores.join(
        || LaunchedKernels::read(tables, &marks),
        || (outer_spans_first(&tables.spans), profile::empty_profile(tables, &marks)),
    );
    let training_threads = launched.as_ref().map(LaunchedKernels::training_threads).unwrap_or_default();
    let ((mut device, device_calls), (host, stacks)) = cores.join(
        || {
            let device = launched.map(|launched| DeviceActivity::new(launched, tables, &marks)).unwrap_or_default();
            let calls = calls_on_device(tables, &device);
            (device, calls)
        },
        || {
            let host = HostSpans::read(tables, ordered_spans, marks.main_thread, &training_threads);
            (host, Stacks::read(tables, marks.main_thread))
        },
    );
    let HostSpans { mut timeline, operators, scopes, handed_over } = host;
    let lacks_host = lacks_host(tables, &device);
    let device_waits: Vec<_> = if lacks_host {
        marks.steps.iter().map(|step| step.time.clone()).collect()
    } else {
        device.host_waits.iter().map(|wait| wait.time.clone()).collect()
    };
    timeline.set_activity(&device_waits, Activity::Wait);

    let mut calls = calls_on_host(tables, &marks, &device.training_threads);
    let mut scheduling = Scheduling::read(tables, marks.main_thread);
    explain_sleep(&mut scheduling, &mut timeline, &mut calls, &marks, &handed_over);
    scheduling.share_out_run_queue(&timeline, &calls);
    if device.has_kernels() && scheduling.periods.is_empty() {
        timeline.find_pauses(&marks);
    }

    calls.extend(device_calls);
    calls.sort_by_key(|call| (call.launch, call.sequence));
    calls.shrink_to_fit();
    let mut phase_edges: TiVec<StepIndex, _> = ti_vec![Vec::new(); marks.steps.len()];
    for call in calls.iter_mut().filter(|call| !call.is_background) {
        call.in_break = timeline.contexts[timeline.launching_context(call.launch)].in_break;
        phase_edges[call.step].push(call.launch);
    }

    profile::add_devices(&mut profile, &device, &tables.names);
    tie_kernels_to_operators(&mut device, &operators);
    profile::add_kernels(&mut profile, &device, &tables.names);
    let waits = calls.iter().filter(|call| call.is_on_host()).filter_map(|call| call.wait.clone()).collect();
    profile::add_operators(&mut profile, &operators, &waits, &marks, &tables.names);
    let names = tables.names.clone();
    let reading = Reading { names, marks, device, timeline, scopes, scheduling, stacks, lacks_host, phase_edges };
    reading.add_device_costs(&mut profile);
    reading.add_stalls_and_queueing(&mut profile);
    Interpreted { reading, calls: calls.into(), profile }
}

fn lacks_host(tables: &Tables, device: &DeviceActivity) -> bool {
    device.has_kernels()
        && tables.spans.is_empty()
        && tables.thread_times.is_empty()
        && device.kernels.iter().all(|kernel| kernel.launch.is_none())
}

/// Other sizes choose other kernels, so kernels are compared by the operator that they serve, and by its inputs.
fn tie_kernels_to_operators(device: &mut DeviceActivity, operators: &[Operator]) {
    let hint = Hint::new();
    for kernel in &mut device.kernels {
        if kernel.kind == KernelKind::Merged || kernel.is_background {
            continue;
        }
        let Some(launch) = kernel.launch else { continue };
        let begun = hint.partition_point(operators, |operator| operator.time.start <= launch);
        if let Some(operator) = operators[..begun].last()
            && launch <= operator.time.end
        {
            kernel.outermost_operator = Some(operator.name);
            if operator.input_elements > 0 {
                kernel.size = operator.input_elements;
            }
        }
    }
}

impl Reading {
    /// The text of a name, unless it is missing or empty.
    pub(crate) fn text(&self, name: impl Into<Option<NameId>>) -> Option<&str> {
        name.into().filter(|&name| name != words::EMPTY).map(|name| &self.names[name])
    }

    /// The innermost module around a piece of the timeline.
    pub(crate) fn module_around(&self, piece: &Piece) -> Option<&str> {
        self.text(self.timeline.contexts[piece.context].module)
    }

    /// The position of a moment in a step's [`crate::StepProfile::phases`].
    pub(crate) fn phase_at(&self, step: StepIndex, time: RankTime) -> usize {
        self.phase_edges[step].partition_point(|&launch| launch <= time)
    }

    /// When each of the optimizer's steps began, in order.
    pub(crate) fn optimizer_starts(&self) -> Vec<RankTime> {
        let is_update = |name: NameId| self.names[name].starts_with("Optimizer.step#");
        let updates = self.scopes.iter().filter(|scope| scope.annotation.is_some_and(is_update));
        updates.map(|scope| scope.time.start).collect()
    }

    /// The host's costs in a time that lies between two neighbouring readings of the scheduler's counters.
    pub(crate) fn host_costs(&self, time: Range<RankTime>) -> Costs {
        self.scaled_host_costs(time, |_, _| 1.0)
    }

    /// Like [`Self::host_costs`], with a factor on each piece's share of the time.
    pub(crate) fn scaled_host_costs(
        &self,
        time: Range<RankTime>,
        mut factor_on: impl FnMut(&Piece, &Range<RankTime>) -> f64,
    ) -> Costs {
        let queue_share = self.scheduling.queue_share_at(time.start);
        let mut costs: Costs = Costs::default();
        for (time, piece) in self.timeline.within(time) {
            let cost = match piece.activity {
                Activity::Wait => continue,
                Activity::DataLoading => Cost::DataLoading,
                Activity::Gc => Cost::Gc,
                Activity::Stall | Activity::Pause => Cost::Stall,
                Activity::Compute | Activity::Launch | Activity::Host | Activity::Untraced => Cost::Cpu,
            };
            costs[cost] += scaled(time.end - time.start, factor_on(&piece, &time));
        }
        if queue_share == 0.0 {
            return costs;
        }
        for cost in [Cost::Cpu, Cost::DataLoading, Cost::Gc] {
            let queued = share(costs[cost], queue_share).min(costs[cost]);
            costs[cost] = costs[cost] - queued;
            costs[Cost::RunQueue] += queued;
        }
        costs
    }

    fn add_device_costs(&self, profile: &mut Profile) {
        for (step, edges) in profile.iter_mut().zip(&self.phase_edges) {
            step.phases = vec![Nanos(0); edges.len() + 1];
        }
        for kernel in &self.device.kernels {
            if kernel.kind != KernelKind::Communication
                && !kernel.is_background
                && let Some(step) = kernel.step
            {
                profile[step].costs[Cost::Device] += kernel.busy;
                profile[step].phases[self.phase_at(step, kernel.asked_at())] += kernel.busy;
            }
        }
    }

    fn add_stalls_and_queueing(&self, profile: &mut Profile) {
        for (step, marked) in profile.iter_mut().zip(&self.marks.steps) {
            let pieces = self.timeline.within(marked.time.clone());
            let stalls = pieces.filter(|(_, piece)| matches!(piece.activity, Activity::Stall | Activity::Pause));
            let longest = stalls.map(|(time, piece)| (length(&time), piece.name)).max();
            step.longest_stall = longest.map(|(length, name)| Stall { length, span: self.names.share(name) });
        }
        for period in &self.scheduling.periods {
            let middle = period.time.start + Nanos(length(&period.time).0 / 2);
            if let Some(step) = self.marks.step_at(middle) {
                profile[step].foreign_queue += period.foreign_queue;
            }
        }
    }
}
