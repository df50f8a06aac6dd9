//! Where and how each run was made: hosts, devices, versions, and what was recorded.

use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::{Process, Tables, words};

use crate::diff::result::Difference;

const HOSTS: &str = "hosts";
const DEVICES: &str = "devices";
const BACKENDS: &str = "backends";
const RECORDER: &str = "recorder";
const DETAIL: &str = "detail";
const STACKS: &str = "Python stacks";
const DEVICE_WORK: &str = "device work";
const WORLD_SIZE: &str = "world size";
const RANKS: &str = "ranks compared";
const BATCH_SIZE: &str = "batch size";

/// If one of these differs, the steps are other work, or recording costs them another amount.
const MUST_AGREE: [&str; 7] = [RECORDER, DETAIL, STACKS, DEVICE_WORK, WORLD_SIZE, RANKS, BATCH_SIZE];
/// Ranks may differ in these two of those. In the others, not even the runs of one side may differ.
const MAY_DIFFER_BY_RANK: [&str; 2] = [STACKS, BATCH_SIZE];

/// Each fact's values over all ranks, by its name.
#[derive(Default)]
pub(crate) struct Setup(BTreeMap<String, BTreeSet<String>>);

impl Setup {
    pub(super) fn of_process(process: &Process, tables: &Tables) -> Self {
        let mut setup = Self::default();
        setup.add(RECORDER, [process.source.as_ref().map_or("marey", |source| &source.format)]);
        setup.add(STACKS, [yes_or_no(tables.spans.kind.iter().any(|kind| kind == words::PYTHON))]);
        setup.add(WORLD_SIZE, process.world_size);
        setup.add(BATCH_SIZE, process.batch_size);
        setup.add(HOSTS, &process.host);
        setup.add(DEVICES, process.devices.iter().filter_map(|device| device.name.as_ref()));
        setup.add(BACKENDS, process.groups.values().filter_map(|group| group.backend.as_ref()));
        for (name, version) in &process.versions {
            setup.add(&format!("{name} version"), [version]);
        }
        for (name, value) in &process.environment {
            if name != "LOCAL_RANK" {
                setup.add(&format!("${name}"), [value]);
            }
        }
        setup
    }

    /// Adds the facts that no single process shows.
    pub(super) fn describe_run(&mut self, rank_count: usize, is_light: bool, has_kernels: bool) {
        self.add(RANKS, [rank_count]);
        self.add(DETAIL, [if is_light { "light" } else { "full" }]);
        self.add(DEVICE_WORK, [yes_or_no(has_kernels)]);
    }

    pub(super) fn merge(&mut self, other: &Self) {
        for (name, values) in &other.0 {
            self.add(name, values);
        }
    }

    pub(crate) fn has_same_machine(&self, other: &Self) -> bool {
        self.0.get(HOSTS) == other.0.get(HOSTS) && self.0.get(DEVICES) == other.0.get(DEVICES)
    }

    fn add(&mut self, name: &str, values: impl IntoIterator<Item = impl ToString>) {
        self.0.entry(name.to_owned()).or_default().extend(values.into_iter().map(|value| value.to_string()));
    }

    fn values(&self, name: &str) -> Vec<String> {
        self.0.get(name).into_iter().flatten().cloned().collect()
    }
}

pub(super) fn differences(before: &Setup, after: &Setup) -> Vec<Difference> {
    let names: BTreeSet<&str> = before.0.keys().chain(after.0.keys()).map(String::as_str).collect();
    let mut differences = Vec::new();
    for name in names {
        let before = before.values(name);
        let after = after.values(name);
        let prevents_comparison = MUST_AGREE.contains(&name) && !before.is_empty() && !after.is_empty();
        let differs_within_side = prevents_comparison && before.len() > 1 && !MAY_DIFFER_BY_RANK.contains(&name);
        if before != after || differs_within_side {
            differences.push(Difference { name: name.to_owned(), before, after, prevents_comparison });
        }
    }
    differences
}

fn yes_or_no(fact: bool) -> &'static str {
    if fact { "yes" } else { "no" }
}
