//! The entry point: a problem that the search, or any other method, can solve.

use marey_format::Trace;
use marey_format::internal::CostGraph;
use marey_graph::Selection;
use rayon::prelude::*;
use serde::Serialize;

use super::input::{LabelledProblem, problem_from_costs, problem_from_trace};
use super::placement::{Placement, describe};
use super::problem::{Assignment, BARRED, Device, DeviceId, Problem, loads, score};
use super::request::PlaceRequest;
use super::search::{in_order_of_use, search};
use crate::base::{Error, refuse};

/// To its callers, an assignment is a device's number for each group of nodes.
pub struct Placer(LabelledProblem);

/// What a learned placer sees. Groups are in a topological order, and times are nanoseconds.
#[derive(Debug, Serialize)]
pub struct Features {
    /// For each device: 1 for a CPU, its speed, and its memory.
    pub devices: Vec<[f64; 3]>,
    /// For each group: its time on a GPU and on a CPU, and its memory on each.
    pub groups: Vec<[f64; 4]>,
    /// Two groups, and the time of their transfers on the first device's link.
    pub edges: Vec<(usize, usize, f64)>,
    /// Set if each device must take one run of groups: where a run may begin.
    pub can_begin: Option<Vec<bool>>,
}

impl Placer {
    pub fn from_trace(trace: &Trace, selection: &Selection, request: &PlaceRequest) -> Result<Self, Error> {
        problem_from_trace(trace, selection, request).map(Self)
    }

    pub fn from_costs(graph: &CostGraph, request: &PlaceRequest) -> Result<Self, Error> {
        problem_from_costs(graph, request).map(Self)
    }

    /// The best assignment that the search finds, which is never worse than the even split.
    pub fn search(&self, seed: u64) -> Vec<usize> {
        let problem = self.problem();
        let found = search(problem, seed);
        let even = self.even_split();
        let best = if score(problem, &even).beats(&score(problem, &found)) { even } else { found };
        best.into_iter().map(DeviceId::get).collect()
    }

    pub fn features(&self) -> Features {
        let problem = self.problem();
        let mut groups = Vec::new();
        for group in &problem.groups {
            let memory = group.resting + group.activations;
            let on_gpu = memory + BARRED * group.cpu_only_nodes;
            groups.push([group.times.on_gpu.0, group.times.on_cpu.0, on_gpu.0, memory.0]);
        }
        let link = &problem.devices[DeviceId::FIRST];
        let mut edges = Vec::new();
        for net in &problem.nets {
            let transfers = net.sent * link.per_byte + link.hop * net.messages;
            edges.extend(net.groups.windows(2).map(|pair| (pair[0].get(), pair[1].get(), transfers.0)));
        }
        let device = |device: &Device| [f64::from(device.is_cpu), device.speed, device.room().0];
        let can_begin = || problem.groups.keys().map(|group| problem.can_begin(group)).collect();
        Features {
            devices: problem.devices.iter().map(device).collect(),
            groups,
            edges,
            can_begin: problem.goal.is_pipeline().then(can_begin),
        }
    }

    /// For each assignment, the logarithm of its step time with a penalty for memory, whether it fits, and each device's load.
    pub fn rate(&self, assignments: &[Vec<usize>]) -> Result<Vec<(f64, bool, Vec<i64>)>, Error> {
        let rate = |devices: &Vec<usize>| {
            let assignment = self.checked(devices)?;
            let score = score(self.problem(), &assignment);
            let loads = loads(self.problem(), &assignment).into_iter().map(|load| load.0).collect();
            Ok((score.energy, score.is_within_limits(), loads))
        };
        assignments.par_iter().map(rate).collect()
    }

    /// Reports an assignment that `method` found, or refuses it if it does not fit.
    pub fn finish(&self, assignment: Vec<usize>, method: &str) -> Result<Placement, Error> {
        let chosen = in_order_of_use(self.problem(), &self.checked(&assignment)?);
        describe(&self.0, &chosen, &self.even_split(), method)
    }

    fn problem(&self) -> &Problem {
        &self.0.problem
    }

    fn checked(&self, devices: &[usize]) -> Result<Assignment, Error> {
        let assignment = devices.iter().copied().map(DeviceId::from).collect();
        let are_known = devices.iter().all(|&device| device < self.problem().devices.len());
        if !are_known || !self.problem().allows(&assignment) {
            refuse!("that is no placement of this graph");
        }
        Ok(assignment)
    }

    /// As many layers on each GPU, or on each CPU if there is no GPU.
    fn even_split(&self) -> Assignment {
        let problem = self.problem();
        let has_gpu = problem.devices.iter().any(|device| !device.is_cpu);
        let used: Vec<_> = problem.devices.keys().filter(|&id| problem.devices[id].is_cpu != has_gpu).collect();
        let mut layers_in_group = vec![0; problem.groups.len()];
        for label in self.0.labels.iter().filter(|label| label.is_counted) {
            layers_in_group[label.group.get()] += 1;
        }
        let all_layers: usize = layers_in_group.iter().sum();

        let mut assignment = Assignment::new();
        let mut device = used[0];
        let mut layers_before = 0;
        for (group, layers) in problem.groups.keys().zip(layers_in_group) {
            if layers > 0 && problem.can_begin(group) {
                device = used[layers_before * used.len() / all_layers];
            }
            assignment.push(device);
            layers_before += layers;
        }
        assignment
    }
}
