//! The cut of an order of groups into runs, one for each device, with the least load on the busiest.

use fastrand::Rng;

use super::problem::{Assignment, Phase, Problem};
use super::tally::Tally;

/// With more ways to have used the devices, they are taken fastest first.
const MOST_STATES: usize = 512;
/// Makes any excess of memory worse than any load.
const UNFIT: f64 = 1e100;

/// From one set of used devices to the next.
struct Move {
    to: usize,
    device: usize,
    depth: usize,
}

/// For each state, its moves. Equal devices are taken in their order, so a state is a count for each kind.
fn moves(problem: &Problem) -> Vec<Vec<Move>> {
    let (devices, mut kinds) = (&problem.devices, Vec::<Vec<usize>>::new());
    for (index, device) in devices.iter().enumerate() {
        match kinds.iter_mut().find(|kind| devices[kind[0]] == *device) {
            Some(kind) => kind.push(index),
            None => kinds.push(vec![index]),
        }
    }
    let count = |kinds: &[Vec<usize>]| kinds.iter().fold(1_usize, |states, kind| states.saturating_mul(kind.len() + 1));
    if count(&kinds) > MOST_STATES {
        kinds = vec![fastest_first(problem)];
    }
    let of_state = |state: usize| {
        let used = |kind: usize| state / count(&kinds[..kind]) % (kinds[kind].len() + 1);
        let depth = 1 + (0..kinds.len()).map(used).sum::<usize>();
        let next = |kind: usize| {
            Some(Move { device: *kinds[kind].get(used(kind))?, to: state + count(&kinds[..kind]), depth })
        };
        (0..kinds.len()).filter_map(next).collect()
    };
    (0..count(&kinds)).map(of_state).collect()
}

fn alone_ns(problem: &Problem, device: usize) -> f64 {
    problem.groups.iter().map(|group| problem.devices[device].time_ns(group.time_ns)).sum()
}

pub(super) fn fastest_first(problem: &Problem) -> Vec<usize> {
    let mut devices: Vec<_> = (0..problem.devices.len()).map(|device| (alone_ns(problem, device), device)).collect();
    devices.sort_by(|a, b| a.0.total_cmp(&b.0));
    devices.into_iter().map(|(_, device)| device).collect()
}

/// If nothing fits, the cut that is least over a device's memory.
pub(super) fn best_cut(problem: &Problem, order: &[usize]) -> Assignment {
    let perfect = (0..problem.devices.len()).map(|device| alone_ns(problem, device).recip()).sum::<f64>().recip();
    // A bound spares the long runs, and most answers are under a low one.
    let (moves, mut bounds) = (moves(problem), [1.5 * perfect, 4.0 * perfect, f64::MAX].into_iter());
    bounds.find_map(|bound| cut_within(problem, order, &moves, bound)).unwrap_or_else(|| vec![0; order.len()])
}

/// It works back from the end, since a stage's activations depend on how many stages follow it.
fn cut_within(problem: &Problem, order: &[usize], moves: &[Vec<Move>], bound: f64) -> Option<Assignment> {
    let states = moves.len();
    // By the start of what is placed and the state: the worst load, and the place, state and device that led here.
    let mut best = vec![(f64::INFINITY, (0, 0, 0)); (order.len() + 1) * states];
    best[order.len() * states].0 = 0.0;
    let quickest =
        |is_cpu| fastest_first(problem).into_iter().map(|it| &problem.devices[it]).find(|it| it.is_cpu == is_cpu);
    let quickest: Vec<_> = [false, true].into_iter().filter_map(quickest).collect();
    for end in (1..=order.len()).rev() {
        let reached =
            (0..states).map(|state| (state, best[end * states + state].0)).filter(|&(_, worst)| worst <= bound);
        let open: Vec<_> =
            reached.flat_map(|(state, worst)| moves[state].iter().map(move |next| (state, worst, next))).collect();
        if open.is_empty() {
            continue;
        }
        let mut tally = Tally::new(problem);
        for start in (0..end).rev() {
            tally.add(order[start]);
            if quickest.iter().all(|device| tally.compute_ns(device) > bound) {
                break;
            }
            for &(state, worst, &Move { to, device, depth }) in
                open.iter().filter(|_| problem.goal.can_begin(order[start]))
            {
                let (own, slot) = (&problem.devices[device], &mut best[start * states + to]);
                let worst =
                    worst.max(tally.load_ns(own)).max(UNFIT * tally.excess_bytes(own, problem.goal.in_flight(depth)));
                if worst < slot.0 {
                    *slot = (worst, (end, state, device));
                }
            }
        }
    }
    let mut state =
        (0..states).min_by(|&a, &b| best[a].0.total_cmp(&best[b].0)).filter(|&state| best[state].0 <= bound)?;
    let (mut assignment, mut start) = (vec![0; order.len()], 0);
    while start < order.len() {
        let (end, before, device) = best[start * states + state].1;
        order[start..end].iter().for_each(|&group| assignment[group] = device);
        (start, state) = (end, before);
    }
    Some(assignment)
}

/// The groups by a depth-first topological order of the forward pass, which keeps each branch together.
pub(super) fn random_order(problem: &Problem, random: &mut Rng) -> Vec<usize> {
    let (nodes, mut sources) = (&problem.nodes, vec![Vec::new(); problem.nodes.len()]);
    let mut is_read = vec![false; nodes.len()];
    for node in (0..nodes.len()).filter(|&node| nodes[node].phase == Phase::Forward) {
        sources[node] = problem.inputs[node].iter().map(|&tensor| problem.tensors[tensor].source).collect();
        random.shuffle(&mut sources[node]);
        // Weights come last, and so just before their reader.
        sources[node].sort_by_key(|&source| !problem.inputs[source].is_empty());
        sources[node].iter().for_each(|&source| is_read[source] = true);
    }
    let (mut is_seen, mut places, mut count) = (vec![false; nodes.len()], vec![None; problem.groups.len()], 0.0_f64);
    let mut stack: Vec<_> =
        (0..nodes.len()).filter(|&node| !is_read[node] && nodes[node].phase == Phase::Forward).collect();
    random.shuffle(&mut stack);
    let mut is_settled = vec![false; places.len()];
    while let Some(&node) = stack.last() {
        match sources[node].pop() {
            Some(source) => stack.extend((!std::mem::replace(&mut is_seen[source], true)).then_some(source)),
            None => {
                // A group stands where it first computes. Its weights and its side results may be met at any time.
                let group = nodes[node].group;
                if !is_settled[group] {
                    (places[group], is_settled[group]) = (Some(count), !problem.inputs[node].is_empty());
                }
                count += 1.0;
                stack.pop();
            }
        }
    }
    // A group with no forward node goes beside a neighbour.
    for node in nodes {
        let neighbours = problem.groups[node.group].nets.iter().flat_map(|&net| &problem.nets[net].groups);
        places[node.group] = places[node.group].or_else(|| { neighbours }.find_map(|&other| places[other]));
    }
    let mut order: Vec<_> = (0..places.len()).collect();
    order.sort_by(|&a, &b| places[a].unwrap_or(count).total_cmp(&places[b].unwrap_or(count)));
    order
}
