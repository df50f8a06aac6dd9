//! `more_work`: Ranks take turns to have the most work, as when sequence lengths vary. Pack sequences to one length.
//!
//! ```diff
//! -batch = pad_sequence(samples, batch_first=True)
//! +batch = torch.cat(samples)[: rows * length].view(rows, length)
//! ```
//!
//! Grouping sequences of like length into one step helps too. Packed sequences need a mask that keeps them from
//! attending to each other. The gain is that of spreading each step's work evenly.

use std::collections::BTreeMap;
use std::sync::Arc;

use marey_format::internal::Nanos;
use marey_graph::{Edits, Error, PeerIndex, Peers, SteadyIndex, StepProfile, mean, mean_f64, share};
use marey_text::{numbered, time};

use crate::compare::{Explanation, ProfilePair, WorkComparison, levelling, thresholds};
use crate::model::{Persistence, sorted};
use crate::rules::context::Context;
use crate::rules::fault::{Description, Fault, Hardware, RankRule};

/// Forward and backward passes whose times correlate this closely follow the length of their inputs.
const CORRELATED: f64 = 0.9;

pub(super) struct UnevenWork;

impl RankRule for UnevenWork {
    fn detect<'a>(&'a self, context: &'a Context) -> Option<Box<dyn Fault + 'a>> {
        let peers = context.peers;
        let mut classes = Vec::new();
        for class in &peers.classes {
            // A rank that always works longer is another rule's.
            let sound = class.iter().copied().filter(|&rank| !context.lags_in(rank, peers.model_cost()));
            classes.extend(UnevenClass::find(peers, sound.collect()));
        }
        classes.sort_by_key(|class| class.heaviest_work - class.mean_work);
        if classes.is_empty() { None } else { Some(Box::new(UnevenClasses(classes))) }
    }
}

/// The worst is the last. Never empty.
struct UnevenClasses(Vec<UnevenClass>);

struct UnevenClass {
    ranks: Vec<PeerIndex>,
    /// For each rank, the steps in which it has clearly the most work.
    heaviest_in: BTreeMap<PeerIndex, Vec<SteadyIndex>>,
    /// These two are means over the steps.
    heaviest_work: Nanos,
    mean_work: Nanos,
    sign: Sign,
}

/// What shows that the inputs differ, and not the ranks' speeds.
enum Sign {
    LargerInputs(WorkComparison),
    Correlation { kernels: [Arc<str>; 2], coefficient: f64 },
}

impl UnevenClass {
    fn find(peers: &Peers, ranks: Vec<PeerIndex>) -> Option<Self> {
        if ranks.len() < 2 || peers.step_count() < thresholds::FEWEST_STEPS {
            return None;
        }
        let mut heaviest_in = BTreeMap::<_, Vec<_>>::new();
        let mut pairs = Vec::new();
        let mut heaviest_work = Vec::new();
        let mut mean_work = Vec::new();
        for step in peers.steps() {
            let work = |rank: PeerIndex| peers[rank].profile(step).costs[peers.model_cost()];
            let mut by_work = ranks.clone();
            by_work.sort_by_key(|&rank| work(rank));
            let heaviest = by_work[ranks.len() - 1];
            let middle = by_work[(ranks.len() - 1) / 2];
            let even = mean(ranks.iter().map(|&rank| work(rank)));
            heaviest_work.push(work(heaviest));
            mean_work.push(even);
            if work(heaviest) - even >= share(peers.median_step, thresholds::EXACT) {
                heaviest_in.entry(heaviest).or_default().push(step);
                pairs.push(ProfilePair { own: peers[heaviest].profile(step), peer: peers[middle].profile(step) });
            }
        }
        if heaviest_in.len() < 2 || pairs.len() < thresholds::FEWEST_STEPS {
            return None;
        }
        let comparison = WorkComparison::new(pairs, peers.model_cost(), "a middling rank".to_owned());
        let sign = match comparison.explanation() {
            Explanation::LargerInputs => Sign::LargerInputs(comparison),
            _ if peers.lacks_hosts => correlated_passes(peers, &ranks)?,
            _ => return None,
        };
        Some(Self { ranks, heaviest_in, heaviest_work: mean(heaviest_work), mean_work: mean(mean_work), sign })
    }
}

/// `None` unless the two kinds of kernel that take the most time vary together.
fn correlated_passes(peers: &Peers, ranks: &[PeerIndex]) -> Option<Sign> {
    let profiles: Vec<_> = ranks.iter().flat_map(|&rank| &peers[rank].steps).map(|step| step.profile).collect();
    let mut totals: Vec<_> = levelling::kernels_by_name(profiles.iter().copied()).into_iter().collect();
    totals.sort_by_key(|(_, total)| total.time);
    let (longest, _) = totals.pop()?;
    let (second_longest, _) = totals.pop()?;
    let first = deviations(&profiles, &longest);
    let second = deviations(&profiles, &second_longest);
    let coefficient = dot(&first, &second) / (dot(&first, &first) * dot(&second, &second)).sqrt();
    (coefficient >= CORRELATED).then_some(Sign::Correlation { kernels: [longest, second_longest], coefficient })
}

/// How far each step's time in one kind of kernel is from the mean.
fn deviations(profiles: &[&StepProfile], kernel: &str) -> Vec<f64> {
    let time = |profile: &&StepProfile| {
        let found = profile.kernels.iter().find(|(name, _)| &**name == kernel);
        found.map_or(0.0, |(_, total)| total.time.0 as f64)
    };
    let usual = mean_f64(profiles.iter().map(time));
    profiles.iter().map(|profile| time(profile) - usual).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl Fault for UnevenClasses {
    fn cause(&self) -> &'static str {
        "more_work"
    }

    fn ranks(&self) -> Vec<PeerIndex> {
        sorted(self.0.iter().flat_map(|class| class.heaviest_in.keys().copied()))
    }

    fn least_gain(&self, peers: &Peers) -> f64 {
        thresholds::for_model_work(peers)
    }

    fn fix(&self, peers: &Peers, _chosen: &[PeerIndex], edits: &mut Edits) {
        for class in &self.0 {
            if peers.lacks_hosts {
                levelling::even_out_kernels(edits, peers, &class.ranks);
            } else {
                levelling::spread_work(edits, peers, &class.ranks, peers.steps());
            }
        }
    }

    fn time_lost(&self, _peers: &Peers) -> &'static str {
        "on more than its share of the work"
    }

    fn describe(&self, peers: &Peers) -> Result<Description, Error> {
        let worst = &self.0[self.0.len() - 1];
        let who = numbered("rank", &peers.numbers(self.ranks()));
        let heaviest = time(worst.heaviest_work);
        let usual = time(worst.mean_work);
        let sign = match &worst.sign {
            Sign::LargerInputs(comparison) => format!("on the heaviest rank, {}", comparison.evidence()),
            Sign::Correlation { kernels: [first, second], coefficient } => format!(
                "input sizes are not recorded, but {first} and {second} vary together (correlation {coefficient:.2}), \
                 as they do with the length of sequences"
            ),
        };
        Ok(Description {
            claim: format!("{who} take turns to have the most work, and the others wait"),
            remedy: "spreading the work",
            behind: sorted(self.0.iter().flat_map(|class| class.heaviest_in.values().flatten().copied())),
            persistence: Persistence::Moving,
            evidence: vec![
                format!("a step's heaviest rank works {heaviest}, against a mean of {usual} on its peers"),
                sign,
            ],
            advice: "Even out sequence lengths between ranks and microbatches, by packing or by bucketing.",
            hardware: Hardware::LocatesRanks,
        })
    }
}

#[cfg(test)]
mod tests {
    use expect_test::expect;

    use crate::testing::findings;

    #[test]
    fn ranks_that_take_turns_to_have_larger_inputs_are_one_finding() {
        let program = |rank: usize, step: i64| {
            let work = if rank as i64 == step % 2 { "heavy 60" } else { "work 20" };
            format!("{work}, all_reduce 3")
        };
        let expected = expect![[r#"
            more_work: ranks 0 and 1 take turns to have the most work, and the others wait; spreading the work takes the average step from 63 to 43 ms
            - a step's heaviest rank works 60 ms, against a mean of 40 ms on its peers
            - on the heaviest rank, aten::mm takes 60 ms a step against 20 ms on a middling rank, on inputs that are 200% larger
            - behind in steps 1-10, of 10 steady steps"#]];
        expected.assert_eq(&findings(marey_sketch::record(2, 11, true, program)));
    }
}
