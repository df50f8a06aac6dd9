//! The moments that become a graph's nodes.

use marey_format::internal::RankTime;
use typed_index_collections::{TiVec, ti_vec};

use super::rank_graph::NodeIndex;
use crate::base::{CallIndex, Cores, HostWaitIndex, KernelIndex, StepIndex};
use crate::rank::calls::CollectiveCall;
use crate::rank::reading::{Calls, Reading};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Moment {
    pub time: RankTime,
    pub event: Event,
}

/// Events at the same time happen in this order. Only calls on the host have events; the others have their kernels'.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Event {
    KernelEnd(KernelIndex),
    CallEnd(CallIndex),
    WakeFromCall(CallIndex),
    WakeFromDevice(HostWaitIndex),
    /// The host marks the end of a step.
    Mark(StepIndex),
    /// All that the step launched has ended too.
    StepEnd(StepIndex),
    /// A window begins with this step.
    Opening(StepIndex),
    /// The scheduler's counters are read.
    CountersRead,
    CallLaunch(CallIndex),
    KernelLaunch(KernelIndex),
    CallStart(CallIndex),
    KernelStart(KernelIndex),
    SleepForCall(CallIndex),
    SleepForDevice,
}

impl Event {
    /// Whether the host reaches this event from its previous one.
    pub(super) fn is_on_host(self) -> bool {
        !matches!(
            self,
            Self::KernelStart(_)
                | Self::KernelEnd(_)
                | Self::CallStart(_)
                | Self::CallEnd(_)
                | Self::Opening(_)
                | Self::StepEnd(_)
        )
    }
}

/// Whether this is a call on the host that its step has to wait for. Calls on a device count through their kernels.
pub(super) fn extends_step(call: &CollectiveCall) -> bool {
    call.is_on_host() && !call.is_background && !call.pattern.is_message()
}

pub(super) fn moments_in_order(reading: &Reading, calls: &Calls, cores: Cores) -> TiVec<NodeIndex, Moment> {
    let Reading { marks, scheduling, device, .. } = reading;
    let mut moments = Vec::with_capacity(3 * (device.kernels.len() + marks.steps.len()) + 2 * device.host_waits.len());
    let mut add = |time, event| moments.push(Moment { time, event });
    let mut step_ends: TiVec<StepIndex, _> = ti_vec![RankTime(i64::MIN); marks.steps.len()];

    for (index, call) in calls.iter_enumerated().filter(|(_, call)| call.is_on_host()) {
        add(call.launch, Event::CallLaunch(index));
        add(call.run.start, Event::CallStart(index));
        add(call.end(), Event::CallEnd(index));
        if let Some(wait) = &call.wait {
            add(wait.start, Event::SleepForCall(index));
            add(wait.end, Event::WakeFromCall(index));
        }
        if extends_step(call) {
            step_ends[call.step] = step_ends[call.step].max(call.end());
        }
    }
    // Launches, starts and ends are each nearly in order, which the sort makes use of if they are kept apart.
    for (index, kernel) in device.kernels.iter_enumerated() {
        if let Some(launch) = kernel.launch {
            add(launch, Event::KernelLaunch(index));
        }
    }
    for (index, kernel) in device.kernels.iter_enumerated() {
        add(kernel.time.start, Event::KernelStart(index));
    }
    for (index, kernel) in device.kernels.iter_enumerated() {
        add(kernel.time.end, Event::KernelEnd(index));
        if let (Some(step), false) = (kernel.step, kernel.is_background) {
            step_ends[step] = step_ends[step].max(kernel.time.end);
        }
    }
    for (index, wait) in device.host_waits.iter_enumerated() {
        add(wait.time.start, Event::SleepForDevice);
        add(wait.time.end, Event::WakeFromDevice(index));
    }
    for (index, step) in marks.steps.iter_enumerated() {
        if step.opens_window {
            add(step.time.start, Event::Opening(index));
        }
        add(step.time.end, Event::Mark(index));
        add(step.time.end.max(step_ends[index]), Event::StepEnd(index));
    }
    for period in &scheduling.periods {
        if marks.step_at(period.time.start).is_some() {
            add(period.time.start, Event::CountersRead);
        }
    }
    cores.sort_by_key(&mut moments, |&moment| moment);
    moments.into()
}
