//! What changed between two runs, with noise told from change.

mod changes;
mod gate;
mod interval;
mod machine;
mod run;
mod setup;
mod uses;
mod words;

use marey_format::Trace;
use marey_format::internal::{Nanos, WarningKind, Warnings};
use marey_graph::Selection;
use serde::Serialize;

pub use changes::Change;
use gate::Decision;
pub use gate::Gate;
use interval::{Figure, Percentages};
use run::{FEWEST_STEPS, Run, compare_steps};
pub use setup::Difference;
use setup::Setup;
use uses::Section;

#[derive(Debug, thiserror::Error)]
pub enum DiffError {
    #[error("{run}: {source}")]
    Unreadable { run: String, source: marey_graph::Error },
    #[error("the threshold is {0}; it must be a percentage of at least 0, such as 5")]
    Threshold(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Trend {
    Slower,
    Faster,
    WithinNoise,
    Inconclusive,
}

#[derive(Debug, Serialize)]
pub struct Diff {
    pub verdict: Trend,
    /// Why the verdict or the gate is inconclusive.
    pub reason: Option<String>,
    /// The median steady step, or the mean of several runs' medians.
    pub before_step_ns: Nanos,
    pub after_step_ns: Nanos,
    pub before_steps: usize,
    pub after_steps: usize,
    pub before_runs: usize,
    pub after_runs: usize,
    pub change_percent: f64,
    /// The ends of the 90% interval, given enough steps.
    pub low_percent: Option<f64>,
    pub high_percent: Option<f64>,
    /// The mean of all steps after warm-up, with whatever interrupted them, and its change as above.
    pub before_mean_step_ns: Nanos,
    pub after_mean_step_ns: Nanos,
    pub mean_change_percent: f64,
    pub mean_low_percent: Option<f64>,
    pub mean_high_percent: Option<f64>,
    pub fail_over_percent: Option<f64>,
    pub gate: Option<Gate>,
    pub gate_reason: Option<String>,
    pub kinds: Vec<Change>,
    pub annotations: Vec<Change>,
    pub operators: Vec<Change>,
    pub kernels: Vec<Change>,
    pub collectives: Vec<Change>,
    pub setup: Vec<Difference>,
    #[serde(flatten)]
    pub warnings: Warnings,
}

/// One or more runs of one job, and what to take from each.
pub type Side<'a> = (&'a [&'a Trace], &'a Selection);

/// With `fail_over`, a gate decides whether the code made the median or the mean step slower by over that percentage.
pub fn diff(before: Side, after: Side, fail_over: Option<f64>) -> Result<Diff, DiffError> {
    if let Some(threshold) = fail_over.filter(|threshold| !threshold.is_finite() || *threshold < 0.0) {
        return Err(DiffError::Threshold(threshold));
    }
    let before = read("before", before, fail_over.is_some())?;
    let after = read("after", after, fail_over.is_some())?;
    let mut warnings = sided_warnings(&before, &after);
    let setup = setup::differences(&setup_of(&before), &setup_of(&after));

    let mut obstacles = gaps_in_evidence(&before, &after);
    let is_noise_known = obstacles.is_empty();
    for difference in setup.iter().filter(|difference| difference.prevents_comparison) {
        obstacles.push(format!("the runs differ in {difference}"));
    }
    let obstacle = (!obstacles.is_empty()).then(|| obstacles.join("; "));

    let median = compare_steps(&before, &after, Figure::Median);
    let mean = compare_steps(&before, &after, Figure::Mean);
    let (median_percent, mean_percent) = (median.percentages(), mean.percentages());
    let verdict = if obstacle.is_some() { Trend::Inconclusive } else { trend([median_percent, mean_percent]) };
    let decision = fail_over.map(|threshold| match &obstacle {
        Some(obstacle) => Decision { gate: Gate::Inconclusive, reason: obstacle.clone() },
        None => gate::decide(&before, &after, threshold),
    });
    let reason = match &decision {
        Some(Decision { gate: Gate::Inconclusive, reason }) => Some(reason.clone()),
        _ => obstacle,
    };

    let sections = [Section::Kinds, Section::Annotations, Section::Operators, Section::Kernels, Section::Collectives];
    let [kinds, annotations, operators, kernels, collectives] = sections.map(|section| {
        if let Some(gap) = changes::gap_between(&before, &after, section) {
            warnings.add(WarningKind::MissingDetail, gap);
            return Vec::new();
        }
        changes::between(&before, &after, section, is_noise_known)
    });
    Ok(Diff {
        verdict,
        reason,
        before_step_ns: Nanos(median.before as i64),
        after_step_ns: Nanos(median.after as i64),
        before_steps: before.iter().map(steady_steps).sum(),
        after_steps: after.iter().map(steady_steps).sum(),
        before_runs: before.len(),
        after_runs: after.len(),
        change_percent: median_percent.change,
        low_percent: is_noise_known.then_some(median_percent.low),
        high_percent: is_noise_known.then_some(median_percent.high),
        before_mean_step_ns: Nanos(mean.before as i64),
        after_mean_step_ns: Nanos(mean.after as i64),
        mean_change_percent: mean_percent.change,
        mean_low_percent: is_noise_known.then_some(mean_percent.low),
        mean_high_percent: is_noise_known.then_some(mean_percent.high),
        fail_over_percent: fail_over,
        gate: decision.as_ref().map(|decision| decision.gate),
        gate_reason: decision.map(|decision| decision.reason),
        kinds,
        annotations,
        operators,
        kernels,
        collectives,
        setup,
        warnings,
    })
}

fn read(side: &'static str, (traces, selection): Side, is_gated: bool) -> Result<Vec<Run>, DiffError> {
    let mut runs = Vec::new();
    for (index, trace) in traces.iter().enumerate() {
        let run = if traces.len() == 1 { format!("the run {side}") } else { format!("run {} {side}", index + 1) };
        runs.push(Run::read(trace, selection, is_gated).map_err(|source| DiffError::Unreadable { run, source })?);
    }
    Ok(runs)
}

fn steady_steps(run: &Run) -> usize {
    run.steps_for(Figure::Median).count()
}

fn setup_of(runs: &[Run]) -> Setup {
    let mut setup = Setup::default();
    for run in runs {
        setup.merge(&run.setup);
    }
    setup
}

/// Why no interval can be given.
fn gaps_in_evidence(before: &[Run], after: &[Run]) -> Vec<String> {
    let mut gaps = Vec::new();
    let fewest = |runs: &[Run]| runs.iter().map(steady_steps).min().unwrap_or(0);
    if fewest(before).min(fewest(after)) < FEWEST_STEPS {
        let (before, after) = (fewest(before), fewest(after));
        gaps.push(format!(
            "there are {before} steady step(s) before and {after} after, and each run needs {FEWEST_STEPS}"
        ));
    }
    for (side, runs) in [("before", before), ("after", after)] {
        if runs.iter().any(|run| run.warnings.has_data_loss()) {
            gaps.push(format!("a run {side} lacks some of its rows"));
        }
    }
    gaps
}

fn trend(changes: [Percentages; 2]) -> Trend {
    if changes.iter().any(|change| change.low > 0.0) {
        Trend::Slower
    } else if changes.iter().any(|change| change.high < 0.0) {
        Trend::Faster
    } else {
        Trend::WithinNoise
    }
}

fn sided_warnings(before: &[Run], after: &[Run]) -> Warnings {
    let mut warnings = Warnings::default();
    for (side, own, other) in [("before", before, after), ("after", after, before)] {
        for warning in own.iter().flat_map(|run| run.warnings.iter()) {
            let is_shared = other.iter().flat_map(|run| run.warnings.iter()).any(|it| it == warning);
            let side = if is_shared { "both runs" } else { side };
            warnings.add(warning.kind, format!("{side}: {warning}"));
        }
    }
    warnings
}
