//! The lengths of a graph's edges under an edit.

use std::ops::Range;

use marey_format::internal::{NameId, Nanos, RankTime};
use rustc_hash::FxHashMap;
use typed_index_collections::TiVec;

use super::rank_graph::{Edge, Lane, RankGraph};
use crate::base::{HostWaitIndex, KernelIndex, ProcessIndex, StepIndex, scaled};
use crate::edit::{Cost, Costs, Edits, ProcessEdit, Shortenings};
use crate::rank::device::Kernel;
use crate::rank::host::ContextIndex;
use crate::rank::reading::Reading;

pub(super) struct Editor<'a> {
    graph: &'a RankGraph,
    reading: &'a Reading,
    edits: &'a Edits,
    /// The edit of this process, which may be empty.
    edit: &'a ProcessEdit,
    changes_anything: bool,
    /// False for the many edits of the host alone, which then need no look at any kernel.
    may_change_kernels: bool,
    shortenings: Shortenings,
    steps: TiVec<StepIndex, StepFactors<'a>>,
    factors_outside_steps: Costs<f64>,
    /// Matching patterns is slow, and a model repeats the same few names.
    known_name_factors: FxHashMap<Named, f64>,
}

struct StepFactors<'a> {
    costs: Costs<f64>,
    /// Empty if they are not changed.
    phases: &'a [f64],
}

/// All the names that a pattern can fit for some work.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Named {
    /// The spans in which it runs or is launched.
    context: ContextIndex,
    /// For a kernel, its own name and those of its innermost and outermost operators.
    kernel_names: [Option<NameId>; 3],
}

impl<'a> Editor<'a> {
    pub(super) fn new(
        graph: &'a RankGraph,
        reading: &'a Reading,
        edits: &'a Edits,
        process: ProcessIndex,
        edit: &'a ProcessEdit,
    ) -> Self {
        let mut steps = TiVec::<StepIndex, _>::with_capacity(reading.marks.steps.len());
        for step in &reading.marks.steps {
            let phases = edit.phase_factors.get(&step.number).map_or(&[][..], Vec::as_slice);
            steps.push(StepFactors { costs: edits.cost_factors(process, Some(step.number)), phases });
        }
        let factors_outside_steps = edits.cost_factors(process, None);
        let may_change_kernels = edits.depends_on_enclosing_spans()
            || edit.may_change_kernels()
            || factors_outside_steps[Cost::Device] != 1.0
            || steps.iter().any(|step: &StepFactors| step.costs[Cost::Device] != 1.0);
        Self {
            may_change_kernels,
            graph,
            reading,
            edits,
            edit,
            changes_anything: edits.changes(process),
            shortenings: Shortenings::new(&edit.shortened),
            steps,
            factors_outside_steps,
            known_name_factors: FxHashMap::default(),
        }
    }

    /// `None` if the edit removes the edge.
    #[inline(always)]
    pub(super) fn length(&mut self, edge: &Edge) -> Option<Nanos> {
        if !self.changes_anything {
            return Some(edge.length);
        }
        Some(match edge.lane {
            Lane::Synchronisation(wait) if self.skips(wait) => return None,
            Lane::Host { step, is_only_cpu } => self.host_edge_length(edge, step, is_only_cpu),
            Lane::Run(kernel) if self.may_change_kernels => self.kernel_length(kernel, edge.length),
            // The gaps between kernels go with the kernels.
            Lane::Launch(kernel) | Lane::Gap(kernel) if self.is_launched_in_removed_break(kernel) => Nanos(0),
            // Handing a collective to another thread is part of the call.
            Lane::Worker => {
                let launch = self.graph.times[edge.from];
                scaled(edge.length, self.shortenings.factor_on(&(launch..launch + Nanos(1))))
            }
            _ => edge.length,
        })
    }

    fn skips(&self, wait: HostWaitIndex) -> bool {
        self.edits.without_synchronisation || self.edit.skipped_waits.contains(&wait)
    }

    fn host_edge_length(&mut self, edge: &Edge, step: StepIndex, is_only_cpu: bool) -> Nanos {
        let time = self.graph.time_of(edge);
        // Most edits need no look at the timeline.
        if !self.edits.depends_on_enclosing_spans()
            && self.edit.host_factors.is_empty()
            && self.shortenings.factor_on(&time) == 1.0
        {
            let factors = self.host_cost_factors(step, time.start);
            if is_only_cpu {
                return scaled(edge.length, factors[Cost::Cpu]);
            }
            if !factors.changes_host() {
                return edge.length;
            }
        }
        self.host_length(step, time)
    }

    /// The sum of the host's edited costs in a time that lies within one of its edges.
    pub(super) fn host_length(&mut self, step: StepIndex, time: Range<RankTime>) -> Nanos {
        let factors = self.host_cost_factors(step, time.start);
        let reading = self.reading;
        let costs = reading.scaled_host_costs(time, |piece, share| {
            let by_time = if piece.activity.is_cpu_work() { self.edit.host_factor_at(share.start) } else { 1.0 };
            self.name_factor(Named { context: piece.context, kernel_names: [None; 3] })
                * by_time
                * self.shortenings.factor_on(share)
        });
        Cost::ON_HOST.into_iter().map(|cost| scaled(costs[cost], factors[cost])).sum()
    }

    fn host_cost_factors(&self, step: StepIndex, time: RankTime) -> Costs<f64> {
        let mut factors = self.steps[step].costs;
        // Phases divide the model's work, which is the host's only where there is no device.
        if !self.reading.device.has_kernels() {
            factors[Cost::Cpu] *= self.phase_factor(step, time);
        }
        factors
    }

    fn kernel_length(&mut self, index: KernelIndex, recorded: Nanos) -> Nanos {
        let Self { reading, edit, .. } = *self;
        let kernel = &reading.device.kernels[index];
        let by_name = self.kernel_name_factor(kernel);
        let by_index = edit.kernel_factors.get(index).copied().unwrap_or(1.0);
        let factor = match kernel.step {
            Some(step) => {
                let place = (reading.marks.steps[step].number, reading.device.device_of(kernel));
                let by_device = edit.device_factors.get(&place).copied().unwrap_or(1.0);
                let by_phase = self.phase_factor(step, kernel.asked_at());
                self.steps[step].costs[Cost::Device] * (by_name * by_device * by_index * by_phase)
            }
            None => self.factors_outside_steps[Cost::Device] * (by_name * by_index),
        };
        let length = edit.kernel_lengths.get(&reading.names[kernel.name]).copied().unwrap_or(recorded);
        scaled(length, factor)
    }

    fn phase_factor(&self, step: StepIndex, time: RankTime) -> f64 {
        let factors = self.steps[step].phases;
        if factors.is_empty() {
            return 1.0;
        }
        factors.get(self.reading.phase_at(step, time)).copied().unwrap_or(1.0)
    }

    #[inline]
    fn is_launched_in_removed_break(&self, kernel: KernelIndex) -> bool {
        !self.edits.removed_breaks.is_empty()
            && self.is_in_removed_break(self.launching_context(&self.reading.device.kernels[kernel]))
    }

    fn is_in_removed_break(&self, context: ContextIndex) -> bool {
        self.edits.removes_break(self.reading.timeline.contexts[context].in_break)
    }

    fn launching_context(&self, kernel: &Kernel) -> ContextIndex {
        match kernel.launch {
            Some(launch) if !kernel.is_background => self.reading.timeline.launching_context(launch),
            _ => ContextIndex::ROOT,
        }
    }

    fn kernel_name_factor(&mut self, kernel: &Kernel) -> f64 {
        if !self.edits.depends_on_enclosing_spans() {
            return 1.0;
        }
        let kernel_names = [Some(kernel.name), kernel.operator, kernel.outermost_operator];
        self.name_factor(Named { context: self.launching_context(kernel), kernel_names })
    }

    /// The factor that the edit's patterns and removed breaks put on some work.
    fn name_factor(&mut self, named: Named) -> f64 {
        if !self.edits.depends_on_enclosing_spans() {
            return 1.0;
        }
        if self.is_in_removed_break(named.context) {
            return 0.0;
        }
        let Self { reading, edits, .. } = *self;
        *self.known_name_factors.entry(named).or_insert_with(|| {
            let span_names = reading.timeline.contexts.names_around(named.context);
            let names = named.kernel_names.into_iter().flatten().chain(span_names);
            edits.factor_for_names(names.map(|name| &reading.names[name]))
        })
    }
}
