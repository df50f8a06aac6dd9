//! A problem from a recording: the captured graph, with the times of the other steps.

use marey_format::Trace;
use marey_gpus::{Gpu, find_gpu};
use marey_graph::{Parallelism, Selection};
use marey_text::percent;

use super::device_defaults::{DeviceDefaults, TimedOn, note_unlimited};
use super::labelled::{LabelledProblem, MOST_NODES};
use super::layer_graph::LayerGraph;
use super::layers::Model;
use crate::base::{Bytes, Error, Notes, Rate, Time, check_count, refuse};
use crate::measure::{ModuleTime, ModuleTimes, Reach, Run, Worker, is_own_work};
use crate::model::{Link, USABLE_SHARE, move_kernels};
use crate::place::problem::{Device, Devices, Goal};
use crate::place::request::{Objective, PlaceRequest};

const USUAL_MICROBATCHES: i64 = 8;
const MOST_MICROBATCHES: i64 = 1024;
/// Each layer has three nodes.
const MOST_LAYERS: usize = MOST_NODES / 3;
/// PCIe 4.
const RATE_OF_A_GPU: Rate = Rate(25e9);
/// Gloo within a machine.
const RATE_BETWEEN_CPUS: Rate = Rate(1e9);
/// With more of the work outside the model, the user is told where it was put.
const NOTABLE_OUTSIDE_SHARE: f64 = 0.2;

pub(crate) fn problem_from_trace(
    trace: &Trace,
    selection: &Selection,
    request: &PlaceRequest,
) -> Result<LabelledProblem, Error> {
    let run = Run::read(trace, selection, None)?;
    let mut notes = Notes::with_warnings(&request.warnings);
    run.note_warnings_about_own_times(&mut notes);

    let (worker, graph) = run.first_captured_graph(|_| true)?;
    if run.layout.model_ranks > 1 || run.layout.has(Parallelism::ShardedData) {
        refuse!(
            "the job splits its model already, so no rank has all of it; record it on one device, with a small batch"
        );
    }
    let times = ModuleTimes::measure(&run, worker, &graph.root, &mut notes)?;
    let model = Model::new(graph);
    if model.layers.len() > MOST_LAYERS {
        refuse!("the model has {} layers, and the limit is {MOST_LAYERS}", model.layers.len());
    }
    let root = &model.graph.root;
    let size: Bytes = model.graph.parameters.iter().map(|parameter| Bytes::from(parameter.bytes)).sum();
    notes.assume(format!("the model is {root}, with {} of parameters", size.in_words()));

    let devices = choose_devices(worker, run.layout.is_on_gpus, request, &mut notes)?;
    let goal = choose_goal(request, devices.len(), &mut notes)?;

    let both_passes = |module: &ModuleTime| module.forward.total() + module.backward.total();
    let outside = both_passes(&times.outside);
    let outside_share = outside / (outside + times.modules.values().map(both_passes).sum());
    if outside_share > NOTABLE_OUTSIDE_SHARE {
        notes.warn(format!(
            "{} of the work is outside {root}, and is charged to its last layer",
            percent(outside_share)
        ));
    }

    let layer_graph = LayerGraph::new(&model, &times, goal);
    let problem = layer_graph.problem(devices);
    let labels = layer_graph.labels();
    Ok(LabelledProblem { problem, labels, model: Some(model), notes })
}

fn choose_goal(request: &PlaceRequest, devices: usize, notes: &mut Notes) -> Result<Goal, Error> {
    if request.objective == Objective::Latency {
        if request.microbatches.is_some() {
            refuse!("the latency of one step has no microbatches");
        }
        return Ok(Goal::Latency);
    }
    let microbatches = request.microbatches.unwrap_or(USUAL_MICROBATCHES.max(devices as i64));
    check_count("microbatch count", microbatches, MOST_MICROBATCHES)?;
    notes.assume(format!("a step is {microbatches} microbatches under 1F1B, each as large as one recorded pass"));
    Ok(Goal::Pipeline { microbatches: microbatches as usize })
}

fn choose_devices(
    worker: &Worker,
    was_on_gpu: bool,
    request: &PlaceRequest,
    notes: &mut Notes,
) -> Result<Devices, Error> {
    let usual = |is_cpu: bool, memory: Bytes, rate: Rate| {
        let link = Link::usual(!is_cpu, Reach::WithinNode);
        Device { is_cpu, speed: 1.0, memory, per_byte: rate.time_per_byte(), hop: link.hop * (1.0 + link.call_hops) }
    };
    let gpu_memory = worker.device_memory().map_or(Bytes::UNLIMITED, |memory| memory * USABLE_SHARE);
    let defaults = DeviceDefaults {
        gpu: usual(false, gpu_memory, RATE_OF_A_GPU),
        cpu: usual(true, Bytes::UNLIMITED, if was_on_gpu { RATE_OF_A_GPU } else { RATE_BETWEEN_CPUS }),
        timed_on: if was_on_gpu { TimedOn::Gpu } else { TimedOn::Cpu },
        speed_of: &|gpu| speed_on(gpu, worker, &request.gpus),
    };
    let devices = defaults.complete(&request.devices, &request.gpus, notes)?;

    for (spec, device) in request.devices.iter().zip(&devices) {
        if spec.bandwidth_bytes_per_second.is_none() {
            notes.assume(format!("links move {}, which --bandwidth changes", device.per_byte.rate().in_words()));
        }
    }
    note_unlimited(&devices, |_| true, notes);
    if was_on_gpu {
        notes.assume("the host keeps up with the kernels");
    }
    Ok(devices)
}

/// How much faster the worker's kernels would run on this GPU. `None` if the table lacks the one that it ran on.
fn speed_on(gpu: &Gpu, worker: &Worker, table: &[Gpu]) -> Option<f64> {
    let recorded_gpu = find_gpu(worker.gpu_name()?, worker.device_memory().map(Bytes::whole), table).ok()?;
    let factors = move_kernels(worker, &recorded_gpu, gpu).factors;
    let mut recorded = Time::ZERO;
    let mut moved = Time::ZERO;
    for kernel in worker.detail.kernels().filter(is_own_work) {
        recorded += kernel.busy.into();
        moved += Time::from(kernel.busy) * factors[kernel.index];
    }
    Some(recorded / moved)
}
