//! One side of a comparison: its steady steps, and what each rank spent on each thing in them.

use std::collections::{BTreeMap, BTreeSet};

use marey_format::Trace;
use marey_format::internal::{Nanos, Table, words};
use marey_graph::{Error, Job, Selection};

use super::setup::Setup;
use crate::tables::groups::{Key, Label, Rows};
use crate::tables::view::{View, each_view};
use crate::tables::{collectives, host, idle, kernels, operators, time};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Section {
    Kinds,
    Annotations,
    Operators,
    Kernels,
    Collectives,
}

/// One rank's time on one thing in one step.
pub(super) struct Use {
    pub rank: i32,
    /// Index into [`Run::durations`].
    pub step: usize,
    pub time: Nanos,
    pub calls: i64,
}

type Uses = BTreeMap<Section, BTreeMap<String, Vec<Use>>>;

/// One run, or several of the same job, one after another.
#[derive(Default)]
pub(super) struct Run {
    pub durations: Vec<Nanos>,
    /// How many of those steps each run has.
    pub lengths: Vec<usize>,
    pub ranks: BTreeSet<i32>,
    pub uses: Uses,
    pub setup: Setup,
    pub warnings: Vec<String>,
    is_light: bool,
    has_device_work: bool,
}

impl Run {
    pub(super) fn of(trace: &Trace, selection: &Selection) -> Result<Self, Error> {
        let (mut steps, mut warnings) = {
            let job = Job::new(trace, selection)?;
            let numbers = job.steady_steps().map(|step| step.number);
            (numbers.zip(job.steady_durations(&job.recorded)).collect::<Vec<_>>(), job.warnings.texts())
        };
        // A `light` recording has a few `full` steps, which recording makes slower.
        let light = light_steps(trace)?;
        let is_light = 2 * steps.iter().filter(|(number, _)| light.contains(number)).count() >= steps.len();
        let all = steps.len();
        steps.retain(|(number, _)| light.contains(number) == is_light);
        if !is_light && steps.len() < all {
            warnings.push(format!("{} `light` step(s) are left out, because most are `full`", all - steps.len()));
        }

        let places: BTreeMap<i64, usize> = steps.iter().enumerate().map(|(place, step)| (step.0, place)).collect();
        let look = |view: &View| (view.process.rank, uses_in(view, &places), Setup::of(view), view.has_device_work());
        let mut run = Self {
            lengths: vec![steps.len()],
            durations: steps.into_iter().map(|step| step.1).collect(),
            warnings,
            is_light,
            ..Self::default()
        };
        // The job's warnings include the trace's, and the tables' own are about figures that are not shown here.
        for (rank, uses, setup, has_device_work) in each_view(trace, selection, look)?.0 {
            run.ranks.extend((!uses.is_empty()).then_some(rank));
            run.setup.merge(setup);
            run.has_device_work |= has_device_work;
            run.add_uses(uses, 0);
        }
        run.setup.describe_run(run.ranks.len(), is_light, run.has_device_work);
        Ok(run)
    }

    pub(super) fn append(&mut self, mut other: Self) {
        self.add_uses(other.uses, self.durations.len());
        self.durations.append(&mut other.durations);
        self.lengths.append(&mut other.lengths);
        self.ranks.append(&mut other.ranks);
        self.setup.merge(other.setup);
        other.warnings.retain(|warning| !self.warnings.contains(warning));
        self.warnings.append(&mut other.warnings);
        self.is_light |= other.is_light;
        self.has_device_work |= other.has_device_work;
    }

    fn add_uses(&mut self, uses: Uses, first_step: usize) {
        for (section, things) in uses {
            for (name, uses) in things {
                let moved = uses.into_iter().map(|one| Use { step: first_step + one.step, ..one });
                self.uses.entry(section).or_default().entry(name).or_default().extend(moved);
            }
        }
    }
}

fn light_steps(trace: &Trace) -> Result<BTreeSet<i64>, Error> {
    let mut light = BTreeSet::new();
    for batch in trace.batches("steps")?.0 {
        let mut steps = marey_format::internal::Steps::default();
        if steps.append(&batch, &mut Default::default()).is_ok() {
            light.extend(steps.rows().filter(|row| row.detail == Some(words::LIGHT)).filter_map(|row| row.step));
        }
    }
    Ok(light)
}

impl Section {
    /// Why these cannot be compared: what one run did not record would look like a change.
    pub(super) fn gap_between(self, before: &Run, after: &Run) -> Option<&'static str> {
        let (detail, devices) = (before.is_light != after.is_light, before.has_device_work != after.has_device_work);
        match self {
            Self::Kinds | Self::Operators | Self::Kernels if detail => {
                Some("kinds, operators and kernels are not compared, because only one run has `full` steps")
            }
            Self::Kinds | Self::Kernels if devices => {
                Some("kinds and kernels are not compared, because only one run has device work")
            }
            _ => None,
        }
    }
}

struct Gatherer<'a> {
    rank: i32,
    places: &'a BTreeMap<i64, usize>,
    uses: Uses,
}

impl Gatherer<'_> {
    fn add(&mut self, section: Section, step: &Label<String>, name: &str, time: Nanos, calls: i64) {
        if let Label::Number(number) = step
            && let Some(&step) = self.places.get(number)
        {
            let uses = self.uses.entry(section).or_default().entry(name.to_owned()).or_default();
            uses.push(Use { rank: self.rank, step, time, calls });
        }
    }

    /// Of rows by step and one more key.
    fn add_all<M>(&mut self, section: Section, rows: Rows<M>, figures: impl Fn(&M) -> (Nanos, i64)) {
        for (labels, measure) in rows {
            if let [step, Label::Text(name)] = &labels[..] {
                let (time, calls) = figures(&measure);
                self.add(section, step, name, time, calls);
            }
        }
    }
}

fn uses_in(view: &View, places: &BTreeMap<i64, usize>) -> Uses {
    let mut all = Gatherer { rank: view.process.rank, places, uses: Uses::new() };
    let [by_name, by_kind] = [Key::Name, Key::Kind].map(|key| [Key::Step, key]);
    if view.has_device_work() {
        // A process with several devices has their mean, so that its kinds add up to its step.
        let devices = view.tables.kernels.device.iter().collect::<BTreeSet<_>>().len() as i64;
        let mut add = |step: &Label<String>, kind: &str, time: Nanos| {
            all.add(Section::Kinds, step, kind, Nanos(time.0 / devices), 0);
        };
        for (labels, split) in time::measure(view, &[Key::Step]) {
            add(&labels[0], "compute", split.compute_ns);
            add(&labels[0], "communication", split.exposed_comm_ns);
            add(&labels[0], "memory", split.memory_ns);
        }
        for (labels, gaps) in idle::measure(view, &by_kind) {
            let Label::Text(cause) = &labels[1] else { continue };
            let kind = match cause.as_str() {
                "after_sync" => "host",
                "between_kernels" | "queued" => "launch",
                "unknown" => "idle",
                cause => cause,
            };
            add(&labels[0], kind, gaps.0.total());
        }
    } else {
        for (labels, spent) in host::measure(view, &by_kind) {
            let Label::Text(activity) = &labels[1] else { continue };
            let kind = match activity.as_str() {
                "operators" => "compute",
                "other" | "synchronization" => "host",
                activity => activity,
            };
            all.add(Section::Kinds, &labels[0], kind, spent.0, 0);
        }
    }
    all.add_all(Section::Annotations, operators::annotations(view, &by_name), |it| (it.host, it.count));
    all.add_all(Section::Operators, operators::operators(view, &by_name), |it| (it.self_host, it.count));
    all.add_all(Section::Collectives, collectives::measure(view, &by_kind), |it| (it.lengths.total(), it.count));
    // Communication kernels wait for other ranks, so they are compared as collectives are.
    for (labels, runs) in kernels::measure(view, &[Key::Step, Key::Name, Key::Kind]) {
        if let [step, Label::Text(name), Label::Text(kind)] = &labels[..] {
            let is_collective = ["nccl", "rccl"].iter().any(|library| name.to_lowercase().contains(library));
            match kind.as_str() {
                "busy" => {}
                "communication" if is_collective => {}
                "communication" => all.add(Section::Collectives, step, name, runs.total, runs.count),
                _ => all.add(Section::Kernels, step, name, runs.total, runs.count),
            }
        }
    }
    all.uses
}
