//! Step times from a table of measured ones, for a data-parallel job that was never traced.
//!
//! Compute is a line in the batch size, and the network a ring's `(n - 1) / n` times a cost for each kind of link. They
//! overlap as `(compute^g + network^g)^(1/g)`, which is the form that Pollux uses.

use std::collections::BTreeSet;

use marey_text::percent;
use rmpfit::{MPFitter, MPResult};
use serde::Deserialize;

use crate::base::config::{Config, MOST_RANKS, MOST_SAMPLES, check_count, check_length};
use crate::predict::{Prediction, Predictions};
use crate::{Error, NINE_IN_TEN, Notes, mean, middle, nanos, refuse};

const MOST_ROWS: usize = 100_000;
/// Between nodes, the network's time grows about as this power of the ranks. A table has to argue against it.
const USUAL_GROWTH: f64 = 0.15;
/// Relative standard deviations: of a row, however well a small table is fitted, and for each doubling beyond the table.
const LEAST_ERROR: f64 = 0.09;
const EACH_DOUBLING: f64 = 0.1;

#[derive(Clone, Debug, Deserialize)]
pub struct Measurement {
    pub nodes: Option<i64>,
    pub ranks: i64,
    pub batch_size: i64,
    pub step_s: f64,
    /// The part of the step that went to summing gradients.
    pub sync_s: Option<f64>,
    pub origin: String,
}

impl Measurement {
    fn shape(&self) -> Shape {
        Shape { nodes: self.nodes.unwrap_or(1), ranks: self.ranks, batch_size: self.batch_size }
    }

    fn check(&self) -> Result<(), Error> {
        let config = Config {
            nodes: self.nodes,
            world_size: Some(self.ranks),
            origin: Some(self.origin.clone()),
            ..Config::default()
        };
        config.answer(|| {
            check_count("batch size", self.batch_size, MOST_SAMPLES)?;
            if !(1e-6..=1e6).contains(&self.step_s) {
                refuse!("the step takes {} s; it must be from a microsecond to a million seconds", self.step_s);
            }
            if let Some(sync) = self.sync_s.filter(|sync| !(0.0..self.step_s).contains(sync)) {
                refuse!(
                    "sync_s is {sync}; it is a part of the step, so it must be from 0 to less than {}",
                    self.step_s
                );
            }
            Ok(())
        })
    }
}

#[derive(Clone, Copy)]
struct Shape {
    nodes: i64,
    ranks: i64,
    batch_size: i64,
}

/// All but `growth` and `overlap` are logarithms.
#[derive(Clone, Copy)]
struct Model {
    base: f64,
    per_sample: f64,
    within: f64,
    between: f64,
    /// Two nodes are a case of their own: in public measurements they are slower than three.
    two_nodes: f64,
    growth: f64,
    overlap: f64,
}

impl Model {
    fn of(values: &[f64]) -> Self {
        let [base, per_sample, within, between, two_nodes, growth, overlap] = std::array::from_fn(|at| values[at]);
        Self { base, per_sample, within, between, two_nodes, growth, overlap }
    }

    /// The seconds of compute, and of the step.
    fn at(&self, Shape { nodes, ranks, batch_size }: Shape) -> (f64, f64) {
        let (compute, ranks) = (self.base.exp() + self.per_sample.exp() * batch_size as f64, ranks as f64);
        let cost = match nodes {
            1 => self.within,
            _ => {
                self.between + (USUAL_GROWTH + self.growth) * ranks.ln() + if nodes == 2 { self.two_nodes } else { 0.0 }
            }
        };
        let (network, power) = (cost.exp() * (ranks - 1.0) / ranks, 1.0 + 9.0 / (1.0 + (-self.overlap).exp()));
        let longer = compute.max(network);
        (compute, longer * ((compute / longer).powf(power) + (network / longer).powf(power)).powf(power.recip()))
    }
}

struct Fit<'a> {
    rows: &'a [Measurement],
    /// Each parameter's first guess, and how strongly it is held there.
    priors: [(f64, f64); 7],
}

impl MPFitter for Fit<'_> {
    fn eval(&mut self, values: &[f64], errors: &mut [f64]) -> MPResult<()> {
        let model = Model::of(values);
        let of_rows = self.rows.iter().flat_map(|row| {
            let (compute, step) = model.at(row.shape());
            [(step / row.step_s).ln(), row.sync_s.map_or(0.0, |sync| (compute / (row.step_s - sync)).ln())]
        });
        let of_priors = values.iter().zip(self.priors).map(|(value, (guess, weight))| (value - guess) * weight);
        errors
            .iter_mut()
            .zip(of_rows.chain(of_priors))
            .for_each(|(slot, error)| *slot = if error.is_finite() { error } else { 1e3 });
        Ok(())
    }

    fn number_of_points(&self) -> usize {
        2 * self.rows.len() + self.priors.len()
    }
}

fn fit(rows: &[Measurement]) -> Result<Model, Error> {
    let fewest = rows.iter().map(|row| row.ranks).min();
    let alone = || rows.iter().filter(|row| Some(row.ranks) == fewest);
    let (step, per_sample) =
        (middle(alone().map(|row| row.step_s)), middle(alone().map(|row| row.step_s / row.batch_size as f64)));
    let guess = |value: f64| (value.ln(), 0.003);
    let priors = [
        guess(0.15 * step),
        guess(0.85 * per_sample),
        guess(0.2 * step),
        guess(step),
        (0.0, 0.2),
        (0.0, 5.0),
        (-2.0, 0.02),
    ];
    let mut values = priors.map(|prior| prior.0);
    match (Fit { rows, priors }).mpfit(&mut values) {
        Ok(_) => Ok(Model::of(&values)),
        Err(error) => refuse!("no curve could be fitted to the table ({error}); check its rows for slips"),
    }
}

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
    rows.iter().try_for_each(Measurement::check)?;
    let (model, mut notes) = (fit(rows)?, Notes { warnings, ..Notes::default() });
    let misses = || rows.iter().map(|row| (model.at(row.shape()).1 / row.step_s).ln());
    let (miss, error) = (mean(misses().map(f64::abs)), mean(misses().map(|miss| miss * miss)).sqrt());
    notes.assume("the job is data parallel, on the hardware that was measured");
    notes.assume(format!(
        "a curve that is off by {} on the {} measured rows holds for others",
        percent(miss),
        rows.len()
    ));
    if miss > 0.2 {
        notes.warn("the rows do not follow one curve; are they all of the same job and hardware?");
    }
    if rows.iter().all(|row| row.nodes.is_none()) {
        notes.assume("all rows are of one node, since the table has no column `nodes`");
    }
    let table = Coverage::of(rows);
    let predict = |config: &Config| {
        config.answer(|| {
            let shape = table.complete(config)?;
            let ((compute, step), doubt) = (model.at(shape), table.doubt(shape, &mut notes)?);
            let width = (NINE_IN_TEN * error.max(LEAST_ERROR).hypot(doubt)).exp();
            let [predicted_step_ns, low_step_ns, high_step_ns, compute_ns] =
                [step, step / width, step * width, compute].map(|it| nanos(it * 1e9));
            check_length("a step", high_step_ns)?;
            Ok(Prediction {
                config: Config {
                    world_size: Some(shape.ranks),
                    nodes: Some(shape.nodes),
                    batch_size: Some(shape.batch_size),
                    ..Config::default()
                },
                exposed_communication_ns: predicted_step_ns - compute_ns,
                samples_per_second: Some(shape.ranks as f64 * shape.batch_size as f64 / step),
                predicted_step_ns,
                low_step_ns,
                high_step_ns,
                compute_ns,
                ..Prediction::default()
            })
        })
    };
    let predictions = configs.iter().map(predict).collect::<Result<_, _>>()?;
    Ok(Predictions::new(predictions, Vec::new(), notes))
}

/// What a table has measured.
struct Coverage {
    largest: Shape,
    widest_node: i64,
    ranks: BTreeSet<i64>,
    batch_sizes: BTreeSet<i64>,
    has_link_within: bool,
    /// Whether anything tells compute from communication.
    has_split: bool,
}

impl Coverage {
    fn of(rows: &[Measurement]) -> Self {
        let shapes = || rows.iter().map(Measurement::shape);
        let batch_sizes: BTreeSet<_> = shapes().map(|it| it.batch_size).collect();
        Self {
            largest: shapes().max_by_key(|it| (it.nodes, it.ranks, it.batch_size)).unwrap_or(rows[0].shape()),
            widest_node: shapes().map(|it| (it.ranks + it.nodes - 1) / it.nodes).max().unwrap_or(1),
            ranks: shapes().map(|it| it.ranks).collect(),
            has_link_within: shapes().any(|it| it.nodes == 1 && it.ranks > 1),
            has_split: rows.iter().any(|row| row.ranks == 1 || row.sync_s.is_some()),
            batch_sizes,
        }
    }

    /// What is not asked for is as in the largest run.
    fn complete(&self, config: &Config) -> Result<Shape, Error> {
        let Config { world_size, nodes, batch_size, ref origin, .. } = *config;
        if *config != (Config { world_size, nodes, batch_size, origin: origin.clone(), ..Config::default() }) {
            refuse!(
                "a table of step times answers only for the world size, the nodes and the batch size; the rest needs a trace"
            );
        }
        let ranks = world_size.or(nodes.map(|nodes| nodes * self.widest_node)).unwrap_or(self.largest.ranks);
        check_count("world size", ranks, MOST_RANKS)?;
        let nodes = nodes.unwrap_or(if world_size.is_some() {
            (ranks + self.widest_node - 1) / self.widest_node
        } else {
            self.largest.nodes
        });
        Ok(Shape { nodes, ranks, batch_size: batch_size.unwrap_or(self.largest.batch_size) })
    }

    /// A relative standard deviation for going beyond the table.
    fn doubt(&self, shape: Shape, notes: &mut Notes) -> Result<f64, Error> {
        if shape.nodes > 1 && self.largest.nodes == 1 {
            refuse!(
                "no row has several nodes, so nothing shows the link between them; measure a run on two or more, or give --nodes 1"
            );
        }
        if shape.nodes == 1 && shape.ranks > 1 && !self.has_link_within {
            refuse!("no row has several ranks on one node, so nothing shows the link within one; measure such a run");
        }
        let beyond = |known: &BTreeSet<i64>, value: i64| {
            let nearest = known.first().zip(known.last()).map_or(value, |(&least, &most)| value.clamp(least, most));
            (value as f64 / nearest as f64).log2().abs()
        };
        let (ranks, batch) = (beyond(&self.ranks, shape.ranks), beyond(&self.batch_sizes, shape.batch_size));
        let mut doubt = EACH_DOUBLING * ranks.hypot(batch);
        for (is_weak, further, text) in [
            (
                batch > 0.0 && self.batch_sizes.len() == 1,
                0.15 * batch,
                "the table has one batch size, so compute is taken to grow almost with it; measure another",
            ),
            (
                shape.nodes > 2 && self.largest.nodes == 2,
                0.2,
                "the table stops at two nodes, which can differ from more by a third; measure three or four",
            ),
            (
                !self.has_split,
                0.2,
                "nothing tells compute from communication; add a row with one rank, or a column `sync_s`",
            ),
            (
                ranks > 3.0,
                0.0,
                "that is over eight times as many or as few ranks as were measured, where other limits may appear",
            ),
        ] {
            if is_weak {
                notes.warn(text);
                doubt = doubt.hypot(further);
            }
        }
        Ok(doubt)
    }
}
