//! Collaborative filtering: the speeds of pairs that were not measured, from those that were.
//!
//! Each job has a vector of traits: how much it suffers and harms in general, and in a few ways that meet a partner's.
//! Traits are correlated as the data say, and close within a family. Gibbs sampling gives the median and an interval.

use fastrand::Rng;
use nalgebra::{SMatrix, SVector};
use rayon::prelude::*;

use crate::mean;

const WAYS: usize = 5;
const TRAITS: usize = 2 + 2 * WAYS;
/// Prior variances, in units of the measured speeds' own: of a general trait, and of one way.
const GENERAL: f64 = 0.2;
const PARTICULAR: f64 = 0.15;
/// How many jobs that prior counts as.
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

type Traits = SVector<f64, TRAITS>;
type Square = SMatrix<f64, TRAITS, TRAITS>;

/// A job's speed beside a partner, less what was expected of it.
#[derive(Clone, Copy)]
pub(super) struct Surprise {
    pub job: usize,
    pub partner: usize,
    pub by: f64,
}

/// For each job and each partner: the 5th percentile of the surprise, its median and its 95th.
pub(super) fn complete(families: &[usize], measured: &[Surprise]) -> Vec<Vec<[f64; 3]>> {
    let count = measured.len() as f64;
    let centre = mean(measured.iter().map(|it| it.by)) * count / (count + 0.5);
    let squares = measured.iter().map(|it| (it.by - centre).powi(2)).sum::<f64>();
    let scale = ((squares + PRIOR_PAIRS * USUAL_SCATTER.powi(2)) / (count + PRIOR_PAIRS)).sqrt();
    let others = measured.iter().filter(|it| it.job != it.partner);
    let standard: Vec<_> = others.map(|it| Surprise { by: (it.by - centre) / scale, ..*it }).collect();
    let draws: Vec<_> = (0..CHAINS).into_par_iter().flat_map_iter(|seed| sample(families, &standard, seed)).collect();
    let of_job = |job: usize| {
        let mut random = Rng::with_seed(job as u64);
        let of_partner = |partner: usize| {
            let mut clean: Vec<_> = draws.iter().map(|(traits, _)| effect(&traits[job], &traits[partner])).collect();
            let noisy = clean
                .iter()
                .zip(&draws)
                .map(|(value, (_, noise))| value + (noise + (count + 1.0).recip()).sqrt() * normal(&mut random));
            let mut noisy: Vec<_> = noisy.collect();
            let at = |values: &mut [f64], share: f64| {
                centre
                    + scale * *values.select_nth_unstable_by((values.len() as f64 * share) as usize, f64::total_cmp).1
            };
            [at(&mut noisy, 0.05), at(&mut clean, 0.5), at(&mut noisy, 0.95)]
        };
        (0..families.len()).map(of_partner).collect()
    };
    (0..families.len()).into_par_iter().map(of_job).collect()
}

fn effect(job: &Traits, partner: &Traits) -> f64 {
    job[0] + partner[1] + job.fixed_rows::<WAYS>(2).dot(&partner.fixed_rows::<WAYS>(2 + WAYS))
}

fn normal(random: &mut Rng) -> f64 {
    (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos()
}

/// From a normal distribution with this precision, and this product of its precision and its mean.
fn draw(precision: Square, pull: Traits, random: &mut Rng) -> Traits {
    let Some(root) = precision.cholesky() else { return Traits::zeros() };
    root.solve(&(pull + root.l() * Traits::from_fn(|_, _| normal(random))))
}

/// Each draw is every job's traits, and the variance of what they leave unexplained.
fn sample(families: &[usize], measured: &[Surprise], seed: u64) -> Vec<(Vec<Traits>, f64)> {
    let (mut random, jobs) = (Rng::with_seed(seed), families.len());
    let mut involved = vec![Vec::new(); jobs];
    measured.iter().for_each(|it| [it.job, it.partner].into_iter().for_each(|job| involved[job].push(*it)));
    let prior = Square::from_diagonal(&Traits::from_fn(|at, _| if at < 2 { GENERAL } else { PARTICULAR }));
    let mut traits: Vec<_> = (0..jobs).map(|_| Traits::from_fn(|_, _| 0.1 * normal(&mut random))).collect();
    let mut centres = vec![Traits::zeros(); families.iter().max().map_or(0, |last| last + 1)];
    let (mut covariance, mut noise, mut draws) = (prior, 0.3, Vec::new());
    for sweep in 0..SWEEPS {
        let inverse = covariance.cholesky().map_or(Square::identity(), |root| root.inverse());
        let within = inverse / (1.0 - KINSHIP);
        for job in 0..jobs {
            let (mut precision, mut pull) = (within, within * centres[families[job]]);
            for it in &involved[job] {
                // Given the other job, the effect is linear in this one's traits.
                let (role, other) = if it.job == job { (0, &traits[it.partner]) } else { (1, &traits[it.job]) };
                let mut slope = Traits::zeros();
                slope[role] = 1.0;
                slope
                    .fixed_rows_mut::<WAYS>(2 + role * WAYS)
                    .copy_from(&other.fixed_rows::<WAYS>(2 + (1 - role) * WAYS));
                precision += slope * slope.transpose() / noise;
                pull += slope * (it.by - other[1 - role]) / noise;
            }
            traits[job] = draw(precision, pull, &mut random);
        }
        let mut scatter = prior * PRIOR_JOBS;
        for (family, centre) in centres.iter_mut().enumerate() {
            let members = || traits.iter().zip(families).filter(|(_, own)| **own == family).map(|(traits, _)| traits);
            *centre = draw(
                within * members().count() as f64 + inverse / KINSHIP,
                within * members().sum::<Traits>(),
                &mut random,
            );
            scatter += *centre * centre.transpose() / KINSHIP;
            members().for_each(|own| scatter += (own - *centre) * (own - *centre).transpose() / (1.0 - KINSHIP));
        }
        covariance = scatter / (PRIOR_JOBS + (jobs + centres.len()) as f64);
        let missed =
            measured.iter().map(|it| (it.by - effect(&traits[it.job], &traits[it.partner])).powi(2)).sum::<f64>();
        noise = (missed + 0.3) / (measured.len() as f64 + 2.0);
        if sweep >= BURN_IN && sweep % THINNING == 0 {
            draws.push((traits.clone(), noise));
        }
    }
    draws
}

/// Names that differ only in brackets or in a last number are one model at several sizes.
pub(super) fn family_of(name: &str) -> &str {
    match name.split_once(['(', '[']) {
        Some((model, _)) => model.trim(),
        None => name.trim_end_matches(|c: char| c.is_ascii_digit()),
    }
}
