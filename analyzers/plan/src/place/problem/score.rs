//! A placement's time and memory as one [`Score`] for the searches.

use super::device::BARRED;
use super::graph::{Assignment, Problem};
use super::memory::claimed_memory;
use super::step_time::step_time;
use crate::base::{Bytes, Score, Time};

/// The excess is in bytes on the fullest device, the cost in nanoseconds, and the energy a logarithm of time.
pub(crate) fn score(problem: &Problem, assignment: &Assignment) -> Score {
    let mut excess = Bytes::ZERO;
    for (claimed, device) in claimed_memory(problem, assignment).into_iter().zip(&problem.devices) {
        excess = excess.max(claimed - device.room());
    }
    let step = Time::from(step_time(problem, assignment));
    let energy = step.max(Time::NANOSECOND).0.ln() + memory_penalty(problem, excess);
    Score { excess: excess.0, cost: step.0, energy }
}

/// What too little memory adds to the energy.
pub(crate) fn memory_penalty(problem: &Problem, excess: Bytes) -> f64 {
    if excess <= Bytes::ZERO {
        return 0.0;
    }
    let smallest = problem.devices.iter().map(|device| device.memory).fold(BARRED, Bytes::min);
    0.2 + 3.0 * (excess / smallest.max(Bytes::ONE)).ln_1p()
}
