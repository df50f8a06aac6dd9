//! `host_code`: Code outside the model and the loader, such as preprocessing, metrics or logging, holds up every rank.
//! Move it into the loader's workers, or run it less often.
//!
//! ```diff
//! -for batch in DataLoader(dataset, collate_fn=list):
//! -    model(preprocess(batch))
//! +for batch in DataLoader(dataset, collate_fn=preprocess, num_workers=2):
//! +    model(batch)
//! ```
//!
//! The gain is that of this code taking no time. The model's own Python, between its launches, counts as `host_bound`.

use std::ops::Range;

use marey_format::internal::{Nanos, RankTime};
use marey_graph::{Error, HostPiece, HostState, Intervals, length};
use marey_text::time;

use crate::look::{Found, Step, Steps};
use crate::model::Place;
use crate::rules::candidate::{Advice, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule { kind: "host_code", takes_from: &["synchronisation", "host_bound"], detect };

/// Shorter stretches are the glue between the parts of a step.
const SHORTEST: Nanos = Nanos::from_millis(1);
/// No model's own Python runs for this long between two operators.
const LONGEST_IN_A_MODEL: Nanos = Nanos::from_millis(20);
/// On a CPU, an operator that takes less than this is part of the Python around it.
const TINY_OPERATOR: Nanos = Nanos(20_000);

const BEFORE_THE_MODEL: &str = "before the model";
const AFTER_THE_MODEL: &str = "after the model";
const INSIDE_THE_MODEL: &str = "inside the model";
const ASLEEP: &str = "asleep";
const ON_CPU_TENSORS: &str = "on CPU tensors";

const MOVE_PREPROCESSING: Advice = Advice {
    text: "If it prepares the input, move it into the loader's workers or onto the GPU. If it only reports, run it less often.",
    example: "DataLoader(dataset, collate_fn=preprocess, num_workers=4)",
};
const RUN_LESS_OFTEN: Advice = Advice {
    text: "Run it only every so many steps, make it cheaper, or hand it to another process.",
    example: "if step % 100 == 0: ...",
};
const DO_NOT_WAIT: Advice = Advice {
    text: "The thread sleeps there, as for a file, the network or a lock. Do that less often, or in a background thread.",
    example: "executor.submit(write_log, values)",
};
const USE_THE_GPU: Advice = Advice {
    text: "It computes on CPU tensors. Keep them on the GPU, and use one operator on a whole tensor in place of a loop.",
    example: "total = values.sum()",
};
const RECORD_STACKS: Advice = Advice {
    text: "Record Python's stacks to see which code it is, with marey or with torch.profiler's with_stack=True.",
    example: "marey record -o runs/a -- python train.py",
};
const RECORD_MORE: Advice = Advice {
    text: "Too few samples of Python's stacks fell in that time to say which code it is. Record more steps in full.",
    example: "",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let Some(survey) = context.survey(Steps::WithOperators, look)? else { return Ok(None) };
    // The name of a module does not say what else runs in it.
    let tells_code = |place: &&Place| place.file.is_some() || survey.main_label() != INSIDE_THE_MODEL;
    let placed: Nanos = survey.places.iter().filter(tells_code).map(|place| place.duration_ns).sum();
    let is_known = placed.0 * 2 >= survey.time.0;
    let advice = match survey.main_label() {
        _ if !is_known && survey.has_stacks => RECORD_MORE,
        _ if !is_known => RECORD_STACKS,
        BEFORE_THE_MODEL => MOVE_PREPROCESSING,
        ASLEEP => DO_NOT_WAIT,
        ON_CPU_TENSORS => USE_THE_GPU,
        _ => RUN_LESS_OFTEN,
    };
    let claim = match is_known {
        true => format!("code outside the model runs for {} a step; without it", time(survey.time)),
        false => {
            format!("the host spends {} a step in code that the trace does not show; without it", time(survey.time))
        }
    };
    let asleep = survey.tally(ASLEEP);
    let evidence = (asleep > Nanos(0)).then(|| format!("the thread sleeps for {} of that", time(asleep)));
    Ok(Some(Candidate::from_survey(survey, claim, advice).with_evidence(evidence)))
}

/// Pieces of the host's time that follow each other, and might be such code.
#[derive(Clone)]
struct Stretch {
    time: Range<RankTime>,
    asleep: Nanos,
    in_operators: Nanos,
    is_in_module: bool,
}

fn look(step: &Step, found: &mut Found) {
    let mut stretches = Vec::<Stretch>::new();
    for piece in step.host() {
        if !may_be_host_code(step, &piece) {
            continue;
        }
        let is_in_module = piece.module.is_some();
        if !stretches.last().is_some_and(|last| last.time.end == piece.time.start && last.is_in_module == is_in_module)
        {
            stretches.pop_if(|last| length(&last.time) < SHORTEST);
            stretches.push(Stretch {
                time: piece.time.clone(),
                asleep: Nanos(0),
                in_operators: Nanos(0),
                is_in_module,
            });
        }
        let Some(stretch) = stretches.last_mut() else { continue };
        stretch.time.end = piece.time.end;
        if piece.state == HostState::Asleep {
            stretch.asleep += length(&piece.time);
        } else if piece.operator.is_some() {
            stretch.in_operators += length(&piece.time);
        }
    }

    let training = training_time(step);
    let first_work = step.work.iter().find(|work| work.by_name.is_arithmetic).map(|work| work.asked_at);
    // What comes before the loader in a step is the end of the iteration before.
    let loaded_at = step.host().find(|piece| piece.state == HostState::DataLoading).map(|piece| piece.time.start);
    let between_products = if knows_modules(step) { None } else { forward_time(step) };
    let forward: Intervals = annotated(step, "forward").chain(between_products).collect();
    for stretch in stretches {
        let is_in_model = stretch.is_in_module || forward.position_at(stretch.time.start).is_some();
        for time in training.gaps_in(&stretch.time) {
            let in_python = length(&time) - stretch.in_operators;
            if length(&time) < SHORTEST || (is_in_model && in_python < LONGEST_IN_A_MODEL) {
                continue;
            }
            let is_most = |part: Nanos| part.0 * 2 > length(&stretch.time).0;
            let label = if is_most(stretch.asleep) {
                ASLEEP
            } else if is_in_model {
                INSIDE_THE_MODEL
            } else if step.is_on_gpu && is_most(stretch.in_operators) {
                ON_CPU_TENSORS
            } else if first_work.is_some_and(|first| time.end <= first) && loaded_at < Some(time.end) {
                BEFORE_THE_MODEL
            } else {
                AFTER_THE_MODEL
            };
            found.tally(label, length(&time));
            found.shorten_host(time, 0.0);
        }
    }
}

/// In a job on GPUs, an API call ends a stretch. So the operators that stay in a long one work on CPU tensors.
fn may_be_host_code(step: &Step, piece: &HostPiece) -> bool {
    matches!(piece.state, HostState::Working | HostState::Asleep)
        && piece.in_break.is_none()
        && !piece.is_api_call()
        && (piece.operator.is_none() || step.is_on_gpu || length(&piece.time) < TINY_OPERATOR)
        // The code that Inductor makes for a CPU runs in no operator.
        && (step.is_on_gpu || !piece.name.contains("Compiled"))
}

/// The backward passes and the updates, and the collectives on the host, for which the thread may be waiting unseen.
fn training_time(step: &Step) -> Intervals {
    let on_host = step.calls.iter().filter(|(_, call)| call.is_on_host());
    let in_flight = on_host.map(|(_, call)| call.launch..call.wait.as_ref().map_or(call.run.end, |wait| wait.end));
    step.backward.iter().chain(step.optimizer.iter()).chain(annotated(step, "backward")).chain(in_flight).collect()
}

/// The times of the annotations that have this word in their names.
fn annotated(step: &Step, word: &str) -> impl Iterator<Item = Range<RankTime>> {
    step.annotations("").filter(move |(name, _)| name.to_ascii_lowercase().contains(word)).map(|(_, time)| time)
}

/// A job that compiles some of its functions has modules only for those.
fn knows_modules(step: &Step) -> bool {
    let forwards = step.work.iter().filter(|work| work.by_name.is_arithmetic && !step.is_in_backward(work.asked_at));
    let in_modules = forwards.clone().filter(|work| step.detail.host_piece_at(work.asked_at).module.is_some());
    in_modules.count() * 2 > forwards.count()
}

/// Where the modules are not known, the model is taken to run from the step's first product to its last.
fn forward_time(step: &Step) -> Option<Range<RankTime>> {
    let mut products = step.work.iter().filter(|work| work.by_name.is_arithmetic).map(|work| work.asked_at);
    let first = products.next()?;
    Some(first..products.next_back().unwrap_or(first))
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::internal::words;
    use marey_sketch::script::{self, Script};

    use crate::testing::{bottleneck, on_cpus};

    fn model(job: &mut Script) {
        job.span(words::MODULE, "model", |job| {
            for _ in 0..10 {
                job.run(2.0);
                job.operator("aten::mm", "gemm", 0.1);
            }
        });
        job.sync();
    }

    #[test]
    fn preprocessing_is_named_and_taken_out_of_host_bound() {
        let job = || {
            script::record(6, |job| {
                job.call(words::PYTHON, "data.py(3): normalize", 50.0);
                model(job);
            })
        };
        let expected = expect![[r#"
            code outside the model runs for 50 ms a step; without it, the average step would go from 70 to 20 ms
            at normalize (data.py:3), 50 ms
            try: If it prepares the input, move it into the loader's workers or onto the GPU"#]];
        expected.assert_eq(&bottleneck("host_code", job()));
        let expected = expect![[r#"
            the GPU waits for the host to launch its work; with a host that took no time, the average step would go from 20 to 1.0 ms
            at model, 20 ms
            - a step has 10 kernels and copies, and the median one takes 100 us
            - this is what is left after the fix for host_code
            try: Launch fewer and larger kernels: compile the model, replay it as CUDA graphs if its shapes are fixed, or raise the batch size."#]];
        expected.assert_eq(&bottleneck("host_bound", job()));
    }

    #[test]
    fn the_models_own_python_is_not() {
        assert_eq!(bottleneck("host_code", script::record(6, model)), "none");
    }

    #[test]
    fn nor_is_the_time_in_an_annotated_backward_pass() {
        let job = script::record(6, |job| {
            model(job);
            job.call(words::ANNOTATION, "## backward ##", 50.0);
        });
        assert_eq!(bottleneck("host_code", job), "none");
    }

    #[test]
    fn without_stacks_it_says_what_is_unknown() {
        let expected = expect![[r#"
            the host spends 30 ms a step in code that the trace does not show; without it, the average step would go from 51 to 21 ms
            - the thread sleeps for 30 ms of that
            try: Record Python's stacks to see which code it is, with marey or with torch.profiler's with_stack=True."#]];
        expected.assert_eq(&bottleneck("host_code", on_cpus(&["work 20, all_reduce 1, sleep 30"; 2])));
    }
}
