//! What each step of a recording spent its time on. Peers, causes and edits are found from this.

use std::sync::Arc;

use marey_format::internal::Nanos;
use serde::{Deserialize, Serialize};

use crate::costs::Costs;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StepProfile {
    pub number: i64,
    pub has_operators: bool,
    pub costs: Costs,
    /// Time asleep for communications, their transfers included.
    pub blocked: Nanos,
    /// Run-queue time that the process's own communication threads cannot have caused.
    pub foreign_queue: Nanos,
    /// The longest stall, with the span around it or an empty name.
    pub longest_stall: Option<(Nanos, Arc<str>)>,
    /// The outermost computing operators.
    pub operators: Vec<(Arc<str>, OperatorTotal)>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct OperatorTotal {
    pub time: Nanos,
    pub calls: i64,
    pub input_elements: i64,
}

impl std::ops::AddAssign for OperatorTotal {
    fn add_assign(&mut self, other: Self) {
        self.time += other.time;
        self.calls = self.calls.saturating_add(other.calls);
        self.input_elements = self.input_elements.saturating_add(other.input_elements);
    }
}
