//! What all rules share that explain why some ranks spend more on one cost than their peers.

use std::cmp::Reverse;

use marey_format::internal::Nanos;
use marey_graph::{Cost, Edits, Error, HostPiece, HostState, PeerIndex, Peers, SteadyIndex, length};
use marey_text::{numbered, time};

use super::context::Context;
use super::fault::{Description, Fault, Hardware, RankRule, how_often, since_when};
use crate::compare::{Explanation, Lag, levelling, spent_on};
use crate::look::{Charge, find_places};
use crate::model::{Persistence, Place, sorted};

const RANKS_WITH_EVIDENCE: usize = 3;

pub(super) const CHECK_THE_GPU: &str = "Check that GPU's clocks, temperature, power cap and error counters with \
                                        nvidia-smi -q, and whether another process shares it. If it stays slow, drain it.";

pub(super) const LOOK_FOR_OWN_CODE: &str = "Look for logging, file or network access, locks or Python code that only this \
                                            rank runs. Do it less often, or in the background.";

/// The methods that take one lag get the worst of the fault's.
pub(super) trait LagRule: Sync {
    /// The `cause` of its finding in the JSON.
    const CAUSE: &'static str;
    const REMEDY: &'static str = "fixing it";
    const HARDWARE: Hardware = Hardware::MayBeAtFault;

    /// The detector. It is shown the lags that no earlier rule has explained.
    fn explains(&self, peers: &Peers, lag: &Lag) -> bool;

    fn advice(&self, peers: &Peers, lag: &Lag) -> &'static str;

    /// Ends the sentences `rank 1 spends 5 ms a step` and `rank 1 no longer loses time`.
    fn time_lost(&self, _peers: &Peers, lag: &Lag) -> &'static str {
        spent_on(lag.cost)
    }

    /// A name for where the time goes, which the claim then gives in place of [`Self::time_lost`].
    fn place(&self, _peers: &Peers, _lag: &Lag) -> Result<Option<String>, Error> {
        Ok(None)
    }

    /// This is called for each of the few worst lags.
    fn evidence(&self, peers: &Peers, lag: &Lag) -> Vec<String> {
        usual_evidence(peers, lag)
    }

    fn fix(&self, peers: &Peers, lags: &[&Lag], edits: &mut Edits) {
        for lag in lags {
            levelling::remove_lag(edits, peers, lag);
        }
    }
}

/// The rank's cost beside its references', and what its operators show.
pub(super) fn usual_evidence(peers: &Peers, lag: &Lag) -> Vec<String> {
    let activity = if lag.cost == Cost::Cpu && peers.has_kernels { "working on the host" } else { spent_on(lag.cost) };
    let mut evidence = vec![lag.in_words(peers, activity)];
    evidence.extend(lag.work.as_ref().map(|work| work.evidence()));
    evidence
}

impl<Rule: LagRule> RankRule for Rule {
    fn detect<'a>(&'a self, context: &'a Context) -> Option<Box<dyn Fault + 'a>> {
        self.claim(context, &mut context.lags().iter().collect())
    }

    fn claim<'a>(&'a self, context: &'a Context, unexplained: &mut Vec<&'a Lag>) -> Option<Box<dyn Fault + 'a>> {
        let mut lags: Vec<_> = unexplained.extract_if(.., |lag| self.explains(context.peers, lag)).collect();
        if lags.is_empty() {
            return None;
        }
        lags.sort_by_cached_key(|lag| Reverse(lag.excess()));
        Some(Box::new(LaggingRanks { rule: self, lags }))
    }
}

struct LaggingRanks<'a, Rule> {
    rule: &'a Rule,
    /// The worst first. Never empty.
    lags: Vec<&'a Lag>,
}

impl<Rule: LagRule> Fault for LaggingRanks<'_, Rule> {
    fn cause(&self) -> &'static str {
        Rule::CAUSE
    }

    fn ranks(&self) -> Vec<PeerIndex> {
        sorted(self.lags.iter().map(|lag| lag.rank))
    }

    fn least_gain(&self, _peers: &Peers) -> f64 {
        self.lags.iter().map(|lag| lag.least_gain).fold(1.0, f64::min)
    }

    fn fix(&self, peers: &Peers, chosen: &[PeerIndex], edits: &mut Edits) {
        let lags: Vec<_> = self.lags.iter().copied().filter(|lag| chosen.contains(&lag.rank)).collect();
        self.rule.fix(peers, &lags, edits);
    }

    fn time_lost(&self, peers: &Peers) -> &'static str {
        self.rule.time_lost(peers, self.lags[0])
    }

    /// Those of the worst rank's time of that cost, in the steps in which it is behind.
    fn places(&self, peers: &Peers) -> Result<Vec<Place>, Error> {
        let lag = self.lags[0];
        let is_of_cost = |piece: &HostPiece| match lag.cost {
            Cost::DataLoading => piece.state == HostState::DataLoading,
            // Without the scheduler's counters, a stall is a long piece of what looks like work.
            Cost::Stall if !peers[lag.rank].has_cpu_times => {
                piece.state == HostState::Working && length(&piece.time) >= Nanos::from_millis(2)
            }
            Cost::Stall => piece.state == HostState::Asleep,
            Cost::Cpu if lag.explanation == Explanation::OutsideOperators => {
                piece.state == HostState::Working && piece.operator.is_none()
            }
            // The rest slow all code alike, or are named in the evidence.
            Cost::Cpu | Cost::Gc | Cost::RunQueue | Cost::Device => false,
        };
        let rank = &peers[lag.rank];
        let Some(index) = lag.behind.first().map(|&step| rank.steps[step].process) else { return Ok(Vec::new()) };
        if matches!(lag.cost, Cost::Gc | Cost::RunQueue | Cost::Device) {
            return Ok(Vec::new());
        }
        let process = peers.job.process(index);
        let detail = process.load_detail_briefly()?;
        let mut charges = Vec::new();
        for step in lag.behind.iter().filter_map(|&step| process.step_numbered(peers.step_numbers[step])) {
            let pieces = detail.host_pieces(process.step_time(step)).filter(is_of_cost);
            charges.extend(pieces.map(|piece| Charge::of_host(piece.time)));
        }
        Ok(find_places(&detail, &charges, peers.step_count()))
    }

    fn describe(&self, peers: &Peers) -> Result<Description, Error> {
        let behind = sorted(self.lags.iter().flat_map(|lag| lag.behind.iter().copied()));
        let persistence = self.persistence(peers, &behind);
        let mut evidence = Vec::new();
        for line in self.lags.iter().take(RANKS_WITH_EVIDENCE).flat_map(|lag| self.rule.evidence(peers, lag)) {
            if !evidence.contains(&line) {
                evidence.push(line);
            }
        }
        Ok(Description {
            claim: self.claim(peers, persistence)?,
            remedy: Rule::REMEDY,
            behind,
            persistence,
            evidence,
            advice: self.rule.advice(peers, self.lags[0]),
            hardware: Rule::HARDWARE,
        })
    }
}

impl<Rule: LagRule> LaggingRanks<'_, Rule> {
    /// `behind` holds the steps in which any of the ranks is behind.
    fn persistence(&self, peers: &Peers, behind: &[SteadyIndex]) -> Persistence {
        let turns: usize = self.lags.iter().map(|lag| lag.behind.len()).sum();
        let seldom_share_a_step = self.ranks().len() > 1 && turns * 2 < behind.len() * 3;
        match Persistence::judge(&self.lags[0].behind, peers.step_count()) {
            Persistence::Intermittent if seldom_share_a_step => Persistence::Moving,
            persistence => persistence,
        }
    }

    fn claim(&self, peers: &Peers, persistence: Persistence) -> Result<String, Error> {
        let worst = self.lags[0];
        let ranks = peers.numbers(self.ranks());
        let (spend, others) = match (ranks.len(), persistence) {
            (1, _) => ("spends", "while the others wait"),
            (_, Persistence::Moving) => ("take turns to spend", "and wait for each other"),
            _ => ("spend up to", "while the others wait"),
        };
        let who = numbered("rank", &ranks);
        let length = time(Nanos(worst.excess().0 / worst.behind.len().max(1) as i64));
        let how_often = how_often(peers, &worst.behind);
        let doing = match self.rule.place(peers, worst)? {
            Some(place) => format!("more in {place}"),
            None => self.time_lost(peers).to_owned(),
        };
        let since = since_when(peers, &worst.behind);
        Ok(format!("{who} {spend} {length} {how_often} {doing} {others}{since}"))
    }
}
