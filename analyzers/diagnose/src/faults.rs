//! Everything that may make some ranks hold up the others. Whether it does is for the replay to say.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use marey_graph::{Edits, Job};

use crate::devices::SlowDevices;
use crate::findings::{Cause, Description};
use crate::imbalance::{StageImbalance, UnevenWork};
use crate::links::SlowLinks;
use crate::peers::Peers;
use crate::suspects::{self, Suspect};

pub(crate) enum Fault {
    /// Two equally slow ranks gain nothing one at a time, so this holds all with one cause, worst first.
    Ranks(Vec<Suspect>),
    UnevenWork(UnevenWork),
    Stage(StageImbalance),
    Links(SlowLinks),
    Devices(SlowDevices),
}

pub(crate) fn faults(job: &Job, peers: &Peers) -> Vec<Fault> {
    let (mut suspects, devices) = (suspects::suspects(peers), SlowDevices::find(peers));
    // One slow device also makes its rank slower than its peers, and that is no second fault.
    let explained = devices.as_ref().map(SlowDevices::ranks).unwrap_or_default();
    suspects.retain(|suspect| suspect.cause != Cause::SlowDevice || !explained.contains(&suspect.rank));
    let mut faults: Vec<_> = devices.map(Fault::Devices).into_iter().collect();
    faults.extend(UnevenWork::find(peers, &suspects).map(Fault::UnevenWork));
    faults.extend(StageImbalance::find(peers, &suspects).map(Fault::Stage));
    faults.extend(SlowLinks::find(job, peers, &suspects).map(Fault::Links));
    let mut groups = BTreeMap::<_, Vec<Suspect>>::new();
    suspects.into_iter().for_each(|suspect| groups.entry((suspect.cause, suspect.cost)).or_default().push(suspect));
    for mut group in groups.into_values() {
        group.sort_by_cached_key(|suspect| Reverse(suspect.excess()));
        faults.push(Fault::Ranks(group));
    }
    faults
}

impl Fault {
    pub(crate) fn cause(&self) -> Cause {
        match self {
            Self::Ranks(group) => group[0].cause,
            Self::UnevenWork(_) => Cause::MoreWork,
            Self::Stage(_) => Cause::StageImbalance,
            Self::Links(_) => Cause::SlowLink,
            Self::Devices(_) => Cause::SlowDevice,
        }
    }

    /// As indices into [`Peers::ranks`].
    pub(crate) fn ranks(&self) -> Vec<usize> {
        match self {
            Self::Ranks(group) => group.iter().map(|suspect| suspect.rank).collect(),
            Self::UnevenWork(uneven) => uneven.heaviest.keys().copied().collect(),
            Self::Stage(stage) => stage.ranks.clone(),
            Self::Links(links) => links.ranks.clone(),
            Self::Devices(devices) => devices.ranks(),
        }
    }

    pub(crate) fn concerns(&self, rank: usize, device: i32) -> bool {
        if let Self::Devices(devices) = self { devices.has(rank, device) } else { true }
    }

    /// The share of a step that fixing it must gain.
    pub(crate) fn threshold(&self, peers: &Peers) -> f64 {
        match self {
            Self::Ranks(group) => group.iter().map(|suspect| suspect.threshold).fold(1.0, f64::min),
            Self::Links(links) if links.is_beyond_chance => suspects::EXACT_THRESHOLD,
            Self::Stage(stage) if stage.is_lopsided() => suspects::EXACT_THRESHOLD,
            _ if peers.has_device_work => suspects::EXACT_THRESHOLD,
            _ => suspects::NOISY_THRESHOLD,
        }
    }

    /// Removes it from the ranks that are `chosen`. What several ranks share goes for all of them.
    pub(crate) fn fix(&self, peers: &Peers, chosen: &dyn Fn(usize) -> bool, edits: &mut Edits) {
        match self {
            Self::Ranks(group) => suspects::fix(peers, group.iter().filter(|suspect| chosen(suspect.rank)), edits),
            Self::Devices(devices) => devices.fix(peers, chosen, edits),
            _ if !self.ranks().into_iter().any(chosen) => {}
            Self::UnevenWork(uneven) => uneven.fix(peers, edits),
            Self::Stage(stage) => stage.fix(peers, edits),
            Self::Links(links) => edits.transfer_limits.extend(links.limits.iter().copied()),
        }
    }

    pub(crate) fn describe(&self, peers: &Peers) -> Description {
        match self {
            Self::Ranks(group) => crate::evidence::describe(peers, group),
            Self::UnevenWork(uneven) => uneven.describe(peers),
            Self::Stage(stage) => stage.describe(peers),
            Self::Links(links) => links.describe(peers),
            Self::Devices(devices) => devices.describe(peers),
        }
    }

    /// What a rank no longer loses time to, once it is fixed.
    pub(crate) fn doing(&self) -> &'static str {
        match self {
            Self::Ranks(group) => group[0].doing(),
            Self::UnevenWork(_) => "on more than its share of the work",
            Self::Stage(_) => "on more than its stage's share of the model",
            Self::Links(_) => "on a slow link",
            Self::Devices(_) => "on its slowest GPU",
        }
    }
}
