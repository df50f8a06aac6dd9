//! Each job's speed beside each partner: as measured, learned from other pairs, or estimated from solo traces.

use std::collections::{BTreeMap, BTreeSet};

use typed_index_collections::TiVec;

use super::interference::{Likely, Surprise, learn};
use super::request::ColocateRequest;
use super::result::{Pair, Source};
use super::roster::{JobId, Roster};
use super::solo::{SlicedSpeed, Solo};
use crate::base::{Bytes, Error, Notes, mean, refuse};

/// Noise can make a shared job seem a little faster than it is alone, and no more.
const MOST_SPEED: f64 = 1.25;
const LEAST_SPEED: f64 = 0.02;
/// For a pair with no traces, until measurements say otherwise.
const USUAL_SPEED: f64 = 0.6;
/// Jobs also evict each other's caches, so an estimate from traces is more often too high than too low.
const ESTIMATE_MARGIN: f64 = 0.15;

/// By job and partner.
pub(super) type Pairs = TiVec<JobId, TiVec<JobId, Pair>>;

/// `shared` is in the order of the request's shared runs, and `capacity` is a GPU's memory.
pub(super) fn all_pairs(
    roster: &Roster,
    request: &ColocateRequest,
    shared: &[Solo],
    capacity: Option<Bytes>,
    notes: &mut Notes,
) -> Result<Pairs, Error> {
    let evidence = Evidence::gather(roster, request, shared)?;
    let surprises = learn(&roster.jobs, &evidence.surprises());
    let mut pairs = Pairs::new();
    for job in roster.jobs.keys() {
        let mut row = TiVec::new();
        for partner in roster.jobs.keys() {
            let (source, speed) = evidence.speed(job, partner, surprises[job][partner]);
            if source == Source::Estimate {
                notes.warn(
                    "speeds that come from solo traces are an estimate for time slicing, which has not been checked on \
                     shared GPUs",
                );
            }
            row.push(Pair {
                job: roster.jobs[job].name.clone(),
                partner: roster.jobs[partner].name.clone(),
                speed: speed.middle,
                low: speed.low.min(speed.middle),
                high: speed.high.max(speed.middle),
                source,
                fits: evidence.fit_together(job, partner, capacity),
            });
        }
        pairs.push(row);
    }
    Ok(pairs)
}

/// What the user has measured.
struct Evidence<'a> {
    roster: &'a Roster,
    /// By job and partner.
    speeds: BTreeMap<(JobId, JobId), Vec<f64>>,
    /// Those that ran out of memory, in both orders.
    unfit: BTreeSet<(JobId, JobId)>,
    /// The jobs that are in any pair with a speed.
    measured_jobs: BTreeSet<JobId>,
}

impl<'a> Evidence<'a> {
    fn gather(roster: &'a Roster, request: &ColocateRequest, shared: &[Solo]) -> Result<Self, Error> {
        let mut evidence =
            Self { roster, speeds: BTreeMap::new(), unfit: BTreeSet::new(), measured_jobs: BTreeSet::new() };
        for row in &request.pairs {
            let job = roster.id(&row.job);
            let partner = roster.id(&row.partner);
            match (row.fits, row.speed) {
                (Some(false), _) => evidence.unfit.extend([(job, partner), (partner, job)]),
                (_, Some(speed)) => evidence.add_speed(job, partner, speed, &row.origin)?,
                (_, None) => refuse!("{}: it has no speed; give one, or `no` in a column `fits`", row.origin),
            }
        }
        for (run, beside_partner) in request.shared.iter().zip(shared) {
            let job = roster.id(&run.job);
            let Some(alone) = roster.jobs[job].solo else {
                refuse!("{} has a shared run, and no trace of it alone to compare with", run.job)
            };
            evidence.add_speed(job, roster.id(&run.partner), alone.step / beside_partner.step, "by its traces")?;
        }
        for (id, job) in roster.jobs.iter_enumerated() {
            if job.solo.is_none() && !evidence.measured_jobs.contains(&id) {
                let place = job.origin.as_ref().map_or(String::new(), |origin| format!("{origin}: "));
                refuse!("{place}nothing is known of the job {}; give a trace of it, or a measured pair", job.name);
            }
        }
        Ok(evidence)
    }

    fn add_speed(&mut self, job: JobId, partner: JobId, speed: f64, origin: &str) -> Result<(), Error> {
        if !(speed > 0.0 && speed <= MOST_SPEED) {
            refuse!(
                "{origin}: the speed of {} beside {} is {speed}; it is a share of its speed alone, so it must be above 0 \
                 and about 1 at most",
                self.roster.jobs[job].name,
                self.roster.jobs[partner].name
            );
        }
        self.speeds.entry((job, partner)).or_default().push(speed);
        self.measured_jobs.extend([job, partner]);
        Ok(())
    }

    fn surprises(&self) -> Vec<Surprise> {
        let mut surprises = Vec::new();
        for (&(job, partner), speeds) in &self.speeds {
            surprises.push(Surprise { job, partner, by: mean(speeds.iter().copied()) - self.expected(job, partner) });
        }
        surprises
    }

    /// `surprise` is what other pairs suggest for this one.
    fn speed(&self, job: JobId, partner: JobId, surprise: Likely) -> (Source, Likely) {
        if let Some(speeds) = self.speeds.get(&(job, partner)) {
            let speeds = || speeds.iter().copied();
            let low = speeds().fold(f64::MAX, f64::min);
            let high = speeds().fold(0.0, f64::max);
            return (Source::Measured, Likely { low, middle: mean(speeds()), high });
        }
        let is_either_measured = self.measured_jobs.contains(&job) || self.measured_jobs.contains(&partner);
        if !is_either_measured && let Some(sliced) = self.by_traces(job, partner) {
            let estimate = Likely {
                low: sliced.at_random - ESTIMATE_MARGIN,
                middle: sliced.at_random,
                high: sliced.in_step + ESTIMATE_MARGIN / 3.0,
            };
            return (Source::Estimate, estimate.map(|speed| speed.min(1.0)));
        }
        let expected = self.expected(job, partner);
        (Source::Learned, surprise.map(|by| (expected + by).clamp(LEAST_SPEED, 1.0)))
    }

    /// The speed before any measurement is looked at.
    fn expected(&self, job: JobId, partner: JobId) -> f64 {
        self.by_traces(job, partner).map_or(USUAL_SPEED, |sliced| sliced.at_random)
    }

    fn by_traces(&self, job: JobId, partner: JobId) -> Option<SlicedSpeed> {
        Some(self.roster.jobs[job].solo?.beside(&self.roster.jobs[partner].solo?))
    }

    fn fit_together(&self, job: JobId, partner: JobId, capacity: Option<Bytes>) -> Option<bool> {
        if self.unfit.contains(&(job, partner)) {
            return Some(false);
        }
        Some(self.roster.jobs[job].memory? + self.roster.jobs[partner].memory? <= capacity?)
    }
}
