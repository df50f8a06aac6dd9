//! `input_pipeline`: All ranks wait for their data. Load it in worker processes, keep those between epochs, or make
//! samples cheaper to read.
//!
//! ```diff
//! -loader = DataLoader(dataset)
//! +loader = DataLoader(dataset, num_workers=4, persistent_workers=True)
//! ```
//!
//! marey tells four cases apart: loading in the training process, waiting for workers, taking over their batches, and
//! workers that start anew in each epoch. The gain is that of data that is always ready, or of workers that stay.

use marey_format::internal::Nanos;
use marey_graph::{Cost, Edits, Error, Frame, HostState, length, median};
use marey_text::{count, time};

use crate::look::{Found, Step, Steps, Survey};
use crate::rules::candidate::{Advice, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule { kind: "input_pipeline", takes_from: &["host_bound"], detect };

const IN_PROCESS: &str = "in the training process";
const FOR_WORKERS: &str = "for workers";
const STARTING: &str = "starting workers";
const OWN_LOADER: &str = "in a loader of its own";

const ADD_WORKERS: Advice = Advice {
    text: "Load in worker processes, which needs a spare core for each, or make each sample cheaper to read and decode.",
    example: "DataLoader(dataset, ..., num_workers=4, persistent_workers=True)",
};
const SPEED_UP_WORKERS: Advice = Advice {
    text: "Make each sample cheaper to read and decode, or raise num_workers. More workers help only while there are spare \
           cores and the storage keeps up.",
    example: "",
};
const HAND_OVER_LESS: Advice = Advice {
    text: "More workers would not help. With a GPU, pin_memory=True receives batches on another thread. Otherwise send fewer \
           and smaller tensors in a batch, or load samples this cheap with num_workers=0.",
    example: "DataLoader(dataset, ..., pin_memory=True)",
};
const KEEP_WORKERS: Advice = Advice {
    text: "Keep the workers from one epoch to the next.",
    example: "DataLoader(dataset, ..., persistent_workers=True)",
};
const PREFETCH: Advice = Advice {
    text: "Prepare the next batch in the background while this one trains, or make each sample cheaper to read and decode.",
    example: "",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    if !context.has_cost(Cost::DataLoading) {
        return Ok(None);
    }
    let Some(survey) = context.survey(Steps::All, look)? else { return Ok(None) };
    let (how, advice) = match survey.main_label() {
        IN_PROCESS => {
            (format!("the job loads its data in the training process, for {} a step", time(survey.time)), ADD_WORKERS)
        }
        FOR_WORKERS if survey.amount > 0.0 => {
            let taking = time(survey.time);
            (
                format!("the loader's workers are idle, but taking over their batches costs {taking} a step"),
                HAND_OVER_LESS,
            )
        }
        FOR_WORKERS => {
            (format!("the job waits {} a step for its loader's workers", time(survey.time)), SPEED_UP_WORKERS)
        }
        STARTING => (restarts_in_words(&survey), KEEP_WORKERS),
        _ => ("the job waits for its input".to_owned(), PREFETCH),
    };
    if survey.main_label() == STARTING {
        let usual = context.peers.profiles().map(|profile| profile.costs[Cost::DataLoading]);
        let usual = time(median(usual).unwrap_or_default());
        let evidence = format!("other steps wait {usual} for their data");
        let claim = format!("{how}; with workers that stay");
        return Ok(Some(Candidate::from_survey(survey, claim, advice).with_evidence([evidence])));
    }
    let survey = survey.with_edits(Edits::without([Cost::DataLoading]));
    Ok(Some(Candidate::from_survey(survey, format!("{how}; with data always ready"), advice)))
}

fn restarts_in_words(survey: &Survey) -> String {
    let starts = (survey.count * survey.step_count as f64).round().max(1.0);
    let each = Nanos((survey.tally(STARTING).0 as f64 * survey.step_count as f64 / starts) as i64);
    let steps = count(survey.step_count, "step");
    format!("the loader starts its workers anew {} in {steps}, for {} each", count(starts as usize, "time"), time(each))
}

/// Whether a stack during a wait for workers shows that they were done. In a recording it is then an idle worker's, and
/// in an import it shows the batch being unpickled.
fn is_handing_over(stack: &[Frame]) -> bool {
    let has = |name: &str| stack.iter().any(|frame| frame.name.ends_with(name));
    (has("_worker_loop") && has("poll") && !has("fetch")) || has("rebuild_storage_fd")
}

/// Its edit removes only the restarts. Its amount is by how much more time the workers were idle than busy.
fn look(step: &Step, found: &mut Found) {
    if step.profile.costs[Cost::DataLoading] == Nanos(0) {
        return;
    }
    let loading: Vec<_> = step.host().filter(|piece| piece.state == HostState::DataLoading).collect();
    // marey records the start of the workers. The old ones end, and the new ones make their first batch, in the same
    // step.
    let starts_workers = loading.iter().any(|piece| piece.name.ends_with("DataLoaderIter.__init__"));
    found.count += usize::from(starts_workers);
    for piece in loading {
        let time = length(&piece.time);
        if starts_workers {
            found.tally(STARTING, time);
            found.shorten_host(piece.time, 0.0);
            continue;
        }
        let label = if piece.name.contains("_SingleProcess") {
            IN_PROCESS
        } else if piece.name.contains("_MultiProcessing") {
            FOR_WORKERS
        } else {
            OWN_LOADER
        };
        for (stack, seen_for) in step.detail.stacks_within(piece.time.clone()).filter(|_| label == FOR_WORKERS) {
            let sign = if is_handing_over(&step.detail.frames(stack)) { 1.0 } else { -1.0 };
            found.amount += sign * seen_for.0 as f64;
        }
        found.tally(label, time);
        found.charge(piece.time, time);
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::internal::words;
    use marey_sketch::script::{self, Script};

    use crate::testing::{bottleneck, on_cpus, on_gpus};

    const FROM_WORKERS: &str = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__";

    fn loading(load: impl Fn(&mut Script)) -> String {
        let job = script::record(21, |job| {
            load(job);
            job.call(words::OPERATOR, "aten::mm", 20.0);
        });
        bottleneck("input_pipeline", job)
    }

    #[test]
    fn a_job_without_workers_is_told_to_add_them_and_the_slow_function_is_named() {
        let expected = expect![[r#"
            the job loads its data in the training process, for 30 ms a step; with data always ready, the average step would go from 50 to 20 ms
            at augment (data.py:4), 30 ms
            try: Load in worker processes, which needs a spare core for each, or make each sample cheaper to read and decode."#]];
        expected.assert_eq(&loading(|job| {
            job.span(words::DATA_LOADING, "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", |job| {
                job.call(words::PYTHON, "data.py(4): augment", 30.0);
            });
        }));
    }

    #[test]
    fn workers_that_restart_are_told_from_workers_that_are_slow() {
        let expected = expect![[r#"
            the loader starts its workers anew 4 times in 20 steps, for 100 ms each; with workers that stay, the average step would go from 40 to 20 ms
            at enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__, 18 ms
            at MultiProcessingDataLoaderIter.__init__, 2.0 ms
            - other steps wait 101 us for their data
            try: Keep the workers from one epoch to the next."#]];
        expected.assert_eq(&loading(|job| {
            let is_new_epoch = job.step % 5 == 0;
            if is_new_epoch {
                job.call(words::DATA_LOADING, "MultiProcessingDataLoaderIter.__init__", 10.0);
            }
            job.call(words::DATA_LOADING, FROM_WORKERS, if is_new_epoch { 90.0 } else { 0.1 });
        }));
        let expected = expect![[r#"
            the job waits 20 ms a step for its loader's workers; with data always ready, the average step would go from 40 to 20 ms
            at enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__, 20 ms
            try: Make each sample cheaper to read and decode, or raise num_workers"#]];
        expected.assert_eq(&loading(|job| {
            job.call(words::DATA_LOADING, FROM_WORKERS, if job.step % 5 == 0 { 100.0 } else { 0.1 })
        }));
    }

    #[test]
    fn a_job_whose_workers_are_idle_is_not_told_to_add_more() {
        let text = loading(|job| {
            job.span(words::DATA_LOADING, FROM_WORKERS, |job| {
                job.call(words::PYTHON, "torch/multiprocessing/reductions.py(9): rebuild_storage_fd", 4.0);
            });
        });
        assert!(text.contains("workers are idle") && text.contains("More workers would not help"), "{text}");
    }

    #[test]
    fn loading_that_queued_kernels_hide_is_none() {
        let job = on_gpus(&["kernels 10 5, load 30, sync"]);
        assert_eq!(bottleneck("input_pipeline", job), "none");
    }

    #[test]
    fn a_straggler_neither_hides_it_nor_is_counted_again() {
        let expected = expect![[r#"
            the job waits for its input; with data always ready, the average step would go from 89 to 29 ms
            at DataLoader, 60 ms
            try: Prepare the next batch in the background while this one trains, or make each sample cheaper to read and decode."#]];
        let both = ["load 60, work 20, all_reduce 1", "load 60, gc 8, work 20, all_reduce 1"];
        expected.assert_eq(&bottleneck("input_pipeline", on_cpus(&both)));
        let only_one = ["load 1, work 40, all_reduce 1", "load 31, work 40, all_reduce 1"];
        assert_eq!(bottleneck("input_pipeline", on_cpus(&only_one)), "none");
    }
}
