//! What a rule about some ranks is, and what it proposes.

use marey_graph::{Edits, Error, PeerIndex, Peers, SteadyIndex};

use super::context::Context;
use crate::compare::Lag;
use crate::model::{Persistence, Place, is_most};

/// A rule that compares each rank's costs with its peers' implements `LagRule` instead, which is shorter.
pub(super) trait RankRule: Sync {
    /// Two equally slow ranks gain nothing one at a time, so one fault holds all the ranks that have it.
    fn detect<'a>(&'a self, context: &'a Context) -> Option<Box<dyn Fault + 'a>>;

    /// Like [`Self::detect`], for a rule that explains lags. It takes those that it explains out of `unexplained`.
    fn claim<'a>(&'a self, context: &'a Context, _unexplained: &mut Vec<&'a Lag>) -> Option<Box<dyn Fault + 'a>> {
        self.detect(context)
    }
}

/// Something that may make some ranks hold up the others. The type that implements this holds the evidence.
pub(crate) trait Fault: Send + Sync {
    /// The `cause` of its finding in the JSON.
    fn cause(&self) -> &'static str;

    fn ranks(&self) -> Vec<PeerIndex>;

    /// The share of a step that fixing it must gain. It is one of `compare::thresholds`.
    fn least_gain(&self, peers: &Peers) -> f64;

    /// Removes the fault from the `chosen` of its ranks, of which there is at least one. A fault that its ranks share
    /// goes for all of them.
    fn fix(&self, peers: &Peers, chosen: &[PeerIndex], edits: &mut Edits);

    /// Ends the sentence `rank 1 no longer loses time`.
    fn time_lost(&self, peers: &Peers) -> &'static str;

    /// This is called only if the fault turns out to matter.
    fn describe(&self, peers: &Peers) -> Result<Description, Error>;

    /// Where in the code the time goes. This too is called only if the fault matters.
    fn places(&self, _peers: &Peers) -> Result<Vec<Place>, Error> {
        Ok(Vec::new())
    }

    /// Whether the fault is about this device of one of its ranks.
    fn is_on_device(&self, _rank: PeerIndex, _device: i32) -> bool {
        true
    }
}

pub(crate) struct Description {
    /// Such as `rank 1 spends 50 ms a step loading data while the others wait`.
    pub claim: String,
    /// Such as `fixing it`. The verdict goes on with `takes the average step from 99 to 49 ms`.
    pub remedy: &'static str,
    /// The steps in which any of the ranks is behind, in order.
    pub behind: Vec<SteadyIndex>,
    pub persistence: Persistence,
    pub evidence: Vec<String>,
    /// What to try, in whole sentences.
    pub advice: &'static str,
    pub hardware: Hardware,
}

/// What the ranks' hosts and GPUs have to do with a fault, which decides what the evidence says of them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Hardware {
    Irrelevant,
    /// They are named, so that the ranks can be found.
    LocatesRanks,
    /// Also, a host whose ranks all have the fault is suspected.
    MayBeAtFault,
    /// Also, the GPUs' clocks are compared.
    MayBeThrottled,
}

/// Such as `a step` or `in 3 of 20 steps`. It follows the time that a rank loses in each of the steps in `behind`.
pub(super) fn how_often(peers: &Peers, behind: &[SteadyIndex]) -> String {
    let step_count = peers.step_count();
    if is_most(behind.len(), step_count) || Persistence::judge(behind, step_count) == Persistence::Persistent {
        "a step".to_owned()
    } else {
        format!("in {} of {step_count} steps", behind.len())
    }
}

/// Ends a claim about a fault that began late and stayed, as in `, from step 5 on`. It is empty for any other.
pub(super) fn since_when(peers: &Peers, behind: &[SteadyIndex]) -> String {
    let step_count = peers.step_count();
    if is_most(behind.len(), step_count) || Persistence::judge(behind, step_count) != Persistence::Persistent {
        return String::new();
    }
    format!(", from step {} on", peers.step_numbers[behind[0]])
}
