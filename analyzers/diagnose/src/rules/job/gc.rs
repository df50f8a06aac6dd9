//! `gc`: All ranks pause for Python's garbage collector. Freeze the objects made during set-up, so that it skips them.
//!
//! ```diff
//!  optimizer = torch.optim.AdamW(model.parameters())
//! +gc.collect()
//! +gc.freeze()
//! ```
//!
//! The gain is that of no collections at all.

use marey_graph::{Cost, Edits, Error};

use crate::rules::candidate::{Advice, Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule = JobRule { kind: "gc", takes_from: &["host_bound"], detect };

const ADVICE: Advice = Advice {
    text: "Freeze the objects that set-up made, so that collections pass them over, or collect by hand at longer intervals.",
    example: "gc.collect(); gc.freeze()  # just before the training loop",
};

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    if !context.has_cost(Cost::Gc) {
        return Ok(None);
    }
    let claim = "the job stops for Python's garbage collector; without it";
    Ok(Some(Candidate::new(Edits::without([Cost::Gc]), claim, ADVICE).priced_by_idle_gpu(context)))
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use crate::testing::{bottleneck, on_cpus};

    #[test]
    fn long_collections_on_every_rank_are_a_bottleneck() {
        let expected = expect![[r#"
            the job stops for Python's garbage collector; without it, the average step would go from 51 to 41 ms
            try: Freeze the objects that set-up made, so that collections pass them over, or collect by hand at longer intervals."#]];
        expected.assert_eq(&bottleneck("gc", on_cpus(&["gc 10, work 40, all_reduce 1"; 2])));
        assert_eq!(bottleneck("gc", on_cpus(&["gc 1, work 40, all_reduce 1"; 2])), "none");
    }
}
