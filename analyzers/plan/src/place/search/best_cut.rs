//! The cut of an order of groups into runs, one for each device, with the least load on the busiest.
//!
//! Dynamic programming over places in the order and *states*, which say what devices have been used. A *place* is an
//! index into the order: a cut there lies before that group.

use marey_format::internal::stop_if_interrupted;
use marey_graph::index_types;
use typed_index_collections::{TiVec, ti_vec};

use super::cut_points::CutPoints;
use super::orders::{fastest_first, time_alone};
use crate::base::{Time, TimePerByte};
use crate::place::problem::{Assignment, Device, DeviceId, GroupId, Problem, Tally};

/// With more ways to have used the devices, they are taken fastest first.
const MOST_STATES: usize = 512;
/// The load that each byte over a device's memory counts as, which makes any excess worse than any real load.
const UNFIT: TimePerByte = TimePerByte(1e100);
/// Roughly the elementary operations that one search among places may take.
const EFFORT: usize = 12_000_000;
/// With fewer, a search around the cuts would be no finer than the one before it.
const LEAST_PLACES_A_DEVICE: usize = 24;
const MOST_REFINEMENTS: usize = 8;

/// If nothing fits, the cut that is least over a device's memory.
///
/// Trying every pair of places takes time with the square of their number. A long order is therefore cut among a fixed
/// number of places, and then again among places ever nearer to the cuts that were found.
pub(super) fn best_cut(problem: &Problem, order: &[GroupId]) -> Assignment {
    let cutter = Cutter { problem, order, transitions: transitions(problem) };
    let points = CutPoints::new(problem, order);
    let most_places = cutter.most_places();
    let mut tried = points.spread(most_places);

    // A bound spares the long runs, and most answers are under a low one.
    let perfect = perfectly_shared(problem);
    let bounds = [perfect * 1.5, perfect * 4.0, Time(f64::MAX)];
    let Some(mut best) = bounds.into_iter().find_map(|bound| cutter.cut_among(&tried, bound)) else {
        return ti_vec![DeviceId::FIRST; order.len()];
    };
    if tried.len() == points.count() {
        return best.assignment;
    }
    for _ in 0..MOST_REFINEMENTS {
        let nearer = points.around(&best.places, &tried, most_places / 2);
        let Some(found) = cutter.cut_among(&nearer, best.worst) else { break };
        let is_settled = found.worst == best.worst && nearer.iter().all(|place| tried.binary_search(place).is_ok());
        best = found;
        tried = nearer;
        if is_settled {
            break;
        }
    }
    best.assignment
}

/// Each device's load if the work could be divided at will, and nothing were sent.
fn perfectly_shared(problem: &Problem) -> Time {
    let graphs_per_ns: f64 = problem.devices.keys().map(|device| time_alone(problem, device).0.recip()).sum();
    Time(graphs_per_ns.recip())
}

struct Cut {
    assignment: Assignment,
    /// Where the runs begin, and the order's end.
    places: Vec<usize>,
    /// The load on the busiest device, or the largest excess of memory at [`UNFIT`].
    worst: Time,
}

index_types! {
    struct State;
}

/// Taking one more device.
struct Transition {
    device: DeviceId,
    to: State,
    /// How many devices are then in use.
    depth: usize,
}

/// Equal devices are taken in their order, so a state is a count for each kind of device. The counts are the digits of
/// the state's number, and state 0 has used none.
fn transitions(problem: &Problem) -> TiVec<State, Vec<Transition>> {
    let mut kinds = equal_devices(problem);
    if state_count(&kinds) > MOST_STATES {
        kinds = vec![fastest_first(problem)];
    }
    let mut transitions = TiVec::new();
    for state in 0..state_count(&kinds) {
        let digit_value = |kind: usize| state_count(&kinds[..kind]);
        let used = |kind: usize| state / digit_value(kind) % (kinds[kind].len() + 1);
        let depth = 1 + (0..kinds.len()).map(used).sum::<usize>();
        let mut from_here = Vec::new();
        for (kind, devices) in kinds.iter().enumerate() {
            if let Some(&device) = devices.get(used(kind)) {
                from_here.push(Transition { device, to: State::from(state + digit_value(kind)), depth });
            }
        }
        transitions.push(from_here);
    }
    transitions
}

fn equal_devices(problem: &Problem) -> Vec<Vec<DeviceId>> {
    let mut kinds = Vec::<Vec<DeviceId>>::new();
    for (id, device) in problem.devices.iter_enumerated() {
        match kinds.iter_mut().find(|kind| problem.devices[kind[0]] == *device) {
            Some(kind) => kind.push(id),
            None => kinds.push(vec![id]),
        }
    }
    kinds
}

fn state_count(kinds: &[Vec<DeviceId>]) -> usize {
    kinds.iter().map(|kind| kind.len() + 1).fold(1, usize::saturating_mul)
}

/// The best way found to place the groups from some place on, with the devices of some state.
#[derive(Clone, Copy)]
struct Tail {
    worst: Time,
    /// The first run's device, and its end as an index into the places.
    device: DeviceId,
    end: usize,
    /// The state of the tail that follows that run.
    rest: State,
}

/// A way to put one more run before a known tail.
struct Extension<'a> {
    rest: State,
    worst_of_rest: Time,
    transition: &'a Transition,
}

struct Cutter<'a> {
    problem: &'a Problem,
    order: &'a [GroupId],
    transitions: TiVec<State, Vec<Transition>>,
}

impl Cutter<'_> {
    /// Each place is weighed against every other for every transition, and has the groups before it added up.
    fn most_places(&self) -> usize {
        let transition_count: usize = self.transitions.iter().map(Vec::len).sum();
        let graph_size: usize = self.problem.groups.iter().map(|group| 1 + group.nets.len()).sum();
        let affordable = (EFFORT / transition_count).isqrt().min(EFFORT / graph_size);
        affordable.max(LEAST_PLACES_A_DEVICE * (self.problem.devices.len() + 1))
    }

    /// The best cut at these places, if its worst load is within the bound.
    fn cut_among(&self, places: &[usize], bound: Time) -> Option<Cut> {
        let tails = self.best_tails(places, bound);
        let mut tail = *tails[0].iter().min_by(|a, b| a.worst.total_cmp(&b.worst))?;
        if tail.worst > bound {
            return None;
        }
        let assignment = ti_vec![DeviceId::FIRST; self.order.len()];
        let mut cut = Cut { assignment, places: vec![0], worst: tail.worst };
        let mut start = 0;
        while start < places.len() - 1 {
            for &group in &self.order[places[start]..places[tail.end]] {
                cut.assignment[group] = tail.device;
            }
            cut.places.push(places[tail.end]);
            start = tail.end;
            tail = tails[start][tail.rest];
        }
        Some(cut)
    }

    /// For each of the places. They are found back from the end, since a stage's activations depend on how many stages
    /// follow it.
    fn best_tails(&self, places: &[usize], bound: Time) -> Vec<TiVec<State, Tail>> {
        let problem = self.problem;
        let none_used = State::FIRST;
        let unreached = Tail { worst: Time(f64::INFINITY), device: DeviceId::FIRST, end: 0, rest: none_used };
        let mut tails = vec![ti_vec![unreached; self.transitions.len()]; places.len()];
        tails[places.len() - 1][none_used].worst = Time::ZERO;

        let fastest = fastest_of_each_kind(problem);
        for end in (1..places.len()).rev() {
            stop_if_interrupted();
            let extensions = self.extensions(&tails[end], bound);
            if extensions.is_empty() {
                continue;
            }
            let mut run = Tally::new(problem);
            for start in (0..end).rev() {
                for &group in self.order[places[start]..places[start + 1]].iter().rev() {
                    run.add(group);
                }
                if fastest.iter().all(|device| run.compute_time(device) > bound) {
                    break;
                }
                for &Extension { rest, worst_of_rest, transition } in &extensions {
                    let device = &problem.devices[transition.device];
                    let excess = run.excess(device, problem.goal.in_flight(transition.depth));
                    let worst = worst_of_rest.max(run.load(device)).max(excess * UNFIT);
                    let best = &mut tails[start][transition.to];
                    if worst < best.worst {
                        *best = Tail { worst, device: transition.device, end, rest };
                    }
                }
            }
        }
        tails
    }

    fn extensions(&self, tails: &TiVec<State, Tail>, bound: Time) -> Vec<Extension<'_>> {
        let mut extensions = Vec::new();
        for (rest, tail) in tails.iter_enumerated().filter(|(_, tail)| tail.worst <= bound) {
            for transition in &self.transitions[rest] {
                extensions.push(Extension { rest, worst_of_rest: tail.worst, transition });
            }
        }
        extensions
    }
}

/// The fastest GPU and the fastest CPU. No device computes any run sooner than both.
fn fastest_of_each_kind(problem: &Problem) -> Vec<&Device> {
    let by_speed: Vec<_> = fastest_first(problem).into_iter().map(|device| &problem.devices[device]).collect();
    let gpu = by_speed.iter().find(|device| !device.is_cpu);
    let cpu = by_speed.iter().find(|device| device.is_cpu);
    gpu.into_iter().chain(cpu).copied().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::{Bytes, Score};
    use crate::place::problem::{Goal, Node, NodeId, Phase, RunTimes, Tensor, score};

    const COUNT: usize = 6000;

    struct Costs {
        time: Time,
        memory: Bytes,
        result: Bytes,
    }

    /// Cuts a chain in which each node reads the one before it.
    fn cut_chain(devices: usize, memory: Bytes, costs_of: impl Fn(usize) -> Costs) -> Score {
        let mut nodes = TiVec::new();
        let mut tensors = TiVec::new();
        for index in 0..COUNT {
            let costs = costs_of(index);
            let source = nodes.push_and_get_key(Node {
                group: GroupId::from(index),
                phase: Phase::Forward,
                times: RunTimes::on_either(costs.time),
                needs_cpu: false,
                resting: costs.memory,
                activations: Bytes::ZERO,
                working: Bytes::ZERO,
            });
            let consumers = (index + 1..COUNT).take(1).map(NodeId::from).collect();
            tensors.push(Tensor { source, consumers, size: costs.result });
        }
        let device = Device { is_cpu: false, speed: 1.0, memory, per_byte: TimePerByte(1.0), hop: Time::ZERO };
        let problem = Problem::new(nodes, tensors, Vec::new(), ti_vec![device; devices], Goal::Load);
        let order: Vec<_> = problem.groups.keys().collect();
        score(&problem, &best_cut(&problem, &order))
    }

    #[test]
    fn a_long_chain_is_cut_as_well_as_if_every_place_were_tried() {
        // Only six exactly equal parts fit.
        let tight = cut_chain(6, Bytes(1000.0), |index| Costs {
            time: Time((1 + index / 1000) as f64),
            memory: Bytes(1.0),
            result: Bytes::ZERO,
        });
        assert_eq!((tight.excess, tight.cost), (0.0, 6000.0));

        // Only two places are cheap to cut, and they are not where the parts would be equal.
        let narrow = cut_chain(3, Bytes(1e9), |index| Costs {
            time: Time(1.0),
            memory: Bytes::ZERO,
            result: Bytes(if [1902, 4110].contains(&index) { 0.0 } else { 1e4 }),
        });
        assert_eq!(narrow.cost, 2208.0);
    }
}
