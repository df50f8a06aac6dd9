//! The jobs in question, and all that is known of each pair of them.

use std::collections::BTreeMap;

use super::interference::{Surprise, complete, family_of};
use super::solo::Solo;
use super::{ColocateRequest, Pair, Source};
use crate::base::config::check_count;
use crate::{Error, Notes, mean, refuse};

const MOST_JOBS: usize = 200;
const MOST_WORKERS: i64 = 1024;
/// Noise can make a shared job seem a little faster than it is alone, and no more.
const MOST_SPEED: f64 = 1.25;
const LEAST_SPEED: f64 = 0.02;
/// For a pair with no traces, until measurements say otherwise.
const USUAL_SPEED: f64 = 0.6;
/// Jobs also evict each other's caches, so an estimate from traces is more often too high than too low.
const ESTIMATE_MARGIN: f64 = 0.15;

#[derive(Clone, Debug, Default)]
pub(super) struct Job {
    pub name: String,
    pub solo: Option<Solo>,
    pub workers: i64,
    pub memory_bytes: Option<f64>,
    pub spread_cost: Option<f64>,
    /// Whether it is to be given a GPU.
    pub is_wanted: bool,
    /// Its row in the table of jobs.
    origin: Option<String>,
}

pub(super) struct Roster {
    pub jobs: Vec<Job>,
    /// By job and partner.
    pub pairs: Vec<Vec<Pair>>,
}

impl Roster {
    /// `shared` has the step time of each of the request's shared runs.
    pub(super) fn of(
        request: &ColocateRequest,
        solos: Vec<Solo>,
        shared: &[f64],
        capacity: Option<f64>,
        notes: &mut Notes,
    ) -> Result<Self, Error> {
        let (mut jobs, mut numbers) = (Vec::<Job>::new(), BTreeMap::new());
        let in_pairs = request
            .pairs
            .iter()
            .flat_map(|it| [&it.job, &it.partner])
            .chain(request.shared.iter().flat_map(|it| [&it.0, &it.1]));
        for name in request.solo.iter().chain(in_pairs).chain(request.jobs.iter().map(|it| &it.job)) {
            if *numbers.entry(name.as_str()).or_insert(jobs.len()) == jobs.len() {
                jobs.push(Job { name: name.clone(), workers: 1, is_wanted: request.jobs.is_empty(), ..Job::default() });
            }
        }
        if !(1..=MOST_JOBS).contains(&jobs.len()) {
            refuse!("there are {} jobs; give traces or measured pairs of 1 to {MOST_JOBS}", jobs.len());
        }
        warn_of_twins(&jobs, notes);
        for (name, solo) in request.solo.iter().zip(solos) {
            let job = &mut jobs[numbers[name.as_str()]];
            if job.solo.replace(solo).is_some() {
                refuse!("two traces are named {name}; name each, as in bert=runs/a");
            }
            (job.workers, job.memory_bytes) = (solo.workers, solo.memory_bytes);
        }
        for row in &request.jobs {
            let job = &mut jobs[numbers[row.job.as_str()]];
            if std::mem::replace(&mut job.is_wanted, true) {
                refuse!("{}: {} is listed twice; give each copy a name of its own", row.origin, row.job);
            }
            if let Some(slowdown) = row.network_slowdown.filter(|it| !(1.0..=1e3).contains(it)) {
                refuse!("{}: network_slowdown is {slowdown}; it must be from 1 to 1,000", row.origin);
            }
            (job.workers, job.memory_bytes) = (row.gpus.unwrap_or(job.workers), row.memory_bytes.or(job.memory_bytes));
            job.origin = Some(row.origin.clone());
            job.spread_cost = row.network_slowdown.map(|slowdown| slowdown - 1.0);
        }
        jobs.iter()
            .try_for_each(|job| check_count(&format!("number of GPUs of {}", job.name), job.workers, MOST_WORKERS))?;

        let (mut measured, mut unfit) = (BTreeMap::<_, Vec<f64>>::new(), Vec::new());
        let mut note = |job: &str, partner: &str, speed: f64, origin: &str| {
            if !(speed > 0.0 && speed <= MOST_SPEED) {
                refuse!(
                    "{origin}: the speed of {job} beside {partner} is {speed}; it is a share of its speed alone, so it must be \
                     above 0 and about 1 at most"
                );
            }
            measured.entry((numbers[job], numbers[partner])).or_default().push(speed);
            Ok(())
        };
        for row in &request.pairs {
            match (row.fits, row.speed) {
                (Some(false), _) => unfit.push((numbers[row.job.as_str()], numbers[row.partner.as_str()])),
                (_, Some(speed)) => note(&row.job, &row.partner, speed, &row.origin)?,
                (_, None) => refuse!("{}: it has no speed; give one, or `no` in a column `fits`", row.origin),
            }
        }
        for ((job, partner), step_ns) in request.shared.iter().zip(shared) {
            let Some(solo) = jobs[numbers[job.as_str()]].solo else {
                refuse!("{job} has a shared run, and no trace of it alone to compare with")
            };
            note(job, partner, solo.step_ns / step_ns, "by its traces")?;
        }
        let mut pairs = fill(&jobs, &measured, notes)?;
        for (job, row) in pairs.iter_mut().enumerate() {
            for (partner, pair) in row.iter_mut().enumerate() {
                let needed = jobs[job].memory_bytes.zip(jobs[partner].memory_bytes).map(|(a, b)| a + b);
                pair.fits = needed.zip(capacity).map(|(needed, capacity)| needed <= capacity);
            }
        }
        unfit.into_iter().for_each(|(a, b)| (pairs[a][b].fits, pairs[b][a].fits) = (Some(false), Some(false)));
        Ok(Self { jobs, pairs })
    }
}

fn warn_of_twins(jobs: &[Job], notes: &mut Notes) {
    let mut spellings = BTreeMap::new();
    for job in jobs {
        if let Some(other) = spellings.insert(job.name.to_lowercase().replace(char::is_whitespace, ""), &job.name) {
            notes.warn(format!("{other:?} and {:?} count as two jobs; spell them alike if they are one", job.name));
        }
    }
}

fn fill(
    jobs: &[Job],
    measured: &BTreeMap<(usize, usize), Vec<f64>>,
    notes: &mut Notes,
) -> Result<Vec<Vec<Pair>>, Error> {
    let estimate = |job: usize, partner: usize| Some(jobs[job].solo?.beside(&jobs[partner].solo?));
    let expected = |job, partner| estimate(job, partner).map_or(USUAL_SPEED, |[at_random, _]| at_random);
    let mut is_probed = vec![false; jobs.len()];
    measured.keys().for_each(|&(job, partner)| (is_probed[job], is_probed[partner]) = (true, true));
    if let Some((job, _)) = jobs.iter().zip(&is_probed).find(|(job, is_probed)| job.solo.is_none() && !**is_probed) {
        let place = job.origin.as_ref().map_or(String::new(), |origin| format!("{origin}: "));
        refuse!("{place}nothing is known of the job {}; give a trace of it, or a measured pair", job.name);
    }
    let mut known = BTreeMap::new();
    let mut family = |job: &Job| {
        let count = known.len();
        *known.entry(family_of(&job.name).to_owned()).or_insert(count)
    };
    let surprise = |(&(job, partner), speeds): (&(usize, usize), &Vec<f64>)| Surprise {
        job,
        partner,
        by: mean(speeds.iter().copied()) - expected(job, partner),
    };
    let learned =
        complete(&jobs.iter().map(&mut family).collect::<Vec<_>>(), &measured.iter().map(surprise).collect::<Vec<_>>());
    let mut pair = |job: usize, partner: usize| {
        let (source, [low, speed, high]) = match (measured.get(&(job, partner)), estimate(job, partner)) {
            (Some(speeds), _) => {
                let each = || speeds.iter().copied();
                (Source::Measured, [each().fold(f64::MAX, f64::min), mean(each()), each().fold(0.0, f64::max)])
            }
            (None, Some([low, high])) if !is_probed[job] && !is_probed[partner] => {
                notes.warn("speeds that come from solo traces are an estimate for time slicing, which has not been checked on shared GPUs");
                (Source::Estimate, [low - ESTIMATE_MARGIN, low, high + ESTIMATE_MARGIN / 3.0].map(|it| it.min(1.0)))
            }
            _ => {
                (Source::Learned, learned[job][partner].map(|by| (expected(job, partner) + by).clamp(LEAST_SPEED, 1.0)))
            }
        };
        Pair {
            job: jobs[job].name.clone(),
            partner: jobs[partner].name.clone(),
            speed,
            low: low.min(speed),
            high: high.max(speed),
            source,
            fits: None,
        }
    };
    Ok((0..jobs.len()).map(|job| (0..jobs.len()).map(|partner| pair(job, partner)).collect()).collect())
}
