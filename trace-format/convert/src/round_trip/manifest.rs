//! The member of an exported JSON file that describes its processes.

use std::collections::BTreeMap;

use marey_format::internal::{Group, Process};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

pub(crate) const KEY: &str = "mareyExport";
pub(crate) const VERSION: u64 = 1;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Manifest {
    version: u64,
    /// An event names its process by its place here.
    processes: Vec<Described>,
    /// Each once, or a job's size would count twice over.
    groups: Vec<Group>,
    #[serde(skip)]
    places: FxHashMap<GroupKey, usize>,
}

type GroupKey = (std::sync::Arc<[i32]>, Option<String>, Option<String>);

#[derive(Serialize, Deserialize)]
struct Described {
    process: Process,
    /// Places in the manifest's list.
    groups: BTreeMap<String, usize>,
    /// As text, because a tool that reformats the file may round a number this large.
    clock_origin_ns: Option<String>,
}

impl Manifest {
    pub(crate) fn new() -> Self {
        Self { version: VERSION, ..Self::default() }
    }

    /// Returns its place.
    pub(crate) fn add(&mut self, mut process: Process) -> usize {
        let mut groups = BTreeMap::new();
        for (name, group) in std::mem::take(&mut process.groups) {
            let key = (group.ranks.clone(), group.backend.clone(), group.description.clone());
            let place = *self.places.entry(key).or_insert(self.groups.len());
            if place == self.groups.len() {
                self.groups.push(group);
            }
            groups.insert(name, place);
        }
        let clock_origin_ns = process.clock_origin_ns.take().map(|origin| origin.to_string());
        // The file holds one attempt, whatever its processes' lifetimes were.
        let process = Process { started_ns: None, updated_ns: None, spool: None, ..process };
        self.processes.push(Described { process, groups, clock_origin_ns });
        self.processes.len() - 1
    }

    pub(crate) fn processes(&self) -> impl Iterator<Item = Process> {
        self.processes.iter().map(|Described { process, groups, clock_origin_ns }| {
            let groups = groups.iter().filter_map(|(name, &at)| Some((name.clone(), self.groups.get(at)?.clone())));
            let clock_origin_ns = clock_origin_ns.as_ref().and_then(|origin| origin.parse().ok());
            Process { groups: groups.collect(), clock_origin_ns, ..process.clone() }
        })
    }
}
