//! `synchronisation`: A call such as `.item()` makes the CPU wait for the GPU, which then runs out of work. Keep values
//! on the GPU, and read them rarely.
//!
//! ```diff
//! -total += loss.item()
//! +total += loss.detach()
//! ```
//!
//! Other such calls are `.cpu()`, `torch.cuda.synchronize()`, and operators whose result has a size that depends on the
//! data, such as `nonzero`. The gain is that of a CPU that never waits.

use marey_format::internal::Nanos;
use marey_graph::{Edits, Error, Synchronisation};

use crate::look::{Found, Step};
use crate::rules::candidate::{Advice, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule { kind: "synchronisation", takes_from: &["host_bound"], detect };

const READS: &str = "to read a value";
const SIZES: &str = "for the size of a result";
const UPLOADS: &str = "after a small upload";
const EXPLICIT: &str = "because it is told to";
/// Operators whose output's shape depends on the data.
const SHAPED_BY_DATA: [&str; 7] =
    ["nonzero", "index", "unique", "masked_select", "repeat_interleave", "bincount", "where"];

const FOR_READS: Advice = Advice {
    text: "Keep values on the GPU, and read them only every so many steps. Look for .item(), .cpu(), printing and `if tensor`.",
    example: "total += loss.detach()\nif step % 100 == 0: log(total.item())",
};
const FOR_SIZES: Advice = Advice {
    text: "Use a mask and fixed sizes in place of nonzero, unique or a boolean index. That computes on more elements.",
    example: "torch.where(mask, values, 0).sum()  # and not values[mask].sum()",
};
const FOR_UPLOADS: Advice = Advice {
    text: "Make small tensors on the GPU, or once before the loop.",
    example: "torch.full((), value, device=device)  # and not torch.tensor(value).to(device)",
};
const FOR_EXPLICIT_WAITS: Advice = Advice {
    text: "Remove torch.cuda.synchronize() from the loop, and time the GPU with events.",
    example: "start = torch.cuda.Event(enable_timing=True); start.record()",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    if !context.has_hosts_and_gpus() {
        return Ok(None);
    }
    let Some(survey) = context.surveyor()?.glance(look)? else { return Ok(None) };
    let why = survey.main_label();
    let advice = match why {
        SIZES => FOR_SIZES,
        UPLOADS => FOR_UPLOADS,
        EXPLICIT => FOR_EXPLICIT_WAITS,
        _ => FOR_READS,
    };
    let claim = "the host waits for the GPU, which then waits for the host; if the host never waited";
    let evidence = format!("it waits {} a step, mainly {why}", survey.count_of("time"));
    // The wait at the end of warm-up holds up the first step that counts, so it goes too.
    let survey = survey.with_edits(Edits { without_synchronisation: true, ..Edits::default() });
    Ok(Some(Candidate::from_survey(survey, claim, advice).with_evidence([evidence]).priced_by_idle_gpu(context)))
}

/// A wait's length is not its cost. That is the time for which the GPU then has nothing to do.
fn look(step: &Step, found: &mut Found) {
    let until_first_kernel = step.work.first().map_or(Nanos(0), |first| first.asked_at - step.time.start);
    for (position, wait) in step.waits.iter().enumerate() {
        let next_wait = step.waits.get(position + 1).map(|next| next.time.start);
        let later_work = step.work_in(&(wait.time.end..next_wait.unwrap_or(step.time.end)));
        let idle = match (later_work.first(), next_wait) {
            (Some(work), _) => work.time.start - wait.time.end,
            (None, Some(next_wait)) => next_wait - wait.time.end,
            (None, None) => step.time.end - wait.time.end + until_first_kernel,
        };
        // After the queue has drained, the GPU may go on catching up with the host for long.
        let mut starved = step.starved_in(&(wait.time.end..next_wait.unwrap_or(step.time.end)));
        if next_wait.is_none() {
            starved += step.starved_in(&(step.time.start..step.waits[0].time.start));
        }
        let idle = idle.max(starved);
        found.count += 1;
        found.tally(reason(step, wait), idle);
        found.charge(wait.time.clone(), idle);
    }
}

fn reason(step: &Step, wait: &Synchronisation) -> &'static str {
    let awaited = step.detail.kernel(wait.kernel).name;
    match wait.operator {
        Some(operator) if SHAPED_BY_DATA.iter().any(|part| operator.contains(part)) => SIZES,
        Some(_) if awaited.contains("HtoD") => UPLOADS,
        None if step.profile.has_operators && !awaited.contains("DtoH") => EXPLICIT,
        _ => READS,
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_sketch::script;

    use crate::testing::{bottleneck, on_gpus};

    #[test]
    fn a_wait_costs_the_host_work_that_follows_it() {
        let job = on_gpus(&["kernels 10 2, sync, python 10, kernels 10 2, sync"]);
        let expected = expect![[r#"
            the host waits for the GPU, which then waits for the host; if the host never waited, the average step would go from 50 to 40 ms
            at cudaStreamSynchronize, 10 ms
            - it waits 2 times a step, mainly because it is told to
            try: Remove torch.cuda.synchronize() from the loop, and time the GPU with events."#]];
        expected.assert_eq(&bottleneck("synchronisation", job));
        assert_eq!(bottleneck("synchronisation", on_gpus(&["kernels 10 2, sync, kernels 10 2, sync"])), "none");
    }

    #[test]
    fn the_advice_fits_the_operator_that_waits() {
        let job = script::record(6, |job| {
            job.operator("aten::mm", "gemm", 20.0);
            job.copy("aten::nonzero", "Memcpy DtoH (Device -> Pinned)", 0.002, true);
            job.run(10.0);
            job.operator("aten::mm", "gemm", 20.0);
        });
        let expected = expect![[r#"
            the host waits for the GPU, which then waits for the host; if the host never waited, the average step would go from 50 to 40 ms
            at aten::nonzero, 10 ms
            - it waits once a step, mainly for the size of a result
            try: Use a mask and fixed sizes in place of nonzero, unique or a boolean index"#]];
        expected.assert_eq(&bottleneck("synchronisation", job));
    }
}
