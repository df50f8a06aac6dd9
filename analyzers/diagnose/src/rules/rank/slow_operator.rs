//! `slow_operator`: One operator is far slower on one rank, while the rest is not. Compare its input values: repeated
//! indices, such as padding, are a common cause.
//!
//! ```diff
//! -embedding = nn.Embedding(vocabulary, width)
//! +embedding = nn.Embedding(vocabulary, width, padding_idx=0)
//! ```
//!
//! marey reports a minor operator that takes three times as long or more, and names its kernel. It needs a full step.
//! Denormal numbers or another algorithm can have the same effect.

use std::collections::BTreeMap;

use marey_format::internal::Nanos;
use marey_graph::{Error, Peers};
use marey_text::readable;

use crate::compare::{Explanation, Lag};
use crate::rules::lagging::LagRule;

pub(super) struct SlowOperator;

impl LagRule for SlowOperator {
    const CAUSE: &'static str = "slow_operator";

    fn explains(&self, _peers: &Peers, lag: &Lag) -> bool {
        lag.explanation == Explanation::OneOperator
    }

    fn time_lost(&self, _peers: &Peers, _lag: &Lag) -> &'static str {
        "more in one operator"
    }

    /// The operator's costliest kernel, or in a job without GPUs the operator itself.
    fn place(&self, peers: &Peers, lag: &Lag) -> Result<Option<String>, Error> {
        let Some(operator) = lag.work.as_ref().and_then(|work| work.lone_operator()) else { return Ok(None) };
        let process = peers.job.process(peers[lag.rank].steps[lag.behind[0]].process);
        let mut by_kernel = BTreeMap::<&str, Nanos>::new();
        for kernel in process.load_detail()?.kernels().filter(|kernel| kernel.operator == Some(operator)) {
            *by_kernel.entry(kernel.name).or_default() += kernel.busy;
        }
        let costliest = by_kernel.into_iter().max_by_key(|&(_, busy)| busy);
        let name = readable(costliest.map_or(operator, |(name, _)| name));
        let without_parameters = name.split(['<', '(']).next().filter(|short| !short.is_empty());
        Ok(without_parameters.map(str::to_owned))
    }

    fn advice(&self, _peers: &Peers, _lag: &Lag) -> &'static str {
        "Compare that operator's input values between the ranks. Repeated indices (padding, or a masked share of a \
         vocabulary), denormal numbers or another algorithm can slow one operator on sound hardware."
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::internal::Span;
    use marey_sketch::change_rows;

    use crate::testing::{findings, on_cpus};

    #[test]
    fn one_slow_operator_is_not_blamed_on_the_machine() {
        let mut job = on_cpus(&["work 40, heavy 2, all_reduce 3", "work 40, heavy 30, all_reduce 3"]);
        for recording in &mut job {
            let tables = &mut recording.tables;
            let embedding = tables.names.intern("aten::embedding");
            let largest = tables.spans.input_elements.iter().flatten().max();
            change_rows(&mut tables.spans, |row| {
                if row.input_elements == largest { Span { name: embedding, ..row } } else { row }
            });
        }
        let expected = expect![[r#"
            slow_operator: rank 1 spends 28 ms a step more in aten::embedding while the others wait; fixing it takes the average step from 73 to 45 ms
            - rank 1: 70 ms working, against 42 ms on rank 0
            - aten::embedding takes 30 ms a step against 2.0 ms on rank 0, in as many calls; the rest of its work is about as fast as there
            - behind in steps 1-10, of 10 steady steps"#]];
        expected.assert_eq(&findings(job));
    }
}
