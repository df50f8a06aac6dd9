//! What changed between two jobs, with noise told from change.
//!
//! 1. `runs` reads each run of both sides: its step times, what they were spent on, and its setup.
//! 2. `noise` compares a figure of both sides, and says how far apart they may be by chance.
//! 3. `changes` does that for each kind of time, annotation, operator, kernel and collective.
//! 4. `gate` decides whether the code became slower, rather than the machine.
//! 5. `text` prints the `result`.
//!
//! Nothing here knows the rules or the verdict on one job.

mod changes;
mod gate;
mod noise;
mod result;
mod runs;
mod text;

use marey_format::Trace;
use marey_format::internal::{Nanos, WarningKind, Warnings};
use marey_graph::Selection;

use gate::Decision;
use noise::{Figure, Percentages};
pub use result::{Change, Diff, DiffError, Difference, Gate, Trend, Turn, TurnedCause};
use runs::{FEWEST_STEPS, Run, Section, Sides};

/// One or more runs of one job, and what to take from each.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub traces: &'a [&'a Trace],
    pub selection: &'a Selection,
}

/// All of the result but its `causes`.
pub(crate) fn compare(before: Side, after: Side, fail_over: Option<f64>) -> Result<Diff, DiffError> {
    if let Some(threshold) = fail_over
        && !(threshold.is_finite() && threshold >= 0.0)
    {
        return Err(DiffError::Threshold(threshold));
    }
    let has_gate = fail_over.is_some();
    let sides = Sides { before: read_side("before", before, has_gate)?, after: read_side("after", after, has_gate)? };
    let setup = sides.setup_differences();

    let mut obstacles = gaps_in_evidence(&sides);
    let is_noise_known = obstacles.is_empty();
    for difference in setup.iter().filter(|difference| difference.prevents_comparison) {
        obstacles.push(format!("the runs differ in {difference}"));
    }
    let obstacle = if obstacles.is_empty() { None } else { Some(obstacles.join("; ")) };

    let median = sides.compare_steps(Figure::Median);
    let mean = sides.compare_steps(Figure::Mean);
    let median_percent = median.percentages();
    let mean_percent = mean.percentages();
    let verdict = if obstacle.is_some() { Trend::Inconclusive } else { trend(median_percent, mean_percent) };
    let decision = fail_over.map(|threshold| match &obstacle {
        Some(obstacle) => Decision { gate: Gate::Inconclusive, reason: obstacle.clone() },
        None => gate::decide(&sides, threshold),
    });
    let reason = match &decision {
        Some(Decision { gate: Gate::Inconclusive, reason }) => Some(reason.clone()),
        _ => obstacle,
    };

    let mut warnings = warnings_by_side(&sides);
    let mut changes_in = |section: Section| match changes::reason_not_to_compare(&sides, section) {
        Some(reason) => {
            warnings.add(WarningKind::MissingDetail, reason);
            Vec::new()
        }
        None => changes::list(&sides, section, is_noise_known),
    };
    Ok(Diff {
        verdict,
        reason,
        before_step_ns: Nanos(median.before as i64),
        after_step_ns: Nanos(median.after as i64),
        before_steps: sides.before.iter().map(Run::steady_step_count).sum(),
        after_steps: sides.after.iter().map(Run::steady_step_count).sum(),
        before_runs: sides.before.len(),
        after_runs: sides.after.len(),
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
        kinds: changes_in(Section::Kinds),
        annotations: changes_in(Section::Annotations),
        operators: changes_in(Section::Operators),
        kernels: changes_in(Section::Kernels),
        collectives: changes_in(Section::Collectives),
        causes: Vec::new(),
        setup,
        warnings,
    })
}

/// `name` is `before` or `after`.
fn read_side(name: &str, side: Side, has_gate: bool) -> Result<Vec<Run>, DiffError> {
    let mut runs = Vec::new();
    for (index, trace) in side.traces.iter().enumerate() {
        let run = if side.traces.len() == 1 { format!("the run {name}") } else { format!("run {} {name}", index + 1) };
        runs.push(Run::read(trace, side.selection, has_gate).map_err(|source| DiffError::Unreadable { run, source })?);
    }
    Ok(runs)
}

/// The reasons why no interval can be given.
fn gaps_in_evidence(sides: &Sides) -> Vec<String> {
    let mut gaps = Vec::new();
    let before = sides.before.iter().map(Run::steady_step_count).min().unwrap_or(0);
    let after = sides.after.iter().map(Run::steady_step_count).min().unwrap_or(0);
    if before.min(after) < FEWEST_STEPS {
        gaps.push(format!(
            "there are {before} steady step(s) before and {after} after, and each run needs {FEWEST_STEPS}"
        ));
    }
    for (name, runs) in [("before", &sides.before), ("after", &sides.after)] {
        if runs.iter().any(|run| run.warnings.has_data_loss()) {
            gaps.push(format!("a run {name} lacks some of its rows"));
        }
    }
    gaps
}

fn trend(median: Percentages, mean: Percentages) -> Trend {
    if median.low > 0.0 || mean.low > 0.0 {
        Trend::Slower
    } else if median.high < 0.0 || mean.high < 0.0 {
        Trend::Faster
    } else {
        Trend::WithinNoise
    }
}

/// Each warning starts with the side that has it, or with `both runs`.
fn warnings_by_side(Sides { before, after }: &Sides) -> Warnings {
    let mut warnings = Warnings::default();
    for (name, runs, other_runs) in [("before", before, after), ("after", after, before)] {
        for warning in runs.iter().flat_map(|run| run.warnings.iter()) {
            let is_shared = other_runs.iter().flat_map(|run| run.warnings.iter()).any(|other| other == warning);
            let name = if is_shared { "both runs" } else { name };
            warnings.add(warning.kind, format!("{name}: {warning}"));
        }
    }
    warnings
}
