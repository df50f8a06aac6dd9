//! What `marey critical-path` answers. The fields are the keys of its JSON.

use std::sync::Arc;

use marey_format::internal::{Nanos, Warnings};
use marey_graph::{JobTime, RankNumber, StepNumber, TimeKind};
use serde::Serialize;

/// The lists after `steps` hold means per steady step, the largest first.
#[derive(Debug, Serialize)]
pub struct CriticalPath {
    /// This is text, because JavaScript would round the number.
    pub origin_ns: String,
    pub steps: Vec<StepPath>,
    pub kinds: Vec<KindShare>,
    pub ranks: Vec<RankShare>,
    pub operators: Vec<NamedShare>,
    pub modules: Vec<NamedShare>,
    #[serde(flatten)]
    pub warnings: Warnings,
    #[serde(skip)]
    pub(super) parts: Vec<Part>,
}

#[derive(Debug, Serialize)]
pub struct StepPath {
    pub step: StepNumber,
    pub warm_up: bool,
    pub duration_ns: Nanos,
    pub segments: Vec<Segment>,
    #[serde(skip)]
    pub(super) steady: bool,
}

#[derive(Debug, Serialize)]
pub struct Segment {
    /// A long path has few different labels, so its segments share them.
    #[serde(flatten)]
    pub label: Arc<Label>,
    pub start_ns: JobTime,
    pub end_ns: JobTime,
}

#[derive(Debug, Serialize)]
pub struct Label {
    pub rank: RankNumber,
    pub device: Option<i32>,
    pub kind: TimeKind,
    pub name: String,
    pub operator: Option<String>,
    pub module: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct KindShare {
    pub kind: TimeKind,
    pub duration_ns: Nanos,
}

#[derive(Debug, Serialize)]
pub struct RankShare {
    pub rank: RankNumber,
    pub duration_ns: Nanos,
    /// How much later the rank could have been, at its tightest point in a step, before the step would have grown.
    pub slack_ns: Nanos,
}

#[derive(Debug, Serialize)]
pub struct NamedShare {
    pub name: String,
    pub duration_ns: Nanos,
}

/// All the segments of one rank that have one kind and name.
#[derive(Debug)]
pub(super) struct Part {
    pub rank: RankNumber,
    pub kind: TimeKind,
    pub name: String,
    pub duration: Nanos,
}
