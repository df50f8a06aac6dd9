//! Collaborative filtering: the speeds of pairs that were not measured, from those that were.
//!
//! Each job has a vector of traits: how much it suffers and harms in general, and in a few ways that meet a partner's.
//! Traits are correlated as the data say, and close within a family. Gibbs sampling gives the median and an interval.

use std::collections::BTreeMap;

use fastrand::Rng;
use marey_graph::index_types;
use nalgebra::{SMatrix, SVector};
use rayon::prelude::*;
use typed_index_collections::{TiVec, ti_vec};

use super::roster::{Job, JobId};
use crate::base::mean;

const WAYS: usize = 5;
const GENERAL_TRAITS: usize = 2;
const TRAITS: usize = GENERAL_TRAITS + 2 * WAYS;
/// Where among a job's traits are those of how it suffers, and those of how it harms.
const SUFFERING: Role = Role { general: 0, ways: GENERAL_TRAITS };
const HARMING: Role = Role { general: 1, ways: GENERAL_TRAITS + WAYS };

/// Prior variances, in units of the measured speeds' own: of a general trait, of one way, and of what traits leave out.
const GENERAL_VARIANCE: f64 = 0.2;
const WAY_VARIANCE: f64 = 0.15;
const NOISE_VARIANCE: f64 = 0.3;
/// How many jobs the prior on the traits counts as.
const PRIOR_JOBS: f64 = 4.0;
/// The share of a job's variance that is its family's.
const KINSHIP: f64 = 0.7;
/// How much speeds scatter until enough of them are measured, and how many are enough.
const USUAL_SCATTER: f64 = 0.15;
const PRIOR_PAIRS: f64 = 3.0;

const CHAINS: u64 = 4;
const SWEEPS: usize = 240;
const BURN_IN: usize = 60;
const THINNING: usize = 3;

/// A job's speed beside a partner, less what was expected of it.
#[derive(Clone, Copy)]
pub(super) struct Surprise {
    pub job: JobId,
    pub partner: JobId,
    pub by: f64,
}

/// A value, and the range in which it is likely to be.
#[derive(Clone, Copy)]
pub(super) struct Likely {
    pub low: f64,
    pub middle: f64,
    pub high: f64,
}

impl Likely {
    pub(super) fn map(self, change: impl Fn(f64) -> f64) -> Self {
        Self { low: change(self.low), middle: change(self.middle), high: change(self.high) }
    }
}

/// For each job and each partner: the 5th percentile of the surprise, its median and its 95th.
pub(super) fn learn(jobs: &TiVec<JobId, Job>, measured: &[Surprise]) -> TiVec<JobId, TiVec<JobId, Likely>> {
    let count = measured.len() as f64;
    let centre = mean(measured.iter().map(|surprise| surprise.by)) * count / (count + 0.5);
    let squares: f64 = measured.iter().map(|surprise| (surprise.by - centre).powi(2)).sum();
    let scale = ((squares + PRIOR_PAIRS * USUAL_SCATTER.powi(2)) / (count + PRIOR_PAIRS)).sqrt();
    let mut standardised = Vec::new();
    for surprise in measured.iter().filter(|surprise| surprise.job != surprise.partner) {
        standardised.push(Surprise { by: (surprise.by - centre) / scale, ..*surprise });
    }

    let families = families(jobs);
    let chains = (0..CHAINS).into_par_iter();
    let draws: Vec<_> = chains.flat_map_iter(|seed| Chain::new(&families, &standardised, seed).run()).collect();

    let centre_variance = (count + 1.0).recip();
    let row = |job: usize| {
        let mut random = Rng::with_seed(job as u64);
        let mut row = TiVec::new();
        for partner in jobs.keys() {
            let standard = percentiles(&draws, JobId::from(job), partner, centre_variance, &mut random);
            row.push(standard.map(|by| centre + scale * by));
        }
        row
    };
    (0..jobs.len()).into_par_iter().map(row).collect::<Vec<_>>().into()
}

/// The range is that of a new measurement, and so includes its noise. The median does not.
fn percentiles(draws: &[Draw], job: JobId, partner: JobId, centre_variance: f64, random: &mut Rng) -> Likely {
    let mut clean = Vec::with_capacity(draws.len());
    let mut noisy = Vec::with_capacity(draws.len());
    for draw in draws {
        let effect = effect(&draw.traits[job], &draw.traits[partner]);
        clean.push(effect);
        noisy.push(effect + (draw.noise + centre_variance).sqrt() * normal(random));
    }
    Likely { low: quantile(&mut noisy, 0.05), middle: quantile(&mut clean, 0.5), high: quantile(&mut noisy, 0.95) }
}

fn quantile(values: &mut [f64], share: f64) -> f64 {
    let index = (values.len() as f64 * share) as usize;
    *values.select_nth_unstable_by(index, f64::total_cmp).1
}

index_types! {
    struct FamilyId;
}

fn families(jobs: &TiVec<JobId, Job>) -> TiVec<JobId, FamilyId> {
    let mut known = BTreeMap::new();
    let mut families = TiVec::new();
    for job in jobs {
        let next = FamilyId::from(known.len());
        families.push(*known.entry(family_name(&job.name)).or_insert(next));
    }
    families
}

/// Names that differ only in brackets or in a last number are one model at several sizes.
fn family_name(name: &str) -> &str {
    match name.split_once(['(', '[']) {
        Some((model, _)) => model.trim(),
        None => name.trim_end_matches(|c: char| c.is_ascii_digit()),
    }
}

type Traits = SVector<f64, TRAITS>;
type Square = SMatrix<f64, TRAITS, TRAITS>;

/// Indices into [`Traits`]: of a general trait, and of the first of its ways.
#[derive(Clone, Copy)]
struct Role {
    general: usize,
    ways: usize,
}

/// The surprise that the traits of a job and of its partner make.
fn effect(job: &Traits, partner: &Traits) -> f64 {
    let in_particular = job.fixed_rows::<WAYS>(SUFFERING.ways).dot(&partner.fixed_rows::<WAYS>(HARMING.ways));
    job[SUFFERING.general] + partner[HARMING.general] + in_particular
}

/// One sample from the posterior.
struct Draw {
    traits: TiVec<JobId, Traits>,
    /// The variance of what the traits leave unexplained.
    noise: f64,
}

/// The state of one Gibbs sampler.
struct Chain<'a> {
    families: &'a TiVec<JobId, FamilyId>,
    measured: &'a [Surprise],
    /// The measurements in which each job takes part, in either role.
    involving: TiVec<JobId, Vec<Surprise>>,
    traits: TiVec<JobId, Traits>,
    family_traits: TiVec<FamilyId, Traits>,
    covariance: Square,
    noise: f64,
    random: Rng,
}

impl<'a> Chain<'a> {
    fn new(families: &'a TiVec<JobId, FamilyId>, measured: &'a [Surprise], seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut involving = ti_vec![Vec::new(); families.len()];
        for &surprise in measured {
            involving[surprise.job].push(surprise);
            involving[surprise.partner].push(surprise);
        }
        let family_count = families.iter().max().map_or(0, |last| last.get() + 1);
        Self {
            families,
            measured,
            involving,
            traits: families.iter().map(|_| Traits::from_fn(|_, _| 0.1 * normal(&mut random))).collect(),
            family_traits: ti_vec![Traits::zeros(); family_count],
            covariance: prior_covariance(),
            noise: NOISE_VARIANCE,
            random,
        }
    }

    fn run(mut self) -> Vec<Draw> {
        let mut draws = Vec::new();
        for sweep in 0..SWEEPS {
            let precision = self.covariance.cholesky().map_or(Square::identity(), |root| root.inverse());
            let within_family = precision / (1.0 - KINSHIP);
            for job in self.families.keys() {
                self.draw_job(job, within_family);
            }
            self.draw_families(within_family, precision / KINSHIP);
            self.estimate_noise();
            if sweep >= BURN_IN && sweep % THINNING == 0 {
                draws.push(Draw { traits: self.traits.clone(), noise: self.noise });
            }
        }
        draws
    }

    /// Given the other job of a pair, the effect is linear in this one's traits.
    fn draw_job(&mut self, job: JobId, within_family: Square) {
        let mut precision = within_family;
        let mut pull = within_family * self.family_traits[self.families[job]];
        for surprise in &self.involving[job] {
            let (role, other, others_role) = if surprise.job == job {
                (SUFFERING, &self.traits[surprise.partner], HARMING)
            } else {
                (HARMING, &self.traits[surprise.job], SUFFERING)
            };
            let mut slope = Traits::zeros();
            slope[role.general] = 1.0;
            slope.fixed_rows_mut::<WAYS>(role.ways).copy_from(&other.fixed_rows::<WAYS>(others_role.ways));
            precision += slope * slope.transpose() / self.noise;
            pull += slope * (surprise.by - other[others_role.general]) / self.noise;
        }
        self.traits[job] = draw_traits(precision, pull, &mut self.random);
    }

    /// Draws each family's traits, and estimates the covariance from how families and their members scatter. The
    /// arguments are precisions.
    fn draw_families(&mut self, within_family: Square, between_families: Square) {
        let mut scatter = prior_covariance() * PRIOR_JOBS;
        for family in self.family_traits.keys() {
            let jobs = self.families.keys().filter(|&job| self.families[job] == family);
            let members = jobs.map(|job| &self.traits[job]);
            let precision = within_family * members.clone().count() as f64 + between_families;
            let pull = within_family * members.clone().sum::<Traits>();
            let centre = draw_traits(precision, pull, &mut self.random);
            scatter += centre * centre.transpose() / KINSHIP;
            for member in members {
                scatter += (member - centre) * (member - centre).transpose() / (1.0 - KINSHIP);
            }
            self.family_traits[family] = centre;
        }
        self.covariance = scatter / (PRIOR_JOBS + (self.traits.len() + self.family_traits.len()) as f64);
    }

    fn estimate_noise(&mut self) {
        let mut squares = 0.0;
        for surprise in self.measured {
            squares += (surprise.by - effect(&self.traits[surprise.job], &self.traits[surprise.partner])).powi(2);
        }
        self.noise = (squares + NOISE_VARIANCE) / (self.measured.len() as f64 + 2.0);
    }
}

fn prior_covariance() -> Square {
    Square::from_diagonal(&Traits::from_fn(
        |index, _| if index < GENERAL_TRAITS { GENERAL_VARIANCE } else { WAY_VARIANCE },
    ))
}

/// From a normal distribution with this precision. `pull` is the product of the precision and the mean.
fn draw_traits(precision: Square, pull: Traits, random: &mut Rng) -> Traits {
    let Some(root) = precision.cholesky() else { return Traits::zeros() };
    root.solve(&(pull + root.l() * Traits::from_fn(|_, _| normal(random))))
}

/// From the standard normal distribution, by the Box-Muller transform.
fn normal(random: &mut Rng) -> f64 {
    (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos()
}
