//! `small_copies`: Many tiny copies go to or from the GPU. Copy once.
//!
//! ```diff
//! -values = [element.item() for element in tensor]
//! +values = tensor.tolist()
//! ```
//!
//! marey looks for 50 or more such copies in a step. The gain is that of making them one.

use marey_format::internal::Nanos;
use marey_graph::Error;

use crate::look::{Found, Step, Steps, Work};
use crate::rules::candidate::{Advice, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule =
    JobRule { kind: "small_copies", takes_from: &["host_code", "synchronisation", "host_bound"], detect };

const LONGEST_SMALL_COPY: Nanos = Nanos(20_000);
const FEWEST_COPIES: usize = 50;

const FOR_DOWNLOADS: Advice = Advice {
    text: "Copy the whole tensor once, or keep the computation on the GPU.",
    example: "values = tensor.tolist()  # and not tensor[i].item() in a loop",
};
const FOR_UPLOADS: Advice = Advice {
    text: "Put the values together and copy them once, or make them on the GPU.",
    example: "torch.stack(parts).to(device)  # or torch.zeros(size, device=device)",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let Some(survey) = context.survey(Steps::WithOperators, look)? else { return Ok(None) };
    let direction = survey.main_label();
    let advice = if direction == "from" { FOR_DOWNLOADS } else { FOR_UPLOADS };
    let claim = format!("the job makes {:.0} tiny copies {direction} the GPU in a step; with one copy", survey.count);
    Ok(Some(Candidate::from_survey(survey, claim, advice)))
}

fn look(step: &Step, found: &mut Found) {
    let is_small = |work: &&Work| work.is_copy && work.length() < LONGEST_SMALL_COPY && work.crosses_the_bus();
    let copies: Vec<_> = step.work.iter().filter(is_small).collect();
    if copies.len() < FEWEST_COPIES {
        return;
    }
    found.count += copies.len();
    for copy in &copies[1..] {
        let Some(call) = step.detail.operator_time_at(copy.asked_at) else { continue };
        // An operator such as `nonzero` copies a count, and has work of its own.
        if step.work_in(&call).len() == 1 {
            found.tally(if copy.name.contains("DtoH") { "from" } else { "to" }, marey_graph::length(&call));
            found.scale(copy, 0.0);
            found.skip_waits(step.waits_in(&call));
            found.shorten_host(call, 0.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_sketch::script;

    use crate::testing::bottleneck;

    fn copying(count: usize) -> String {
        let job = script::record(6, |job| {
            job.operator("aten::mm", "gemm", 1.0);
            (0..count).for_each(|_| job.copy("aten::item", "Memcpy DtoH (Device -> Pageable)", 0.002, true));
        });
        bottleneck("small_copies", job)
    }

    #[test]
    fn a_copy_for_each_element_is_named_and_a_few_reads_are_not() {
        let expected = expect![[r#"
            the job makes 500 tiny copies from the GPU in a step; with one copy, the average step would go from 7.0 to 1.5 ms
            at aten::item, 5.5 ms
            try: Copy the whole tensor once, or keep the computation on the GPU."#]];
        expected.assert_eq(&copying(500));
        assert_eq!(copying(10), "none");
    }
}
