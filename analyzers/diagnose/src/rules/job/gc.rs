//! The ranks stop for Python's garbage collector.

use marey_graph::{Cost, Edits, Error};

use crate::rules::candidate::{Candidate, JobRule};
use crate::rules::context::Context;

pub(super) const RULE: JobRule =
    JobRule { kind: "gc", advice: "Call gc.freeze() after set-up, or collect by hand at longer intervals.", detect };

fn detect(context: &Context) -> Result<Option<Candidate>, Error> {
    if !context.has_cost(Cost::Gc) {
        return Ok(None);
    }
    Ok(Some(Candidate::new(Edits::without([Cost::Gc]), "the job stops for Python's garbage collector; without it")))
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use crate::testing::{bottleneck, on_cpus};

    #[test]
    fn long_collections_on_every_rank_are_a_bottleneck() {
        let expected =
            expect!["the job stops for Python's garbage collector; without it, the step would go from 51 to 41 ms"];
        expected.assert_eq(&bottleneck("gc", on_cpus(&["gc 10, work 40, all_reduce 1"; 2])));
        assert_eq!(bottleneck("gc", on_cpus(&["gc 1, work 40, all_reduce 1"; 2])), "none");
    }
}
