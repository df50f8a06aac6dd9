//! Predictions as text.

use std::fmt::{self, Display, Formatter};

use marey_format::internal::Nanos;
use marey_text::{bytes, count, paragraph, percent, rate, table, table_of, time};

use super::{Prediction, Predictions};
use crate::base::config::Config;

type Setting = (&'static str, fn(&Config) -> Option<String>);

const SETTINGS: [Setting; 9] = [
    ("ranks", |it| Some(it.world_size?.to_string())),
    ("nodes", |it| Some(it.nodes?.to_string())),
    ("batch", |it| Some(it.batch_size?.to_string())),
    ("microbatches", |it| Some(it.microbatches?.to_string())),
    ("<GPU", |it| it.gpu.clone()),
    ("bandwidth", |it| it.bandwidth_bytes_per_second.map(rate)),
    ("latency", |it| it.latency_ns.map(time)),
    ("buckets", |it| it.bucket_bytes.map(bytes)),
    ("<strategy", |it| Some(it.strategy?.in_words().to_owned())),
];

impl Display for Predictions {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        match &self.predictions[..] {
            [only] => describe(out, only)?,
            several => sweep(out, several)?,
        }
        let mut starts: Vec<_> =
            self.predictions.iter().filter_map(|it| it.recorded.as_ref().zip(it.measured_step_ns)).collect();
        starts.sort_by_key(|start| start.1);
        starts.dedup();
        for (config, step) in starts {
            writeln!(out)?;
            paragraph(out, "", &format!("Recorded: {} a step with {}.", time(step), in_words(config)))?;
        }
        assumptions(out, &self.assumptions)
    }
}

pub(crate) fn assumptions(out: &mut Formatter, lines: &[String]) -> fmt::Result {
    if !lines.is_empty() {
        writeln!(out, "\nIt assumes that")?;
    }
    lines.iter().try_for_each(|line| paragraph(out, "  - ", line))
}

fn in_words(config: &Config) -> String {
    let place = config
        .world_size
        .zip(config.nodes)
        .map(|(ranks, nodes)| format!("{} on {}", count(ranks as usize, "rank"), count(nodes as usize, "node")));
    let others = SETTINGS[2..]
        .iter()
        .filter_map(|(name, value)| Some(format!("{} {}", name.trim_start_matches('<'), value(config)?)));
    place.into_iter().chain(others).collect::<Vec<_>>().join(", ")
}

fn between(prediction: &Prediction) -> String {
    let (low, high) = (time(prediction.low_step_ns), time(prediction.high_step_ns));
    let unit = high.find(' ').map_or("", |space| &high[space..]);
    format!("{} to {high}", low.strip_suffix(unit).unwrap_or(&low))
}

fn share(part: Nanos, prediction: &Prediction) -> String {
    percent(part.0 as f64 / prediction.predicted_step_ns.0.max(1) as f64)
}

fn samples(per_second: f64) -> String {
    format!("{per_second:.0$}", usize::from(per_second < 100.0))
}

fn describe(out: &mut Formatter, it: &Prediction) -> fmt::Result {
    let speed =
        it.samples_per_second.map_or(String::new(), |speed| format!(" That is {} samples a second.", samples(speed)));
    let step = time(it.predicted_step_ns);
    paragraph(
        out,
        "",
        &format!("With {}, a step takes {step} (likely {}).{speed}", in_words(&it.config), between(it)),
    )?;
    writeln!(out)?;
    let parts =
        [("compute", it.compute_ns), ("exposed communication", it.exposed_communication_ns), ("idle", it.idle_ns)];
    table(
        out,
        ["<a rank's step", "time", "share"],
        parts.map(|(name, length)| [name.to_owned(), time(length), share(length, it)]),
    )?;
    let Some(peak) = it.peak_memory_bytes else { return Ok(()) };
    let capacity = it.device_memory_bytes.map_or(String::new(), |capacity| format!(" of {}", bytes(capacity)));
    writeln!(out, "\nPeak memory: {}{capacity}{}.", bytes(peak), if it.fits == Some(false) { ", too much" } else { "" })
}

fn sweep(out: &mut Formatter, all: &[Prediction]) -> fmt::Result {
    type Figure = (&'static str, fn(&Prediction) -> Option<String>);
    const FIGURES: [Figure; 8] = [
        ("step", |it| Some(time(it.predicted_step_ns))),
        ("likely", |it| Some(between(it))),
        ("samples/s", |it| it.samples_per_second.map(samples)),
        ("compute", |it| Some(share(it.compute_ns, it))),
        ("comm", |it| Some(share(it.exposed_communication_ns, it))),
        ("idle", |it| it.recorded.as_ref().map(|_| share(it.idle_ns, it))),
        ("memory", |it| Some(bytes(it.peak_memory_bytes?) + if it.fits == Some(false) { "!" } else { "" })),
        ("<bound by", |it| it.is_host_bound.then(|| "host".to_owned())),
    ];
    let swept: Vec<_> =
        SETTINGS.iter().filter(|(_, value)| all.iter().any(|it| value(&it.config) != value(&all[0].config))).collect();
    let shown: Vec<_> = FIGURES.iter().filter(|(_, value)| all.iter().any(|it| value(it).is_some())).collect();
    let titles: Vec<_> = swept.iter().map(|it| it.0).chain(shown.iter().map(|it| it.0)).collect();
    let row = |it: &Prediction| {
        let cells = swept.iter().map(|(_, value)| value(&it.config)).chain(shown.iter().map(|(_, value)| value(it)));
        cells.map(Option::unwrap_or_default).collect()
    };
    table_of(out, &titles, all.iter().map(row))
}
