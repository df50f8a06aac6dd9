//! How far apart two sets of runs of one job may be by chance.
//!
//! Neighbouring steps are alike, so a run is cut into a few stretches and only their figures count as evidence. A whole
//! run is taken to stray at least as far as its stretches do, however long it is. Only several runs can show more.

use marey_format::internal::Nanos;

const STRETCHES: usize = 6;

/// Student's t for a 90% interval, by degrees of freedom from 1. A gate looks at one end, which so holds at 95%.
const STUDENT: [f64; 10] = [6.314, 2.920, 2.353, 2.132, 2.015, 1.943, 1.895, 1.860, 1.833, 1.812];

/// The mean of each run's figure.
pub(super) struct Estimate {
    pub value: f64,
    runs: usize,
    /// Of one run's figure.
    scatter: Scatter,
}

#[derive(Clone, Copy)]
struct Scatter {
    variance: f64,
    freedom: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Interval {
    pub low: f64,
    pub high: f64,
}

impl Estimate {
    /// `runs` says how many of the steps each run has.
    pub(super) fn median(steps: &[Nanos], runs: &[usize]) -> Self {
        Self::of(steps, runs, |steps| marey_graph::median(steps.iter().copied()).unwrap_or_default().0 as f64)
    }

    pub(super) fn mean(steps: &[Nanos], runs: &[usize]) -> Self {
        Self::of(steps, runs, |steps| steps.iter().map(|step| step.0 as f64).sum::<f64>() / steps.len().max(1) as f64)
    }

    fn of(mut steps: &[Nanos], runs: &[usize], figure: fn(&[Nanos]) -> f64) -> Self {
        let (mut figures, mut within) = (Vec::new(), Scatter { variance: 0.0, freedom: 0 });
        for run in runs.iter().filter_map(|&length| steps.split_off(..length)) {
            let count = run.len().clamp(1, STRETCHES);
            let edge = |stretch: usize| stretch * run.len() / count;
            let stretches: Vec<_> = (0..count).map(|at| figure(&run[edge(at)..edge(at + 1)])).collect();
            let Scatter { variance, freedom } = Scatter::of(&stretches);
            within.variance += variance * (1.0 + 1.0 / count as f64) / runs.len() as f64;
            within.freedom += freedom;
            figures.push(figure(run));
        }
        Self { value: average(&figures), runs: runs.len(), scatter: within.or_wider(Scatter::of(&figures)) }
    }
}

impl Scatter {
    fn of(figures: &[f64]) -> Self {
        let (middle, freedom) = (average(figures), figures.len().saturating_sub(1).max(1));
        Self { variance: figures.iter().map(|figure| (figure - middle).powi(2)).sum::<f64>() / freedom as f64, freedom }
    }

    fn or_wider(self, other: Self) -> Self {
        if other.variance > self.variance { other } else { self }
    }
}

fn average(figures: &[f64]) -> f64 {
    figures.iter().sum::<f64>() / figures.len().max(1) as f64
}

impl Interval {
    /// Of `after` less `before`, by Welch's method.
    pub(super) fn between(before: &Estimate, after: &Estimate) -> Self {
        let (mut variance, mut weight) = (0.0, 0.0);
        for (own, other) in [(before, after), (after, before)] {
            // A lone run may stray as far as the other side's runs do.
            let scatter =
                if own.runs == 1 && other.runs > 1 { own.scatter.or_wider(other.scatter) } else { own.scatter };
            let part = scatter.variance / own.runs as f64;
            variance += part;
            weight += part.powi(2) / scatter.freedom as f64;
        }
        let freedom = if variance > 0.0 { variance.powi(2) / weight } else { 1.0 };
        let margin = STUDENT[(freedom.round() as usize).clamp(1, STUDENT.len()) - 1] * variance.sqrt();
        let change = after.value - before.value;
        Self { low: change - margin, high: change + margin }
    }
}
