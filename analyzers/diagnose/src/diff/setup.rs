//! Where and how each run was made: hosts, devices, versions, and what was recorded.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display, Formatter};

use marey_format::internal::words;
use serde::Serialize;

use crate::tables::view::View;

const HOSTS: &str = "hosts";
const DEVICES: &str = "devices";
const RECORDER: &str = "recorder";
const DETAIL: &str = "detail";
const STACKS: &str = "Python stacks";
const DEVICE_WORK: &str = "device work";
const WORLD_SIZE: &str = "world size";
const RANKS: &str = "ranks compared";
const BATCH_SIZE: &str = "batch size";

/// If one of these differs, the steps are other work, or recording costs them another amount.
const MUST_AGREE: [&str; 7] = [RECORDER, DETAIL, STACKS, DEVICE_WORK, WORLD_SIZE, RANKS, BATCH_SIZE];

/// Each fact's values over all ranks.
#[derive(Default)]
pub(super) struct Setup(BTreeMap<String, BTreeSet<String>>);

#[derive(Debug, Serialize)]
pub struct Difference {
    pub name: String,
    /// Empty if the run does not say.
    pub before: Vec<String>,
    pub after: Vec<String>,
    pub prevents_comparison: bool,
}

impl Setup {
    pub(super) fn of(view: &View) -> Self {
        let (process, mut setup) = (view.process, Self::default());
        setup.add(RECORDER, [process.source.as_ref().map_or("marey", |source| &source.format)]);
        setup.add(STACKS, [yes_or_no(view.tables.spans.kind.iter().any(|kind| kind == words::PYTHON))]);
        setup.add(WORLD_SIZE, process.world_size);
        setup.add(BATCH_SIZE, process.batch_size);
        setup.add(HOSTS, &process.host);
        setup.add(DEVICES, process.devices.iter().filter_map(|device| device.name.as_ref()));
        setup.add("backends", process.groups.values().filter_map(|group| group.backend.as_ref()));
        process.versions.iter().for_each(|(name, version)| setup.add(&format!("{name} version"), [version]));
        let settings = process.environment.iter().filter(|(name, _)| *name != "LOCAL_RANK");
        settings.for_each(|(name, value)| setup.add(&format!("${name}"), [value]));
        setup
    }

    pub(super) fn describe_run(&mut self, ranks: usize, is_light: bool, has_device_work: bool) {
        self.add(RANKS, [ranks]);
        self.add(DETAIL, [if is_light { "light" } else { "full" }]);
        self.add(DEVICE_WORK, [yes_or_no(has_device_work)]);
    }

    pub(super) fn merge(&mut self, other: &Self) {
        for (name, values) in &other.0 {
            self.add(name, values);
        }
    }

    pub(super) fn has_machine_of(&self, other: &Self) -> bool {
        [HOSTS, DEVICES].into_iter().all(|name| self.0.get(name) == other.0.get(name))
    }

    fn add(&mut self, name: &str, values: impl IntoIterator<Item = impl ToString>) {
        self.0.entry(name.to_owned()).or_default().extend(values.into_iter().map(|value| value.to_string()));
    }
}

fn yes_or_no(fact: bool) -> &'static str {
    if fact { "yes" } else { "no" }
}

pub(super) fn differences(before: &Setup, after: &Setup) -> Vec<Difference> {
    let names: BTreeSet<_> = before.0.keys().chain(after.0.keys()).collect();
    let difference = |name: &String| {
        let [before, after] = [before, after].map(|it| Vec::from_iter(it.0.get(name).into_iter().flatten().cloned()));
        let prevents_comparison = MUST_AGREE.contains(&name.as_str()) && !before.is_empty() && !after.is_empty();
        // Ranks may differ in these two, but the runs of one side may not differ in the others.
        let is_mixed = prevents_comparison && before.len() > 1 && ![STACKS, BATCH_SIZE].contains(&name.as_str());
        (before != after || is_mixed).then(|| Difference { name: name.clone(), before, after, prevents_comparison })
    };
    names.into_iter().filter_map(difference).collect()
}

impl Display for Difference {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        const SHOWN: usize = 4;
        let list = |own: &[String], other: &[String]| {
            let (shared, only): (Vec<_>, Vec<_>) = own.iter().cloned().partition(|value| other.contains(value));
            let rest = shared.len() + only.len().saturating_sub(SHOWN);
            match (only[..only.len().min(SHOWN)].join(", "), rest) {
                (_, 0) if only.is_empty() => "not given".to_owned(),
                (shown, 0) => shown,
                (_, _) if only.is_empty() => format!("{rest} in common"),
                (shown, _) => format!("{shown} and {rest} more"),
            }
        };
        write!(
            out,
            "{} ({} before, {} after)",
            self.name,
            list(&self.before, &self.after),
            list(&self.after, &self.before)
        )
    }
}
