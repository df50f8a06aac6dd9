//! What changed between two runs, with noise told from change.

mod changes;
mod interval;
mod run;
mod setup;
mod words;

use marey_format::Trace;
use marey_format::internal::Nanos;
use marey_graph::Selection;
use serde::Serialize;

pub use changes::Change;
use interval::{Estimate, Interval};
use run::{Run, Section};
pub use setup::Difference;

/// With fewer steady steps on a side, nothing is known of its noise.
const FEWEST_STEPS: usize = 5;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Gate {
    Passed,
    Failed,
    Inconclusive,
}

#[derive(Debug, Serialize)]
pub struct Diff {
    pub verdict: Trend,
    /// Why it is inconclusive.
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
    pub fail_over_percent: Option<f64>,
    pub gate: Option<Gate>,
    pub kinds: Vec<Change>,
    pub annotations: Vec<Change>,
    pub operators: Vec<Change>,
    pub kernels: Vec<Change>,
    pub collectives: Vec<Change>,
    pub setup: Vec<Difference>,
    pub warnings: Vec<String>,
}

/// One or more runs of one job, and what to take from each.
pub type Side<'a> = (&'a [&'a Trace], &'a Selection);

/// With `fail_over`, the gate fails if the whole interval of the median step's change lies above that percentage.
pub fn diff(before: Side, after: Side, fail_over: Option<f64>) -> Result<Diff, DiffError> {
    if let Some(threshold) = fail_over.filter(|threshold| !threshold.is_finite() || *threshold < 0.0) {
        return Err(DiffError::Threshold(threshold));
    }
    let (before, after) = (read("before", before)?, read("after", after)?);
    let mut warnings = sided(&before.warnings, &after.warnings);
    let setup = setup::differences(&before.setup, &after.setup);

    let fewest = [&before, &after].map(|run| run.lengths.iter().copied().min().unwrap_or(0));
    let has_enough = fewest.iter().all(|&steps| steps >= FEWEST_STEPS);
    let [before_step, after_step] = [&before, &after].map(|run| Estimate::median(&run.durations, &run.lengths));
    let percent = |change: f64| 100.0 * change / before_step.value.max(1.0);
    let interval = has_enough.then(|| Interval::between(&before_step, &after_step));
    let (low, high) = interval.map(|it| (percent(it.low), percent(it.high))).unzip();

    let mut reasons = Vec::from_iter((!has_enough).then(|| {
        let [before, after] = fewest;
        format!("there are {before} steady step(s) before and {after} after, and each run needs {FEWEST_STEPS}")
    }));
    let unlike = setup.iter().filter(|difference| difference.prevents_comparison);
    reasons.extend(unlike.map(|difference| format!("the runs differ in {difference}")));
    let verdict = match low.zip(high).filter(|_| reasons.is_empty()) {
        None => Trend::Inconclusive,
        Some((low, _)) if low > 0.0 => Trend::Slower,
        Some((_, high)) if high < 0.0 => Trend::Faster,
        Some(_) => Trend::WithinNoise,
    };
    let gate = fail_over.map(|threshold| match low.zip(high).filter(|_| reasons.is_empty()) {
        None => Gate::Inconclusive,
        Some((low, _)) if low > threshold => Gate::Failed,
        Some((_, high)) => {
            warnings.extend((high > threshold).then(|| {
                format!("the gate passes, but the steps vary so much that a slowdown of {high:.1}% is not ruled out")
            }));
            Gate::Passed
        }
    });

    if gate == Some(Gate::Failed) && before.lengths.len() + after.lengths.len() == 2 {
        warnings.push(
            "one run on each side cannot tell a slower job from a machine that was slower throughout; \
             --also-before and --also-after take more runs"
                .to_owned(),
        );
    }

    let mut compare = |section: Section| {
        if let Some(gap) = section.gap_between(&before, &after) {
            warnings.extend((!warnings.iter().any(|warning| warning == gap)).then(|| gap.to_owned()));
            return Vec::new();
        }
        changes::between(&before, &after, section, has_enough)
    };
    let [kinds, annotations, operators, kernels, collectives] =
        [Section::Kinds, Section::Annotations, Section::Operators, Section::Kernels, Section::Collectives]
            .map(&mut compare);
    Ok(Diff {
        verdict,
        reason: (!reasons.is_empty()).then(|| reasons.join("; ")),
        before_step_ns: Nanos(before_step.value as i64),
        after_step_ns: Nanos(after_step.value as i64),
        before_steps: before.durations.len(),
        after_steps: after.durations.len(),
        before_runs: before.lengths.len(),
        after_runs: after.lengths.len(),
        change_percent: percent(after_step.value - before_step.value),
        low_percent: low,
        high_percent: high,
        fail_over_percent: fail_over,
        gate,
        kinds,
        annotations,
        operators,
        kernels,
        collectives,
        setup,
        warnings,
    })
}

fn read(side: &'static str, (traces, selection): Side) -> Result<Run, DiffError> {
    let mut all = Run::default();
    for (index, trace) in traces.iter().enumerate() {
        let run = if traces.len() == 1 { format!("the run {side}") } else { format!("run {} {side}", index + 1) };
        all.append(Run::of(trace, selection).map_err(|source| DiffError::Unreadable { run, source })?);
    }
    Ok(all)
}

fn sided(before: &[String], after: &[String]) -> Vec<String> {
    let earlier =
        before.iter().map(|line| format!("{}: {line}", if after.contains(line) { "both runs" } else { "before" }));
    earlier.chain(after.iter().filter(|line| !before.contains(line)).map(|line| format!("after: {line}"))).collect()
}
