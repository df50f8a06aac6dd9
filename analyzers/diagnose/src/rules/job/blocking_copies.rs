//! `blocking_copies`: The CPU waits for large copies to or from the GPU. Copy from pinned memory without blocking.
//!
//! ```diff
//! -loader = DataLoader(dataset)
//! -batch = batch.to(device)
//! +loader = DataLoader(dataset, pin_memory=True)
//! +batch = batch.to(device, non_blocking=True)
//! ```
//!
//! After a copy to the CPU that does not block, synchronise before you read the result. The copies must still be made,
//! so the gain is a range.

use marey_format::internal::Nanos;
use marey_graph::Error;
use marey_text::time;
use rustc_hash::FxHashSet;

use crate::look::{Found, Step, Steps};
use crate::rules::candidate::{Advice, Assumption, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule =
    JobRule { kind: "blocking_copies", takes_from: &["synchronisation", "host_bound"], detect };

/// A shorter copy costs its wait and not its bytes, and is most often a value that the host needs.
const SHORTEST_COPY: Nanos = Nanos(50_000);
const PINNED_UPLOAD_FACTOR: f64 = 0.6;
const ASSUMPTION: Assumption = Assumption {
    text: "uploads from pinned memory are up to 1.7 times as fast, and the host has other work until it needs a download",
    sure_share: 0.5,
};

const PIN_AND_GO_ON: Advice = Advice {
    text: "Copy between the GPU and pinned memory, with non_blocking=True. Synchronise before the host reads a download.",
    example: "loader = DataLoader(dataset, ..., pin_memory=True)\nbatch = batch.to(device, non_blocking=True)",
};
const GO_ON: Advice = Advice {
    text: "Copy with non_blocking=True, which needs pinned memory. Synchronise before the host reads a download.",
    example: "batch = batch.to(device, non_blocking=True)",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let Some(survey) = context.survey(Steps::WithOperators, look)? else { return Ok(None) };
    let is_pageable = survey.main_label() == "pageable";
    let what = if is_pageable { "copies between the GPU and memory that is not pinned" } else { "blocking copies" };
    let claim = format!("the job waits for {what}, which take {} a step; pinned and not waited for", time(survey.time));
    let evidence = format!("that happens {} a step", survey.count_of("time"));
    let advice = if is_pageable { PIN_AND_GO_ON } else { GO_ON };
    Ok(Some(Candidate::from_survey(survey, claim, advice).with_evidence([evidence]).assuming(ASSUMPTION)))
}

fn look(step: &Step, found: &mut Found) {
    let awaited: FxHashSet<_> =
        step.waits.iter().filter(|wait| wait.operator.is_some()).map(|wait| wait.kernel).collect();
    for copy in step.work.iter().filter(|work| work.is_copy && work.length() >= SHORTEST_COPY && work.crosses_the_bus())
    {
        let Some(kernel) = copy.kernel else { continue };
        let is_pageable = copy.name.contains("Pageable");
        if is_pageable || awaited.contains(&kernel) {
            let call = step.detail.host_piece_at(copy.asked_at);
            let operator = step.detail.operator_time_at(copy.asked_at).unwrap_or(call.time.clone());
            found.skip_waits(step.waits_in(&operator));
            // The call itself carries memory that is not pinned through a buffer that is.
            if is_pageable && call.is_api_call() {
                found.edit.shorten_host(call.time, 0.0);
            }
            found.count += 1;
            found.tally(if is_pageable { "pageable" } else { "blocking" }, copy.length());
            found.shorten(copy, if is_pageable && copy.name.contains("HtoD") { PINNED_UPLOAD_FACTOR } else { 1.0 });
        }
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_sketch::script;

    use crate::testing::bottleneck;

    fn uploading(copy: &str, milliseconds: f64, blocks: bool) -> String {
        let job = script::record(6, |job| {
            job.copy("aten::to", copy, milliseconds, blocks);
            job.operator("aten::mm", "gemm", 20.0);
            job.sync();
        });
        bottleneck("blocking_copies", job)
    }

    #[test]
    fn only_large_copies_that_are_pageable_or_awaited_count() {
        let expected = expect![[r#"
            the job waits for copies between the GPU and memory that is not pinned, which take 20 ms a step; pinned and not waited for, the average step would go from 40 ms to between 32 ms and 36 ms
            at aten::to, 20 ms
            - that happens once a step
            - this assumes that uploads from pinned memory are up to 1.7 times as fast, and the host has other work until it needs a download
            try: Copy between the GPU and pinned memory, with non_blocking=True"#]];
        expected.assert_eq(&uploading("Memcpy HtoD (Pageable -> Device)", 20.0, true));
        assert_eq!(uploading("Memcpy HtoD (Pinned -> Device)", 20.0, false), "none");
        assert_eq!(uploading("Memcpy HtoD (Pageable -> Device)", 0.01, true), "none");
    }
}
