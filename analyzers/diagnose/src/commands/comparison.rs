//! `marey diff`: the comparison of two runs, with the causes of slowness that only one of them has.

use marey_format::internal::{Nanos, WarningKind};
use marey_graph::share;

use super::analyze::{Analysis, analyze};
use crate::diff::{Diff, DiffError, Side, Trend, Turn, TurnedCause, compare};
use crate::model::{Error, Place, Verdict};

/// A cause with less than this share of it left counts as gone.
const LEFT_OVER: f64 = 0.25;

/// With `fail_over`, a gate decides whether the code made the median or the mean step slower by over that percentage.
pub fn diff(before: Side, after: Side, fail_over: Option<f64>) -> Result<Diff, DiffError> {
    let mut diff = compare(before, after, fail_over)?;
    if diff.verdict == Trend::WithinNoise {
        return Ok(diff);
    }
    match turned_causes(before, after) {
        Ok(causes) => diff.causes = causes,
        Err(error) => {
            let text = format!("the runs' bottlenecks were not compared, because {error}");
            diff.warnings.add(WarningKind::MissingDetail, text);
        }
    }
    Ok(diff)
}

/// It goes by the first run of each side.
fn turned_causes(before: Side, after: Side) -> Result<Vec<TurnedCause>, Error> {
    let (Some(first), Some(second)) = (before.traces.first(), after.traces.first()) else { return Ok(Vec::new()) };
    let before = analyze(first, before.selection)?;
    let after = analyze(second, after.selection)?;
    let mut causes = only_in(&before, &after, Turn::Gone);
    causes.extend(only_in(&after, &before, Turn::New));
    Ok(causes)
}

/// The causes that `run` has, and that `other` would show if it had them. The largest gain is first.
fn only_in(run: &Analysis, other: &Analysis, turn: Turn) -> Vec<TurnedCause> {
    let mut causes = Vec::new();
    let mut add = |kind, gain_ns, places: &[Place], size: Nanos, in_other: Nanos| {
        if in_other < share(size, LEFT_OVER) {
            causes.push(TurnedCause { kind, turn, gain_ns, places: places.to_vec() });
        }
    };
    if other.stragglers.verdict != Verdict::Inconclusive {
        for finding in &run.stragglers.findings {
            let same = other.stragglers.findings.iter().filter(|same| same.cause == finding.cause);
            add(finding.cause, finding.gain_ns, &finding.places, finding.gain_ns, same.map(|same| same.gain_ns).sum());
        }
    }
    if other.shows_as_much_as(run) {
        for bottleneck in &run.bottlenecks {
            let kind = bottleneck.kind;
            add(kind, bottleneck.gain_ns, &bottleneck.places, run.size_of(kind), other.size_of(kind));
        }
    }
    causes.sort_by_key(|cause| std::cmp::Reverse(cause.gain_ns));
    causes
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::Trace;

    use super::*;
    use crate::Selection;
    use crate::testing::on_cpus;

    fn causes_in_words(before: &str, after: &str) -> String {
        let [before, after] = [before, after].map(|program| Trace::from_recordings(on_cpus(&[program; 2])));
        let selection = &Selection::default();
        let found = diff(Side { traces: &[&before], selection }, Side { traces: &[&after], selection }, None).unwrap();
        let text = found.to_string();
        text.split("\n\n").filter(|part| part.starts_with("Gone") || part.starts_with("New")).collect()
    }

    #[test]
    fn a_cause_that_went_or_came_is_named_with_its_predicted_and_its_real_gain() {
        let slow = "load 30, work 20, all_reduce 0.1";
        let fast = "work 20, all_reduce 0.1";
        expect![[r#"
            Gone: input_pipeline, whose fix was predicted to gain 30 ms a step. The mean
            step fell by 30 ms."#]]
        .assert_eq(&causes_in_words(slow, fast));
        expect![[r#"
            New: input_pipeline, which costs 30 ms a step. The mean step grew by 30 ms."#]]
        .assert_eq(&causes_in_words(fast, slow));
        assert_eq!(causes_in_words(slow, "load 30, work 10, all_reduce 0.1"), "");
    }
}
