//! Which node, and then which GPU, each job's workers go to. A GPU takes two at most.

use fastrand::Rng;
use rayon::prelude::*;

use crate::base::anneal::{Score, anneal, best_of};

const WALKS: u64 = 8;
/// Roughly the seats that one walk may look at.
const EFFORT: usize = 20_000_000;

/// Two for each GPU, each with the job of the worker that sits there.
pub(super) type Seats = Vec<Option<u16>>;

pub(super) struct Tenant {
    pub workers: usize,
    /// What its step grows by, as a share of itself, if its workers are on several nodes.
    pub spread_cost: f64,
}

pub(super) struct Hall {
    pub nodes: usize,
    pub gpus_per_node: usize,
    pub tenants: Vec<Tenant>,
    /// By job and partner. `None` if they cannot share.
    pub speeds: Vec<Vec<Option<f64>>>,
    pub least_speed: f64,
}

impl Hall {
    /// For each job its speed, or `None` if it waits; and how many limits are broken.
    pub(super) fn speeds(&self, seats: &Seats) -> (Vec<Option<f64>>, usize) {
        // Workers wait for each other, so a job has the speed of its slowest.
        let (mut found, mut broken) = (vec![None::<(f64, usize, bool)>; self.tenants.len()], 0);
        for (seat, job) in seats.iter().enumerate().filter_map(|(seat, job)| Some((seat, usize::from((*job)?)))) {
            let beside = seats[seat ^ 1]
                .map_or(Some(1.0), |other| self.speeds[job][usize::from(other)].filter(|_| usize::from(other) != job));
            let node = seat / 2 / self.gpus_per_node;
            let (speed, first_node, is_spread) = found[job].get_or_insert((f64::MAX, node, false));
            (*speed, *is_spread) = (speed.min(beside.unwrap_or(0.5)), *is_spread || node != *first_node);
            broken += usize::from(beside.is_none());
        }
        let with_network = |(found, tenant): (Option<(f64, usize, bool)>, &Tenant)| {
            found.map(
                |(speed, _, is_spread)| if is_spread { (speed.recip() + tenant.spread_cost).recip() } else { speed },
            )
        };
        let speeds: Vec<_> = found.into_iter().zip(&self.tenants).map(with_network).collect();
        broken += speeds.iter().flatten().filter(|&&speed| speed < self.least_speed - 1e-12).count();
        (speeds, broken)
    }

    /// In GPUs' worth of work.
    pub(super) fn total(&self, speeds: &[Option<f64>]) -> f64 {
        speeds.iter().zip(&self.tenants).filter_map(|(speed, tenant)| Some((*speed)? * tenant.workers as f64)).sum()
    }

    /// Waiting is the worst slowdown of all, so as many jobs as possible run.
    fn score(&self, seats: &Seats) -> Score {
        let (speeds, broken) = self.speeds(seats);
        let (waiting, cost) = (speeds.iter().filter(|speed| speed.is_none()).count() as f64, -self.total(&speeds));
        Score { excess: broken as f64 * 1e6 + waiting, cost, energy: cost + waiting + 1.5 * broken as f64 }
    }

    pub(super) fn assign(&self) -> Seats {
        let start = self.greedy();
        let steps = (EFFORT / (start.len() + self.tenants.len())).min(60 * start.len() * self.tenants.len() + 2000);
        let walk = |seed: u64| {
            let temperature = [0.03, 0.1, 0.3, 1.0][seed as usize % 4];
            anneal(
                start.clone(),
                (temperature, steps),
                &mut Rng::with_seed(seed),
                |it, random| self.change(it, random),
                |it| self.score(it),
            )
        };
        best_of((0..WALKS).into_par_iter().map(walk).collect::<Vec<_>>()).map_or(start, |best| best.1)
    }

    /// The largest jobs first, each on the node whose best GPUs suit it most.
    fn greedy(&self) -> Seats {
        let mut seats = vec![None; 2 * self.nodes * self.gpus_per_node];
        let mut jobs: Vec<_> = (0..self.tenants.len()).collect();
        jobs.sort_by_key(|&job| std::cmp::Reverse(self.tenants[job].workers));
        for job in jobs {
            let gain =
                |gpu: usize| match [seats[2 * gpu], seats[2 * gpu + 1]].map(|it: Option<u16>| it.map(usize::from)) {
                    [None, _] => Some((1.0, 2 * gpu)),
                    [Some(other), None] => {
                        let speeds = self.speeds[job][other].zip(self.speeds[other][job]);
                        speeds.filter(|(a, b)| a.min(*b) >= self.least_speed).map(|(a, b)| (a + b - 1.0, 2 * gpu + 1))
                    }
                    _ => None,
                };
            let mut free: Vec<_> = (0..seats.len() / 2).filter_map(gain).collect();
            free.sort_by(|a, b| b.0.total_cmp(&a.0));
            let from = |node: usize| {
                let (mut near, mut next) = (free.clone(), seats.clone());
                near.sort_by_key(|&(_, seat)| (seat / 2 / self.gpus_per_node + self.nodes - node) % self.nodes);
                near.get(..self.tenants[job].workers)?.iter().for_each(|&(_, seat)| next[seat] = Some(job as u16));
                Some((self.score(&next), next))
            };
            seats = best_of((0..self.nodes).filter_map(from).chain([(self.score(&seats), seats.clone())]))
                .map_or(seats, |best| best.1);
        }
        seats
    }

    fn change(&self, seats: &mut Seats, random: &mut Rng) {
        let (a, b) = (random.usize(..seats.len()), random.usize(..seats.len()));
        match random.usize(..10) {
            0 => [0, 1].into_iter().for_each(|side| seats.swap(a ^ side, b ^ side)),
            1 | 2 => self.reseat(seats, random.u16(..self.tenants.len() as u16), random),
            3 if random.usize(..4) == 0 => evict(seats, seats[a]),
            _ => seats.swap(a, b),
        }
    }

    /// Moves a job to a node. Those whose seats it takes get free ones, or wait.
    fn reseat(&self, seats: &mut Seats, job: u16, random: &mut Rng) {
        let (gpus, workers) = (seats.len() / 2, self.tenants[usize::from(job)].workers);
        if workers > gpus {
            return;
        }
        evict(seats, Some(job));
        let (first, turn) = (random.usize(..self.nodes) * self.gpus_per_node, random.usize(..self.gpus_per_node));
        let mut displaced = Vec::new();
        for worker in 0..workers {
            let gpu = (first + worker / self.gpus_per_node * self.gpus_per_node + (worker + turn) % self.gpus_per_node)
                % gpus;
            displaced.extend(seats[2 * gpu + random.usize(..2)].replace(job));
        }
        // One round of the hall finds seats for all, however many they are.
        let offset = random.usize(..seats.len());
        let (before, after) = seats.split_at_mut(offset);
        for seat in after.iter_mut().chain(before).filter(|seat| seat.is_none()) {
            let Some(other) = displaced.pop() else { break };
            *seat = Some(other);
        }
        displaced.sort_unstable();
        displaced.dedup();
        for other in displaced {
            evict(seats, Some(other));
        }
    }
}

fn evict(seats: &mut Seats, job: Option<u16>) {
    seats.iter_mut().filter(|seat| **seat == job).for_each(|seat| *seat = None);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The best over every way to seat the jobs from this one on.
    fn brute_force(hall: &Hall, seats: &mut Seats, job: usize) -> Score {
        let Some(tenant) = hall.tenants.get(job) else { return hall.score(seats) };
        let gpus = seats.len() / 2;
        let choices =
            (0..1_usize << gpus).filter(|chosen| [0, tenant.workers].contains(&(chosen.count_ones() as usize)));
        let try_out = |chosen: usize| {
            let mut next = seats.clone();
            for gpu in (0..gpus).filter(|gpu| chosen >> gpu & 1 == 1) {
                *next[2 * gpu..][..2].iter_mut().find(|seat| seat.is_none())? = Some(job as u16);
            }
            Some((brute_force(hall, &mut next, job + 1), ()))
        };
        best_of(choices.filter_map(try_out)).unwrap().0
    }

    #[test]
    fn the_assignment_equals_brute_force() {
        let mut with_some_waiting = 0;
        for seed in 0..50 {
            let mut random = Rng::with_seed(seed);
            let (jobs, (nodes, gpus_per_node)) =
                (random.usize(2..=6), [(1, 2), (1, 3), (2, 1), (2, 2)][random.usize(..4)]);
            let tenants = (0..jobs)
                .map(|_| Tenant { workers: [1, 1, 2, 3][random.usize(..4)], spread_cost: random.f64() / 2.0 })
                .collect();
            let mut speed = || Some(0.3 + 0.7 * random.f64()).filter(|_| random.usize(..12) > 0);
            let speeds = (0..jobs).map(|_| (0..jobs).map(|_| speed()).collect()).collect();
            let hall = Hall { nodes, gpus_per_node, tenants, speeds, least_speed: [0.0, 0.45][random.usize(..2)] };
            let (found, best) =
                (hall.score(&hall.assign()), brute_force(&hall, &mut vec![None; 2 * nodes * gpus_per_node], 0));
            assert!(
                found.excess == best.excess && (found.cost - best.cost).abs() < 1e-9,
                "seed {seed}: {found:?}, {best:?}"
            );
            with_some_waiting += usize::from(best.excess > 0.0);
        }
        assert!((5..45).contains(&with_some_waiting));
    }
}
