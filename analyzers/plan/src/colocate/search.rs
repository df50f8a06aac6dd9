//! The search for the best assignment: a greedy start, and annealing from it.

use std::cmp::Reverse;

use fastrand::Rng;
use rayon::prelude::*;

use super::problem::{Assignment, Problem, Slot, TenantId};
use crate::base::{Cooling, Scored, anneal, best_of};

const WALKS: usize = 8;
const TEMPERATURES: [f64; 4] = [0.03, 0.1, 0.3, 1.0];
/// Roughly the slots that one walk may look at.
const EFFORT: usize = 20_000_000;

pub(super) fn assign(problem: &Problem) -> Assignment {
    let start = greedy(problem);
    let enough_steps = 60 * start.len() * problem.tenants.len() + 2000;
    let steps = enough_steps.min(EFFORT / (start.len() + problem.tenants.len()));
    let walk = |index: usize| {
        anneal(
            start.clone(),
            Cooling::new(TEMPERATURES[index % TEMPERATURES.len()], steps),
            &mut Rng::with_seed(index as u64),
            |assignment, random| change(problem, assignment, random),
            |assignment| problem.score(assignment),
        )
    };
    let walks: Vec<_> = (0..WALKS).into_par_iter().map(walk).collect();
    best_of(walks).expect("there are several walks").state
}

/// The largest jobs first, each on the node whose best GPUs suit it most.
fn greedy(problem: &Problem) -> Assignment {
    let scored = |assignment: Assignment| Scored { score: problem.score(&assignment), state: assignment };
    let mut jobs: Vec<_> = problem.tenants.keys().collect();
    jobs.sort_by_key(|&job| Reverse(problem.tenants[job].workers));
    let mut assignment = problem.nothing_assigned();
    for job in jobs {
        let free = free_slots_best_first(problem, &assignment, job);
        let workers = problem.tenants[job].workers;
        if free.len() < workers {
            continue;
        }
        let starting_on = |node: usize| {
            let mut slots = free.clone();
            slots.sort_by_key(|&slot| (problem.node_of(slot).get() + problem.nodes - node) % problem.nodes);
            let mut with_job = assignment.clone();
            for &slot in &slots[..workers] {
                with_job[slot] = Some(job);
            }
            with_job
        };
        let choices = (0..problem.nodes).map(starting_on).chain([assignment.clone()]);
        assignment = best_of(choices.map(scored)).expect("the job may always wait").state;
    }
    assignment
}

/// One slot on each GPU that could take a worker of this job, by how much more work the GPU would then do.
fn free_slots_best_first(problem: &Problem, assignment: &Assignment, job: TenantId) -> Vec<Slot> {
    let mut gains = Vec::new();
    for [first, second] in (0..problem.gpus()).map(Slot::on_gpu) {
        let Some(partner) = assignment[first] else {
            gains.push((first, 1.0));
            continue;
        };
        if assignment[second].is_none()
            && let Some(speed) = problem.speeds[job][partner]
            && let Some(partners_speed) = problem.speeds[partner][job]
            && speed.min(partners_speed) >= problem.least_speed
        {
            gains.push((second, speed + partners_speed - 1.0));
        }
    }
    gains.sort_by(|(_, gain), (_, other_gain)| other_gain.total_cmp(gain));
    gains.into_iter().map(|(slot, _)| slot).collect()
}

/// Mostly two workers swap slots. More rarely two GPUs swap both their workers, a whole job moves, or one is made to
/// wait.
fn change(problem: &Problem, assignment: &mut Assignment, random: &mut Rng) {
    let slot = Slot::from(random.usize(..assignment.len()));
    let other = Slot::from(random.usize(..assignment.len()));
    match random.usize(..10) {
        0 => {
            assignment.swap(slot, other);
            assignment.swap(slot.neighbour(), other.neighbour());
        }
        1 | 2 => {
            let job = TenantId::from(usize::from(random.u16(..problem.tenants.len() as u16)));
            move_job(problem, assignment, job, random);
        }
        3 if random.usize(..4) == 0 => {
            if let Some(job) = assignment[slot] {
                evict(assignment, job);
            }
        }
        _ => assignment.swap(slot, other),
    }
}

/// Moves a job to a random node, and to those after it if it needs more. The workers whose slots it takes get free
/// ones, or their jobs wait.
fn move_job(problem: &Problem, assignment: &mut Assignment, job: TenantId, random: &mut Rng) {
    let workers = problem.tenants[job].workers;
    if workers > problem.gpus() {
        return;
    }
    evict(assignment, job);
    let width = problem.gpus_per_node;
    let first_node = random.usize(..problem.nodes);
    let first_gpu = random.usize(..width);
    let mut displaced = Vec::new();
    for worker in 0..workers {
        let node = (first_node + worker / width) % problem.nodes;
        let gpu = node * width + (first_gpu + worker) % width;
        let slot = Slot::on_gpu(gpu)[random.usize(..2)];
        displaced.extend(assignment[slot].replace(job));
    }

    // One round of all slots finds room for the displaced, however many they are.
    let offset = random.usize(..assignment.len());
    let (before, after) = assignment.raw.split_at_mut(offset);
    for free in after.iter_mut().chain(before).filter(|slot| slot.is_none()) {
        let Some(other) = displaced.pop() else { break };
        *free = Some(other);
    }
    displaced.sort_unstable();
    displaced.dedup();
    for other in displaced {
        evict(assignment, other);
    }
}

fn evict(assignment: &mut Assignment, job: TenantId) {
    for slot in assignment {
        if *slot == Some(job) {
            *slot = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Score;
    use crate::colocate::problem::Tenant;

    /// The best over every way to assign the jobs from this one on.
    fn brute_force(problem: &Problem, assignment: &Assignment, job: TenantId) -> Score {
        let Some(tenant) = problem.tenants.get(job) else { return problem.score(assignment) };
        let on_gpus = |chosen: usize| {
            let mut next = assignment.clone();
            for gpu in (0..problem.gpus()).filter(|gpu| chosen >> gpu & 1 == 1) {
                let free = Slot::on_gpu(gpu).into_iter().find(|&slot| next[slot].is_none())?;
                next[free] = Some(job);
            }
            Some(Scored { score: brute_force(problem, &next, job.next()), state: () })
        };
        let is_all_or_none = |chosen: &usize| [0, tenant.workers].contains(&(chosen.count_ones() as usize));
        best_of((0..1 << problem.gpus()).filter(is_all_or_none).filter_map(on_gpus)).unwrap().score
    }

    fn random_problem(seed: u64) -> Problem {
        let mut random = Rng::with_seed(seed);
        let jobs = random.usize(2..=6);
        let (nodes, gpus_per_node) = [(1, 2), (1, 3), (2, 1), (2, 2)][random.usize(..4)];
        let tenant = |_| Tenant { workers: [1, 1, 2, 3][random.usize(..4)], spread_cost: random.f64() / 2.0 };
        let tenants = (0..jobs).map(tenant).collect();
        let mut speed = || {
            let speed = 0.3 + 0.7 * random.f64();
            let fits = random.usize(..12) > 0;
            fits.then_some(speed)
        };
        let speeds = (0..jobs).map(|_| (0..jobs).map(|_| speed()).collect()).collect();
        Problem { nodes, gpus_per_node, tenants, speeds, least_speed: [0.0, 0.45][random.usize(..2)] }
    }

    #[test]
    fn the_assignment_equals_brute_force() {
        let mut with_some_waiting = 0;
        for seed in 0..50 {
            let problem = random_problem(seed);
            let found = problem.score(&assign(&problem));
            let best = brute_force(&problem, &problem.nothing_assigned(), TenantId::FIRST);
            assert!(
                found.excess == best.excess && (found.cost - best.cost).abs() < 1e-9,
                "seed {seed}: {found:?}, {best:?}"
            );
            with_some_waiting += usize::from(best.excess > 0.0);
        }
        assert!((5..45).contains(&with_some_waiting));
    }
}
