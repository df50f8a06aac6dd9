//! How far apart two sets of runs of one job may be by chance.
//!
//! Neighbouring steps are alike, so a run is cut into a few stretches and only their figures count as evidence. A whole
//! run is taken to stray at least as far as its stretches do, however long it is. Only several runs can show more.
//!
//! Pauses add to the noise of a mean, unless all runs have them in the same steps. So a pause in every fifth step is a
//! change, and a single one is not. With several runs on a side, the spread between them counts instead if it is wider,
//! and the side's figure is the mean of theirs. The interval is Welch's, at 90%, so each end holds at 95%. In percent,
//! the low end adds the noise to the step before, and the high end adds it to the step after.

use marey_format::internal::Nanos;
use marey_graph::{mean, mean_f64, median};
use rustc_hash::FxHashMap;

const STRETCHES_PER_RUN: usize = 6;

/// Student's t for a 90% interval, by degrees of freedom from 1. A gate looks at one end, which so holds at 95%.
/// More than ten degrees count as ten, which errs towards a wide interval.
const STUDENTS_T: [f64; 10] = [6.314, 2.920, 2.353, 2.132, 2.015, 1.943, 1.895, 1.860, 1.833, 1.812];

/// Compares one figure of the runs before with that of the runs after.
pub(super) fn compare(before: &[Samples], after: &[Samples], figure: Figure) -> Comparison {
    let shared_pauses = match figure {
        Figure::Median => Pauses::default(),
        Figure::Mean => shared_pauses(before.iter().chain(after)),
    };
    let before = Estimate::new(before, figure, &shared_pauses);
    let after = Estimate::new(after, figure, &shared_pauses);
    Comparison { before: before.value, after: after.value, margin: welch_margin(&before, &after) }
}

/// A time in one step.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub position: Position,
    pub time: Nanos,
}

/// The samples of one run, in order.
pub(super) type Samples = Vec<Sample>;

/// A step's number, counted from the start of the selection, so that it means the same in every run.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Position(pub i64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Figure {
    Median,
    Mean,
}

impl Figure {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Median => "median",
            Self::Mean => "mean",
        }
    }

    /// In nanoseconds. Zero if there are no samples.
    pub(super) fn over(self, samples: &[Sample]) -> f64 {
        let times = samples.iter().map(|sample| sample.time);
        match self {
            Self::Median => median(times).unwrap_or_default().0 as f64,
            Self::Mean => mean(times).0 as f64,
        }
    }
}

/// One figure on both sides, in nanoseconds. A side's figure is the mean of its runs' figures.
#[derive(Clone, Copy)]
pub(super) struct Comparison {
    pub before: f64,
    pub after: f64,
    /// Half the width of the change's 90% interval.
    pub margin: f64,
}

/// A change and its interval, in percent.
#[derive(Clone, Copy)]
pub(super) struct Percentages {
    pub low: f64,
    pub change: f64,
    pub high: f64,
}

impl Comparison {
    pub(super) fn change(self) -> f64 {
        self.after - self.before
    }

    /// Each end adds the margin to one side and never takes it off the other, so no end stands for a negative time.
    pub(super) fn percentages(self) -> Percentages {
        Percentages {
            low: percent_change(self.before + self.margin, self.after),
            change: percent_change(self.before, self.after),
            high: percent_change(self.before, self.after + self.margin),
        }
    }
}

fn percent_change(before: f64, after: f64) -> f64 {
    100.0 * (after - before) / before.max(1.0)
}

/// One side's figure.
struct Estimate {
    value: f64,
    run_count: usize,
    /// How far the figure of one run may stray.
    scatter: Scatter,
}

impl Estimate {
    fn new(runs: &[Samples], figure: Figure, shared_pauses: &Pauses) -> Self {
        let mut figures = Vec::new();
        let mut within_runs = Scatter { variance: 0.0, degrees_of_freedom: 0 };
        for run in runs {
            figures.push(figure.over(run));
            let mut scatter = drift(run, figure);
            if figure == Figure::Mean {
                // A pause falls in one stretch and not in the next. That is no drift, and it averages out.
                let with_pauses_apart = drift(run, Figure::Median).variance + variance_from_pauses(run, shared_pauses);
                scatter.variance = scatter.variance.min(with_pauses_apart);
            }
            within_runs.variance += scatter.variance / runs.len() as f64;
            within_runs.degrees_of_freedom += scatter.degrees_of_freedom;
        }
        let between_runs = Scatter::among(&figures);
        Self { value: mean_f64(figures), run_count: runs.len(), scatter: within_runs.or_wider(between_runs) }
    }
}

#[derive(Clone, Copy)]
struct Scatter {
    variance: f64,
    degrees_of_freedom: usize,
}

impl Scatter {
    fn among(figures: &[f64]) -> Self {
        let middle = mean_f64(figures.iter().copied());
        let degrees_of_freedom = figures.len().saturating_sub(1).max(1);
        let squares: f64 = figures.iter().map(|figure| (figure - middle).powi(2)).sum();
        Self { variance: squares / degrees_of_freedom as f64, degrees_of_freedom }
    }

    fn or_wider(self, other: Self) -> Self {
        if other.variance > self.variance { other } else { self }
    }
}

fn stretches(run: &[Sample]) -> impl Iterator<Item = &[Sample]> {
    let count = run.len().min(STRETCHES_PER_RUN);
    (0..count).map(move |index| &run[index * run.len() / count..(index + 1) * run.len() / count])
}

/// How far the figure of one more stretch would be from that of the run's stretches.
fn drift(run: &[Sample], figure: Figure) -> Scatter {
    let figures: Vec<f64> = stretches(run).map(|stretch| figure.over(stretch)).collect();
    let mut scatter = Scatter::among(&figures);
    scatter.variance *= 1.0 + 1.0 / figures.len().max(1) as f64;
    scatter
}

/// How many nanoseconds longer than its neighbours a step is. Steps that are no longer are left out.
#[derive(Default)]
struct Pauses(FxHashMap<Position, f64>);

impl Pauses {
    fn at(&self, position: Position) -> f64 {
        self.0.get(&position).copied().unwrap_or(0.0)
    }
}

/// The pause that every one of the runs has in the same step.
fn shared_pauses<'a>(runs: impl Iterator<Item = &'a Samples>) -> Pauses {
    let mut shared: Option<Pauses> = None;
    for run in runs {
        let mut still_shared = Pauses::default();
        for stretch in stretches(run) {
            let usual = Figure::Median.over(stretch);
            for sample in stretch {
                let mut pause = sample.time.0 as f64 - usual;
                if let Some(in_earlier_runs) = &shared {
                    pause = pause.min(in_earlier_runs.at(sample.position));
                }
                if pause > 0.0 {
                    still_shared.0.insert(sample.position, pause);
                }
            }
        }
        shared = Some(still_shared);
    }
    shared.unwrap_or_default()
}

/// The variance that pauses give a run's mean. The shared ones cancel in a comparison, so they do not count.
fn variance_from_pauses(run: &[Sample], shared: &Pauses) -> f64 {
    let mut excesses = Vec::new();
    for stretch in stretches(run) {
        let cancelled = mean_f64(stretch.iter().map(|sample| shared.at(sample.position)));
        excesses.push(Figure::Mean.over(stretch) - Figure::Median.over(stretch) - cancelled);
    }
    Scatter::among(&excesses).variance / excesses.len().max(1) as f64
}

/// Half the width of the interval of Welch's t-test, which lets the sides have different variances.
fn welch_margin(before: &Estimate, after: &Estimate) -> f64 {
    let mut variance = 0.0;
    let mut uncertainty = 0.0;
    for (side, other) in [(before, after), (after, before)] {
        let mut scatter = side.scatter;
        if side.run_count == 1 && other.run_count > 1 {
            // A lone run may stray as far as the other side's runs do.
            scatter = scatter.or_wider(other.scatter);
        }
        let variance_of_side = scatter.variance / side.run_count.max(1) as f64;
        variance += variance_of_side;
        uncertainty += variance_of_side.powi(2) / scatter.degrees_of_freedom.max(1) as f64;
    }
    let degrees_of_freedom = if variance > 0.0 { variance.powi(2) / uncertainty } else { 1.0 };
    let degrees_of_freedom = (degrees_of_freedom.round() as usize).clamp(1, STUDENTS_T.len());
    STUDENTS_T[degrees_of_freedom - 1] * variance.sqrt()
}
