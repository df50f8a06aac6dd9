//! Simulated annealing, with a fixed number of steps so that a seed gives one answer on any machine.

use fastrand::Rng;
use marey_format::internal::stop_if_interrupted;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Score {
    /// How far it breaks the limits. Less of this is better than anything else.
    pub excess: f64,
    pub cost: f64,
    /// What the walk follows, which may pass through broken limits.
    pub energy: f64,
}

impl Score {
    pub(crate) fn beats(&self, other: &Self) -> bool {
        (self.excess, self.cost) < (other.excess, other.cost)
    }
}

pub(crate) struct Cooling {
    temperature: f64,
    factor: f64,
}

impl Cooling {
    /// It ends at this share of its first temperature.
    const END: f64 = 0.005;

    pub(crate) fn new(temperature: f64, steps: usize) -> Self {
        Self { temperature, factor: Self::END.powf(1.0 / steps as f64) }
    }

    pub(crate) fn accepts(&mut self, rise: f64, random: &mut Rng) -> bool {
        self.temperature *= self.factor;
        rise <= 0.0 || random.f64() < (-rise / self.temperature).exp()
    }
}

/// The best state that the walk met.
pub(crate) fn anneal<S: Clone>(
    start: S,
    (temperature, steps): (f64, usize),
    random: &mut Rng,
    change: impl Fn(&mut S, &mut Rng),
    score: impl Fn(&S) -> Score,
) -> (Score, S) {
    let (mut cooling, mut best) = (Cooling::new(temperature, steps), (score(&start), start));
    let (mut energy, mut current, mut next) = (best.0.energy, best.1.clone(), best.1.clone());
    for _ in 0..steps {
        stop_if_interrupted();
        next.clone_from(&current);
        change(&mut next, random);
        let found = score(&next);
        if found.beats(&best.0) {
            best = (found, next.clone());
        }
        if cooling.accepts(found.energy - energy, random) {
            energy = found.energy;
            std::mem::swap(&mut current, &mut next);
        }
    }
    best
}

/// The first of the best.
pub(crate) fn best_of<S>(found: impl IntoIterator<Item = (Score, S)>) -> Option<(Score, S)> {
    found.into_iter().reduce(|best, other| if other.0.beats(&best.0) { other } else { best })
}
