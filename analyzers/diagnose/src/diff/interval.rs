//! How far apart two sets of runs of one job may be by chance.
//!
//! Neighbouring steps are alike, so a run is cut into a few stretches and only their figures count as evidence. A whole
//! run is taken to stray at least as far as its stretches do, however long it is. Only several runs can show more.

use marey_format::internal::Nanos;
use marey_graph::median;
use rustc_hash::FxHashMap;

const STRETCHES: usize = 6;

/// Student's t for a 90% interval, by degrees of freedom from 1. A gate looks at one end, which so holds at 95%.
const STUDENT: [f64; 10] = [6.314, 2.920, 2.353, 2.132, 2.015, 1.943, 1.895, 1.860, 1.833, 1.812];

/// A time in one step.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    /// The step's number, counted from the start of the selection, so that it means the same in every run.
    pub position: i64,
    pub time: Nanos,
}

/// The samples of one run, in order.
pub(super) type Series = Vec<Sample>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Figure {
    Median,
    Mean,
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

struct Estimate {
    value: f64,
    runs: usize,
    /// Of one run's figure.
    scatter: Scatter,
}

#[derive(Clone, Copy)]
struct Scatter {
    variance: f64,
    freedom: usize,
}

/// By position, how much longer than its neighbours that step is in every run of both sides.
type SharedPauses = FxHashMap<i64, f64>;

pub(super) fn compare(before: &[Series], after: &[Series], figure: Figure) -> Comparison {
    let shared = match figure {
        Figure::Median => SharedPauses::default(),
        Figure::Mean => shared_pauses(before.iter().chain(after)),
    };
    let before = Estimate::new(before, figure, &shared);
    let after = Estimate::new(after, figure, &shared);
    Comparison { before: before.value, after: after.value, margin: welch_margin(&before, &after) }
}

impl Comparison {
    pub(super) fn change(self) -> f64 {
        self.after - self.before
    }

    /// Each end adds the margin to one side and never takes it off the other, so no end stands for a negative time.
    pub(super) fn percentages(self) -> Percentages {
        let percent = |before: f64, after: f64| 100.0 * (after - before) / before.max(1.0);
        Percentages {
            low: percent(self.before + self.margin, self.after),
            change: percent(self.before, self.after),
            high: percent(self.before, self.after + self.margin),
        }
    }
}

impl Figure {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Median => "median",
            Self::Mean => "mean",
        }
    }

    /// Zero if there are no samples.
    pub(super) fn over(self, samples: &[Sample]) -> f64 {
        let times = samples.iter().map(|sample| sample.time);
        match self {
            Self::Median => median(times).unwrap_or_default().0 as f64,
            Self::Mean => crate::mean(times).0 as f64,
        }
    }
}

impl Estimate {
    fn new(runs: &[Series], figure: Figure, shared: &SharedPauses) -> Self {
        let mut figures = Vec::new();
        let mut within = Scatter { variance: 0.0, freedom: 0 };
        for run in runs {
            figures.push(figure.over(run));
            let mut scatter = wander(run, figure);
            if figure == Figure::Mean {
                // A pause falls in one stretch and not in the next. That is no wandering, and it averages out.
                let apart = wander(run, Figure::Median).variance + variance_from_pauses(run, shared);
                scatter.variance = scatter.variance.min(apart);
            }
            within.variance += scatter.variance / runs.len() as f64;
            within.freedom += scatter.freedom;
        }
        Self { value: average(&figures), runs: runs.len(), scatter: within.or_wider(Scatter::among(&figures)) }
    }
}

fn stretches(run: &[Sample]) -> impl Iterator<Item = &[Sample]> {
    let count = run.len().min(STRETCHES);
    (0..count).map(move |index| &run[index * run.len() / count..(index + 1) * run.len() / count])
}

/// How far a further stretch would be from the figure of these.
fn wander(run: &[Sample], figure: Figure) -> Scatter {
    let figures: Vec<f64> = stretches(run).map(|stretch| figure.over(stretch)).collect();
    let scatter = Scatter::among(&figures);
    Scatter { variance: scatter.variance * (1.0 + 1.0 / figures.len().max(1) as f64), ..scatter }
}

/// The variance that pauses give a run's mean. Those that all runs have in the same step cancel in a comparison.
fn variance_from_pauses(run: &[Sample], shared: &SharedPauses) -> f64 {
    let mut excesses = Vec::new();
    for stretch in stretches(run) {
        let cancelled: Vec<f64> = stretch.iter().map(|sample| *shared.get(&sample.position).unwrap_or(&0.0)).collect();
        excesses.push(Figure::Mean.over(stretch) - Figure::Median.over(stretch) - average(&cancelled));
    }
    Scatter::among(&excesses).variance / excesses.len().max(1) as f64
}

fn shared_pauses<'a>(runs: impl Iterator<Item = &'a Series>) -> SharedPauses {
    let mut shared: Option<SharedPauses> = None;
    for run in runs {
        let mut own = SharedPauses::default();
        for stretch in stretches(run) {
            let usual = Figure::Median.over(stretch);
            for sample in stretch {
                let mut pause = sample.time.0 as f64 - usual;
                if let Some(earlier) = &shared {
                    pause = pause.min(*earlier.get(&sample.position).unwrap_or(&0.0));
                }
                if pause > 0.0 {
                    own.insert(sample.position, pause);
                }
            }
        }
        shared = Some(own);
    }
    shared.unwrap_or_default()
}

impl Scatter {
    fn among(figures: &[f64]) -> Self {
        let middle = average(figures);
        let freedom = figures.len().saturating_sub(1).max(1);
        let squares: f64 = figures.iter().map(|figure| (figure - middle).powi(2)).sum();
        Self { variance: squares / freedom as f64, freedom }
    }

    fn or_wider(self, other: Self) -> Self {
        if other.variance > self.variance { other } else { self }
    }
}

/// Zero if there are none.
pub(super) fn average(figures: &[f64]) -> f64 {
    figures.iter().sum::<f64>() / figures.len().max(1) as f64
}

fn welch_margin(before: &Estimate, after: &Estimate) -> f64 {
    let (mut variance, mut weight) = (0.0, 0.0);
    for (own, other) in [(before, after), (after, before)] {
        // A lone run may stray as far as the other side's runs do.
        let scatter = if own.runs == 1 && other.runs > 1 { own.scatter.or_wider(other.scatter) } else { own.scatter };
        let part = scatter.variance / own.runs.max(1) as f64;
        variance += part;
        weight += part.powi(2) / scatter.freedom.max(1) as f64;
    }
    let freedom = if variance > 0.0 { variance.powi(2) / weight } else { 1.0 };
    STUDENT[(freedom.round() as usize).clamp(1, STUDENT.len()) - 1] * variance.sqrt()
}
