//! `recompilation`: One rank's inputs make `torch.compile` compile again and again. Mark the dimension that varies.
//!
//! ```diff
//! +torch._dynamo.mark_dynamic(batch, 0)
//!  model(batch)
//! ```
//!
//! `TORCH_LOGS=recompiles` lists the guards that failed.

use marey_graph::{Cost, Peers};

use crate::compare::Lag;
use crate::rules::fault::Hardware;
use crate::rules::lagging::LagRule;

pub(super) struct Recompiling;

impl LagRule for Recompiling {
    const CAUSE: &'static str = "recompilation";
    const HARDWARE: Hardware = Hardware::Irrelevant;

    fn explains(&self, peers: &Peers, lag: &Lag) -> bool {
        let recompiling: i64 = lag.behind.iter().map(|&step| peers[lag.rank].profile(step).recompiling.0).sum();
        let on_references =
            |&step: &_| lag.references.iter().map(|&rank| peers[rank].profile(step).recompiling.0).min();
        let usual: i64 = lag.behind.iter().filter_map(on_references).sum();
        matches!(lag.cost, Cost::Cpu | Cost::Stall) && (recompiling - usual) * 2 > lag.excess().0
    }

    fn time_lost(&self, _peers: &Peers, _lag: &Lag) -> &'static str {
        "compiling again"
    }

    fn evidence(&self, peers: &Peers, lag: &Lag) -> Vec<String> {
        vec![lag.in_words(peers, "working")]
    }

    fn advice(&self, _peers: &Peers, _lag: &Lag) -> &'static str {
        "Compile for dynamic shapes, or pad that rank's inputs to a few sizes. TORCH_LOGS=recompiles lists the failed guards."
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::internal::{Span, words};
    use marey_sketch::change_rows;

    use crate::testing::{findings, on_cpus};

    #[test]
    fn it_is_not_called_a_stall() {
        let mut job = on_cpus(&["work 40, all_reduce 3", "load 30, work 40, all_reduce 3"]);
        let kind = |kind| if kind == words::DATA_LOADING { words::RECOMPILATION } else { kind };
        change_rows(&mut job[1].tables.spans, |row| Span { kind: kind(row.kind), ..row });
        let expected = expect![[r#"
            recompilation: rank 1 spends 30 ms a step compiling again while the others wait; fixing it takes the average step from 73 to 43 ms
            - rank 1: 30 ms working, against 0 on rank 0
            - behind in steps 1-10, of 10 steady steps"#]];
        expected.assert_eq(&findings(job));
    }
}
