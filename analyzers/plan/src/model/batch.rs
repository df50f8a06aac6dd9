//! How a rank's own time depends on its batch, with waiting left out.

use std::collections::BTreeMap;

use marey_format::internal::RankTime;
use marey_graph::{BarKind, Cost, Edit, Job, Part, Pattern, Task, median};

use crate::measure::layout::Layout;
use crate::measure::operators::Operators;
use crate::measure::run::{Run, Worker};
use crate::{mean, middle};

/// Sizes closer than this give a slope that is mostly noise.
const DISTINCT: f64 = 1.2;

/// Nanoseconds in a steady step. Work is on the device if there is one.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Load {
    /// Forward and backward passes: accumulated, or a pipeline's microbatches.
    pub passes: i64,
    /// The same for any batch.
    pub fixed: f64,
    /// The optimizer's share of that.
    pub update: f64,
    pub variable: f64,
    pub loading: f64,
    /// Garbage collection and stalls.
    pub pauses: f64,
    /// What a host does to feed its device.
    pub feeding: f64,
}

impl Load {
    pub(crate) fn of(job: &Job, layout: &Layout, index: usize, steps: &[usize], operators: &Operators) -> Self {
        let part = &job.parts[index];
        // For each step: the fixed work, and the optimizer's.
        let mut fixed = vec![[0.0; 2]; part.profile.len()];
        for (slot, stretches) in [&operators.fixed, &operators.updates].into_iter().enumerate() {
            if part.has_device_work() {
                let inside = part
                    .tasks()
                    .filter(|task| is_own_work(task) && !task.is_merged && stretches.index_at(task.asked_at).is_some());
                inside.for_each(|task| task.step.into_iter().for_each(|step| fixed[step][slot] += task.busy.0 as f64));
            } else {
                let inside = stretches.0.iter().filter_map(|time| Some((part.step_at(time.start)?, time)));
                inside.for_each(|(step, time)| fixed[step][slot] += part.host_work(time.clone()).0 as f64);
            }
        }
        let cost = |step: usize, costs: &[Cost]| {
            costs.iter().map(|&cost| part.profile[step].costs[cost].0 as f64).sum::<f64>()
        };
        let usual = |value: &dyn Fn(usize) -> f64| middle(steps.iter().map(|&step| value(step)));
        let (work, feeding): (&[_], &[_]) = match part.has_device_work() {
            true => (&[Cost::Device], &[Cost::Work, Cost::RunQueue]),
            false => (&[Cost::Work, Cost::RunQueue], &[]),
        };
        Self {
            passes: count_passes(job, layout, index, operators),
            fixed: usual(&|step| fixed[step][0]),
            update: usual(&|step| fixed[step][1]),
            variable: usual(&|step| (cost(step, work) - fixed[step][0]).max(0.0)),
            loading: usual(&|step| cost(step, &[Cost::Loading])),
            pauses: usual(&|step| cost(step, &[Cost::Gc, Cost::Stall])),
            feeding: usual(&|step| cost(step, feeding)),
        }
    }
}

pub(crate) fn is_own_work(task: &Task) -> bool {
    task.kind != BarKind::Transfer
}

fn count_passes(job: &Job, layout: &Layout, index: usize, operators: &Operators) -> i64 {
    let part = &job.parts[index];
    let most_often = |steps: &mut dyn Iterator<Item = usize>| {
        let mut counts = BTreeMap::<_, i64>::new();
        steps.for_each(|step| *counts.entry(step).or_default() += 1);
        median(counts.into_values())
    };
    let announced = most_often(&mut operators.forwards.iter().filter_map(|&time| part.step_at(time)));
    let counted = if layout.stages.is_empty() {
        let backward = |step| job.scopes(index, step).into_iter().filter(|it| it.is_backward()).map(move |_| step);
        most_often(&mut (0..part.profile.len()).flat_map(backward))
    } else {
        let peer = part.calls.iter().find(|call| call.pattern == Pattern::Send).map(|call| call.peer);
        let sends = part.calls.iter().filter(|call| call.pattern == Pattern::Send && Some(call.peer) == peer);
        most_often(&mut sends.map(|call| call.step))
    };
    announced.or(counted).unwrap_or(1)
}

/// A cost of one pass, by its samples.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Line {
    pub base: f64,
    pub slope: f64,
    /// The nearest size that was measured, and the one that gave the slope.
    pub anchor: f64,
    pub second: Option<f64>,
}

impl Line {
    /// Through the two sizes nearest to `size`. With only one, the cost is taken as proportional.
    pub(crate) fn near(size: f64, points: &[(f64, f64)]) -> Self {
        let apart = |a: f64, b: f64| (a / b).ln().abs();
        let nearest = |wanted: &dyn Fn(f64) -> bool| {
            let sizes = points.iter().map(|point| point.0).filter(|&at| wanted(at));
            let at = sizes.min_by(|&a, &b| apart(a, size).total_cmp(&apart(b, size)))?;
            Some((at, mean(points.iter().filter(|point| point.0 == at).map(|point| point.1))))
        };
        let Some((anchor, cost)) = nearest(&|_| true) else { return Self::default() };
        let is_distinct = |at: f64| apart(at, anchor) >= DISTINCT.ln();
        let beyond = nearest(&|at| is_distinct(at) && (at - size) * (anchor - size) < 0.0);
        let second = beyond.or_else(|| nearest(&is_distinct));
        let slope = second.map_or(cost / anchor, |(at, other)| ((other - cost) / (at - anchor)).max(0.0));
        // A cost that grows faster than the batch must not be followed down to nothing.
        let slope = if size < anchor && beyond.is_none() { slope.min(cost / anchor) } else { slope };
        Self { base: cost - slope * anchor, slope, anchor, second: second.map(|it| it.0) }
    }

    pub(crate) fn at(self, size: f64) -> f64 {
        (self.base + self.slope * size).max(0.0)
    }

    /// Work that hardly grew was noise, or too small to fill its device, and will not stay flat.
    pub(crate) fn unless_flat(self) -> Self {
        /// Of the cost at the larger size, the share that must depend on the batch.
        const LEAST_GROWTH: f64 = 0.15;
        let larger = self.second.unwrap_or(0.0).max(self.anchor);
        let is_flat = self.slope * larger < LEAST_GROWTH * self.at(larger);
        if is_flat { Self { base: 0.0, slope: self.at(self.anchor) / self.anchor, second: None, ..self } } else { self }
    }

    pub(crate) fn without_negative_base(self) -> Self {
        if self.base < 0.0 { Self { base: 0.0, slope: self.at(self.anchor) / self.anchor, ..self } } else { self }
    }

    /// Factors on `at(size)` that bound it, the more widely the further it is from what was measured.
    pub(crate) fn bounds(self, size: f64) -> [f64; 2] {
        /// The share of a cost that may not depend on the batch, for all that one size shows.
        const UNSEEN_BASE: f64 = 0.35;
        /// For each doubling away from a measured size.
        const BEND: f64 = 0.1;
        let (ratio, bend) = (size / self.anchor, 1.0 + BEND * (size / self.anchor).log2().abs());
        let with_base = if self.second.is_some() { 1.0 } else { (UNSEEN_BASE + (1.0 - UNSEEN_BASE) * ratio) / ratio };
        let halfway_to_proportional = (self.at(self.anchor) * ratio / self.at(size).max(1e-9)).sqrt();
        [with_base.min(bend.recip()), with_base.max(bend).max(halfway_to_proportional)]
    }
}

/// What is known of one rank's costs at all the sizes that it ran.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Curves {
    pub variable: Line,
    pub loading: Line,
}

/// By rank, the recordings that give a batch size.
pub(crate) struct History<'a>(BTreeMap<i32, Vec<&'a Worker>>);

impl<'a> History<'a> {
    pub(crate) fn of<'b: 'a>(runs: impl IntoIterator<Item = &'a Run<'b>>) -> Self {
        let mut by_rank = BTreeMap::<_, Vec<_>>::new();
        let sized = runs.into_iter().flat_map(Run::steady_workers).filter(|worker| worker.batch_size.is_some());
        sized.for_each(|worker| by_rank.entry(worker.rank).or_default().push(worker));
        Self(by_rank)
    }

    /// `cost` is that of one pass. Each point is also given its samples in a pass.
    pub(crate) fn line(&self, own: &Worker, size: f64, cost: impl Fn(&Worker) -> Option<f64>) -> Line {
        let name = |worker: &Worker| worker.device.as_ref().and_then(|device| device.name.clone());
        let known = self.0.get(&own.rank).map_or(std::slice::from_ref(&own), Vec::as_slice);
        let alike = known.iter().filter(|other| name(other) == name(own));
        Line::near(size, &alike.filter_map(|other| Some((other.pass_size(), cost(other)?))).collect::<Vec<_>>())
    }

    pub(crate) fn curves(&self, own: &Worker, size: f64) -> Curves {
        let line = |cost: fn(&Load) -> f64| self.line(own, size, |it| Some(cost(&it.load) / it.load.passes as f64));
        Curves { variable: line(|load| load.variable).unless_flat(), loading: line(|load| load.loading) }
    }
}

/// On a worker's costs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Factors {
    pub variable: f64,
    pub update: f64,
    pub loading: f64,
    pub feeding: f64,
    /// On all of its work, besides the others.
    pub pace: f64,
}

impl Factors {
    pub(crate) const UNCHANGED: Self = Self { variable: 1.0, update: 1.0, loading: 1.0, feeding: 1.0, pace: 1.0 };

    pub(crate) fn of(load: &Load, curves: Curves, size: f64, passes: i64) -> Self {
        let factor = |line: Line, own: f64| if own > 0.0 { line.at(size) * passes as f64 / own } else { 1.0 };
        Self {
            variable: factor(curves.variable, load.variable),
            loading: factor(curves.loading, load.loading),
            feeding: passes as f64 / load.passes as f64,
            ..Self::UNCHANGED
        }
    }
}

impl Worker {
    /// With no known batch size, the whole batch counts as one.
    pub(crate) fn pass_size(&self) -> f64 {
        self.batch_size.unwrap_or(1) as f64 / self.load.passes as f64
    }

    pub(crate) fn edit(&self, part: &Part, factors: Factors) -> Edit {
        let (mut edit, Operators { fixed, updates, .. }) = (Edit::default(), &self.operators);
        let of_fixed = |time: RankTime| if updates.index_at(time).is_some() { factors.update } else { 1.0 };
        let (on_host, work) = match part.has_device_work() {
            true => (factors.feeding, Cost::Device),
            false => (factors.variable, Cost::Work),
        };
        let around = |time: &std::ops::Range<RankTime>| {
            [(time.start, if work == Cost::Work { of_fixed(time.end) } else { 1.0 }), (time.end, on_host)]
        };
        if on_host != 1.0 || factors.update != 1.0 {
            edit.host_factors =
                [(RankTime(i64::MIN), on_host)].into_iter().chain(fixed.0.iter().flat_map(around)).collect();
        }
        let of_task = |task: Task| match fixed.index_at(task.asked_at).filter(|_| !task.is_merged) {
            Some(_) => of_fixed(task.asked_at),
            None => factors.variable,
        };
        edit.task_factors = part.tasks().map(of_task).collect();
        for step in &part.profile {
            edit.scale(step.number, work, factors.pace);
            edit.scale(step.number, Cost::Loading, factors.loading);
        }
        edit
    }

    /// The time that it computes in a step under an edit that was made from these factors.
    pub(crate) fn busy(&self, part: &Part, factors: Factors, edit: &Edit) -> f64 {
        let Load { fixed, update, variable, .. } = self.load;
        if !part.has_device_work() {
            return (fixed + update * (factors.update - 1.0) + variable * factors.variable) * factors.pace;
        }
        let mut totals = vec![0.0; part.profile.len()];
        for (task, factor) in part.tasks().zip(&edit.task_factors).filter(|(task, _)| is_own_work(task)) {
            task.step.into_iter().for_each(|step| totals[step] += task.busy.0 as f64 * factor);
        }
        middle(self.steps.iter().map(|&step| totals[step])) * factors.pace
    }
}
