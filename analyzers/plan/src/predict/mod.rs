//! The step time of a recorded job in another configuration.

pub(crate) mod from_table;
mod scenario;
pub(crate) mod text;

use marey_format::Trace;
use marey_format::internal::Nanos;
use marey_graph::Selection;
use serde::{Deserialize, Serialize};

use crate::base::config::{Config, MOST_SAMPLES, check_count};
use crate::measure::collectives::{MeasuredLink, measure_links};
use crate::measure::run::Run;
use crate::model::gpus::{Gpu, check_gpus, find_gpu};
use crate::model::pipeline::Pipeline;
use crate::{Error, Notes, refuse};
use scenario::Scenario;

/// Each takes up to ten replays.
const MOST_CONFIGS: usize = 1000;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PredictRequest {
    pub configs: Vec<Config>,
    /// Besides the built-in ones.
    pub gpus: Vec<Gpu>,
    /// For traces that do not say: one for each, or none.
    pub recorded_batch_sizes: Vec<i64>,
    pub recorded_gpu: Option<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Prediction {
    #[serde(flatten)]
    pub config: Config,
    pub predicted_step_ns: Nanos,
    pub low_step_ns: Nanos,
    pub high_step_ns: Nanos,
    /// These three add up to the step.
    pub compute_ns: Nanos,
    pub exposed_communication_ns: Nanos,
    pub idle_ns: Nanos,
    pub samples_per_second: Option<f64>,
    /// On the fullest device.
    pub peak_memory_bytes: Option<i64>,
    pub device_memory_bytes: Option<i64>,
    pub fits: Option<bool>,
    pub is_host_bound: bool,
    /// The run that it starts from. A table has no such run.
    pub recorded: Option<Config>,
    pub measured_step_ns: Option<Nanos>,
}

#[derive(Debug, Serialize)]
pub struct Predictions {
    /// The last one again, which is the only one unless there was a sweep.
    #[serde(flatten)]
    pub last: Prediction,
    pub predictions: Vec<Prediction>,
    pub links: Vec<MeasuredLink>,
    pub assumptions: Vec<String>,
    pub warnings: Vec<String>,
}

impl Predictions {
    pub(crate) fn new(
        predictions: Vec<Prediction>,
        links: Vec<MeasuredLink>,
        Notes { assumptions, warnings }: Notes,
    ) -> Self {
        Self { last: predictions.last().cloned().unwrap_or_default(), predictions, links, assumptions, warnings }
    }
}

pub fn predict(traces: &[&Trace], selection: &Selection, request: &PredictRequest) -> Result<Predictions, Error> {
    if !(1..=MOST_CONFIGS).contains(&request.configs.len()) {
        refuse!("there are {} configurations; traces take from 1 to {MOST_CONFIGS}", request.configs.len());
    }
    check_gpus(&request.gpus)?;
    for &size in &request.recorded_batch_sizes {
        check_count("recorded batch size", size, MOST_SAMPLES)?;
    }
    let mut notes = Notes { warnings: request.warnings.clone(), ..Notes::default() };
    let runs = Run::all(traces, selection, &request.recorded_batch_sizes, &mut notes)?;
    let (mut predictions, mut links) = (Vec::new(), Vec::new());
    for config in &request.configs {
        predictions.push(config.answer(|| {
            let mut nearest: Vec<_> = runs.iter().map(|run| (distance(run, config, &runs[0], request), run)).collect();
            nearest.sort_by(|a, b| a.0.total_cmp(&b.0));
            let nearest: Vec<_> = nearest.into_iter().map(|(_, run)| run).collect();
            links = measure_links(&nearest);
            Scenario::new(&nearest, &links, config, request, &mut notes)?.predict(&mut notes)
        })?);
    }
    Ok(Predictions::new(predictions, links, notes))
}

pub(crate) fn recorded_config(run: &Run) -> Config {
    Config {
        world_size: Some(run.layout.cluster.ranks),
        nodes: Some(run.layout.cluster.nodes),
        batch_size: run.batch_size(),
        microbatches: Pipeline::of(run).map(|pipeline| pipeline.microbatches),
        gpu: run.gpu_name().map(str::to_owned),
        ..Config::default()
    }
}

/// How much of a run would have to be changed. What is not asked for is as in the first trace.
fn distance(run: &Run, asked: &Config, first: &Run, request: &PredictRequest) -> f64 {
    let (own, usual) = (recorded_config(run), recorded_config(first));
    let apart = |field: fn(&Config) -> Option<i64>| match (field(asked).or(field(&usual)), field(&own)) {
        (Some(wanted), Some(has)) => (wanted as f64 / has as f64).ln().abs(),
        (Some(_), None) => 10.0,
        (None, _) => 0.0,
    };
    let model = |name: Option<&String>| {
        name.map(|name| find_gpu(name, None, &request.gpus).map_or(name.clone(), |gpu| gpu.name))
    };
    let is_another_gpu = model(asked.gpu.as_ref().or(usual.gpu.as_ref())) != model(own.gpu.as_ref());
    let lacks_links = own.world_size == Some(1) && asked.world_size.or(usual.world_size) > Some(1);
    apart(|it| it.world_size)
        + apart(|it| it.batch_size)
        + apart(|it| it.microbatches)
        + 3.0 * f64::from(u8::from(is_another_gpu) + u8::from(lacks_links))
}
