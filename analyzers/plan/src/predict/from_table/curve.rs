//! The closed form of a step's time, and its fit to the table.
//!
//! Compute is a line in the batch size, and the network a ring's `(n - 1) / n` times a cost for each kind of link. They
//! overlap as `(compute^g + network^g)^(1/g)`, which is the form that Pollux uses.
//!
//! Between nodes the cost is held near `ranks^0.15`, and two nodes get a factor of their own.

use rmpfit::{MPFitter, MPResult};

use super::measurement::{Measurement, Shape};
use crate::base::{Error, median, refuse};

/// Between nodes, the network's time grows about as this power of the ranks. A table has to argue against it.
const USUAL_GROWTH: f64 = 0.15;
const PARAMETERS: usize = 7;
/// What the fit is told where a trial curve has no finite value.
const HUGE_ERROR: f64 = 1e3;

/// The first four parameters are logarithms of seconds.
#[derive(Clone, Copy)]
pub(super) struct Curve {
    base: f64,
    per_sample: f64,
    within_node: f64,
    between_nodes: f64,
    /// The logarithm of a factor. Two nodes are a case of their own: in public measurements they are slower than three.
    two_nodes: f64,
    /// Added to [`USUAL_GROWTH`].
    growth: f64,
    /// Gives `g`, from 1 to 10, through a logistic function.
    overlap: f64,
}

pub(super) struct Estimate {
    pub compute_s: f64,
    pub step_s: f64,
}

impl Curve {
    pub(super) fn fit(rows: &[Measurement]) -> Result<Self, Error> {
        let mut fit = Fit { rows, priors: priors(rows) };
        let mut parameters = fit.priors.map(|prior| prior.guess);
        if let Err(error) = fit.mpfit(&mut parameters) {
            refuse!("no curve could be fitted to the table ({error}); check its rows for slips");
        }
        Ok(Self::from_parameters(&parameters))
    }

    pub(super) fn at(&self, shape: Shape) -> Estimate {
        let compute = self.base.exp() + self.per_sample.exp() * shape.batch_size as f64;
        let network = self.network_s(shape);
        let power = 1.0 + 9.0 / (1.0 + (-self.overlap).exp());
        // The longer of the two is taken out, so that the powers cannot overflow.
        let longer = compute.max(network);
        let sum_of_powers = (compute / longer).powf(power) + (network / longer).powf(power);
        Estimate { compute_s: compute, step_s: longer * sum_of_powers.powf(power.recip()) }
    }

    fn network_s(&self, shape: Shape) -> f64 {
        let ranks = shape.ranks as f64;
        let between_nodes = self.between_nodes + (USUAL_GROWTH + self.growth) * ranks.ln();
        let log_cost = match shape.nodes {
            1 => self.within_node,
            2 => between_nodes + self.two_nodes,
            _ => between_nodes,
        };
        log_cost.exp() * (ranks - 1.0) / ranks
    }

    fn from_parameters(parameters: &[f64]) -> Self {
        let [base, per_sample, within_node, between_nodes, two_nodes, growth, overlap] =
            std::array::from_fn(|index| parameters[index]);
        Self { base, per_sample, within_node, between_nodes, two_nodes, growth, overlap }
    }
}

/// A parameter's first guess, and how strongly it is held there.
#[derive(Clone, Copy)]
struct Prior {
    guess: f64,
    weight: f64,
}

/// In the order of the fields of [`Curve`]. The times are guessed from the rows with the fewest ranks.
fn priors(rows: &[Measurement]) -> [Prior; PARAMETERS] {
    let fewest = rows.iter().map(|row| row.ranks).min();
    let smallest_runs = || rows.iter().filter(|row| Some(row.ranks) == fewest);
    let step = median(smallest_runs().map(|row| row.step_s));
    let per_sample = median(smallest_runs().map(|row| row.step_s / row.batch_size as f64));
    let roughly = |seconds: f64| Prior { guess: seconds.ln(), weight: 0.003 };
    [
        roughly(0.15 * step),
        roughly(0.85 * per_sample),
        roughly(0.2 * step),
        roughly(step),
        Prior { guess: 0.0, weight: 0.2 },
        Prior { guess: 0.0, weight: 5.0 },
        Prior { guess: -2.0, weight: 0.02 },
    ]
}

/// Least squares on two relative errors for each row, of its step and of its compute, and on one error for each prior.
struct Fit<'a> {
    rows: &'a [Measurement],
    priors: [Prior; PARAMETERS],
}

impl MPFitter for Fit<'_> {
    fn eval(&mut self, parameters: &[f64], errors: &mut [f64]) -> MPResult<()> {
        let curve = Curve::from_parameters(parameters);
        let (row_errors, prior_errors) = errors.split_at_mut(2 * self.rows.len());
        for (row, errors) in self.rows.iter().zip(row_errors.chunks_exact_mut(2)) {
            let estimate = curve.at(row.shape());
            errors[0] = (estimate.step_s / row.step_s).ln();
            errors[1] = row.sync_s.map_or(0.0, |sync| (estimate.compute_s / (row.step_s - sync)).ln());
        }
        for (index, prior) in self.priors.iter().enumerate() {
            prior_errors[index] = (parameters[index] - prior.guess) * prior.weight;
        }
        for error in errors {
            if !error.is_finite() {
                *error = HUGE_ERROR;
            }
        }
        Ok(())
    }

    fn number_of_points(&self) -> usize {
        2 * self.rows.len() + PARAMETERS
    }
}
