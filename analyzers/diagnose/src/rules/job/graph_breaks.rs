//! `graph_breaks`: Compiled code falls back to Python and resumes many times. `TORCH_LOGS=graph_breaks` lists the
//! causes, such as `.item()` or `print`.
//!
//! ```diff
//! -scale = 1 / max(x.norm().item(), 1)
//! +scale = 1 / x.norm().clamp(min=1)
//! ```
//!
//! The gain is that of the guards and the bookkeeping at each break. You may gain more where kernels can then be fused.

use marey_format::internal::Nanos;
use marey_graph::{Error, HostState, length};

use crate::look::{Found, Step, Steps};
use crate::rules::candidate::{Advice, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule { kind: "graph_breaks", takes_from: &["host_bound"], detect };

const REGION: &str = "Torch-Compiled Region";
const GUARDS: &str = "TorchDynamo Cache Lookup";
/// A longer stretch in a region is no bookkeeping. It may be the code that Inductor made for a CPU.
const LONGEST_BOOKKEEPING: Nanos = Nanos::from_millis(1);

const ADVICE: Advice = Advice {
    text: "Remove what breaks the graph, such as .item(), print or a branch on a tensor. More is gained where kernels can \
           then be fused. This lists the breaks:",
    example: "TORCH_LOGS=graph_breaks python train.py",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    let Some(survey) = context.survey(Steps::WithOperators, look)? else { return Ok(None) };
    let claim =
        format!("compiled code breaks its graph {:.0} times a step; without the breaks' own cost", survey.count);
    Ok(Some(Candidate::from_survey(survey, claim, ADVICE)))
}

/// What follows a break is called from the region before it, so regions nest. Blocks that were compiled one by one do
/// not.
fn look(step: &Step, found: &mut Found) {
    for piece in step.host().filter(|piece| piece.state == HostState::Working && piece.operator.is_none()) {
        let checks_guards = piece.name == GUARDS;
        if !(checks_guards || piece.name.starts_with(REGION)) || length(&piece.time) > LONGEST_BOOKKEEPING {
            continue;
        }
        let regions = step.detail.spans_around(piece.time.start).filter(|name| name.starts_with(REGION)).count();
        if regions + usize::from(checks_guards) > 1 {
            found.count += usize::from(checks_guards);
            found.shorten_host(piece.time, 0.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::internal::words;
    use marey_sketch::script::{self, Script};

    use super::*;
    use crate::testing::bottleneck;

    fn region(job: &mut Script, breaks: usize) {
        job.call(words::OPERATOR, GUARDS, 0.2);
        job.span(words::OPERATOR, REGION, |job| {
            job.call(words::OPERATOR, "aten::mm", 0.5);
            if breaks > 0 {
                region(job, breaks - 1);
            }
        });
    }

    #[test]
    fn regions_inside_regions_are_breaks_and_regions_in_a_row_are_not() {
        let expected = expect![[r#"
            compiled code breaks its graph 9 times a step; without the breaks' own cost, the average step would go from 7.1 to 5.2 ms
            at TorchDynamo Cache Lookup, 1.8 ms
            try: Remove what breaks the graph, such as .item(), print or a branch on a tensor"#]];
        expected.assert_eq(&bottleneck("graph_breaks", script::record(6, |job| region(job, 9))));
        assert_eq!(bottleneck("graph_breaks", script::record(6, |job| (0..10).for_each(|_| region(job, 0)))), "none");
    }
}
