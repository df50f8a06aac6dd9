//! A finding: something that makes some of a job's ranks hold up the others.

use marey_format::internal::Nanos;
use marey_graph::{Edits, RankNumber, SteadyIndex, StepNumber};
use serde::Serialize;

use super::place::Place;

#[derive(Debug, Serialize)]
pub struct Finding {
    pub ranks: Vec<RankNumber>,
    pub hosts: Vec<String>,
    pub devices: Vec<Gpu>,
    /// The rule's word for it, such as `data_loading`.
    pub cause: &'static str,
    /// The steady steps in which any of the ranks is behind.
    pub steps: Vec<StepNumber>,
    pub persistence: Persistence,
    /// `None` if it is there in the first steady step.
    pub from_step: Option<StepNumber>,
    /// The mean per steady step.
    pub gain_ns: Nanos,
    pub text: String,
    pub evidence: Vec<Evidence>,
    pub advice: &'static str,
    #[serde(rename = "where")]
    pub places: Vec<Place>,
    /// The edits whose replay gives its gain.
    #[serde(skip)]
    pub fix: Edits,
    /// In a long run, the position of the block of steps in which it costs most.
    #[serde(skip)]
    pub(crate) worst_block: usize,
}

#[derive(Debug, Serialize)]
pub struct Evidence {
    pub text: String,
}

#[derive(Debug, Serialize)]
pub struct Gpu {
    pub rank: RankNumber,
    pub host: Option<String>,
    pub index: i32,
    pub name: Option<String>,
    pub uuid: Option<String>,
    pub pci_address: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Persistence {
    /// It is in most steps from its first one on.
    Persistent,
    /// It comes and goes.
    Intermittent,
    /// The ranks take turns.
    Moving,
}

impl Persistence {
    /// The persistence of one rank's fault, given the steps in which it is behind.
    pub(crate) fn judge(behind: &[SteadyIndex], step_count: usize) -> Self {
        /// A fault that began fewer steps ago than this may yet go away.
        const FEWEST_SINCE: usize = 4;
        let since = step_count - behind.first().map_or(0, |first| first.get());
        if is_most(behind.len(), since) && since >= step_count.min(FEWEST_SINCE) {
            Self::Persistent
        } else {
            Self::Intermittent
        }
    }
}

/// Whether `part` is at least four fifths of `whole`.
pub(crate) fn is_most(part: usize, whole: usize) -> bool {
    part * 5 >= whole * 4
}
