//! `stage_imbalance`: One stage of a pipeline has more work than the others. Move layers away from it; `marey place`
//! finds the best cut.
//!
//! ```diff
//! -split_spec = {"blocks.4": SplitPoint.BEGINNING}
//! +split_spec = {"blocks.5": SplitPoint.BEGINNING}
//! ```
//!
//! The last stage also computes the logits and the loss. To tell this from a slow machine, marey needs a full step, or
//! several ranks in that stage. The gain is that of spreading the same work evenly.

use marey_format::internal::Nanos;
use marey_graph::{Edits, Error, PeerIndex, PeerStep, Peers, mean, median, ratio, share};
use marey_text::{numbered, time};

use crate::compare::{Explanation, ProfilePair, WorkComparison, thresholds};
use crate::model::Persistence;
use crate::rules::context::Context;
use crate::rules::fault::{Description, Fault, Hardware, RankRule};

const MOST_LISTED_STAGES: usize = 16;

pub(super) struct StageImbalance;

impl RankRule for StageImbalance {
    fn detect<'a>(&'a self, context: &'a Context) -> Option<Box<dyn Fault + 'a>> {
        Some(Box::new(HeavyStage::find(context)?))
    }
}

struct HeavyStage {
    /// Its place in the pipeline.
    stage: usize,
    ranks: Vec<PeerIndex>,
    /// For each stage, the work in a step of its middle rank.
    work: Vec<Nanos>,
    /// The middle one of the other stages' work.
    usual_work: Nanos,
    sign: Sign,
}

/// What shows that the stage has more to do, and is not on a slow machine.
enum Sign {
    LargerInputs(WorkComparison),
    AllItsRanks,
}

fn mean_work(peers: &Peers, rank: PeerIndex) -> Nanos {
    mean(peers[rank].costs(peers.model_cost()))
}

impl HeavyStage {
    fn find(context: &Context) -> Option<Self> {
        let peers = context.peers;
        let middle_rank = |ranks: &Vec<PeerIndex>| median(ranks.iter().map(|&rank| (mean_work(peers, rank), rank)));
        let (work, middle_ranks): (Vec<_>, Vec<_>) = peers.stages.iter().filter_map(middle_rank).unzip();
        let stage = (0..work.len()).max_by_key(|&stage| work[stage])?;
        let even = mean(work.iter().copied());
        let is_slow_rank = context.lags_in(middle_ranks[stage], peers.model_cost());
        if is_slow_rank || work[stage] - even < share(peers.mean_step, thresholds::EXACT) {
            return None;
        }

        let others = (0..work.len()).filter(|&other| other != stage);
        let (usual_work, usual_stage) = median(others.map(|other| (work[other], other)))?;
        let own = &peers[middle_ranks[stage]];
        let usual = &peers[middle_ranks[usual_stage]];
        let pairs = peers.steps().map(|step| ProfilePair { own: own.profile(step), peer: usual.profile(step) });
        let comparison = WorkComparison::new(pairs, peers.model_cost(), format!("rank {}", usual.number));

        let ranks = peers.stages[stage].clone();
        let sign = match comparison.explanation() {
            Explanation::LargerInputs => Sign::LargerInputs(comparison),
            Explanation::SlowerAtSameWork if comparison.has_sizes() => return None,
            // One rank with too much to do looks just like one on a slow machine, unless its operators tell.
            _ if ranks.len() > 1 && ranks.iter().all(|&rank| mean_work(peers, rank) > even) => Sign::AllItsRanks,
            _ => return None,
        };
        Some(Self { stage, ranks, work, usual_work, sign })
    }

    fn even_work(&self) -> Nanos {
        mean(self.work.iter().copied())
    }
}

impl Fault for HeavyStage {
    fn cause(&self) -> &'static str {
        "stage_imbalance"
    }

    fn ranks(&self) -> Vec<PeerIndex> {
        self.ranks.clone()
    }

    fn least_gain(&self, peers: &Peers) -> f64 {
        let is_beyond_noise = ratio(self.work[self.stage], self.usual_work) >= thresholds::UNEVEN_STAGE;
        if is_beyond_noise { thresholds::EXACT } else { thresholds::for_model_work(peers) }
    }

    fn fix(&self, peers: &Peers, _chosen: &[PeerIndex], edits: &mut Edits) {
        let even = self.even_work();
        for (ranks, &work) in peers.stages.iter().zip(&self.work) {
            for &PeerStep { process, profile } in ranks.iter().flat_map(|&rank| &peers[rank].steps) {
                edits.process(process).scale(profile.number, peers.model_cost(), ratio(even, work));
            }
        }
    }

    fn time_lost(&self, _peers: &Peers) -> &'static str {
        "on more than its stage's share of the model"
    }

    fn describe(&self, peers: &Peers) -> Result<Description, Error> {
        let stage = self.stage;
        let who = numbered("rank", &peers.numbers(self.ranks()));
        let excess = time(self.work[stage] - self.even_work());
        let each: Vec<_> = self.work.iter().take(MOST_LISTED_STAGES).map(|&work| time(work)).collect();
        let sign = match &self.sign {
            Sign::LargerInputs(comparison) => comparison.evidence(),
            Sign::AllItsRanks => {
                let count = self.ranks.len();
                format!("each of that stage's {count} ranks works longer than the mean, so it is no one machine")
            }
        };
        Ok(Description {
            claim: format!(
                "stage {stage} ({who}) has {excess} more work a step than the stages' mean, and the others wait"
            ),
            remedy: "evening out the stages",
            behind: peers.steps().collect(),
            persistence: Persistence::Persistent,
            evidence: vec![format!("work in a step, from stage 0: {}", each.join(", ")), sign],
            advice: "Move layers from that stage to the others. The last also computes the logits and the loss.",
            hardware: Hardware::Irrelevant,
        })
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;
    use marey_format::Trace;

    use crate::testing::{findings, on_cpus};
    use crate::{Selection, Verdict, stragglers};

    #[test]
    fn a_stage_with_larger_operators_is_named() {
        let first = format!("{}recv 1", "work 10, send 1, ".repeat(4));
        let last = format!("{}send 0", "recv 0, heavy 30, ".repeat(4));
        let expected = expect![[r#"
            stage_imbalance: stage 1 (rank 1) has 40 ms more work a step than the stages' mean, and the others wait; evening out the stages takes the average step from 135 to 105 ms
            - work in a step, from stage 0: 40 ms, 120 ms
            - aten::mm takes 120 ms a step against 40 ms on rank 0, on inputs that are 200% larger
            - behind in steps 1-10, of 10 steady steps"#]];
        expected.assert_eq(&findings(on_cpus(&[&first, &last])));
    }

    #[test]
    fn a_heavy_stage_whose_work_would_take_as_long_elsewhere_is_said_to_have_more_to_do() {
        // With one microbatch, the stages only ever take turns.
        let job = on_cpus(&["heavy 30, send 1, recv 1", "recv 0, work 10, send 0"]);
        let result = stragglers(&Trace::from_recordings(job), &Selection::default()).unwrap();
        assert_eq!((result.verdict, result.findings.len()), (Verdict::Inconclusive, 0));
        let expected = "rank 0 works 30 ms a step against 10 ms on the others, since it has more to do. Moving work";
        assert!(result.reason.starts_with(expected), "{}", result.reason);
    }
}
