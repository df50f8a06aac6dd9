//! What `marey hang` answers. The fields are the keys of its JSON.

use marey_format::internal::{Nanos, Stack, Warnings};
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Hang {
    pub verdict: Outcome,
    /// The verdict in words.
    pub text: String,
    pub culprits: Vec<i32>,
    pub suspects: Vec<i32>,
    /// How long the job was seen to stand still. A dump does not say.
    pub waited_ns: Option<Nanos>,
    pub collectives: Vec<Pending>,
    pub ranks: Vec<RankState>,
    #[serde(flatten)]
    pub warnings: Warnings,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Hung,
    /// A rank went away, and the others failed at once.
    Crashed,
    NotHung,
    Inconclusive,
}

/// A collective, send or receive that some rank is held up in.
#[derive(Debug, Serialize)]
pub struct Pending {
    pub op: String,
    pub group_name: Option<String>,
    pub sequence: Option<i64>,
    pub waiting: Vec<i32>,
    /// The members that have not called it, or that left no record.
    pub absent: Vec<i32>,
}

#[derive(Debug, Serialize)]
pub struct RankState {
    pub rank: i32,
    pub host: Option<String>,
    pub state: State,
    pub text: String,
    /// What the rank was last seen to do.
    pub last: Option<String>,
    /// Python's stacks, taken while the rank stood still. Only a few ranks have theirs here, those at the root first.
    pub stacks: Vec<Stack>,
    pub is_gil_held: bool,
}

/// The text lists ranks in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Dead,
    Exited,
    StuckOnHost,
    StuckInKernel,
    /// One of the four above, and the record does not say which.
    NeverCalled,
    LeftBehind,
    Mismatch,
    Deadlock,
    AllArrived,
    NoRecord,
    Waiting,
    NotWaiting,
}
