//! The entry point: each configuration is predicted from the recorded run that is nearest to it.

use marey_format::Trace;
use marey_gpus::{Gpu, check_gpus, find_gpu};
use marey_graph::Selection;

use super::estimate::estimate;
use super::prediction::Predictions;
use super::request::PredictRequest;
use super::scenario::Scenario;
use crate::base::{Config, Error, Notes, log_distance, refuse};
use crate::measure::{Run, read_runs};
use crate::model::measure_links;

/// Each takes up to ten replays.
const MOST_CONFIGS: usize = 1000;
/// Distances between a run and a configuration, in natural logarithms of a ratio: for a count that the run does not
/// give, and for another GPU or for links that it never used.
const UNKNOWN_COUNT: f64 = 10.0;
const OTHER_HARDWARE: f64 = 3.0;

pub fn predict(traces: &[&Trace], selection: &Selection, request: &PredictRequest) -> Result<Predictions, Error> {
    if !(1..=MOST_CONFIGS).contains(&request.configs.len()) {
        refuse!("there are {} configurations; traces take from 1 to {MOST_CONFIGS}", request.configs.len());
    }
    check_gpus(&request.gpus)?;
    let mut notes = Notes::with_warnings(&request.warnings);
    let runs = read_runs(traces, selection, &request.recorded_batch_sizes, &mut notes)?;
    let mut predictions = Vec::new();
    let mut links = Vec::new();
    for config in &request.configs {
        predictions.push(config.answer(|| {
            let runs = nearest_first(&runs, config, &request.gpus);
            links = measure_links(&runs);
            let scenario = Scenario::new(&runs, &links, config, request, &mut notes)?;
            estimate(&scenario, &mut notes)
        })?);
    }
    Ok(Predictions::new(predictions, links, notes))
}

/// What is not asked for is as in the first trace.
fn nearest_first<'a>(runs: &'a [Run<'a>], asked: &Config, gpus: &[Gpu]) -> Vec<&'a Run<'a>> {
    let first = runs[0].config();
    let wanted = Config {
        world_size: asked.world_size.or(first.world_size),
        batch_size: asked.batch_size.or(first.batch_size),
        microbatches: asked.microbatches.or(first.microbatches),
        gpu: asked.gpu.clone().or(first.gpu),
        ..Config::default()
    };
    let mut by_distance: Vec<_> = runs.iter().map(|run| (run, distance(&run.config(), &wanted, gpus))).collect();
    by_distance.sort_by(|(_, distance), (_, other_distance)| distance.total_cmp(other_distance));
    by_distance.into_iter().map(|(run, _)| run).collect()
}

/// How much of a recorded run would have to be changed.
fn distance(recorded: &Config, wanted: &Config, gpus: &[Gpu]) -> f64 {
    let is_another_gpu = gpu_model(wanted, gpus) != gpu_model(recorded, gpus);
    let lacks_links = recorded.world_size == Some(1) && wanted.world_size > Some(1);
    count_distance(wanted.world_size, recorded.world_size)
        + count_distance(wanted.batch_size, recorded.batch_size)
        + count_distance(wanted.microbatches, recorded.microbatches)
        + OTHER_HARDWARE * f64::from(u8::from(is_another_gpu) + u8::from(lacks_links))
}

fn count_distance(wanted: Option<i64>, recorded: Option<i64>) -> f64 {
    match (wanted, recorded) {
        (Some(wanted), Some(recorded)) => log_distance(wanted as f64, recorded as f64),
        (Some(_), None) => UNKNOWN_COUNT,
        (None, _) => 0.0,
    }
}

/// The table's name for the GPU, if it has one.
fn gpu_model(config: &Config, gpus: &[Gpu]) -> Option<String> {
    let name = config.gpu.as_ref()?;
    Some(find_gpu(name, None, gpus).map_or_else(|_| name.clone(), |gpu| gpu.name))
}
