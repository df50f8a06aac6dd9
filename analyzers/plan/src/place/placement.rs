//! The result: an assignment by the names that the user knows, beside the even split.

use std::collections::BTreeMap;

use marey_format::internal::Nanos;
use serde::Serialize;
use typed_index_collections::TiVec;

use super::input::{Label, LabelledProblem, LayerId, device_map, split_spec};
use super::problem::{
    Assignment, DeviceId, Goal, Group, Problem, claimed_memory, device_names, loads, runs, score, step_time,
    used_memory,
};
use super::request::Objective;
use crate::base::{Bytes, Error, check_length, refuse};

#[derive(Debug, Serialize)]
pub struct Placement {
    pub objective: Objective,
    pub method: String,
    pub microbatches: Option<usize>,
    /// Each layer's device.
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

#[derive(Debug, Serialize)]
pub struct DeviceUse {
    pub device: String,
    pub capacity_bytes: Option<i64>,
    /// In a step, with the transfers that occupy the device.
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

/// As a `device_map` names it.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum TorchDevice {
    Gpu(usize),
    Cpu(&'static str),
}

pub(super) fn describe(
    labelled: &LabelledProblem,
    chosen: &Assignment,
    even: &Assignment,
    method: &str,
) -> Result<Placement, Error> {
    let LabelledProblem { problem, labels, model, notes } = labelled;
    let comparison = Comparison { problem, names: device_names(&problem.devices), chosen, even };
    comparison.check_fit(method)?;
    let predicted_step_ns = step_time(problem, chosen);
    let even_step_ns = step_time(problem, even);
    check_length("a step", predicted_step_ns.max(even_step_ns))?;

    let layers: Vec<_> = labels.iter().map(|label| comparison.layer_use(label)).collect();
    let mut placement = Placement {
        objective: if problem.goal == Goal::Latency { Objective::Latency } else { Objective::Throughput },
        method: method.to_owned(),
        microbatches: problem.goal.is_pipeline().then(|| problem.goal.microbatches()),
        placement: layers.iter().map(|layer| (layer.id.clone(), layer.device.clone())).collect(),
        predicted_step_ns,
        even_step_ns,
        even_fits: score(problem, even).is_within_limits(),
        devices: comparison.device_uses(),
        layers,
        split_spec: None,
        stages: None,
        device_map: None,
        assumptions: notes.assumptions.clone(),
        warnings: warnings(labelled, chosen),
    };
    if let Some(model) = model {
        let devices: TiVec<LayerId, DeviceId> = labels.iter().map(|label| chosen[label.group]).collect();
        placement.split_spec = split_spec(model, &devices);
        if placement.split_spec.is_some() {
            placement.stages = Some(runs(&devices.raw).map(|run| comparison.names[run[0]].clone()).collect());
        }
        if let Some(map) = device_map(model, &devices) {
            let for_torch = map.into_iter().map(|(path, device)| (path, torch_device(problem, device)));
            placement.device_map = Some(for_torch.collect());
        }
    }
    Ok(placement)
}

struct Comparison<'a> {
    problem: &'a Problem,
    names: TiVec<DeviceId, String>,
    chosen: &'a Assignment,
    even: &'a Assignment,
}

impl Comparison<'_> {
    fn check_fit(&self, method: &str) -> Result<(), Error> {
        let devices = &self.problem.devices;
        let claimed = claimed_memory(self.problem, self.chosen);
        let excess = |device: DeviceId| claimed[device] - devices[device].room();
        let overfull = devices.keys().filter(|&device| excess(device) > Bytes::ZERO);
        let Some(worst) = overfull.max_by(|&a, &b| excess(a).total_cmp(&excess(b))) else { return Ok(()) };
        if method != "search" {
            refuse!("the {method} placer found no placement that fits; give it more time, or use the search");
        }
        let rounded_up = |size: Bytes| Bytes(size.0.ceil()).in_words();
        refuse!(
            "nothing fits: the nearest placement is {} over the {} of {}, and needs {} of {} in all; add a device or \
             memory, or record a smaller batch",
            rounded_up(excess(worst)),
            rounded_up(devices[worst].memory),
            self.names[worst],
            rounded_up(claimed.iter().copied().sum()),
            rounded_up(devices.iter().map(|device| device.memory).sum()),
        )
    }

    fn device_uses(&self) -> Vec<DeviceUse> {
        let chosen_loads = loads(self.problem, self.chosen);
        let chosen_memory = used_memory(self.problem, self.chosen);
        let even_loads = loads(self.problem, self.even);
        let even_memory = used_memory(self.problem, self.even);
        let mut uses = Vec::new();
        for (id, device) in self.problem.devices.iter_enumerated() {
            uses.push(DeviceUse {
                device: self.names[id].clone(),
                capacity_bytes: (device.memory < Bytes::UNLIMITED).then(|| device.memory.whole()),
                load_ns: chosen_loads[id],
                memory_bytes: chosen_memory[id].whole(),
                even_load_ns: even_loads[id],
                even_memory_bytes: even_memory[id].whole(),
            });
        }
        uses
    }

    fn layer_use(&self, label: &Label) -> LayerUse {
        let mut totals = Group::default();
        for &node in &label.nodes {
            totals.add_node(&self.problem.nodes[node], self.problem.goal);
        }
        let time_on = |device: DeviceId| self.problem.devices[device].run_time(totals.times).rounded();
        let device = self.chosen[label.group];
        let even_device = self.even[label.group];
        LayerUse {
            id: label.id.clone(),
            device: self.names[device].clone(),
            time_ns: time_on(device),
            even_device: self.names[even_device].clone(),
            even_time_ns: time_on(even_device),
        }
    }
}

fn torch_device(problem: &Problem, device: DeviceId) -> TorchDevice {
    if problem.devices[device].is_cpu {
        return TorchDevice::Cpu("cpu");
    }
    TorchDevice::Gpu(problem.devices[..device].iter().filter(|earlier| !earlier.is_cpu).count())
}

/// Those about the input, and what would go wrong if the placement were used as it stands.
fn warnings(labelled: &LabelledProblem, chosen: &Assignment) -> Vec<String> {
    let problem = &labelled.problem;
    let mut warnings = labelled.notes.warnings.clone();
    let mut trained_and_tied = problem.tied.iter().filter(|weights| weights.gradient_size > Bytes::ZERO);
    if trained_and_tied.any(|weights| weights.holders(chosen).len() > 1) {
        warnings.push(
            "tied weights lie on several devices; each has a copy, and you must sum their gradients, which \
             torch.distributed.pipelining does not"
                .to_owned(),
        );
    }
    let stages = runs(&chosen.raw).count();
    if problem.goal.is_pipeline() && problem.goal.microbatches() < stages {
        warnings
            .push(format!("Schedule1F1B refuses {stages} stages with fewer microbatches; use ScheduleGPipe, or more"));
    }
    let uses_cpu = chosen.iter().any(|&device| problem.devices[device].is_cpu);
    let uses_gpu = chosen.iter().any(|&device| !problem.devices[device].is_cpu);
    if labelled.model.is_some() && uses_cpu && uses_gpu {
        warnings.push(
            "accelerate runs a module that is mapped to the CPU on a GPU, unless it is given main_device=\"cpu\""
                .to_owned(),
        );
    }
    warnings
}
