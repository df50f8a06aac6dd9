//! What each rank spent on each thing in each step, from the tables.

use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::{Nanos, Table, Tables};

use crate::tables::catalog::{collectives, host, idle, kernels, spans, time};
use crate::tables::input::Input;
use crate::tables::summing::{Key, Label, Row};

/// The kind of time that collectives take, with the waiting in them.
pub(crate) const COMMUNICATION: &str = "communication";

/// The lists of a comparison.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Section {
    Kinds,
    Annotations,
    Operators,
    Kernels,
    Collectives,
}

/// By section, and by the name of the thing.
#[derive(Default)]
pub(crate) struct Spending(BTreeMap<Section, BTreeMap<String, Vec<Entry>>>);

/// Some of what one rank spent on one thing in one step. Entries add up.
pub(crate) struct Entry {
    pub rank: i32,
    pub step: ListedStep,
    pub spent: Spent,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Spent {
    pub time: Nanos,
    pub calls: i64,
}

/// An index among the steps that the lists cover.
#[derive(Clone, Copy)]
pub(crate) struct ListedStep(pub usize);

impl Spending {
    /// Measures one process, in the steps whose numbers are in `listed`.
    pub(super) fn measure(input: &Input, listed: &BTreeMap<i64, ListedStep>) -> Self {
        let mut gatherer = Gatherer { input, listed, spending: Self::default() };
        if input.has_kernels() {
            gatherer.add_kinds_on_device();
        } else {
            gatherer.add_kinds_on_host();
        }
        gatherer.add_spans();
        gatherer.add_collectives();
        gatherer.add_kernels();
        gatherer.spending
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn merge(&mut self, other: Self) {
        for (section, things) in other.0 {
            for (name, entries) in things {
                self.0.entry(section).or_default().entry(name).or_default().extend(entries);
            }
        }
    }

    pub(crate) fn names(&self, section: Section) -> impl Iterator<Item = &str> {
        self.0.get(&section).into_iter().flat_map(BTreeMap::keys).map(String::as_str)
    }

    pub(crate) fn entries(&self, section: Section, name: &str) -> &[Entry] {
        self.0.get(&section).and_then(|things| things.get(name)).map_or(&[], Vec::as_slice)
    }
}

struct Gatherer<'a> {
    input: &'a Input<'a>,
    listed: &'a BTreeMap<i64, ListedStep>,
    spending: Spending,
}

impl Gatherer<'_> {
    fn add_kinds_on_device(&mut self) {
        // A process with several devices has their mean, so that its kinds add up to its step.
        let devices: BTreeSet<_> = self.input.tables.kernels.device.iter().collect();
        let per_device = |time: Nanos| Spent { time: Nanos(time.0 / devices.len() as i64), calls: 0 };
        for Row { labels, figures } in time::measure(self.input, &[Key::Step]) {
            let step = &labels[0];
            self.add(Section::Kinds, step, "compute", per_device(figures.compute_ns));
            self.add(Section::Kinds, step, COMMUNICATION, per_device(figures.exposed_comm_ns));
            self.add(Section::Kinds, step, "memory", per_device(figures.memory_ns));
        }
        for Row { labels, figures } in idle::measure(self.input, &[Key::Step, Key::Cause]) {
            let [step, Label::Text(cause)] = &labels[..] else { continue };
            let kind = match cause.as_str() {
                idle::AFTER_SYNC => "host",
                idle::BETWEEN_KERNELS | idle::QUEUED => "launch",
                idle::UNKNOWN => "idle",
                cause => cause,
            };
            self.add(Section::Kinds, step, kind, per_device(figures.lengths.total()));
        }
    }

    fn add_kinds_on_host(&mut self) {
        for Row { labels, figures } in host::measure(self.input, &[Key::Step, Key::Kind]) {
            let [step, Label::Text(activity)] = &labels[..] else { continue };
            let kind = match activity.as_str() {
                host::OPERATORS => "compute",
                host::COMMUNICATION => COMMUNICATION,
                host::OTHER | host::SYNCHRONIZATION => "host",
                activity => activity,
            };
            self.add(Section::Kinds, step, kind, Spent { time: figures.total, calls: 0 });
        }
    }

    fn add_spans(&mut self) {
        for Row { labels, figures } in spans::annotations(self.input, &[Key::Step, Key::Name]) {
            let [step, Label::Text(name)] = &labels[..] else { continue };
            self.add(Section::Annotations, step, name, Spent { time: figures.host, calls: figures.count });
        }
        for Row { labels, figures } in spans::operators(self.input, &[Key::Step, Key::Name]) {
            let [step, Label::Text(name)] = &labels[..] else { continue };
            self.add(Section::Operators, step, name, Spent { time: figures.self_host, calls: figures.count });
        }
    }

    fn add_collectives(&mut self) {
        for Row { labels, figures } in collectives::measure(self.input, &[Key::Step, Key::Op]) {
            let [step, Label::Text(op)] = &labels[..] else { continue };
            self.add(Section::Collectives, step, op, Spent { time: figures.lengths.total(), calls: figures.count });
        }
    }

    fn add_kernels(&mut self) {
        let in_collectives = kernels_of_collectives(self.input.tables);
        for Row { labels, figures } in kernels::measure(self.input, &[Key::Step, Key::Name, Key::Kind]) {
            let [step, Label::Text(name), Label::Text(kind)] = &labels[..] else { continue };
            let spent = Spent { time: figures.total, calls: figures.count };
            match kind.as_str() {
                // A `light` step's merged kernels have no names.
                "busy" => {}
                // The time of these kernels is listed under their collective's operation already.
                "communication" if in_collectives.contains(name.as_str()) => {}
                // The others wait for other ranks too, so they are compared as collectives are.
                "communication" => self.add(Section::Collectives, step, name, spent),
                _ => self.add(Section::Kernels, step, name, spent),
            }
        }
    }

    /// Does nothing if the step is not listed.
    fn add(&mut self, section: Section, step: &Label<String>, name: &str, spent: Spent) {
        let Label::Number(number) = step else { return };
        let Some(&step) = self.listed.get(number) else { return };
        let entries = self.spending.0.entry(section).or_default().entry(name.to_owned()).or_default();
        entries.push(Entry { rank: self.input.process.rank, step, spent });
    }
}

/// The names of the kernels that carried a collective.
fn kernels_of_collectives(tables: &Tables) -> BTreeSet<&str> {
    let correlations: BTreeSet<i64> = tables.collectives.correlation.iter().flatten().collect();
    let mut names = BTreeSet::new();
    for kernel in tables.kernels.rows() {
        if kernel.correlation.is_some_and(|correlation| correlations.contains(&correlation)) {
            names.insert(&tables.names[kernel.name]);
        }
    }
    names
}
