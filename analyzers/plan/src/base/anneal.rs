//! Simulated annealing, with a fixed number of steps so that a seed gives one answer on any machine.

use fastrand::Rng;
use marey_format::internal::stop_if_interrupted;

/// Walks from `start` by random changes, and returns the best state that it met.
pub(crate) fn anneal<S: Clone>(
    start: S,
    mut cooling: Cooling,
    random: &mut Rng,
    change: impl Fn(&mut S, &mut Rng),
    score: impl Fn(&S) -> Score,
) -> Scored<S> {
    let mut current = start.clone();
    let mut next = start.clone();
    let mut best = Scored { score: score(&start), state: start };
    let mut energy = best.score.energy;
    for _ in 0..cooling.steps {
        stop_if_interrupted();
        next.clone_from(&current);
        change(&mut next, random);
        let found = score(&next);
        if found.beats(&best.score) {
            best = Scored { score: found, state: next.clone() };
        }
        if cooling.accepts(found.energy - energy, random) {
            energy = found.energy;
            std::mem::swap(&mut current, &mut next);
        }
    }
    best
}

/// Of candidates that are equally good, the first.
pub(crate) fn best_of<S>(candidates: impl IntoIterator<Item = Scored<S>>) -> Option<Scored<S>> {
    candidates.into_iter().reduce(|best, other| if other.score.beats(&best.score) { other } else { best })
}

pub(crate) struct Scored<S> {
    pub score: Score,
    pub state: S,
}

/// Lower is better. Each search chooses its own units.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Score {
    /// How far the state breaks the limits. Less of this is better than anything else.
    pub excess: f64,
    pub cost: f64,
    /// What the walk follows, which may lead it through broken limits.
    pub energy: f64,
}

impl Score {
    pub(crate) fn beats(&self, other: &Self) -> bool {
        (self.excess, self.cost) < (other.excess, other.cost)
    }

    pub(crate) fn is_within_limits(&self) -> bool {
        self.excess == 0.0
    }
}

/// A temperature that falls by the same factor in each step of a walk.
pub(crate) struct Cooling {
    pub steps: usize,
    temperature: f64,
    factor: f64,
}

impl Cooling {
    /// A walk ends at this share of its first temperature.
    const END: f64 = 0.005;

    pub(crate) fn new(temperature: f64, steps: usize) -> Self {
        Self { steps, temperature, factor: Self::END.powf(1.0 / steps as f64) }
    }

    /// Cools by one step, and decides whether to keep a change that raises the energy by `rise`.
    pub(crate) fn accepts(&mut self, rise: f64, random: &mut Rng) -> bool {
        self.temperature *= self.factor;
        rise <= 0.0 || random.f64() < (-rise / self.temperature).exp()
    }
}
