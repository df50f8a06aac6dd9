//! Sorting a folder's processes into attempts.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::relations::{SLACK_NS, agree};
use crate::description::process::{HEARTBEAT, Process};

/// Groups processes into attempts, oldest first. Each is ordered by rank, and a rank's recordings by time.
///
/// The processes of one host are joined first, so that jobs which look alike do not swap ranks between their hosts.
pub(super) fn group(mut processes: Vec<Process>) -> Vec<Vec<Process>> {
    processes.sort_by(|a, b| (a.started_ns, &a.name).cmp(&(b.started_ns, &b.name)));
    let mut by_host = BTreeMap::<String, Vec<Members>>::new();
    let mut nodes = Vec::new();
    for rank in recordings_by_rank(processes) {
        match rank.processes[0].host.clone() {
            Some(host) => add_to_one_of(by_host.entry(host).or_default(), rank, |node| node.last_seen_ns),
            None => nodes.push(rank),
        }
    }
    nodes.extend(by_host.into_values().flatten());
    nodes.sort_by_key(|node| (node.processes[0].started_ns, node.processes[0].name.clone()));

    let mut attempts = Vec::new();
    for node in nodes {
        add_to_one_of(&mut attempts, node, |attempt| attempt.latest_end_ns);
    }
    let by_rank = |mut attempt: Members| {
        attempt.processes.sort_by_key(|process| (process.rank, process.started_ns));
        attempt.processes
    };
    attempts.into_iter().map(by_rank).collect()
}

/// Processes that are taken to be of one run of the job.
struct Members {
    /// The earliest is first.
    processes: Vec<Process>,
    ranks: HashSet<i32>,
    job: JobMarks,
    last_seen_ns: i64,
    /// When they were last seen, plus what an unclosed process and another host's clock may add.
    latest_end_ns: i64,
}

/// What the processes of one run have in common.
struct JobMarks {
    job_id: Option<String>,
    restart_count: Option<i64>,
    world_size: Option<i32>,
    rendezvous: Option<String>,
    store_id: Option<String>,
    /// How many recorded launchers or jobs are above the process. A child may inherit its parent's rank, but not this.
    generation: usize,
}

/// Each process with the later recordings that go on from it, oldest first.
fn recordings_by_rank(processes: Vec<Process>) -> Vec<Members> {
    let generations = generations(&processes);
    // Ranks may reach one store by different names, so only a name that some rank 0 has tells jobs apart.
    let leaders = processes.iter().filter(|process| process.rank == 0);
    let stores: HashSet<_> = leaders.filter_map(|process| process.rendezvous.clone()).collect();
    let mut ranks = Vec::<Members>::new();
    let mut index_of = HashMap::<_, usize>::new();
    for (process, generation) in processes.into_iter().zip(generations) {
        let job = JobMarks {
            job_id: process.job_id.clone(),
            restart_count: process.restart_count,
            world_size: process.world_size,
            rendezvous: process.rendezvous.clone().filter(|store| stores.contains(store)),
            store_id: process.store_id.clone(),
            generation,
        };
        // The files that one import read for a rank are its windows.
        let is_known = process.os_process.is_some() || process.source.is_some();
        let identity = (process.os_process.clone(), process.series.clone(), process.rank, process.world_size);
        let members = Members::new(process, job);
        match index_of.get(&identity) {
            Some(&index) if is_known => ranks[index].absorb(members),
            _ => {
                index_of.insert(identity, ranks.len());
                ranks.push(members);
            }
        }
    }
    ranks
}

fn generations(processes: &[Process]) -> Vec<usize> {
    let mut recorded = HashMap::new();
    for process in processes {
        if let Some(os_process) = &process.os_process {
            recorded.insert(os_process.short_name(), process);
        }
    }
    let generation = |process: &Process| {
        let ancestors = process.ancestors.iter().filter_map(|name| recorded.get(name));
        ancestors.filter(|ancestor| !are_peers(ancestor, process)).count()
    };
    processes.iter().map(generation).collect()
}

/// Under Lightning, for one, a rank starts the other ranks of its host.
fn are_peers(a: &Process, b: &Process) -> bool {
    a.world_size.is_some() && a.world_size == b.world_size && a.rank != b.rank
}

/// Adds `new` to the latest group that admits it and had not ended, or else begins another group.
fn add_to_one_of(groups: &mut Vec<Members>, new: Members, end_ns: fn(&Members) -> i64) {
    let admits = |group: &Members| {
        group.job.agrees_with(&new.job)
            && new.processes[0].started_ns.is_none_or(|started| started.0 <= end_ns(group))
            && group.ranks.is_disjoint(&new.ranks)
    };
    let by_store = groups.iter().rposition(|group| group.job.shares_store_with(&new.job) && admits(group));
    match by_store.or_else(|| groups.iter().rposition(admits)) {
        Some(index) => groups[index].absorb(new),
        None => groups.push(new),
    }
}

impl Members {
    fn new(process: Process, job: JobMarks) -> Self {
        let last_seen_ns = process.updated_ns.map_or(i64::MAX, |updated| updated.0);
        let unseen_ns = if process.closed { 0 } else { HEARTBEAT.as_nanos() as i64 };
        let latest_end_ns = last_seen_ns.saturating_add(unseen_ns + SLACK_NS);
        Self { ranks: [process.rank].into(), processes: vec![process], job, last_seen_ns, latest_end_ns }
    }

    fn absorb(&mut self, other: Self) {
        self.processes.extend(other.processes);
        self.ranks.extend(other.ranks);
        self.last_seen_ns = self.last_seen_ns.max(other.last_seen_ns);
        self.latest_end_ns = self.latest_end_ns.max(other.latest_end_ns);
        let job = &mut self.job;
        job.job_id = job.job_id.take().or(other.job.job_id);
        job.restart_count = job.restart_count.or(other.job.restart_count);
        job.world_size = job.world_size.or(other.job.world_size);
        job.rendezvous = job.rendezvous.take().or(other.job.rendezvous);
        job.store_id = job.store_id.take().or(other.job.store_id);
    }
}

impl JobMarks {
    fn agrees_with(&self, other: &Self) -> bool {
        let is_one_job = self.shares_store_with(other)
            || (agree(&self.store_id, &other.store_id)
                && agree(&self.rendezvous, &other.rendezvous)
                && self.generation == other.generation);
        is_one_job
            && agree(&self.job_id, &other.job_id)
            && agree(&self.restart_count, &other.restart_count)
            && agree(&self.world_size, &other.world_size)
    }

    fn shares_store_with(&self, other: &Self) -> bool {
        self.store_id.is_some() && self.store_id == other.store_id
    }
}
