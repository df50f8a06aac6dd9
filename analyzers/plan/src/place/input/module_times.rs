//! The time that each of a model's modules takes in one pass, from the steps that recorded operators.

use std::collections::BTreeMap;
use std::ops::Range;

use marey_graph::{Bar, Intervals, JobTime, ProcessTimeline, StepIndex, StepMember, TimeKind, length, query};

use crate::base::{Error, Notes, Time, mean, median, refuse};
use crate::measure::{Run, Worker};

#[derive(Clone, Copy, Default)]
pub(super) struct PassTimes {
    pub forward: Time,
    pub backward: Time,
}

impl PassTimes {
    pub(super) fn total(all: impl Iterator<Item = Self>) -> Self {
        let mut total = Self::default();
        for times in all {
            total.forward += times.forward;
            total.backward += times.backward;
        }
        total
    }

    pub(super) fn both(self) -> Time {
        self.forward + self.backward
    }
}

#[derive(Default)]
pub(super) struct ModuleTimes {
    /// By its path below the root, a module's own time without its children's.
    pub modules: BTreeMap<String, PassTimes>,
    /// The loss, and whatever else runs outside the model.
    pub outside: PassTimes,
    /// Adding gradients up, in one pass.
    pub gradients: Time,
    /// The optimizer, in one step.
    pub update: Time,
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
    pub(super) fn measure(run: &Run, worker: &Worker, root: &str, notes: &mut Notes) -> Result<Self, Error> {
        let steps = usable_steps(run, worker);
        let by_account = times_by_account(run, worker, root, &steps)?;

        // Medians of the parts would add up to less than the median step, so means are scaled to that.
        let totals = || (0..steps.len()).map(|column| by_account.values().map(|times| times[column]).sum::<Time>());
        let to_median = median(totals()) / mean(totals()).max(Time::NANOSECOND);

        let forward_passes = model_calls_in_a_step(run, worker, root, &steps);
        let backward_passes = forward_passes.min(worker.load.passes as f64);
        if backward_passes < forward_passes && by_account.keys().any(|account| matches!(account, Account::Backward(_)))
        {
            notes.warn(format!(
                "a step calls {root} {forward_passes} times and has {backward_passes} backward pass(es); a microbatch is \
                 taken as one of each"
            ));
        }

        let mut times = Self::default();
        for (account, in_each_step) in by_account {
            let in_a_step = mean(in_each_step) * to_median;
            match account {
                Account::Forward(path) => times.pass_times(path).forward = in_a_step / forward_passes,
                Account::Backward(path) => times.pass_times(path).backward = in_a_step / backward_passes,
                Account::Gradients => times.gradients = in_a_step / backward_passes,
                Account::Update => times.update = in_a_step,
            }
        }
        if times.modules.is_empty() {
            refuse!(
                "no step after the first has the times of {root}'s modules; record three or more steps at full detail"
            );
        }
        Ok(times)
    }

    fn pass_times(&mut self, path: Option<&str>) -> &mut PassTimes {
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

/// For each account, its time in each of the steps.
fn times_by_account<'a>(
    run: &'a Run,
    worker: &Worker,
    root: &str,
    steps: &[StepMember],
) -> Result<BTreeMap<Account<'a>, Vec<Time>>, Error> {
    let timeline = query::load_timeline(&run.job, worker.process)?;
    let align = |time| run.job.align(worker.process, time);
    let aligned = |times: &Intervals| times.iter().map(|time| align(time.start)..align(time.end)).collect::<Vec<_>>();
    let fixed = aligned(&worker.operators.fixed);
    let updates = aligned(&worker.operators.updates);

    let mut by_account = BTreeMap::new();
    for (column, &member) in steps.iter().enumerate() {
        let backward_scopes = timeline.scopes(member.step).into_iter().filter(|scope| scope.is_backward);
        let backward: Vec<_> = backward_scopes.map(|scope| scope.time).collect();
        for bar in work_bars(run, timeline, member) {
            let path = bar.module.and_then(|module| path_below(root, module));
            let is_update = holds(&updates, bar.asked_at);
            let is_fixed = holds(&fixed, bar.asked_at);
            let is_backward = holds(&backward, bar.asked_at);
            let account = if path.is_none() && (is_update || (is_fixed && !is_backward)) {
                Account::Update
            } else if is_fixed && is_backward {
                Account::Gradients
            } else if is_backward {
                Account::Backward(path)
            } else {
                Account::Forward(path)
            };
            let times = by_account.entry(account).or_insert_with(|| vec![Time::ZERO; steps.len()]);
            times[column] += length(&bar.time).into();
        }
    }
    Ok(by_account)
}

/// A step's work, on the device if there is one.
fn work_bars<'a>(run: &Run, timeline: ProcessTimeline<'a>, member: StepMember) -> Vec<Bar<'a>> {
    let marked = query::marked_time(&run.job, member);
    let mut bars = if run.job.process(member.process).has_kernels() {
        // Kernels may run a whole step after their launch.
        let two_steps = marked.start..marked.end + length(&marked);
        timeline.device_bars(two_steps).filter(|bar| bar.step == Some(member.step)).collect()
    } else {
        timeline.host_bars(marked)
    };
    bars.retain(|bar| matches!(bar.kind, TimeKind::Compute | TimeKind::Memory | TimeKind::Host));
    bars
}

/// The times are disjoint and in order.
fn holds(times: &[Range<JobTime>], moment: JobTime) -> bool {
    times.get(times.partition_point(|time| time.end <= moment)).is_some_and(|time| time.contains(&moment))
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
