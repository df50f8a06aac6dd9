//! The cut of an order of groups into runs, one for each device, with the least load on the busiest.

use fastrand::Rng;
use marey_format::internal::stop_if_interrupted;

use super::cut_points::CutPoints;
use super::problem::{Assignment, Phase, Problem};
use super::tally::Tally;

/// With more ways to have used the devices, they are taken fastest first.
const MOST_STATES: usize = 512;
/// Makes any excess of memory worse than any load.
const UNFIT: f64 = 1e100;
/// Roughly the elementary operations that one search among places may take.
const EFFORT: usize = 12_000_000;
/// With fewer, a search around the cuts would be no finer than the one before it.
const LEAST_PLACES_A_DEVICE: usize = 24;
const MOST_REFINEMENTS: usize = 8;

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

/// A device for each group, and what that costs.
struct Cut {
    assignment: Assignment,
    /// Where its runs begin, and the order's end.
    places: Vec<usize>,
    /// The load on the busiest device, or [`UNFIT`] times the largest excess of memory.
    worst: f64,
}

/// If nothing fits, the cut that is least over a device's memory.
///
/// Trying every pair of places takes time with the square of their number. A long order is therefore cut among a fixed
/// number of places, and then again among places ever nearer to the cuts that were found.
pub(super) fn best_cut(problem: &Problem, order: &[usize]) -> Assignment {
    let moves = moves(problem);
    let points = CutPoints::new(problem, order);
    let most = most_places(problem, &moves);
    let mut tried = points.spread(most);
    let perfect = (0..problem.devices.len()).map(|device| alone_ns(problem, device).recip()).sum::<f64>().recip();
    // A bound spares the long runs, and most answers are under a low one.
    let mut bounds = [1.5 * perfect, 4.0 * perfect, f64::MAX].into_iter();
    let Some(mut best) = bounds.find_map(|bound| cut_within(problem, order, &tried, &moves, bound)) else {
        return vec![0; order.len()];
    };
    if tried.len() == points.count() {
        return best.assignment;
    }
    for _ in 0..MOST_REFINEMENTS {
        let nearer = points.around(&best.places, &tried, most / 2);
        let Some(found) = cut_within(problem, order, &nearer, &moves, best.worst) else { break };
        let is_settled = found.worst == best.worst && nearer.iter().all(|place| tried.binary_search(place).is_ok());
        (best, tried) = (found, nearer);
        if is_settled {
            break;
        }
    }
    best.assignment
}

/// Each place is weighed against every other for every move, and has the groups before it added up.
fn most_places(problem: &Problem, moves: &[Vec<Move>]) -> usize {
    let move_count: usize = moves.iter().map(Vec::len).sum();
    let size: usize = problem.groups.iter().map(|group| 1 + group.nets.len()).sum();
    let affordable = (EFFORT / move_count).isqrt().min(EFFORT / size);
    affordable.max(LEAST_PLACES_A_DEVICE * (problem.devices.len() + 1))
}

/// The best way found to place the groups from some place on, with some set of devices.
#[derive(Clone, Copy, Default)]
struct Tail {
    worst: f64,
    /// Of its first run.
    device: usize,
    /// The tail after that run, as an index into the places and a state.
    end: usize,
    state: usize,
}

/// It works back from the end, since a stage's activations depend on how many stages follow it.
fn cut_within(problem: &Problem, order: &[usize], places: &[usize], moves: &[Vec<Move>], bound: f64) -> Option<Cut> {
    let last = places.len() - 1;
    let mut best = vec![vec![Tail { worst: f64::INFINITY, ..Tail::default() }; moves.len()]; places.len()];
    best[last][0].worst = 0.0;
    let by_pace: Vec<_> = fastest_first(problem).into_iter().map(|device| &problem.devices[device]).collect();
    let quickest = [false, true].map(|is_cpu| by_pace.iter().find(|device| device.is_cpu == is_cpu));
    for end in (1..=last).rev() {
        stop_if_interrupted();
        let mut open = Vec::new();
        for (state, tail) in best[end].iter().enumerate().filter(|(_, tail)| tail.worst <= bound) {
            open.extend(moves[state].iter().map(|next| (state, tail.worst, next)));
        }
        if open.is_empty() {
            continue;
        }
        let mut tally = Tally::new(problem);
        for start in (0..end).rev() {
            for &group in order[places[start]..places[start + 1]].iter().rev() {
                tally.add(group);
            }
            if quickest.iter().flatten().all(|device| tally.compute_ns(device) > bound) {
                break;
            }
            for &(state, worst, &Move { to, device, depth }) in &open {
                let own = &problem.devices[device];
                let excess = tally.excess_bytes(own, problem.goal.in_flight(depth));
                let worst = worst.max(tally.load_ns(own)).max(UNFIT * excess);
                if worst < best[start][to].worst {
                    best[start][to] = Tail { worst, device, end, state };
                }
            }
        }
    }
    let mut tail = *best[0].iter().min_by(|a, b| a.worst.total_cmp(&b.worst)).filter(|tail| tail.worst <= bound)?;
    let mut cut = Cut { assignment: vec![0; order.len()], places: vec![0], worst: tail.worst };
    let mut start = 0;
    while start < last {
        for &group in &order[places[start]..places[tail.end]] {
            cut.assignment[group] = tail.device;
        }
        cut.places.push(places[tail.end]);
        start = tail.end;
        tail = best[start][tail.state];
    }
    Some(cut)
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
    let mut net_places: Vec<_> =
        problem.nets.iter().map(|net| net.groups.iter().find_map(|&group| places[group])).collect();
    let mut is_tried = vec![false; places.len()];
    for node in nodes {
        if places[node.group].is_some() || std::mem::replace(&mut is_tried[node.group], true) {
            continue;
        }
        let nets = &problem.groups[node.group].nets;
        places[node.group] = nets.iter().find_map(|&net| net_places[net]);
        for &net in nets {
            net_places[net] = net_places[net].or(places[node.group]);
        }
    }
    let mut order: Vec<_> = (0..places.len()).collect();
    order.sort_by(|&a, &b| places[a].unwrap_or(count).total_cmp(&places[b].unwrap_or(count)));
    order
}
