//! Annealing on the devices' loads, which are kept up to date rather than added up again after each move.

use fastrand::Rng;
use marey_format::internal::stop_if_interrupted;
use typed_index_collections::TiVec;

use super::moves::{Move, propose_moves};
use crate::base::{Bytes, Cooling, Score, Scored, Time};
use crate::place::problem::{Assignment, DeviceId, GroupId, Problem, Tally, memory_penalty, tallies};

const MOST_STEPS: usize = 100_000;
/// The busiest device alone would leave most moves with no effect, so the walk follows this high power of all loads.
const POWER: i32 = 16;

pub(super) fn balance(
    problem: &Problem,
    start: Assignment,
    order: &[GroupId],
    temperature: f64,
    random: &mut Rng,
) -> Assignment {
    let mut cooling = Cooling::new(temperature, MOST_STEPS.min(1000 * order.len()));
    let mut current = Loads { problem, tallies: tallies(problem, &start), assignment: start.clone() };
    let mut best = Scored { score: current.score(), state: start };
    let mut energy = best.score.energy;
    for _ in 0..cooling.steps {
        stop_if_interrupted();
        let mut moves = propose_moves(problem, &current.assignment, order, random);
        for moved in &mut moves {
            *moved = current.apply(*moved);
        }
        let found = current.score();
        if found.beats(&best.score) {
            best = Scored { score: found, state: current.assignment.clone() };
        }
        if cooling.accepts(found.energy - energy, random) {
            energy = found.energy;
        } else {
            for &undoing in moves.iter().rev() {
                current.apply(undoing);
            }
        }
    }
    best.state
}

struct Loads<'a> {
    problem: &'a Problem,
    assignment: Assignment,
    tallies: TiVec<DeviceId, Tally<'a>>,
}

impl Loads<'_> {
    /// Returns the move that undoes this one.
    fn apply(&mut self, Move { group, to }: Move) -> Move {
        let from = std::mem::replace(&mut self.assignment[group], to);
        if from != to {
            self.tallies[from].remove(group);
            self.tallies[to].add(group);
        }
        Move { group, to: from }
    }

    fn score(&self) -> Score {
        let mut excess = Bytes::ZERO;
        let mut busiest = Time::ZERO;
        let mut sum_of_powers = 0.0;
        for (tally, device) in self.tallies.iter().zip(&self.problem.devices) {
            let load = tally.load(device);
            excess = tally.excess(device, 1.0).max(excess);
            busiest = load.max(busiest);
            // In milliseconds, so that the power does not overflow.
            sum_of_powers += (load.0 * 1e-6).powi(POWER);
        }
        let energy = f64::ln(sum_of_powers) / f64::from(POWER) + memory_penalty(self.problem, excess);
        Score { excess: excess.0, cost: busiest.0, energy }
    }
}
