//! A problem from a recording: the captured graph, with the times of the other steps.

use std::collections::BTreeMap;

use marey_format::Trace;
use marey_graph::{BarKind, Selection};
use marey_text::{bytes, percent, rate};

use super::devices::{Defaults, note_unlimited};
use super::layers::Model;
use super::problem::{Device, Goal, Node, Phase, Problem, Shared, Tensor};
use super::{Label, MOST_NODES, Objective, PlaceRequest, Placer};
use crate::base::config::check_count;
use crate::measure::run::Run;
use crate::model::gpus::{Gpu, find_gpu, task_factors};
use crate::model::link::Link;
use crate::model::memory::USABLE_SHARE;
use crate::{Error, Notes, mean, middle, refuse};

const MICROBATCHES: i64 = 8;
const MOST_MICROBATCHES: i64 = 1024;
/// PCIe 4 between GPUs, and Gloo within a machine.
const USUAL_RATES: [f64; 2] = [25e9, 1e9];

/// Nanoseconds in one pass, but for the update.
#[derive(Default)]
struct Times {
    /// By path, a module's own forward and backward time.
    modules: BTreeMap<String, [f64; 2]>,
    /// The loss, and whatever else runs outside the model.
    outside: [f64; 2],
    /// Adding gradients up, and the optimizer.
    gradients: f64,
    update: f64,
}

impl Placer {
    pub fn of_trace(trace: &Trace, selection: &Selection, request: &PlaceRequest) -> Result<Self, Error> {
        let mut notes = Notes { warnings: request.warnings.clone(), ..Notes::default() };
        let run = Run::all(&[trace], selection, &[], &mut notes)?.remove(0);
        // Those are about waiting between ranks, and this takes one rank's own times.
        notes.warnings.retain(|warning| !run.job.doubts.texts().contains(warning));
        let graphs = run
            .job
            .parts
            .iter()
            .enumerate()
            .map(|(index, part)| Ok(trace.model_graph(part.process)?.map(|graph| (index, graph))));
        let Some((part, graph)) = { graphs }.find_map(Result::<_, Error>::transpose).transpose()? else {
            refuse!("the trace has no graph of its model; record it with --graph, uncompiled and unsharded")
        };
        if run.layout.model_ranks > 1 {
            refuse!(
                "the job splits its model already, so no rank has all of it; record it on one device, with a small batch"
            );
        }
        let (times, model) = (measure(&run, part, &graph.root, &mut notes)?, Model::of(graph));
        if model.layers.len() * 3 > MOST_NODES {
            refuse!("the model has {} layers, and the limit is {}", model.layers.len(), MOST_NODES / 3);
        }
        let size = model.graph.parameters.iter().map(|it| it.bytes as f64).sum::<f64>();
        notes.assume(format!("the model is {}, with {} of parameters", model.graph.root, bytes(size as i64)));
        let devices = choose_devices(&run, part, request, &mut notes)?;
        let goal = match (request.objective, request.microbatches) {
            (Objective::Latency, Some(_)) => refuse!("the latency of one step has no microbatches"),
            (Objective::Latency, None) => Goal::Latency,
            (Objective::Throughput, count) => {
                let count = count.unwrap_or(MICROBATCHES.max(devices.len() as i64));
                check_count("microbatch count", count, MOST_MICROBATCHES)?;
                notes.assume(format!("a step is {count} microbatches under 1F1B, each as large as one recorded pass"));
                Goal::Pipeline {
                    microbatches: count as usize,
                    can_begin: model.layers.iter().map(|it| it.split_point.is_some()).collect(),
                }
            }
        };
        let (inside, outside) = (times.modules.values().flatten().sum::<f64>(), times.outside.iter().sum::<f64>());
        if outside > 0.2 * (inside + outside) {
            let share = percent(outside / (inside + outside));
            notes
                .warn(format!("{share} of the work is outside {}, and is charged to its last layer", model.graph.root));
        }
        let groups =
            if matches!(goal, Goal::Latency) { bonded_groups(&model) } else { (0..model.layers.len()).collect() };
        let (problem, labels) = (build(&model, &times, &groups, devices, goal), label(&model, &groups));
        Ok(Self { problem, labels, model: Some(model), objective: request.objective, notes })
    }
}

/// From the steps that have operators, but for the first, in which the graph was captured.
fn measure(run: &Run, index: usize, root: &str, notes: &mut Notes) -> Result<Times, Error> {
    let (job, part, operators) = (&run.job, &run.job.parts[index], &run.workers[index].operators);
    let members = job.steps.iter().filter(|step| step.selected && !step.warm_up).flat_map(|step| &step.members);
    let steps: Vec<_> =
        members.filter(|&&(own, at)| own == index && at > 0 && part.profile[at].has_operators).map(|it| it.1).collect();
    let aligned = |times: &[crate::measure::operators::Stretch]| {
        times.iter().map(|it| job.align(index, it.start)..job.align(index, it.end)).collect::<Vec<_>>()
    };
    let (fixed, updates) = (aligned(&operators.fixed.0), aligned(&operators.updates.0));
    let mut by_step = BTreeMap::<(Option<&str>, usize), Vec<f64>>::new();
    for (column, &step) in steps.iter().enumerate() {
        let backward: Vec<_> =
            job.scopes(index, step).into_iter().filter(|it| it.is_backward()).map(|it| it.time).collect();
        let marked = job.marked_time(index, step);
        let bars = match part.has_device_work() {
            // Kernels may run a whole step after their launch.
            true => job
                .device_bars(index, marked.start..marked.end + (marked.end - marked.start))
                .filter(|bar| bar.step == Some(step))
                .collect(),
            false => job.host_bars(index, marked),
        };
        for bar in bars.iter().filter(|bar| matches!(bar.kind, BarKind::Compute | BarKind::Memory | BarKind::Host)) {
            let is_in = |times: &[std::ops::Range<_>]| {
                times.get(times.partition_point(|it| it.end <= bar.asked_at)).is_some_and(|it| it.start <= bar.asked_at)
            };
            let path = bar
                .module
                .and_then(|path| path.strip_prefix(root))
                .and_then(|rest| if rest.is_empty() { Some(rest) } else { rest.strip_prefix('.') });
            let key = match (is_in(&updates), is_in(&fixed), is_in(&backward)) {
                (true, ..) | (_, true, false) if path.is_none() => (None, 3),
                (_, true, true) => (None, 2),
                (.., is_backward) => (path, usize::from(is_backward)),
            };
            by_step.entry(key).or_insert_with(|| vec![0.0; steps.len()])[column] +=
                (bar.time.end - bar.time.start).0 as f64;
        }
    }
    // Medians of the parts would add up to less than the median step, so means are scaled to that.
    let totals = || (0..steps.len()).map(|column| by_step.values().map(|lengths| lengths[column]).sum::<f64>());
    let (mut times, factor) = (Times::default(), middle(totals()) / mean(totals()).max(1.0));
    let calls = operators.model_calls.get(root).map_or(&[][..], Vec::as_slice);
    let count = |&step: &usize| calls.iter().filter(|&&time| part.step_at(time) == Some(step)).count() as f64;
    let forward = middle(steps.iter().map(count)).max(1.0);
    let backward = forward.min(run.workers[index].load.passes as f64);
    if backward < forward && by_step.keys().any(|key| key.1 == 1) {
        notes.warn(format!(
            "a step calls {root} {forward} times and has {backward} backward pass(es); a microbatch is taken as one of each"
        ));
    }
    for ((path, slot), lengths) in by_step {
        *match (path, slot) {
            (Some(path), _) => &mut times.modules.entry(path.to_owned()).or_default()[slot],
            (None, 2) => &mut times.gradients,
            (None, 3) => &mut times.update,
            (None, _) => &mut times.outside[slot],
        } = mean(lengths) * factor / [forward, backward, backward, 1.0][slot];
    }
    if times.modules.is_empty() {
        refuse!("no step after the first has the times of {root}'s modules; record three or more steps at full detail");
    }
    Ok(times)
}

fn choose_devices(run: &Run, index: usize, request: &PlaceRequest, notes: &mut Notes) -> Result<Vec<Device>, Error> {
    let (worker, part, was_on_cpu) = (&run.workers[index], &run.job.parts[index], !run.layout.is_on_gpus);
    let recorded = worker.device.clone().unwrap_or_default();
    let usual = |is_cpu: bool| {
        let memory_bytes =
            recorded.memory_bytes.filter(|_| !is_cpu).map_or(f64::INFINITY, |bytes| bytes as f64 * USABLE_SHARE);
        let link = Link::usual(!is_cpu, true);
        let byte_ns = 1e9 / USUAL_RATES[usize::from(is_cpu && was_on_cpu)];
        Device { is_cpu, speed: 1.0, memory_bytes, byte_ns, hop_ns: link.hop_ns * (1.0 + link.call_hops) }
    };
    let speed_of = |to: &Gpu| {
        let from = find_gpu(recorded.name.as_ref()?, recorded.memory_bytes, &request.gpus).ok()?;
        let works = || part.tasks().filter(crate::model::batch::is_own_work).map(|task| task.busy.0 as f64);
        let factors = task_factors(part, &worker.operators, &from, to).0;
        let moved = part.tasks().zip(factors).filter(|(task, _)| crate::model::batch::is_own_work(task));
        Some(works().sum::<f64>() / moved.map(|(task, factor)| task.busy.0 as f64 * factor).sum::<f64>())
    };
    let defaults = Defaults { gpu: usual(false), cpu: usual(true), was_on_cpu: Some(was_on_cpu), speed_of: &speed_of };
    let devices = defaults.devices(&request.devices, &request.gpus, notes)?;
    for (_, device) in
        request.devices.iter().zip(&devices).filter(|(spec, _)| spec.bandwidth_bytes_per_second.is_none())
    {
        notes.assume(format!("links move {}, which --bandwidth changes", rate(1e9 / device.byte_ns)));
    }
    note_unlimited(&devices, |_| true, notes);
    if !was_on_cpu {
        notes.assume("the host keeps up with the kernels");
    }
    Ok(devices)
}

/// In one process, tied weights are one tensor too.
fn bonded_groups(model: &Model) -> Vec<usize> {
    let mut neighbours = vec![Vec::new(); model.layers.len()];
    let tied = model.readers.iter().flat_map(|readers| readers.iter().copied().zip(readers.iter().copied().skip(1)));
    for (a, b) in model.bonds().into_iter().chain(tied) {
        neighbours[a].push(b);
        neighbours[b].push(a);
    }
    let mut groups = vec![None; model.layers.len()];
    let mut count = 0;
    for first in 0..groups.len() {
        if groups[first].is_some() {
            continue;
        }
        let mut reached = vec![first];
        while let Some(layer) = reached.pop() {
            groups[layer] = Some(count);
            reached.append(&mut neighbours[layer]);
        }
        count += 1;
    }
    groups.into_iter().flatten().collect()
}

/// For each layer, the most that one of its operators needs beside what is kept: in the forward pass the inputs and
/// results that are not kept, and in the backward pass their gradients.
fn working_bytes(model: &Model, is_training: bool) -> Vec<f64> {
    let graph = &model.graph;
    let mut touched: Vec<_> = graph.operators.iter().map(|operator| operator.tensors.clone()).collect();
    for (index, tensor) in graph.tensors.iter().enumerate() {
        touched[tensor.producer].push(index);
    }
    let mut working = vec![0.0; model.layers.len()];
    for ((operator, tensors), &layer) in graph.operators.iter().zip(touched).zip(&model.layer_of) {
        let tensors = tensors.iter().map(|&index| &graph.tensors[index]);
        let forward: f64 = tensors.clone().filter(|it| !it.is_kept).map(|it| it.bytes as f64).sum();
        let has_gradients = tensors.clone().any(|it| it.needs_gradient)
            || operator.parameters.iter().any(|&index| graph.parameters[index].is_trained);
        let backward = if is_training && has_gradients { tensors.map(|it| it.bytes as f64).sum() } else { 0.0 };
        working[layer] = forward.max(backward).max(working[layer]);
    }
    working
}

/// Each layer has three nodes: the forward ones come in order, the backward ones in reverse, and then the updates.
fn nodes_of(layer: usize, layers: usize) -> [usize; 3] {
    [layer, 2 * layers - 1 - layer, 2 * layers + layer]
}

fn build(model: &Model, times: &Times, groups: &[usize], devices: Vec<Device>, goal: Goal) -> Problem {
    let Model { graph, layers, layer_of, readers, .. } = model;
    let count = layers.len();
    // A module that runs in several places shares its time by the bytes that each writes.
    let mut weights = vec![1.0; graph.operators.len()];
    graph.tensors.iter().for_each(|tensor| weights[tensor.producer] += tensor.bytes as f64);
    let path_of = |operator: usize| model.call_of[operator].map_or("", |call| graph.modules[call].path.as_str());
    let mut totals = BTreeMap::<&str, f64>::new();
    weights.iter().enumerate().for_each(|(at, weight)| *totals.entry(path_of(at)).or_default() += weight);
    let mut lengths = vec![[0.0; 3]; count];
    for (at, weight) in weights.iter().enumerate() {
        let own = times.modules.get(path_of(at)).copied().unwrap_or_default();
        (0..2).for_each(|phase| lengths[layer_of[at]][phase] += own[phase] * weight / totals[path_of(at)]);
    }
    for phase in 0..2 {
        // Containers have time of their own and no operators.
        let all = times.modules.values().map(|own| own[phase]).sum::<f64>();
        let factor = all / lengths.iter().map(|it| it[phase]).sum::<f64>().max(1.0);
        lengths.iter_mut().for_each(|it| it[phase] *= factor);
        lengths[count - 1][phase] += times.outside[phase];
    }

    let is_training = times.modules.values().any(|own| own[1] > 0.0);
    let gradient_bytes =
        |it: &marey_format::internal::GraphParameter| if it.is_trained && is_training { it.bytes as f64 } else { 0.0 };
    let all_trained = graph.parameters.iter().map(gradient_bytes).sum::<f64>().max(1.0);
    let (mut resting, mut kept, mut shared) = (vec![0.0; count], vec![0.0; count], Vec::new());
    for (parameter, readers) in graph.parameters.iter().zip(readers) {
        let gradient_bytes = gradient_bytes(parameter);
        let bytes = parameter.bytes as f64 + parameter.optimizer_bytes as f64 + gradient_bytes;
        let mut holders: Vec<_> = readers.iter().map(|&layer| groups[layer]).collect();
        holders.sort_unstable();
        holders.dedup();
        let Some(&first) = readers.first() else { continue };
        lengths[first][1] += times.gradients * gradient_bytes / all_trained;
        lengths[first][2] += times.update * gradient_bytes / all_trained;
        match holders.len() {
            1 => resting[first] += bytes,
            _ => shared.push(Shared { groups: holders, bytes, gradient_bytes }),
        }
    }
    graph.tensors.iter().filter(|it| it.is_kept).for_each(|it| kept[layer_of[it.producer]] += it.bytes as f64);
    let working = working_bytes(model, is_training);
    let mut nodes = BTreeMap::new();
    for layer in 0..count {
        for (index, phase) in nodes_of(layer, count).into_iter().zip([Phase::Forward, Phase::Backward, Phase::Update]) {
            let (resting_bytes, activation_bytes) =
                if phase == Phase::Forward { (resting[layer], kept[layer]) } else { (0.0, 0.0) };
            let time_ns = [Some(lengths[layer][phase as usize]); 2];
            let working_bytes = working[layer];
            nodes.insert(
                index,
                Node { group: groups[layer], phase, time_ns, resting_bytes, activation_bytes, working_bytes },
            );
        }
    }

    let mut consumers = vec![Vec::new(); graph.tensors.len()];
    for (operator, &layer) in graph.operators.iter().zip(layer_of) {
        operator
            .tensors
            .iter()
            .filter(|&&it| layer_of[graph.tensors[it].producer] != layer)
            .for_each(|&it| consumers[it].push(layer));
    }
    let mut tensors = Vec::new();
    for (tensor, mut consumers) in graph.tensors.iter().zip(consumers).filter(|(_, consumers)| !consumers.is_empty()) {
        let (source, bytes, back) = (layer_of[tensor.producer], tensor.bytes as f64, |layer| nodes_of(layer, count)[1]);
        consumers.dedup();
        let gradients = consumers.iter().filter(|_| tensor.needs_gradient && is_training);
        tensors.extend(gradients.map(|&layer| Tensor { source: back(layer), consumers: vec![back(source)], bytes }));
        tensors.push(Tensor { source, consumers, bytes });
    }
    Problem::new(nodes.into_values().collect(), tensors, shared, devices, goal)
}

fn label(model: &Model, groups: &[usize]) -> Vec<Label> {
    let mut seen = BTreeMap::<&str, usize>::new();
    let label = |(index, layer): (usize, &'_ super::layers::Layer)| {
        let path = if layer.path.is_empty() { &model.graph.root } else { &model.layers[index].path };
        let count = *seen.entry(path).and_modify(|count| *count += 1).or_insert(1);
        let id = if count > 1 || layer.is_glue { format!("{path}#{count}") } else { path.clone() };
        Label { id, group: groups[index], nodes: nodes_of(index, groups.len()).into(), is_layer: layer.has_parameters }
    };
    model.layers.iter().enumerate().map(label).collect()
}
