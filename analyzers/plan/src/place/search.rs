//! The searches: a start by dynamic programming or list scheduling, then local moves.

use fastrand::Rng;
use marey_format::internal::stop_if_interrupted;
use rayon::prelude::*;

use super::intervals::{best_cut, fastest_first, random_order};
use super::problem::{Assignment, Goal, Problem};
use super::tally::Tally;
use crate::base::anneal::{Cooling, Score, anneal, best_of};

const WALKS: usize = 8;
/// Roughly the elementary operations that one walk, and all the cuts together, may take.
const WALK_EFFORT: usize = 6_000_000;
const CUT_EFFORT: usize = 12_000_000;
const MOST_STEPS: usize = 20_000;
const MOST_BALANCING_STEPS: usize = 100_000;
const ALWAYS_TRADED_GROUPS: usize = 1000;

pub(super) fn search(problem: &Problem, seed: u64) -> Assignment {
    let (count, mut random) = (problem.groups.len(), Rng::with_seed(seed));
    let mut orders = vec![(0..count).collect::<Vec<_>>()];
    if matches!(problem.goal, Goal::Load) {
        orders.extend((0..(CUT_EFFORT / (count * count)).clamp(2, 64)).map(|_| random_order(problem, &mut random)));
    }
    let mut starts: Vec<_> = orders.par_iter().map(|order| (best_cut(problem, order), order)).collect();
    let pace = fastest_first(problem);
    starts.push((vec![pace[0]; count], &orders[0]));
    starts.extend(matches!(problem.goal, Goal::Latency).then(|| (list_schedule(problem), &orders[0])));
    let mut starts: Vec<_> = starts.into_iter().map(|(start, order)| (problem.score(&start), start, order)).collect();
    starts.sort_by(|a, b| a.0.excess.total_cmp(&b.0.excess).then(a.0.cost.total_cmp(&b.0.cost)));

    let walk = |(index, mut random): (usize, Rng)| {
        let (_, start, order) = &starts[index / 4 % starts.len()];
        // Some walks polish the start, and others leave it far behind.
        let temperature = (problem.devices.len() as f64 / count as f64).min(1.0) * [0.02, 0.1, 0.3, 1.0][index % 4];
        let replay_size = problem.nodes.len() + problem.tensors.len();
        let steps = |size: usize| (temperature, (WALK_EFFORT / size).clamp(100, MOST_STEPS.min(400 * count)));
        let found = match &problem.goal {
            Goal::Load => balance(problem, start.clone(), order, temperature, &mut random),
            Goal::Pipeline { microbatches, .. } => {
                let steps = steps(replay_size + 16 * microbatches * problem.devices.len());
                anneal(
                    start.clone(),
                    steps,
                    &mut random,
                    |it, random| move_cut(problem, it, random),
                    |it| problem.score(it),
                )
                .1
            }
            Goal::Latency => {
                let change = |it: &mut Assignment, random: &mut Rng| {
                    propose(problem, it, order, random).into_iter().for_each(|(group, device)| it[group] = device);
                };
                anneal(start.clone(), steps(2 * replay_size), &mut random, change, |it| problem.score(it)).1
            }
        };
        (problem.score(&found), found)
    };
    let walks: Vec<_> = (0..WALKS).map(|index| (index, random.fork())).collect();
    let found = best_of(walks.into_par_iter().map(walk).collect::<Vec<_>>());
    in_order_of_use(problem, found.map(|it| it.1).unwrap_or_default())
}

/// Of equal devices, the first to be used gets the lowest number.
pub(super) fn in_order_of_use(problem: &Problem, assignment: Assignment) -> Assignment {
    let (mut free, mut renamed) = ((0..problem.devices.len()).collect::<Vec<_>>(), vec![None; problem.devices.len()]);
    let rename = |device: usize| {
        *renamed[device].get_or_insert_with(|| {
            free.remove(free.iter().position(|&it| problem.devices[it] == problem.devices[device]).unwrap_or(0))
        })
    };
    assignment.into_iter().map(rename).collect()
}

/// Groups with new devices: a run of the order moves, mostly to a neighbour's device, and may be traded for another.
fn propose(problem: &Problem, assignment: &[usize], order: &[usize], random: &mut Rng) -> Vec<(usize, usize)> {
    let run = |random: &mut Rng| {
        let (start, longest) = (random.usize(..order.len()), [1, 1, 4, 16][random.usize(..4)]);
        &order[start..(start + random.usize(1..=longest)).min(order.len())]
    };
    let (moved, kind) = (run(random), random.usize(..20));
    let from = assignment[moved[0]];
    let neighbours = moved.iter().flat_map(|&group| &problem.groups[group].nets).map(|&net| &problem.nets[net].groups);
    let beside =
        { neighbours }.map(|groups| assignment[groups[random.usize(..groups.len())]]).find(|&device| device != from);
    let to = beside.filter(|_| kind < 12).unwrap_or_else(|| random.usize(..problem.devices.len()));
    match kind {
        19 if problem.devices[from] != problem.devices[to] && is_trade_due(order.len(), random) => {
            let traded = assignment.iter().enumerate().filter(|&(_, &device)| device == from || device == to);
            traded.map(|(group, &device)| (group, from + to - device)).collect()
        }
        14.. => {
            let other = run(random);
            let back = other.iter().map(|&group| (group, from));
            moved.iter().map(|&group| (group, assignment[other[0]])).chain(back).collect()
        }
        _ => moved.iter().map(|&group| (group, to)).collect(),
    }
}

/// Trading two devices moves all their groups, so the larger the graph, the rarer it is.
fn is_trade_due(groups: usize, random: &mut Rng) -> bool {
    groups <= ALWAYS_TRADED_GROUPS || random.usize(..groups) < ALWAYS_TRADED_GROUPS
}

/// Annealing on the loads, which are kept up to date rather than added up again.
fn balance(
    problem: &Problem,
    mut assignment: Assignment,
    order: &[usize],
    temperature: f64,
    random: &mut Rng,
) -> Assignment {
    /// The busiest device alone would leave most moves with no effect, so the walk follows a high power of all.
    const POWER: i32 = 16;
    let score = |tallies: &[Tally]| {
        let (mut excess, mut cost, mut sum) = (0.0, 0.0, 0.0);
        for (tally, device) in tallies.iter().zip(&problem.devices) {
            let load = tally.load_ns(device);
            (excess, cost, sum) =
                (tally.excess_bytes(device, 1.0).max(excess), load.max(cost), sum + (load * 1e-6).powi(POWER));
        }
        Score { excess, cost, energy: f64::ln(sum) / f64::from(POWER) + problem.penalty(excess) }
    };
    let apply = |tallies: &mut [Tally], assignment: &mut Assignment, change: &mut (usize, usize)| {
        let (group, device) = *change;
        if assignment[group] != device {
            tallies[assignment[group]].remove(group);
            tallies[device].add(group);
        }
        change.1 = std::mem::replace(&mut assignment[group], device);
    };
    let (mut tallies, steps) = (problem.tallies(&assignment), MOST_BALANCING_STEPS.min(1000 * order.len()));
    let (mut cooling, mut best) = (Cooling::new(temperature, steps), (score(&tallies), assignment.clone()));
    let mut energy = best.0.energy;
    for _ in 0..steps {
        stop_if_interrupted();
        let mut changes = propose(problem, &assignment, order, random);
        changes.iter_mut().for_each(|change| apply(&mut tallies, &mut assignment, change));
        let found = score(&tallies);
        if found.beats(&best.0) {
            best = (found, assignment.clone());
        }
        if cooling.accepts(found.energy - energy, random) {
            energy = found.energy;
        } else {
            changes.iter_mut().rev().for_each(|change| apply(&mut tallies, &mut assignment, change));
        }
    }
    best.1
}

/// Moves a stage's edge, opens a stage, or trades two devices.
fn move_cut(problem: &Problem, assignment: &mut Assignment, random: &mut Rng) {
    let (at, other) = (random.usize(..assignment.len()), random.usize(..problem.devices.len()));
    let own = assignment[at];
    let stage = assignment[..at].iter().rposition(|&it| it != own).map_or(0, |before| before + 1)
        ..assignment[at..].iter().position(|&it| it != own).map_or(assignment.len(), |after| at + after);
    let cuts: Vec<_> = stage.clone().filter(|&group| problem.goal.can_begin(group)).chain([stage.end]).collect();
    let reach = if random.bool() { cuts.len() } else { cuts.len().min(3) };
    let (is_front, far) = (random.bool(), random.usize(1..reach));
    let (given, neighbour) = match is_front {
        true => (stage.start..cuts[far], stage.start.checked_sub(1)),
        false => (cuts[cuts.len() - 1 - far]..stage.end, Some(stage.end)),
    };
    match (random.usize(..4), neighbour.and_then(|at| assignment.get(at).copied())) {
        (0, _) => assignment.iter_mut().filter(|it| [own, other].contains(it)).for_each(|it| *it = own + other - *it),
        (1, _) | (_, None) if !assignment.contains(&other) => assignment[given].fill(other),
        (_, Some(device)) => assignment[given].fill(device),
        (_, None) => {}
    }
}

/// Each group goes where its first node would finish soonest, among the devices that have room for it.
fn list_schedule(problem: &Problem) -> Assignment {
    let Problem { nodes, devices, tensors, .. } = problem;
    let (mut chosen, mut tallies) = (vec![None; problem.groups.len()], problem.tallies(&[]));
    let (mut free, mut ends) = (vec![0.0; devices.len()], Vec::<(f64, usize)>::with_capacity(nodes.len()));
    for (node, inputs) in nodes.iter().zip(&problem.inputs) {
        let finish = |here: usize| {
            let arrival = |&tensor: &usize| match ends[tensors[tensor].source] {
                (end, there) if there == here => end,
                (end, there) => end + devices[here].transfer_ns(&devices[there], tensors[tensor].bytes),
            };
            inputs.iter().map(arrival).fold(free[here], f64::max) + devices[here].time_ns(node.times())
        };
        let device = *chosen[node.group].get_or_insert_with(|| {
            let options = tallies.iter_mut().enumerate().map(|(device, tally)| {
                let excess = tally.excess_bytes_with(node.group, &devices[device]);
                (Score { excess, cost: finish(device), energy: 0.0 }, device)
            });
            let device = best_of(options).map_or(0, |it| it.1);
            tallies[device].add(node.group);
            device
        });
        let end = finish(device);
        free[device] = end;
        ends.push((end, device));
    }
    chosen.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::super::problem::{Device, Node, Phase, Shared, Tensor};
    use super::*;

    fn random_problem(seed: u64) -> Problem {
        let mut random = Rng::with_seed(seed);
        let (count, is_pipeline) = (random.usize(2..=7), seed % 3 == 1);
        let goal = match seed % 3 {
            0 => Goal::Load,
            1 => Goal::Pipeline {
                microbatches: random.usize(1..6),
                can_begin: (0..count).map(|_| random.usize(..5) > 0).collect(),
            },
            _ => Goal::Latency,
        };
        let node = |index: usize| Node {
            group: if index < count { index } else { random.usize(..count) },
            phase: if index < count { Phase::Forward } else { Phase::Backward },
            time_ns: [
                Some(1e6 * random.f64()).filter(|_| is_pipeline || random.usize(..20) > 0),
                Some(3e6 * random.f64()),
            ],
            resting_bytes: f64::from(random.u8(..40)),
            activation_bytes: f64::from(random.u8(..10)),
            working_bytes: if seed.is_multiple_of(3) { 0.0 } else { (index * 7 % 10) as f64 },
        };
        let nodes: Vec<_> = (0..count + 2).map(node).collect();
        let tensor = |source: usize| Tensor {
            source,
            consumers: (source + 1..count + 2).filter(|_| random.usize(..3) == 0).collect(),
            bytes: 3e5 * random.f64(),
        };
        let tensors = (0..count).map(tensor).collect();
        let device = |index| Device {
            is_cpu: index == 2,
            speed: 0.5 + random.f64(),
            memory_bytes: f64::from(random.u8(40..200)),
            byte_ns: random.f64(),
            hop_ns: 1e4,
        };
        let shared = vec![Shared { groups: vec![0, count - 1], bytes: 20.0, gradient_bytes: 1e5 }];
        Problem::new(nodes, tensors, shared, (0..3).map(device).collect(), goal)
    }

    /// Each node reads the one before it. The closure gives a node's time, its memory and its result's size.
    fn chain(count: usize, devices: usize, room_bytes: f64, mut costs: impl FnMut(usize) -> [f64; 3]) -> Problem {
        let mut nodes = Vec::new();
        let mut tensors = Vec::new();
        for group in 0..count {
            let [time_ns, resting_bytes, bytes] = costs(group);
            let time_ns = [Some(time_ns); 2];
            let phase = Phase::Forward;
            nodes.push(Node { group, phase, time_ns, resting_bytes, activation_bytes: 0.0, working_bytes: 0.0 });
            tensors.push(Tensor { source: group, consumers: (group + 1..count).take(1).collect(), bytes });
        }
        let device = Device { is_cpu: false, speed: 1.0, memory_bytes: room_bytes, byte_ns: 1.0, hop_ns: 0.0 };
        Problem::new(nodes, tensors, Vec::new(), vec![device; devices], Goal::Load)
    }

    fn cut_in_order(problem: &Problem) -> Score {
        problem.score(&best_cut(problem, &Vec::from_iter(0..problem.groups.len())))
    }

    #[test]
    fn a_long_chain_is_cut_as_well_as_if_every_place_were_tried() {
        const COUNT: usize = 6000;
        // Only six exactly equal parts fit.
        let tight = chain(COUNT, 6, 1000.0, |at| [(1 + at / 1000) as f64, 1.0, 0.0]);
        assert_eq!((cut_in_order(&tight).excess, cut_in_order(&tight).cost), (0.0, 6000.0));
        // Only two places are cheap to cut, and they are not where the parts would be equal.
        let narrow = chain(COUNT, 3, 1e9, |at| [1.0, 0.0, if [1902, 4110].contains(&at) { 0.0 } else { 1e4 }]);
        assert_eq!(cut_in_order(&narrow).cost, 2208.0);
    }

    #[test]
    fn every_search_equals_brute_force() {
        let mut unfit = 0;
        for seed in 0..90 {
            let problem = random_problem(seed);
            let count = problem.groups.len() as u32;
            let all =
                (0..3_usize.pow(count)).map(|code| (0..count).map(|at| code / 3_usize.pow(at) % 3).collect::<Vec<_>>());
            let (best, _) = best_of(all.filter(|it| problem.allows(it)).map(|it| (problem.score(&it), ()))).unwrap();
            let found = search(&problem, 0);
            assert!(problem.allows(&found), "seed {seed}");
            assert_eq!(problem.score(&found).excess, best.excess, "seed {seed}");
            assert!(best.excess > 0.0 || problem.score(&found).cost == best.cost, "seed {seed}");
            unfit += usize::from(best.excess > 0.0);
        }
        assert!((1..30).contains(&unfit), "{unfit}");
    }
}
