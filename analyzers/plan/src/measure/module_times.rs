//! The time that each of a model's modules takes in one pass, from the steps that recorded operators.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use marey_format::internal::{Nanos, RankTime};
use marey_graph::{Bar, JobTime, ProcessTimeline, StepIndex, StepMember, TimeKind, intersection, length, query};

use super::run::Run;
use super::work::{Work, WorkKind};
use super::worker::Worker;
use crate::base::{Error, Notes, Time, mean, median, refuse};

#[derive(Clone, Copy, Default)]
pub(crate) struct ModuleTime {
    pub forward: Work,
    pub backward: Work,
    pub forward_flops: f64,
}

#[derive(Default)]
pub(crate) struct ModuleTimes {
    /// By its path below the root, a module's own time without its children's.
    pub modules: BTreeMap<String, ModuleTime>,
    /// The loss, and whatever else runs outside the model.
    pub outside: ModuleTime,
    /// Adding gradients up, and a wrapper's copies of them and of the parameters, in one pass.
    pub gradients: Time,
    /// The optimizer, in one step.
    pub update: Time,
}

/// For each account and kind of work, its time in each of the steps.
#[derive(Default)]
struct Ledger<'a> {
    times: BTreeMap<(Account<'a>, WorkKind), Vec<Time>>,
    /// In all the steps.
    forward_flops: BTreeMap<Option<&'a str>, f64>,
}

/// What a piece of work is charged to. A path is `None` outside the model.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Account<'a> {
    Forward(Option<&'a str>),
    Backward(Option<&'a str>),
    Gradients,
    Update,
}

impl ModuleTimes {
    /// `root` is the path of the model whose graph was captured.
    pub(crate) fn measure(run: &Run, worker: &Worker, root: &str, notes: &mut Notes) -> Result<Self, Error> {
        let steps = usable_steps(run, worker);
        let ledger = fill_ledger(run, worker, root, &steps)?;

        // Medians of the parts would add up to less than the median step, so means are scaled to that. The host's
        // time is counted again for every microbatch, and its median leaves out rare pauses, such as freeing memory.
        let is_on_host = |kind: WorkKind| matches!(kind, WorkKind::Interpreter | WorkKind::Launching);
        let computing = || ledger.times.iter().filter(|((_, kind), _)| !is_on_host(*kind));
        let totals = || (0..steps.len()).map(|column| computing().map(|(_, times)| times[column]).sum::<Time>());
        let to_median = median(totals()) / mean(totals()).max(Time::NANOSECOND);

        let forward_passes = model_calls_in_a_step(run, worker, root, &steps);
        let backward_passes = forward_passes.min(worker.load.passes as f64);
        let has_backward = ledger.times.keys().any(|(account, _)| matches!(account, Account::Backward(_)));
        if backward_passes < forward_passes && has_backward {
            notes.warn(format!(
                "a step calls {root} {forward_passes} times and has {backward_passes} backward pass(es); a microbatch is \
                 taken as one of each"
            ));
        }

        let mut times = Self::default();
        for ((account, kind), in_each_step) in ledger.times {
            let in_a_step = if is_on_host(kind) { median(in_each_step) } else { mean(in_each_step) * to_median };
            match account {
                Account::Forward(path) => *times.of(path).forward.part(kind) = in_a_step / forward_passes,
                Account::Backward(path) => *times.of(path).backward.part(kind) = in_a_step / backward_passes,
                _ if kind == WorkKind::Launching => {}
                Account::Gradients => times.gradients += in_a_step / backward_passes,
                Account::Update => times.update += in_a_step,
            }
        }
        if times.modules.is_empty() {
            refuse!(
                "no step after the first has the times of {root}'s modules; record three or more steps at full detail"
            );
        }
        for (path, flops) in ledger.forward_flops {
            times.of(path).forward_flops = flops / steps.len() as f64 / forward_passes;
        }
        Ok(times)
    }

    /// By a factor for each of the device's kinds of [`Work`].
    pub(crate) fn scale(&mut self, factors: [f64; 3]) {
        for module in self.modules.values_mut().chain([&mut self.outside]) {
            module.forward = module.forward.scaled(factors);
            module.backward = module.backward.scaled(factors);
        }
        self.gradients *= factors[WorkKind::Streaming as usize];
        self.update *= factors[WorkKind::Streaming as usize];
    }

    fn of(&mut self, path: Option<&str>) -> &mut ModuleTime {
        match path {
            Some(path) => self.modules.entry(path.to_owned()).or_default(),
            None => &mut self.outside,
        }
    }
}

/// The steps that have operators, but for the first, in which the graph was captured.
fn usable_steps(run: &Run, worker: &Worker) -> Vec<StepMember> {
    let job = &run.job;
    let members = job.steps().iter().filter(|step| step.selected && !step.warm_up).flat_map(|step| &step.members);
    let own = members.copied().filter(|member| member.process == worker.process);
    own.filter(|&member| member.step != StepIndex::FIRST && job.profile(member).has_operators).collect()
}

fn fill_ledger<'a>(run: &'a Run, worker: &Worker, root: &str, steps: &[StepMember]) -> Result<Ledger<'a>, Error> {
    let timeline = query::load_timeline(&run.job, worker.process)?;
    let aligned =
        |time: Range<RankTime>| run.job.align(worker.process, time.start)..run.job.align(worker.process, time.end);
    let fixed: Vec<_> = worker.operators.fixed.iter().map(aligned).collect();
    let updates: Vec<_> = worker.operators.updates.iter().map(aligned).collect();
    let products = &worker.operators.products;
    let product_times: Vec<_> = products.iter().map(|product| aligned(product.time.clone())).collect();
    let has_kernels = run.job.process(worker.process).has_kernels();

    let mut ledger = Ledger::default();
    let mut counted_products = BTreeSet::new();
    for (column, &member) in steps.iter().enumerate() {
        let backward_scopes = timeline.scopes(member.step).into_iter().filter(|scope| scope.is_backward);
        let backward: Vec<_> = backward_scopes.map(|scope| scope.time).collect();
        for bar in work_bars(run, timeline, member) {
            let path = bar.module.and_then(|module| path_below(root, module));
            let is_update = position_at(&updates, bar.asked_at).is_some();
            let is_fixed = position_at(&fixed, bar.asked_at).is_some();
            let is_backward = position_at(&backward, bar.asked_at).is_some();
            let account = if path.is_none() && (is_update || (is_fixed && !is_backward)) {
                Account::Update
            } else if is_fixed {
                Account::Gradients
            } else if is_backward {
                Account::Backward(path)
            } else {
                Account::Forward(path)
            };
            let mut charge = |kind: WorkKind, time: Nanos| {
                let times = ledger.times.entry((account, kind)).or_insert_with(|| vec![Time::ZERO; steps.len()]);
                times[column] += time.into();
            };
            let mut rest = length(&bar.time);
            if bar.kind == TimeKind::Host {
                charge(if has_kernels { WorkKind::Launching } else { WorkKind::Interpreter }, rest);
                continue;
            }
            for (position, time) in products_in(&bar, &product_times) {
                charge(products[position].kind, time);
                rest = rest - time;
                if let Account::Forward(path) = account
                    && counted_products.insert(position)
                {
                    *ledger.forward_flops.entry(path).or_default() += products[position].flops.unwrap_or(0.0);
                }
            }
            charge(WorkKind::Streaming, rest);
        }
    }
    Ok(ledger)
}

/// A step's work on the host, and on the device if there is one.
fn work_bars<'a>(run: &Run, timeline: ProcessTimeline<'a>, member: StepMember) -> Vec<Bar<'a>> {
    let marked = query::marked_time(&run.job, member);
    // Kernels may run a whole step after their launch.
    let two_steps = marked.start..marked.end + length(&marked);
    let mut bars = timeline.host_bars(marked);
    bars.extend(timeline.device_bars(two_steps).filter(|bar| bar.step == Some(member.step)));
    bars.retain(|bar| matches!(bar.kind, TimeKind::Compute | TimeKind::Memory | TimeKind::Host));
    bars
}

/// The products that a bar works on, by their positions, each with its part of the bar. A kernel belongs to the product
/// that launched it. A CPU's bar is an outermost operator such as `aten::linear`, which has its products inside.
fn products_in(bar: &Bar, products: &[Range<JobTime>]) -> Vec<(usize, Nanos)> {
    let is_kernel = bar.step.is_some();
    if is_kernel {
        return Vec::from_iter(position_at(products, bar.asked_at).map(|position| (position, length(&bar.time))));
    }
    let first = products.partition_point(|product| product.end <= bar.time.start);
    let past_last = products.partition_point(|product| product.start < bar.time.end);
    (first..past_last).map(|position| (position, length(&intersection(&products[position], &bar.time)))).collect()
}

/// The times are disjoint and in order.
fn position_at(times: &[Range<JobTime>], moment: JobTime) -> Option<usize> {
    let position = times.partition_point(|time| time.end <= moment);
    times.get(position)?.contains(&moment).then_some(position)
}

/// The root itself has the empty path. `None` for a module of another model.
fn path_below<'a>(root: &str, module: &'a str) -> Option<&'a str> {
    let rest = module.strip_prefix(root)?;
    if rest.is_empty() { Some(rest) } else { rest.strip_prefix('.') }
}

/// At least one.
fn model_calls_in_a_step(run: &Run, worker: &Worker, root: &str, steps: &[StepMember]) -> f64 {
    let process = run.job.process(worker.process);
    let calls = worker.operators.model_calls.get(root).map_or(&[][..], Vec::as_slice);
    let count_in =
        |member: &StepMember| calls.iter().filter(|&&time| process.step_at(time) == Some(member.step)).count();
    median(steps.iter().map(|member| count_in(member) as f64)).max(1.0)
}
