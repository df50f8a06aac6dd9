//! What each rank spent on each thing in each step, from the tables.

use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::{Nanos, Table};

use crate::tables::groups::{Key, Label, Rows};
use crate::tables::view::View;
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
    /// Index among the steps that the lists cover.
    pub step: usize,
    pub time: Nanos,
    pub calls: i64,
}

pub(super) type Uses = BTreeMap<Section, BTreeMap<String, Vec<Use>>>;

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

/// `places` gives the index of each step that counts, by its number.
pub(super) fn uses_in(view: &View, places: &BTreeMap<i64, usize>) -> Uses {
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
    let carriers = kernels_of_collectives(view);
    for (labels, runs) in kernels::measure(view, &[Key::Step, Key::Name, Key::Kind]) {
        if let [step, Label::Text(name), Label::Text(kind)] = &labels[..] {
            match kind.as_str() {
                "busy" => {}
                "communication" if carriers.contains(name.as_str()) => {}
                "communication" => all.add(Section::Collectives, step, name, runs.total, runs.count),
                _ => all.add(Section::Kernels, step, name, runs.total, runs.count),
            }
        }
    }
    all.uses
}

/// The names of the kernels that carried a collective. Their time is listed under its operation already.
fn kernels_of_collectives<'a>(view: &View<'a>) -> BTreeSet<&'a str> {
    let tables = view.tables;
    let correlations: BTreeSet<i64> = tables.collectives.correlation.iter().flatten().collect();
    let mut names = BTreeSet::new();
    for kernel in tables.kernels.rows() {
        if kernel.correlation.is_some_and(|correlation| correlations.contains(&correlation)) {
            names.insert(&tables.names[kernel.name]);
        }
    }
    names
}
