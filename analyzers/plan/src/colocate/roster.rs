//! The jobs in question, gathered from the traces and the tables.

use std::collections::BTreeMap;

use marey_graph::index_types;
use typed_index_collections::TiVec;

use super::request::{ColocateRequest, JobRow};
use super::solo::Solo;
use crate::base::{Bytes, Error, Notes, check_count, refuse};

const MOST_JOBS: usize = 200;
const MOST_WORKERS: i64 = 1024;

pub(super) struct Roster {
    /// In the order in which the request first names them.
    pub jobs: TiVec<JobId, Job>,
    ids: BTreeMap<String, JobId>,
}

index_types! {
    pub(super) struct JobId;
}

#[derive(Clone, Debug, Default)]
pub(super) struct Job {
    pub name: String,
    pub solo: Option<Solo>,
    /// Each takes one GPU.
    pub workers: i64,
    pub memory: Option<Bytes>,
    /// What the step grows by, as a share of itself, if the workers are on several nodes.
    pub spread_cost: Option<f64>,
    /// Whether the job is to be given GPUs.
    pub is_wanted: bool,
    /// The job's row in the table of jobs.
    pub origin: Option<String>,
}

impl Roster {
    /// `solos` are in the order of the request's solo runs.
    pub(super) fn new(request: &ColocateRequest, solos: &[Solo], notes: &mut Notes) -> Result<Self, Error> {
        let mut roster = Self { jobs: TiVec::new(), ids: BTreeMap::new() };
        for name in names_in(request) {
            if !roster.ids.contains_key(name) {
                let job = Job { name: name.clone(), workers: 1, is_wanted: request.jobs.is_empty(), ..Job::default() };
                roster.ids.insert(name.clone(), roster.jobs.push_and_get_key(job));
            }
        }
        if !(1..=MOST_JOBS).contains(&roster.jobs.len()) {
            refuse!("there are {} jobs; give traces or measured pairs of 1 to {MOST_JOBS}", roster.jobs.len());
        }
        roster.warn_of_similar_names(notes);
        for (name, &solo) in request.solo.iter().zip(solos) {
            roster.add_trace(name, solo)?;
        }
        for row in &request.jobs {
            roster.add_row(row)?;
        }
        for job in &roster.jobs {
            check_count(&format!("number of GPUs of {}", job.name), job.workers, MOST_WORKERS)?;
        }
        Ok(roster)
    }

    /// For a name that is in the request.
    pub(super) fn id(&self, name: &str) -> JobId {
        self.ids[name]
    }

    pub(super) fn wanted(&self) -> Vec<JobId> {
        self.jobs.keys().filter(|&job| self.jobs[job].is_wanted).collect()
    }

    fn add_trace(&mut self, name: &str, solo: Solo) -> Result<(), Error> {
        let job = &mut self.jobs[self.ids[name]];
        if job.solo.is_some() {
            refuse!("two traces are named {name}; name each, as in bert=runs/a");
        }
        job.solo = Some(solo);
        job.workers = solo.workers;
        job.memory = solo.memory;
        Ok(())
    }

    /// What a row says goes before what a trace says.
    fn add_row(&mut self, row: &JobRow) -> Result<(), Error> {
        let job = &mut self.jobs[self.ids[&row.job]];
        if job.is_wanted {
            refuse!("{}: {} is listed twice; give each copy a name of its own", row.origin, row.job);
        }
        if let Some(slowdown) = row.network_slowdown
            && !(1.0..=1e3).contains(&slowdown)
        {
            refuse!("{}: network_slowdown is {slowdown}; it must be from 1 to 1,000", row.origin);
        }
        job.is_wanted = true;
        job.workers = row.gpus.unwrap_or(job.workers);
        job.memory = row.memory_bytes.or(job.memory);
        job.spread_cost = row.network_slowdown.map(|slowdown| slowdown - 1.0);
        job.origin = Some(row.origin.clone());
        Ok(())
    }

    fn warn_of_similar_names(&self, notes: &mut Notes) {
        let mut spellings = BTreeMap::new();
        for job in &self.jobs {
            let plain = job.name.to_lowercase().replace(char::is_whitespace, "");
            if let Some(other) = spellings.insert(plain, &job.name) {
                notes.warn(format!("{other:?} and {:?} count as two jobs; spell them alike if they are one", job.name));
            }
        }
    }
}

fn names_in(request: &ColocateRequest) -> Vec<&String> {
    let mut names: Vec<_> = request.solo.iter().collect();
    names.extend(request.pairs.iter().flat_map(|row| [&row.job, &row.partner]));
    names.extend(request.shared.iter().flat_map(|run| [&run.job, &run.partner]));
    names.extend(request.jobs.iter().map(|row| &row.job));
    names
}
