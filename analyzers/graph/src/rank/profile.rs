//! What each step of a process spent its time on. Peers, causes and edits are found from this.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::sync::Arc;

use marey_format::internal::{NameId, Names, Nanos, Table, Tables, interrupts_training, words};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use typed_index_collections::{TiVec, ti_vec};

use super::device::{DeviceActivity, KernelKind};
use super::host::Operator;
use super::marks::Marks;
use crate::base::{Intervals, StepIndex, StepNumber};
use crate::edit::Costs;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StepProfile {
    pub number: StepNumber,
    pub has_operators: bool,
    /// A compilation, a checkpoint or an evaluation began in it.
    pub has_break: bool,
    /// The time of the recompilations that began in it.
    pub recompiling: Nanos,
    /// Its spans on all threads, by which the cost of recording them can be told.
    pub span_counts: SpanCounts,
    pub costs: Costs,
    /// The model's work, on the device if there is one, divided at each launch of a collective.
    pub phases: Vec<Nanos>,
    /// The time that the host waited for collectives and for the device.
    pub blocked: Nanos,
    /// The time in the run queue that the process's own communication threads cannot have caused.
    pub foreign_queue: Nanos,
    pub longest_stall: Option<Stall>,
    /// The outermost computing operators, in the order of their names.
    pub operators: Vec<(Arc<str>, OperatorTotal)>,
    /// The kernels, under the operator that launched them or else under their own name, in the order of those names.
    pub kernels: Vec<(Arc<str>, OperatorTotal)>,
    /// Empty unless the process has several devices.
    pub devices: Vec<DeviceProfile>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct SpanCounts {
    pub operators: i64,
    pub api_calls: i64,
    pub python_calls: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stall {
    pub length: Nanos,
    /// The name of the span around it, or empty.
    pub span: Arc<str>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceProfile {
    pub device: i32,
    /// The kernels under their own names, with the blocks of their grids as their size. The threads that feed several
    /// devices run at once, so their operators are no guide to sizes.
    pub kernels: BTreeMap<Arc<str>, OperatorTotal>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct OperatorTotal {
    pub time: Nanos,
    pub calls: i64,
    pub input_elements: i64,
}

impl AddAssign for OperatorTotal {
    fn add_assign(&mut self, other: Self) {
        self.time += other.time;
        self.calls = self.calls.saturating_add(other.calls);
        self.input_elements = self.input_elements.saturating_add(other.input_elements);
    }
}

pub(crate) type Profile = TiVec<StepIndex, StepProfile>;

/// A profile that says only which steps there are, how many spans they have, and which of them have a break.
pub(super) fn empty_profile(tables: &Tables, marks: &Marks) -> Profile {
    let mut profile = Profile::with_capacity(marks.steps.len());
    for step in &marks.steps {
        profile.push(StepProfile { number: step.number, has_operators: step.has_operators, ..StepProfile::default() });
    }
    let spans = &tables.spans;
    for row in 0..spans.len() {
        let Some(step) = marks.step_of_row(spans.step.get(row)) else { continue };
        let counts = &mut profile[step].span_counts;
        match spans.kind.get(row) {
            words::OPERATOR => counts.operators += 1,
            words::API => counts.api_calls += 1,
            words::PYTHON => counts.python_calls += 1,
            _ => {}
        }
    }
    for row in 0..spans.len() {
        if interrupts_training(spans.kind.get(row))
            && spans.thread.get(row) == marks.main_thread
            && let Some(step) = marks.step_at(spans.start_ns.get(row))
        {
            profile[step].has_break = true;
            if spans.kind.get(row) == words::RECOMPILATION {
                profile[step].recompiling += spans.duration_ns.get(row).unwrap_or_default();
            }
        }
    }
    profile
}

/// The kernels must still have their own sizes, and not those of their operators' inputs.
pub(super) fn add_devices(profile: &mut Profile, device: &DeviceActivity, names: &Names) {
    let Some(first_stream) = device.streams.first() else { return };
    if device.streams.iter().all(|stream| stream.device == first_stream.device) {
        return;
    }
    let mut totals = BTreeMap::<_, BTreeMap<_, OperatorTotal>>::new();
    for kernel in &device.kernels {
        let (KernelKind::Compute, Some(step)) = (kernel.kind, kernel.step) else { continue };
        let by_name = totals.entry((step, device.device_of(kernel))).or_default();
        *by_name.entry(names.share(kernel.name)).or_default() +=
            OperatorTotal { time: kernel.busy, calls: 1, input_elements: kernel.size };
    }
    for ((step, device), kernels) in totals {
        profile[step].devices.push(DeviceProfile { device, kernels });
    }
}

type TotalsByName = FxHashMap<NameId, OperatorTotal>;

/// `waits` are those for collectives on the host. An operator that needs a pending result waits inside its span.
pub(super) fn add_operators(
    profile: &mut Profile,
    operators: &[Operator],
    waits: &Intervals,
    marks: &Marks,
    names: &Names,
) {
    let mut totals: TiVec<StepIndex, _> = ti_vec![TotalsByName::default(); profile.len()];
    for &Operator { ref time, name, input_elements } in operators {
        if let Some(step) = marks.step_at(time.start) {
            *totals[step].entry(name).or_default() +=
                OperatorTotal { time: time.end - time.start - waits.length_in(time), calls: 1, input_elements };
        }
    }
    for (step, totals) in profile.iter_mut().zip(totals) {
        step.operators = in_order_of_names(totals, names);
    }
}

pub(super) fn add_kernels(profile: &mut Profile, device: &DeviceActivity, names: &Names) {
    let mut totals: TiVec<StepIndex, _> = ti_vec![TotalsByName::default(); profile.len()];
    for kernel in &device.kernels {
        if matches!(kernel.kind, KernelKind::Compute | KernelKind::Memory)
            && !kernel.is_background
            && let Some(step) = kernel.step
        {
            *totals[step].entry(kernel.shown_operator().unwrap_or(kernel.name)).or_default() +=
                OperatorTotal { time: kernel.busy, calls: 1, input_elements: kernel.size };
        }
    }
    for (step, totals) in profile.iter_mut().zip(totals) {
        step.kernels = in_order_of_names(totals, names);
    }
}

fn in_order_of_names(totals: TotalsByName, names: &Names) -> Vec<(Arc<str>, OperatorTotal)> {
    let mut totals: Vec<_> = totals.into_iter().map(|(name, total)| (names.share(name), total)).collect();
    totals.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
    totals
}
