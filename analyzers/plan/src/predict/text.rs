//! Predictions as text.

use std::fmt::{self, Display, Formatter};

use marey_format::internal::Nanos;
use marey_graph::ratio;
use marey_text::{bytes, count, paragraph, percent, table, table_of, time};

use super::prediction::{Prediction, Predictions};
use crate::base::{Config, Rate, write_assumptions};

impl Display for Predictions {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        match &self.predictions[..] {
            [only] => write_one(out, only)?,
            several => write_sweep(out, several)?,
        }
        write_recorded_runs(out, &self.predictions)?;
        write_assumptions(out, &self.assumptions)
    }
}

/// A column of a sweep's table. As in any table, a title that starts with `<` aligns left.
struct Column<T> {
    title: &'static str,
    cell: fn(&T) -> Option<String>,
}

const CLUSTER: [Column<Config>; 2] = [
    Column { title: "ranks", cell: |config| Some(config.world_size?.to_string()) },
    Column { title: "nodes", cell: |config| Some(config.nodes?.to_string()) },
];

const SETTINGS: [Column<Config>; 7] = [
    Column { title: "batch", cell: |config| Some(config.batch_size?.to_string()) },
    Column { title: "microbatches", cell: |config| Some(config.microbatches?.to_string()) },
    Column { title: "<GPU", cell: |config| config.gpu.clone() },
    Column { title: "bandwidth", cell: |config| config.bandwidth_bytes_per_second.map(Rate::in_words) },
    Column { title: "latency", cell: |config| config.latency_ns.map(time) },
    Column { title: "buckets", cell: |config| config.bucket_bytes.map(bytes) },
    Column { title: "<strategy", cell: |config| Some(config.strategy?.in_words().to_owned()) },
];

const FIGURES: [Column<Prediction>; 8] = [
    Column { title: "step", cell: |row| Some(time(row.predicted_step_ns)) },
    Column { title: "likely", cell: |row| Some(likely_range(row)) },
    Column { title: "samples/s", cell: |row| row.samples_per_second.map(samples) },
    Column { title: "compute", cell: |row| Some(share_of_step(row.compute_ns, row)) },
    Column { title: "comm", cell: |row| Some(share_of_step(row.exposed_communication_ns, row)) },
    Column { title: "idle", cell: |row| row.recorded.is_some().then(|| share_of_step(row.idle_ns, row)) },
    Column { title: "memory", cell: flagged_memory },
    Column { title: "<bound by", cell: |row| row.is_host_bound.then(|| "host".to_owned()) },
];

fn write_one(out: &mut Formatter, prediction: &Prediction) -> fmt::Result {
    let config = in_words(&prediction.config);
    let step = time(prediction.predicted_step_ns);
    let mut headline = format!("With {config}, a step takes {step} (likely {}).", likely_range(prediction));
    if let Some(speed) = prediction.samples_per_second {
        headline += &format!(" That is {} samples a second.", samples(speed));
    }
    paragraph(out, "", &headline)?;
    writeln!(out)?;

    let row = |name: &str, length: Nanos| [name.to_owned(), time(length), share_of_step(length, prediction)];
    let rows = [
        row("compute", prediction.compute_ns),
        row("exposed communication", prediction.exposed_communication_ns),
        row("idle", prediction.idle_ns),
    ];
    table(out, ["<a rank's step", "time", "share"], rows)?;

    let Some(peak) = prediction.peak_memory_bytes else { return Ok(()) };
    write!(out, "\nPeak memory: {}", bytes(peak))?;
    if let Some(capacity) = prediction.device_memory_bytes {
        write!(out, " of {}", bytes(capacity))?;
    }
    if prediction.fits == Some(false) {
        write!(out, ", too much")?;
    }
    writeln!(out, ".")
}

/// The settings that differ between rows, and the figures that any row has.
fn write_sweep(out: &mut Formatter, predictions: &[Prediction]) -> fmt::Result {
    let mut titles = Vec::new();
    let mut rows = vec![Vec::new(); predictions.len()];
    let mut add_column = |title: &'static str, cells: Vec<Option<String>>| {
        titles.push(title);
        for (row, cell) in rows.iter_mut().zip(cells) {
            row.push(cell.unwrap_or_default());
        }
    };
    for column in CLUSTER.iter().chain(&SETTINGS) {
        let cells: Vec<_> = predictions.iter().map(|prediction| (column.cell)(&prediction.config)).collect();
        if cells.iter().any(|cell| *cell != cells[0]) {
            add_column(column.title, cells);
        }
    }
    for column in &FIGURES {
        let cells: Vec<_> = predictions.iter().map(column.cell).collect();
        if cells.iter().any(Option::is_some) {
            add_column(column.title, cells);
        }
    }
    table_of(out, &titles, rows)
}

/// The runs that the predictions start from, the fastest first.
fn write_recorded_runs(out: &mut Formatter, predictions: &[Prediction]) -> fmt::Result {
    let mut runs: Vec<_> = predictions
        .iter()
        .filter_map(|prediction| prediction.recorded.as_ref().zip(prediction.measured_step_ns))
        .collect();
    runs.sort_by_key(|&(_, step)| step);
    runs.dedup();
    for (config, step) in runs {
        writeln!(out)?;
        paragraph(out, "", &format!("Recorded: {} a step with {}.", time(step), in_words(config)))?;
    }
    Ok(())
}

/// Such as `8 ranks on 1 node, batch 32`.
fn in_words(config: &Config) -> String {
    let mut phrases = Vec::new();
    if let (Some(ranks), Some(nodes)) = (config.world_size, config.nodes) {
        phrases.push(format!("{} on {}", count(ranks as usize, "rank"), count(nodes as usize, "node")));
    }
    for setting in &SETTINGS {
        if let Some(value) = (setting.cell)(config) {
            phrases.push(format!("{} {value}", setting.title.trim_start_matches('<')));
        }
    }
    phrases.join(", ")
}

/// Such as `95 to 120 ms`.
fn likely_range(prediction: &Prediction) -> String {
    let range = marey_text::from_to(prediction.low_step_ns, prediction.high_step_ns);
    range.trim_start_matches("from ").to_owned()
}

fn share_of_step(part: Nanos, prediction: &Prediction) -> String {
    percent(ratio(part, prediction.predicted_step_ns))
}

fn samples(per_second: f64) -> String {
    if per_second < 100.0 { format!("{per_second:.1}") } else { format!("{per_second:.0}") }
}

fn flagged_memory(prediction: &Prediction) -> Option<String> {
    let flag = if prediction.fits == Some(false) { "!" } else { "" };
    Some(bytes(prediction.peak_memory_bytes?) + flag)
}
