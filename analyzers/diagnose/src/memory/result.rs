//! What `marey memory` answers. The fields are the keys of its JSON.

use std::collections::BTreeMap;

use marey_format::internal::{HostMemory, Nanos, Warnings};
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Memory {
    pub ranks: Vec<RankMemory>,
    pub fullest_rank: Option<i32>,
    /// `None` if the ranks hold about the same.
    pub why_fullest: Option<String>,
    /// The rank that the text and the curves are about: one that ran out, else one that leaks, else the fullest.
    pub shown_rank: i32,
    pub over_step: Option<OverStep>,
    pub over_run: Option<OverRun>,
    #[serde(flatten)]
    pub warnings: Warnings,
}

/// The figures are of its fullest GPU or, if it has none, of its tensors on the host.
#[derive(Debug, Default, Serialize)]
pub struct RankMemory {
    pub rank: i32,
    pub device: Option<i32>,
    pub peak_bytes: Option<i64>,
    /// The fullest moment of those whose allocations were tracked.
    pub peak_at: Option<Moment>,
    /// These three are largest first. The first adds up to the peak.
    pub at_peak: Vec<Part>,
    pub by_module: Vec<Holder>,
    pub by_line: Vec<Holder>,
    /// The most that the allocator held, and by how much that is above the peak.
    pub reserved_bytes: Option<i64>,
    pub unused_bytes: Option<i64>,
    pub capacity_bytes: Option<i64>,
    /// Of the first of `growth`, or 0.
    pub growth_bytes_per_step: f64,
    pub growing: Vec<Leak>,
    pub growth: Vec<Growth>,
    pub out_of_memory: Option<OutOfMemory>,
    /// How many failed allocations the job got over, of the last eight.
    pub survived_failures: usize,
    pub savings: Vec<Saving>,
    /// Its last reading.
    pub host: Option<HostMemory>,
    #[serde(skip)]
    pub(super) was_killed: bool,
    #[serde(skip)]
    pub(super) over_step: Option<OverStep>,
    #[serde(skip)]
    pub(super) over_run: Option<OverRun>,
}

impl RankMemory {
    pub(super) fn urgency(&self) -> impl Ord + use<> {
        (
            self.out_of_memory.as_ref().map(|failure| failure.cause.is_certain()),
            !self.growth.is_empty(),
            self.peak_bytes,
        )
    }

    pub(super) fn is_blank(&self) -> bool {
        self.peak_bytes.is_none() && self.host.is_none() && self.out_of_memory.is_none()
    }

    pub(super) fn bytes_in(&self, category: Category) -> i64 {
        self.at_peak.iter().find(|part| part.category == category).map_or(0, |part| part.bytes)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Category {
    Parameters,
    OptimizerState,
    /// Long-lived tensors that are none of the model's, and memory whose making was not seen.
    Other,
    CommunicationBuffers,
    Gradients,
    /// FSDP's whole copies of sharded parameters.
    GatheredParameters,
    Activations,
    Temporaries,
    /// What came on top in a step whose allocations were not tracked.
    Untracked,
}

impl Category {
    /// For the `category` of a row of `live_blocks`.
    pub(super) fn listed_as(word: &str) -> Option<Self> {
        match word {
            "parameters" => Some(Self::Parameters),
            "gradients" => Some(Self::Gradients),
            "optimizer_state" => Some(Self::OptimizerState),
            _ => None,
        }
    }

    pub(super) fn in_words(self) -> &'static str {
        match self {
            Self::Parameters => "parameters",
            Self::OptimizerState => "optimizer state",
            Self::Other => "other tensors",
            Self::CommunicationBuffers => "communication buffers",
            Self::Gradients => "gradients",
            Self::GatheredParameters => "gathered parameters",
            Self::Activations => "activations",
            Self::Temporaries => "temporaries",
            Self::Untracked => "tensors of untracked steps",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Forward,
    Backward,
    Optimizer,
    /// Such as set-up, loading or logging.
    #[default]
    Outside,
}

#[derive(Clone, Debug, Serialize)]
pub struct Moment {
    pub step: Option<i64>,
    pub phase: Phase,
    pub module: Option<String>,
    pub operator: Option<String>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Part {
    pub category: Category,
    pub bytes: i64,
}

/// A function with its line. Where there is no stack, it is a module or an operator.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Site {
    pub name: String,
    pub file: Option<String>,
    pub line: Option<u32>,
}

impl Site {
    pub(super) fn named(name: String) -> Self {
        Self { name, file: None, line: None }
    }

    pub(super) fn in_words(&self) -> String {
        match self {
            Self { name, file: Some(file), line: Some(line) } => format!("{name} ({file}:{line})"),
            Self { name, .. } => name.clone(),
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Holder {
    #[serde(flatten)]
    pub site: Site,
    pub bytes: i64,
    /// Of most of those bytes.
    pub category: Category,
}

#[derive(Clone, Debug, Serialize)]
pub struct Leak {
    #[serde(flatten)]
    pub site: Site,
    pub bytes_per_step: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Pool {
    DeviceTensors,
    HostTensors,
    /// All the process's host memory.
    Process,
    Workers,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Growth {
    pub pool: Pool,
    pub bytes_per_step: f64,
    pub first_step: i64,
    pub last_step: i64,
    /// `None` if the limit is not known.
    pub runs_out_at_step: Option<i64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct OutOfMemory {
    pub cause: Shortage,
    pub step: Option<i64>,
    pub device: Option<i32>,
    /// `None` after a kill.
    pub requested_bytes: Option<i64>,
    #[serde(rename = "where")]
    pub sites: Vec<Site>,
    /// What was in use, largest first.
    pub held: Vec<Part>,
    pub text: String,
    pub evidence: Vec<String>,
    pub advice: &'static str,
    pub example: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Shortage {
    Full,
    /// Enough was free, but not in one piece.
    Fragmented,
    /// The request alone is more than there is.
    TooLarge,
    /// Enough would be free but for other processes, or for libraries that pass PyTorch's allocator by.
    TakenByOthers,
    /// The job allows itself only a part of the device.
    Capped,
    /// The operating system refused host memory.
    Refused,
    /// The kernel has counted a kill for lack of memory.
    Killed,
    /// The process was killed when memory was nearly full.
    ProbablyKilled,
}

impl Shortage {
    pub(super) fn is_certain(self) -> bool {
        self != Self::ProbablyKilled
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Saving {
    pub kind: &'static str,
    /// Off the tracked peak. It is negative for a larger batch.
    pub saved_bytes: i64,
    /// Added to a step. `None` if the trace cannot tell.
    pub cost_ns: Option<Nanos>,
    pub text: String,
    pub example: &'static str,
}

/// The step of the tracked peak. Each point is the fullest moment of its stretch.
#[derive(Debug, Serialize)]
pub struct OverStep {
    /// From the first.
    pub times_ns: Vec<Nanos>,
    pub bytes: BTreeMap<Category, Vec<i64>>,
}

#[derive(Debug, Serialize)]
pub struct OverRun {
    /// Each point is a step and its bytes.
    pub bytes: BTreeMap<Pool, Vec<(i64, i64)>>,
}
