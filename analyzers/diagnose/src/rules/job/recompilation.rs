//! `recompilation`: `torch.compile` compiles a function again after warm-up, usually for a new shape. Compile for
//! dynamic shapes, or pad the inputs.
//!
//! ```diff
//! -model = torch.compile(model, dynamic=False)
//! +model = torch.compile(model, dynamic=True)
//! ```
//!
//! A recording by marey names the function and the guard that failed. `TORCH_LOGS=recompiles` lists all failed guards.

use std::collections::BTreeMap;

use marey_format::internal::{Nanos, words};
use marey_graph::{Break, Error, Frame, HostPiece};

use crate::model::Place;
use crate::rules::breaks::{how_often_and_long, survey_break};
use crate::rules::candidate::{Advice, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule { kind: "recompilation", takes_from: &["drift", "host_bound"], detect };

const FOR_SHAPES: Advice = Advice {
    text: "Compile it for dynamic shapes, or pad its inputs to a few sizes.",
    example: "torch.compile(function, dynamic=True)",
};
const FOR_OTHER_GUARDS: Advice = Advice {
    text: "Keep what the guard checks the same from call to call, or pass it as a tensor. This lists every failed guard:",
    example: "TORCH_LOGS=recompiles python train.py",
};

const FOR_A_SINGLE_ONE: Advice = Advice {
    text: "It happened only once, so a long run loses little to it. Record more steps to see whether it comes again.",
    example: "",
};
/// In a shorter trace, one recompilation may well be one of many.
const FEWEST_STEPS_FOR_A_SINGLE_ONE: usize = 50;

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let Some(mut survey) = survey_break(context, Break::Recompilation)? else { return Ok(None) };
    let mut evidence = Vec::new();
    let mut advice = FOR_OTHER_GUARDS;
    let mut times = BTreeMap::<_, Nanos>::new();

    let detail = context.job.process(survey.process).load_detail()?;
    for step in context.surveyor()?.settled_steps(survey.process) {
        let step_time = context.job.process(survey.process).step_time(*step);
        for piece in detail.host_pieces(step_time).filter(|piece| piece.span_kind == words::RECOMPILATION) {
            let Some(Cause { function, guard }) = cause(&piece) else { continue };
            *times.entry((function.name, function.file, function.line)).or_default() +=
                marey_graph::length(&piece.time);
            if evidence.is_empty() && !guard.is_empty() {
                evidence.push(format!("the guard that failed in {}: {guard}", function.name));
                advice = if guard.contains("size") || guard.contains("stride") { FOR_SHAPES } else { FOR_OTHER_GUARDS };
            }
        }
    }
    if !times.is_empty() {
        let all: Nanos = times.values().copied().sum();
        let place = |((name, file, line), time): ((&str, Option<&str>, _), Nanos)| Place {
            name: name.to_owned(),
            file: file.map(str::to_owned),
            line,
            duration_ns: marey_graph::share(survey.time, marey_graph::ratio(time, all)),
        };
        survey.places = times.into_iter().map(place).collect();
        survey.places.sort_by_key(|place| std::cmp::Reverse(place.duration_ns));
    }
    if survey.steps_with_it == 1 && survey.step_count >= FEWEST_STEPS_FOR_A_SINGLE_ONE {
        advice = FOR_A_SINGLE_ONE;
    }
    let claim = format!("torch.compile compiles again {}; without that", how_often_and_long(&survey));
    Ok(Some(Candidate::from_survey(survey, claim, advice).with_evidence(evidence)))
}

struct Cause<'a> {
    function: Frame<'a>,
    guard: &'a str,
}

/// marey names such a span `torch.compile 0/1: loss (train.py:12): the guard`.
fn cause<'a>(piece: &HostPiece<'a>) -> Option<Cause<'a>> {
    let (_, rest) = piece.name.split_once(": ")?;
    let (function, guard) = rest.find("): ").map_or((rest, ""), |end| (&rest[..=end], &rest[end + 3..]));
    Some(Cause { function: Frame::parse(function), guard })
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::internal::words;
    use marey_sketch::script;

    use crate::testing::bottleneck;

    fn recompiling_in(steps: &[i64], step_count: i64) -> String {
        let job = script::record(step_count, |job| {
            if steps.contains(&job.step) {
                let name = "torch.compile 0/1: loss (train.py:12): tensor 'x' size mismatch at index 0";
                job.call(words::RECOMPILATION, name, 100.0);
            }
            job.call(words::OPERATOR, "aten::mm", 20.0);
        });
        bottleneck("recompilation", job)
    }

    #[test]
    fn the_function_and_its_guard_are_named() {
        let expected = expect![[r#"
            torch.compile compiles again in 2 of 10 steps, for 100 ms each; without that, the average step would go from 40 to 20 ms
            at loss (train.py:12), 20 ms
            - the guard that failed in loss: tensor 'x' size mismatch at index 0
            try: Compile it for dynamic shapes, or pad its inputs to a few sizes."#]];
        expected.assert_eq(&recompiling_in(&[4, 8], 11));
    }

    #[test]
    fn one_that_ends_with_warm_up_costs_nothing() {
        assert_eq!(recompiling_in(&[0], 11), "none");
    }

    #[test]
    fn a_single_one_among_many_steps_asks_for_no_change() {
        assert!(recompiling_in(&[7], 61).contains("only once"));
    }
}
