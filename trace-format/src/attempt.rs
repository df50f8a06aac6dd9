//! Telling the runs in one folder apart, and choosing the one that is meant when the user names none.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::folder::Folder;
use crate::names::Names;
use crate::process::{HEARTBEAT, OsProcess, Process};
use crate::schema::Steps;
use crate::table::Table;
use crate::time::{Nanos, RankTime};

/// Allows for clocks that differ between hosts, and for ranks that do not start recording at the same instant.
const SLACK_NS: i64 = 2_000_000_000;

/// Groups processes into attempts, oldest first. Each is ordered by rank, and a rank's recordings by time.
///
/// The processes of one host are joined first, so that jobs which look alike do not swap ranks between their hosts.
pub(crate) fn group(mut processes: Vec<Process>) -> Vec<Vec<Process>> {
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
    /// The same, with what an unclosed process and another host's clock may add.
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
    let mut index_of = HashMap::new();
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
        let members = Members::of(process, job);
        match index_of.get(&identity).copied().filter(|_| is_known) {
            Some(index) => Members::absorb(&mut ranks[index], members),
            None => {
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
        recorded.extend(process.os_process.as_ref().map(|os| (os.short_name(), process)));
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

/// Joins the latest group that admits it and had not ended, or begins another.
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
    fn of(process: Process, job: JobMarks) -> Self {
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

fn agree<T: PartialEq>(a: &Option<T>, b: &Option<T>) -> bool {
    a.is_none() || b.is_none() || a == b
}

/// Whether one attempt was over when another began, rather than a job that ran beside it.
fn ran_before(earlier: &[Process], later: &[Process]) -> bool {
    let (first, second) = (&earlier[0], &later[0]);
    let is_restart =
        first.job_id == second.job_id && first.restart_count.zip(second.restart_count).is_some_and(|it| it.0 < it.1);
    let is_over = last_seen(earlier).zip(first_start(later)).is_none_or(|(end, start)| end <= start);
    // After an `exec` the earlier one's process lives on, as the later one.
    let lives = |process: &Process| process.is_recording() && !later.iter().any(|it| is_same_process(it, process));
    is_restart || (is_over && !earlier.iter().any(lives))
}

fn is_same_process(a: &Process, b: &Process) -> bool {
    a.os_process.is_some() && a.os_process == b.os_process
}

fn first_start(attempt: &[Process]) -> Option<RankTime> {
    attempt.iter().filter_map(|process| process.started_ns).min()
}

fn last_seen(attempt: &[Process]) -> Option<RankTime> {
    attempt.iter().filter_map(|process| process.updated_ns).max()
}

fn descends_from(child: &[Process], parent: &[Process]) -> bool {
    let ancestors: HashSet<_> = child.iter().flat_map(|process| &process.ancestors).collect();
    if ancestors.is_empty() {
        return false;
    }
    let mut names = parent.iter().filter_map(|process| process.os_process.as_ref()).map(OsProcess::short_name);
    names.any(|name| ancestors.contains(&name))
}

/// Whether two attempts began together and have nothing that tells their ranks apart, so that each may hold the other's.
fn may_have_swapped_ranks(a: &[Process], b: &[Process]) -> bool {
    let (first, second) = (&a[0], &b[0]);
    let has_store_id = |attempt: &[Process]| attempt.iter().any(|process| process.store_id.is_some());
    let look_alike = agree(&first.job_id, &second.job_id)
        && agree(&first.restart_count, &second.restart_count)
        && agree(&first.world_size, &second.world_size)
        && agree(&first.rendezvous, &second.rendezvous)
        && !(has_store_id(a) && has_store_id(b));
    if !look_alike || !begins_while_starting(a, b) || !begins_while_starting(b, a) {
        return false;
    }
    let has_several_ranks = |attempt: &[Process]| attempt.iter().any(|process| process.rank != attempt[0].rank);
    let has_one_host = |attempt: &[Process]| attempt.iter().all(|process| process.host == attempt[0].host);
    let have_own_hosts = has_one_host(a) && has_one_host(b) && first.host != second.host;
    (has_several_ranks(a) || has_several_ranks(b)) && !have_own_hosts && !descends_from(a, b) && !descends_from(b, a)
}

/// Whether `attempt` had begun by the time that the last rank of `other` did, and while `other` ran.
fn begins_while_starting(attempt: &[Process], other: &[Process]) -> bool {
    let first_recordings = other.chunk_by(|a, b| a.rank == b.rank).map(|recordings| &recordings[0]);
    let last_start = first_recordings.filter_map(|process| process.started_ns).max();
    let (Some(start), Some(last_start), Some(end)) = (first_start(attempt), last_start, last_seen(other)) else {
        return false;
    };
    start.0 <= last_start.0.saturating_add(SLACK_NS) && start < end
}

/// How much an attempt trained.
struct Training {
    /// Of all ranks, at the pace of the median step, so that set-up and waiting for a child do not count.
    time: Nanos,
    last_step_end: Option<RankTime>,
}

impl Folder {
    /// The attempt to read when the user names none: the latest run that finished a step, else the latest run.
    pub(crate) fn default_attempt(&self) -> usize {
        let with_step = self.runs().find(|&attempt| self.has_finished_step(&self.attempts[attempt]));
        with_step.or_else(|| self.runs().next()).unwrap_or(self.attempts.len() - 1)
    }

    /// The latest run that is recording now.
    pub(crate) fn live_attempt(&self) -> Option<usize> {
        let is_live = |&attempt: &usize| self.attempts[attempt].iter().any(Process::is_recording);
        let mut live = (0..self.attempts.len()).rev().filter(is_live);
        live.clone().find(|&attempt| !self.is_side_job(attempt)).or_else(|| live.next())
    }

    /// The attempts that are runs of the job, latest first.
    pub(crate) fn runs(&self) -> impl Iterator<Item = usize> {
        (0..self.attempts.len()).rev().filter(|&attempt| !self.is_side_job(attempt))
    }

    /// The latest run that was over when this one began. Other jobs may share the folder, so one with its id comes first.
    pub(crate) fn predecessor_of(&self, attempt: usize) -> Option<usize> {
        let own = &self.attempts[attempt];
        let is_earlier_run = |&other: &usize| ran_before(&self.attempts[other], own) && !self.is_side_job(other);
        let has_same_id = |&other: &usize| own[0].job_id.is_some() && self.attempts[other][0].job_id == own[0].job_id;
        let mut earlier = (0..attempt).rev();
        earlier.clone().filter(has_same_id).find(is_earlier_run).or_else(|| earlier.find(is_earlier_run))
    }

    /// Another attempt with which this one may have swapped ranks.
    pub(crate) fn twin_of(&self, attempt: usize) -> Option<usize> {
        let mut others = (0..self.attempts.len()).filter(|&other| other != attempt);
        others.find(|&other| may_have_swapped_ranks(&self.attempts[attempt], &self.attempts[other]))
    }

    /// Such as a probe or an evaluation: a job started it, or ran before and after it, and did more of the training.
    pub(crate) fn is_side_job(&self, attempt: usize) -> bool {
        let mut others = (0..self.attempts.len()).filter(|&other| other != attempt);
        others.any(|other| self.is_beside(&self.attempts[attempt], &self.attempts[other]))
    }

    fn is_beside(&self, side: &[Process], job: &[Process]) -> bool {
        let is_child = descends_from(side, job);
        let is_enclosed = first_start(job) < first_start(side)
            && last_seen(side) < last_seen(job)
            && !side.iter().any(Process::is_recording)
            && !descends_from(job, side);
        if !is_child && !is_enclosed {
            return false;
        }
        let (own, theirs) = (self.training(side), self.training(job));
        if !is_child {
            return theirs.last_step_end > last_seen(side) && own.time < theirs.time;
        }
        if theirs.last_step_end > first_start(side) {
            // The parent went on training. Only a launcher that tries a few steps of its own does far less of it.
            return own.time.0 / 2 < theirs.time.0;
        }
        // A job may also end by starting its own next part.
        let is_next_part = side[0].resumed || !agree(&side[0].job_id, &job[0].job_id);
        !is_next_part && own.time < theirs.time
    }

    /// Ranks keep step with each other, so only the first is read.
    fn training(&self, attempt: &[Process]) -> Training {
        let mut lengths = Vec::new();
        let mut last_step_end = None;
        for process in attempt.iter().take_while(|process| process.rank == attempt[0].rank) {
            let steps = self.reader(process).table::<Steps>(&mut Names::default());
            for step in steps.rows() {
                let length = step.duration_ns.unwrap_or_default();
                last_step_end = last_step_end.max(Some(step.start_ns + length));
                lengths.push(length);
            }
        }
        // The first step holds the set-up.
        let steady = lengths.get_mut(1..).unwrap_or_default();
        steady.sort_unstable();
        let median = steady.get(steady.len().saturating_sub(1) / 2).copied().unwrap_or_default();
        let ranks = attempt.chunk_by(|a, b| a.rank == b.rank).count();
        Training { time: Nanos(median.0.saturating_mul((steady.len() * ranks) as i64)), last_step_end }
    }
}
