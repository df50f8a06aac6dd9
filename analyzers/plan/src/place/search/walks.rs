//! The whole search: several starts, a few walks from the best of them, and the best that any walk finds.

use fastrand::Rng;
use rayon::prelude::*;
use typed_index_collections::ti_vec;

use super::balance::balance;
use super::best_cut::best_cut;
use super::list_schedule::list_schedule;
use super::moves::{move_stage_edge, propose_moves};
use super::orders::{fastest_first, in_order_of_use, random_order};
use crate::base::{Cooling, Score, Scored, anneal, best_of};
use crate::place::problem::{Assignment, Goal, GroupId, Problem, score};

const WALKS: usize = 8;
/// Each start is walked from at each of these temperatures, so that some walks polish it and others leave it far
/// behind.
const TEMPERATURES: [f64; 4] = [0.02, 0.1, 0.3, 1.0];
/// Roughly the elementary operations that one walk, and all the cuts together, may take.
const WALK_EFFORT: usize = 6_000_000;
const CUT_EFFORT: usize = 12_000_000;
const MOST_STEPS: usize = 20_000;

pub(crate) fn search(problem: &Problem, seed: u64) -> Assignment {
    let mut random = Rng::with_seed(seed);
    let orders = orders_to_cut(problem, &mut random);
    let starts = starts_best_first(problem, &orders);

    let groups_share = (problem.devices.len() as f64 / problem.groups.len() as f64).min(1.0);
    let randoms: Vec<_> = (0..WALKS).map(|_| random.fork()).collect();
    let walks = randoms.into_par_iter().enumerate().map(|(index, mut random)| {
        let start = &starts[index / TEMPERATURES.len() % starts.len()];
        let temperature = groups_share * TEMPERATURES[index % TEMPERATURES.len()];
        let found = walk(problem, start, temperature, &mut random);
        Scored { score: score(problem, &found), state: found }
    });
    let best = best_of(walks.collect::<Vec<_>>()).expect("there are several walks");
    in_order_of_use(problem, &best.state)
}

struct Start<'a> {
    assignment: Assignment,
    score: Score,
    /// A walk moves groups that are neighbours in this order together.
    order: &'a [GroupId],
}

/// The groups' own order, and random topological ones where the goal leaves the order free.
fn orders_to_cut(problem: &Problem, random: &mut Rng) -> Vec<Vec<GroupId>> {
    let mut orders = vec![problem.groups.keys().collect()];
    if problem.goal == Goal::Load {
        let count = (CUT_EFFORT / problem.groups.len().pow(2)).clamp(2, 64);
        for _ in 0..count {
            orders.push(random_order(problem, random));
        }
    }
    orders
}

fn starts_best_first<'a>(problem: &Problem, orders: &'a [Vec<GroupId>]) -> Vec<Start<'a>> {
    let start = |assignment, order: &'a [GroupId]| Start { score: score(problem, &assignment), assignment, order };
    let mut starts: Vec<_> = orders.par_iter().map(|order| start(best_cut(problem, order), order)).collect();
    let all_on_the_fastest = ti_vec![fastest_first(problem)[0]; problem.groups.len()];
    starts.push(start(all_on_the_fastest, &orders[0]));
    if problem.goal == Goal::Latency {
        starts.push(start(list_schedule(problem), &orders[0]));
    }
    starts.sort_by(|a, b| a.score.excess.total_cmp(&b.score.excess).then(a.score.cost.total_cmp(&b.score.cost)));
    starts
}

fn walk(problem: &Problem, start: &Start, temperature: f64, random: &mut Rng) -> Assignment {
    let assignment = start.assignment.clone();
    let graph_size = problem.nodes.len() + problem.tensors.len();
    let cooling = |effort_of_a_step: usize| {
        let steps = (WALK_EFFORT / effort_of_a_step).clamp(100, MOST_STEPS.min(400 * problem.groups.len()));
        Cooling::new(temperature, steps)
    };
    let rate = |assignment: &Assignment| score(problem, assignment);
    match problem.goal {
        Goal::Load => balance(problem, assignment, start.order, temperature, random),
        Goal::Pipeline { microbatches } => {
            let change = |assignment: &mut Assignment, random: &mut Rng| move_stage_edge(problem, assignment, random);
            let schedule_size = 16 * microbatches * problem.devices.len();
            anneal(assignment, cooling(graph_size + schedule_size), random, change, rate).state
        }
        Goal::Latency => {
            let change = |assignment: &mut Assignment, random: &mut Rng| {
                for moved in propose_moves(problem, assignment, start.order, random) {
                    assignment[moved.group] = moved.to;
                }
            };
            anneal(assignment, cooling(2 * graph_size), random, change, rate).state
        }
    }
}

#[cfg(test)]
mod tests {
    use typed_index_collections::TiVec;

    use super::*;
    use crate::base::{Bytes, Time, TimePerByte};
    use crate::place::problem::{Device, DeviceId, Node, NodeId, Phase, RunTimes, Tensor, TiedWeights};

    const DEVICES: usize = 3;

    fn random_problem(seed: u64) -> Problem {
        let mut random = Rng::with_seed(seed);
        let count = random.usize(2..=7);
        let goal = match seed % 3 {
            0 => Goal::Load,
            1 => Goal::Pipeline { microbatches: random.usize(1..6) },
            _ => Goal::Latency,
        };
        let continues_stage: Vec<_> = (0..count).map(|_| goal.is_pipeline() && random.usize(..5) == 0).collect();

        let mut nodes = TiVec::new();
        for index in 0..count + 2 {
            let group = GroupId::from(if index < count { index } else { random.usize(..count) });
            let on_gpu = Time(1e6 * random.f64());
            let needs_cpu = !goal.is_pipeline() && random.usize(..20) == 0;
            nodes.push(Node {
                group,
                phase: if index < count { Phase::Forward } else { Phase::Backward },
                times: RunTimes {
                    on_gpu: if needs_cpu { Time::ZERO } else { on_gpu },
                    on_cpu: Time(3e6 * random.f64()),
                },
                needs_cpu,
                resting: Bytes(f64::from(random.u8(..40))),
                activations: Bytes(f64::from(random.u8(..10))),
                working: Bytes(if goal == Goal::Load { 0.0 } else { (index * 7 % 10) as f64 }),
            });
        }
        let mut tensors = TiVec::new();
        for source in 0..count {
            let consumers = (source + 1..count + 2).filter(|_| random.usize(..3) == 0).map(NodeId::from).collect();
            tensors.push(Tensor { source: NodeId::from(source), consumers, size: Bytes(3e5 * random.f64()) });
        }
        let mut devices = TiVec::new();
        for index in 0..DEVICES {
            devices.push(Device {
                is_cpu: index == 2,
                speed: 0.5 + random.f64(),
                memory: Bytes(f64::from(random.u8(40..200))),
                per_byte: TimePerByte(random.f64()),
                hop: Time(1e4),
            });
        }
        let groups = vec![GroupId::FIRST, GroupId::from(count - 1)];
        let tied = vec![TiedWeights { groups, size: Bytes(20.0), gradient_size: Bytes(1e5) }];

        let mut problem = Problem::new(nodes, tensors, tied, devices, goal);
        for (group, continues_stage) in problem.groups.iter_mut().zip(continues_stage) {
            group.continues_stage = continues_stage;
        }
        problem
    }

    fn brute_force(problem: &Problem) -> Score {
        let count = problem.groups.len() as u32;
        let mut allowed = Vec::new();
        for code in 0..DEVICES.pow(count) {
            let assignment = (0..count).map(|digit| DeviceId::from(code / DEVICES.pow(digit) % DEVICES)).collect();
            if problem.allows(&assignment) {
                allowed.push(Scored { score: score(problem, &assignment), state: () });
            }
        }
        best_of(allowed).unwrap().score
    }

    #[test]
    fn every_search_equals_brute_force() {
        let mut unfit = 0;
        for seed in 0..90 {
            let problem = random_problem(seed);
            let best = brute_force(&problem);
            let found = search(&problem, 0);
            assert!(problem.allows(&found), "seed {seed}");
            assert_eq!(score(&problem, &found).excess, best.excess, "seed {seed}");
            assert!(best.excess > 0.0 || score(&problem, &found).cost == best.cost, "seed {seed}");
            unfit += usize::from(best.excess > 0.0);
        }
        assert!((1..30).contains(&unfit), "{unfit}");
    }
}
