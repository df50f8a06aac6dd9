//! The entry point: fits the curve, and reads each configuration off it.

use marey_text::percent;

use super::coverage::Coverage;
use super::curve::Curve;
use super::measurement::{Measurement, Shape};
use crate::base::{Config, Error, NINE_IN_TEN, Notes, Time, check_length, mean, refuse};
use crate::predict::prediction::{Prediction, Predictions};

const MOST_ROWS: usize = 100_000;
/// A row's relative standard deviation, however well a small table is fitted.
const LEAST_ERROR: f64 = 0.09;
/// Rows that the curve misses by more on average are hardly of one job.
const WORST_MISS: f64 = 0.2;

pub fn predict_from_table(
    rows: &[Measurement],
    configs: &[Config],
    warnings: Vec<String>,
) -> Result<Predictions, Error> {
    if !(1..=MOST_ROWS).contains(&rows.len()) || !(1..=MOST_ROWS).contains(&configs.len()) {
        refuse!(
            "there are {} measurements and {} configurations; each must be from 1 to {MOST_ROWS}",
            rows.len(),
            configs.len()
        );
    }
    for row in rows {
        row.check()?;
    }
    let curve = Curve::fit(rows)?;
    let mut notes = Notes { warnings, ..Notes::default() };
    let error = judge_fit(&curve, rows, &mut notes).max(LEAST_ERROR);

    let coverage = Coverage::new(rows);
    let mut predictions = Vec::new();
    for config in configs {
        predictions.push(config.answer(|| {
            let shape = coverage.complete(config)?;
            prediction(&curve, shape, error.hypot(coverage.doubt(shape, &mut notes)))
        })?);
    }
    Ok(Predictions::new(predictions, Vec::new(), notes))
}

/// Notes how well the curve follows the rows, and returns their relative standard deviation around it.
fn judge_fit(curve: &Curve, rows: &[Measurement], notes: &mut Notes) -> f64 {
    let misses: Vec<_> = rows.iter().map(|row| (curve.at(row.shape()).step_s / row.step_s).ln()).collect();
    let mean_miss = mean(misses.iter().map(|miss| miss.abs()));
    notes.assume("the job is data parallel, on the hardware that was measured");
    notes.assume(format!(
        "a curve that is off by {} on the {} measured rows holds for others",
        percent(mean_miss),
        rows.len()
    ));
    if mean_miss > WORST_MISS {
        notes.warn("the rows do not follow one curve; are they all of the same job and hardware?");
    }
    if rows.iter().all(|row| row.nodes.is_none()) {
        notes.assume("all rows are of one node, since the table has no column `nodes`");
    }
    mean(misses.iter().map(|miss| miss * miss)).sqrt()
}

/// `deviation` is a relative standard deviation.
fn prediction(curve: &Curve, shape: Shape, deviation: f64) -> Result<Prediction, Error> {
    let nanos = |seconds: f64| Time::from_seconds(seconds).rounded();
    let estimate = curve.at(shape);
    let width = (NINE_IN_TEN * deviation).exp();
    let predicted_step_ns = nanos(estimate.step_s);
    let high_step_ns = nanos(estimate.step_s * width);
    let compute_ns = nanos(estimate.compute_s);
    check_length("a step", high_step_ns)?;
    Ok(Prediction {
        config: Config {
            world_size: Some(shape.ranks),
            nodes: Some(shape.nodes),
            batch_size: Some(shape.batch_size),
            ..Config::default()
        },
        predicted_step_ns,
        low_step_ns: nanos(estimate.step_s / width),
        high_step_ns,
        compute_ns,
        exposed_communication_ns: predicted_step_ns - compute_ns,
        samples_per_second: Some(shape.ranks as f64 * shape.batch_size as f64 / estimate.step_s),
        ..Prediction::default()
    })
}
