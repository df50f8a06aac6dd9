//! Which device each part of a model should be on.

mod cut_points;
mod devices;
mod from_costs;
mod from_trace;
mod intervals;
mod layers;
mod problem;
mod search;
mod tally;
mod text;

use std::collections::BTreeMap;

use marey_format::internal::Nanos;
use marey_text::bytes;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::base::config::check_length;
use crate::model::gpus::Gpu;
use crate::{Error, Notes, nanos, refuse};
use devices::DeviceSpec;
use layers::Model;
use problem::{Assignment, Goal, Problem, holders};

const MOST_NODES: usize = 20_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Objective {
    #[default]
    Throughput,
    Latency,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PlaceRequest {
    pub devices: Vec<DeviceSpec>,
    pub objective: Objective,
    pub microbatches: Option<i64>,
    /// Besides the built-in ones.
    pub gpus: Vec<Gpu>,
    pub warnings: Vec<String>,
}

/// What a user knows some nodes by.
struct Label {
    id: String,
    group: usize,
    nodes: Vec<usize>,
    /// Whether an even split counts it.
    is_layer: bool,
}

/// A problem that the search or any other method can solve. An assignment has a device for each group of nodes.
pub struct Placer {
    problem: Problem,
    labels: Vec<Label>,
    model: Option<Model>,
    objective: Objective,
    notes: Notes,
}

/// What a learned placer sees. Groups are in a topological order.
#[derive(Debug, Serialize)]
pub struct Features {
    pub devices: usize,
    /// For each group: its time on a GPU and on a CPU, its memory, and the bytes that it exchanges.
    pub groups: Vec<[f64; 4]>,
    pub edges: Vec<(usize, usize)>,
    /// Set if each device must take one run of groups: where a run may begin.
    pub can_begin: Option<Vec<bool>>,
}

#[derive(Debug, Serialize)]
pub struct Placement {
    pub objective: Objective,
    pub method: String,
    pub microbatches: Option<usize>,
    pub placement: BTreeMap<String, String>,
    pub predicted_step_ns: Nanos,
    pub even_step_ns: Nanos,
    pub even_fits: bool,
    pub devices: Vec<DeviceUse>,
    /// In the order in which they run.
    pub layers: Vec<LayerUse>,
    /// Module paths, and each stage's device.
    pub split_spec: Option<BTreeMap<String, &'static str>>,
    pub stages: Option<Vec<String>>,
    pub device_map: Option<BTreeMap<String, TorchDevice>>,
    pub assumptions: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum TorchDevice {
    Gpu(usize),
    Cpu(&'static str),
}

#[derive(Debug, Serialize)]
pub struct DeviceUse {
    pub device: String,
    pub capacity_bytes: Option<i64>,
    /// In a step, with the transfers that occupy it.
    pub load_ns: Nanos,
    pub memory_bytes: i64,
    pub even_load_ns: Nanos,
    pub even_memory_bytes: i64,
}

#[derive(Debug, Serialize)]
pub struct LayerUse {
    pub id: String,
    pub device: String,
    pub time_ns: Nanos,
    pub even_device: String,
    pub even_time_ns: Nanos,
}

impl Placer {
    pub fn search(&self, seed: u64) -> Assignment {
        let (found, even) = (search::search(&self.problem, seed), self.even());
        if self.problem.score(&even).beats(&self.problem.score(&found)) { even } else { found }
    }

    pub fn features(&self) -> Features {
        let Problem { groups, nets, nodes, tensors, devices, goal, .. } = &self.problem;
        let describe = |group: &tally::Group| {
            let exchanged = group.nets.iter().map(|&net| nets[net].sent_bytes).sum();
            [group.time_ns[0], group.time_ns[1], group.resting_bytes + group.activation_bytes, exchanged]
        };
        let edges =
            tensors.iter().flat_map(|it| it.consumers.iter().map(|&node| (nodes[it.source].group, nodes[node].group)));
        Features {
            devices: devices.len(),
            groups: groups.iter().map(describe).collect(),
            edges: edges
                .filter(|(from, to)| from != to)
                .collect::<std::collections::BTreeSet<_>>()
                .into_iter()
                .collect(),
            can_begin: matches!(goal, Goal::Pipeline { .. })
                .then(|| (0..groups.len()).map(|group| goal.can_begin(group)).collect()),
        }
    }

    /// For each, the logarithm of its step time with a penalty for memory, and whether it fits.
    pub fn rate(&self, assignments: &[Assignment]) -> Result<Vec<(f64, bool)>, Error> {
        assignments.iter().try_for_each(|assignment| self.check(assignment))?;
        Ok(assignments
            .par_iter()
            .map(|it| self.problem.score(it))
            .map(|score| (score.energy, score.excess == 0.0))
            .collect())
    }

    fn check(&self, assignment: &[usize]) -> Result<(), Error> {
        if !self.problem.allows(assignment) {
            refuse!("that is no placement of this graph");
        }
        Ok(())
    }

    /// As many layers on each GPU, or on each CPU if there is no GPU.
    fn even(&self) -> Assignment {
        let Problem { groups, devices, goal, .. } = &self.problem;
        let has_gpu = devices.iter().any(|device| !device.is_cpu);
        let used: Vec<_> = (0..devices.len()).filter(|&device| devices[device].is_cpu != has_gpu).collect();
        let mut counts = vec![0; groups.len()];
        self.labels.iter().for_each(|label| counts[label.group] += usize::from(label.is_layer));
        let (all, mut before, mut device) = (counts.iter().sum::<usize>().max(1), 0, used[0]);
        let next = |(group, count): (usize, usize)| {
            if count > 0 && goal.can_begin(group) {
                device = used[before * used.len() / all];
            }
            before += count;
            device
        };
        counts.into_iter().enumerate().map(next).collect()
    }

    pub fn finish(&self, assignment: Assignment, method: &str) -> Result<Placement, Error> {
        self.check(&assignment)?;
        let (problem, names) = (&self.problem, devices::names(&self.problem.devices));
        let (chosen, even) = (search::in_order_of_use(problem, assignment), self.even());
        let [memory, even_memory] = [&chosen, &even].map(|it| problem.memory_bytes(it));
        self.check_fit(&problem.claimed_bytes(&chosen), &names, method)?;
        let [predicted_step_ns, even_step_ns] = [&chosen, &even].map(|it| problem.step(it));
        check_length("a step", predicted_step_ns.max(even_step_ns))?;
        let [loads, even_loads] = [&chosen, &even].map(|it| problem.loads(it));
        let device = |(at, device): (usize, &problem::Device)| DeviceUse {
            device: names[at].clone(),
            capacity_bytes: device.memory_bytes.is_finite().then_some(device.memory_bytes as i64),
            load_ns: loads[at],
            memory_bytes: memory[at] as i64,
            even_load_ns: even_loads[at],
            even_memory_bytes: even_memory[at] as i64,
        };
        let layer = |label: &Label| {
            let mut own = tally::Group::default();
            label.nodes.iter().map(|&node| &problem.nodes[node]).for_each(|node| own.take(node, &problem.goal));
            let [here, there] = [&chosen, &even].map(|it| it[label.group]);
            let [time_ns, even_time_ns] =
                [here, there].map(|device| nanos(problem.devices[device].time_ns(own.time_ns)));
            LayerUse {
                id: label.id.clone(),
                device: names[here].clone(),
                time_ns,
                even_device: names[there].clone(),
                even_time_ns,
            }
        };
        let layers: Vec<_> = self.labels.iter().map(layer).collect();
        let by_layer: Vec<_> = self.labels.iter().map(|label| chosen[label.group]).collect();
        let split_spec = self.model.as_ref().and_then(|model| model.split_spec(&by_layer));
        let for_torch = |device: usize| match problem.devices[device].is_cpu {
            true => TorchDevice::Cpu("cpu"),
            false => TorchDevice::Gpu(problem.devices[..device].iter().filter(|other| !other.is_cpu).count()),
        };
        let device_map = self.model.as_ref().and_then(|model| model.device_map(&by_layer));
        Ok(Placement {
            objective: self.objective,
            method: method.to_owned(),
            microbatches: matches!(problem.goal, Goal::Pipeline { .. }).then(|| problem.goal.microbatches()),
            placement: layers.iter().map(|layer| (layer.id.clone(), layer.device.clone())).collect(),
            predicted_step_ns,
            even_step_ns,
            even_fits: problem.score(&even).excess == 0.0,
            devices: problem.devices.iter().enumerate().map(device).collect(),
            stages: split_spec
                .as_ref()
                .map(|_| by_layer.chunk_by(PartialEq::eq).map(|run| names[run[0]].clone()).collect()),
            split_spec: split_spec.map(BTreeMap::from_iter),
            warnings: self.warnings(&chosen),
            device_map: device_map.map(|map| map.into_iter().map(|(path, device)| (path, for_torch(device))).collect()),
            assumptions: self.notes.assumptions.clone(),
            layers,
        })
    }

    fn check_fit(&self, memory: &[f64], names: &[String], method: &str) -> Result<(), Error> {
        let devices = &self.problem.devices;
        let over = |at: usize| memory[at] - devices[at].room_bytes();
        let Some(worst) = (0..devices.len()).max_by(|&a, &b| over(a).total_cmp(&over(b))).filter(|&at| over(at) > 0.0)
        else {
            return Ok(());
        };
        if method != "search" {
            refuse!("the {method} placer found no placement that fits; give it more time, or use the search");
        }
        let [excess, limit, needed, available] = [
            over(worst),
            devices[worst].memory_bytes,
            memory.iter().sum(),
            devices.iter().map(|it| it.memory_bytes).sum(),
        ]
        .map(|it: f64| bytes(it.ceil() as i64));
        refuse!(
            "nothing fits: the nearest placement is {excess} over the {limit} of {}, and needs {needed} of {available} in all; \
             add a device or memory, or record a smaller batch",
            names[worst]
        )
    }

    fn warnings(&self, chosen: &[usize]) -> Vec<String> {
        let mut warnings = self.notes.warnings.clone();
        if self.problem.shared.iter().any(|shared| shared.gradient_bytes > 0.0 && holders(shared, chosen).len() > 1) {
            warnings.push(
                "tied weights lie on several devices; each has a copy, and you must sum their gradients, which \
                 torch.distributed.pipelining does not"
                    .to_owned(),
            );
        }
        let stages = chosen.chunk_by(PartialEq::eq).count();
        if matches!(self.problem.goal, Goal::Pipeline { microbatches, .. } if microbatches < stages) {
            warnings.push(format!(
                "Schedule1F1B refuses {stages} stages with fewer microbatches; use ScheduleGPipe, or more"
            ));
        }
        let is_used = |is_cpu: bool| chosen.iter().any(|&device| self.problem.devices[device].is_cpu == is_cpu);
        if self.model.is_some() && is_used(true) && is_used(false) {
            warnings.push(
                "accelerate runs a module that is mapped to the CPU on a GPU, unless it is given main_device=\"cpu\""
                    .to_owned(),
            );
        }
        warnings
    }
}
