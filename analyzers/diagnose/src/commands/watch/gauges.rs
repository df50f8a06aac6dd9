//! A running job's latest figures, for a dashboard. No label has more than a fixed number of values.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use marey_format::Trace;
use marey_format::internal::{Nanos, Step, Table};
use marey_graph::{FEWEST_FULL_STEPS, Selection, ratio};
use serde::Serialize;

use super::glance::Glance;
use crate::commands::analyze::{Analysis, analyze};
use crate::hang::Outcome;
use crate::model::{Error, Verdict, sorted};

/// Of a larger job, a figure for each rank is given only for so many with the highest.
const MOST_RANKS: usize = 64;

#[derive(Serialize)]
pub struct Gauge {
    /// In Prometheus's style, with its unit last.
    pub name: &'static str,
    pub help: &'static str,
    pub samples: Vec<Sample>,
}

#[derive(Serialize)]
pub struct Sample {
    pub labels: BTreeMap<&'static str, String>,
    pub value: f64,
}

/// What light steps do not show, and so is kept from the full ones.
#[derive(Default)]
pub(super) struct Gauges {
    attempt: Option<usize>,
    /// How long a step's arithmetic would take at the GPU's rating.
    at_peak_ns: Option<f64>,
}

impl Gauges {
    /// The figures of steps are left out once the job has ended, so that none outlives it.
    pub(super) fn read(&mut self, trace: &Trace, glance: &Glance) -> Result<Vec<Gauge>, Error> {
        let is_hung = glance.hang.as_ref().is_some_and(|hang| hang.verdict == Outcome::Hung);
        let mut gauges = vec![
            single("recording", "1 while the job is being recorded", Some(glance.is_recording.into())),
            single(
                "attempt",
                "The number of the job's attempt, which rises with each restart",
                Some(glance.attempt as f64),
            ),
            single("step", "The last step that finished", glance.step.map(|step| step.0 as f64)),
            single("hung", "1 while the job hangs", Some(is_hung.into())),
            single("out_of_memory", "1 if the job has ended for lack of memory", Some(glance.has_run_out().into())),
        ];
        if !glance.is_recording {
            return Ok(gauges);
        }
        let analysis =
            glance.judged_steps.clone().and_then(|steps| analyze(trace, &Selection::default().with_steps(steps)).ok());
        if let Some(analysis) = &analysis {
            self.learn_arithmetic(trace, glance.attempt, analysis);
        }
        let pace = glance.pace.filter(|&pace| pace > Nanos(0));
        let samples = trace.processes().iter().find_map(|process| process.batch_size);
        let mfu = self.at_peak_ns.zip(pace).map(|(at_peak_ns, pace)| at_peak_ns / pace.0 as f64);
        let leak = glance.memory.leak.as_ref().map(|leak| leak.growth);
        let steps_left = leak.and_then(|growth| Some(growth.runs_out_at_step?.saturating_sub(growth.last_step) as f64));
        gauges.extend([
            single("step_seconds", "The median of the latest steps", pace.map(seconds)),
            single(
                "samples_per_second",
                "Of one rank",
                samples.zip(pace).map(|(size, pace)| size as f64 / seconds(pace)),
            ),
            single("mfu_ratio", "The model's FLOPs over the GPU's rating", mfu),
            single("memory_growth_bytes", "What a leak adds in a step", Some(leak.map_or(0.0, |it| it.bytes_per_step))),
            single("steps_until_out_of_memory", "If the leak goes on", steps_left),
        ]);
        gauges.extend(analysis.iter().flat_map(of_analysis));
        gauges.extend(of_memory(trace, glance)?);
        Ok(gauges)
    }

    /// A watcher that comes late looks at the job's first steps once, which are full by default.
    fn learn_arithmetic(&mut self, trace: &Trace, attempt: usize, latest: &Analysis) {
        let at_peak_ns = |analysis: &Analysis| Some(analysis.efficiency.mfu? * analysis.measured_step_ns.0 as f64);
        if self.attempt.replace(attempt) != Some(attempt) {
            let early = Selection::default().preferring_full_steps(trace).ok().and_then(|selection| selection.steps);
            let early =
                early.map(|steps| Selection::default().with_steps(steps.start..steps.start + FEWEST_FULL_STEPS as i64));
            self.at_peak_ns = early.and_then(|selection| at_peak_ns(&analyze(trace, &selection).ok()?));
        }
        self.at_peak_ns = at_peak_ns(latest).or(self.at_peak_ns);
    }
}

fn seconds(time: Nanos) -> f64 {
    ratio(time, Nanos::from_millis(1000))
}

fn single(name: &'static str, help: &'static str, value: Option<f64>) -> Gauge {
    Gauge { name, help, samples: value.map(|value| Sample { labels: BTreeMap::new(), value }).into_iter().collect() }
}

/// Values with one label are added up.
fn labelled(
    name: &'static str,
    help: &'static str,
    label: &'static str,
    values: impl Iterator<Item = (String, f64)>,
) -> Gauge {
    let mut totals = BTreeMap::<String, f64>::new();
    for (text, value) in values {
        *totals.entry(text).or_default() += value;
    }
    let sample = |(text, value)| Sample { labels: [(label, text)].into(), value };
    Gauge { name, help, samples: totals.into_iter().map(sample).collect() }
}

fn by_rank(name: &'static str, help: &'static str, unit: f64, values: impl Iterator<Item = (i32, i64)>) -> Gauge {
    let mut values: Vec<_> = values.collect();
    values.sort_by_key(|&(rank, value)| (Reverse(value), rank));
    values.truncate(MOST_RANKS);
    labelled(name, help, "rank", values.into_iter().map(|(rank, value)| (rank.to_string(), value as f64 * unit)))
}

fn of_analysis(analysis: &Analysis) -> [Gauge; 6] {
    let stragglers = &analysis.stragglers;
    let findings = || stragglers.findings.iter().filter(|_| stragglers.verdict == Verdict::Stragglers);
    let culprits = findings().flat_map(|finding| &finding.ranks).map(|rank| rank.0);
    let path = analysis.path.iter().map(|part| (part.kind.in_words().replace(' ', "_"), seconds(part.duration_ns)));
    let causes = findings().map(|finding| (finding.cause.to_owned(), seconds(finding.gain_ns)));
    let kinds = analysis.bottlenecks.iter().map(|found| (found.kind.to_owned(), seconds(found.gain_ns)));
    let ranks = || stragglers.ranks.iter();
    [
        labelled("critical_path_seconds", "A step's critical path, by kind of time", "kind", path),
        labelled("straggler_gain_seconds", "What fixing a straggler would gain in a step", "cause", causes),
        labelled("bottleneck_gain_seconds", "What fixing a bottleneck would gain in a step", "kind", kinds),
        by_rank(
            "straggler",
            "1 for a rank that holds the others up",
            1.0,
            sorted(culprits).into_iter().map(|rank| (rank, 1)),
        ),
        by_rank(
            "blame_seconds",
            "How long a rank keeps the others waiting in a step, summed over them",
            1e-9,
            ranks().map(|it| (it.rank.0, it.blame_ns.0)),
        ),
        by_rank(
            "wait_seconds",
            "How long a rank waits for the others in a step",
            1e-9,
            ranks().map(|it| (it.rank.0, it.wait_ns.0)),
        ),
    ]
}

fn of_memory(trace: &Trace, glance: &Glance) -> Result<[Gauge; 4], marey_graph::Error> {
    let mut on_device = BTreeMap::new();
    let has_gpu = |&index: &usize| !trace.processes()[index].devices.is_empty();
    for index in (0..trace.processes().len()).filter(has_gpu).filter(|_| glance.step.is_some()) {
        let recording = trace.read_table(index, "steps")?;
        let latest =
            recording.tables.steps.rows().filter(|row| row.memory_allocated_bytes.is_some()).max_by_key(|row| row.step);
        on_device.extend(latest.map(|row| (recording.process.rank, row)));
    }
    let of_devices =
        |bytes: fn(&Step) -> Option<i64>| on_device.iter().filter_map(move |(&rank, row)| Some((rank, bytes(row)?)));
    let live = || trace.processes().iter().filter(|process| process.is_recording());
    let hosts = || live().filter_map(|process| Some((process.rank, process.host_memory?)));
    let fullest = hosts().map(|(_, host)| host.used_bytes as f64 / host.limit_bytes.max(1) as f64).reduce(f64::max);
    Ok([
        by_rank(
            "device_memory_bytes",
            "In a rank's tensors on its GPU, at the end of a step",
            1.0,
            of_devices(|row| row.memory_allocated_bytes),
        ),
        by_rank(
            "device_peak_memory_bytes",
            "The most that they have taken",
            1.0,
            of_devices(|row| row.memory_peak_bytes),
        ),
        by_rank(
            "host_memory_bytes",
            "A rank's resident memory",
            1.0,
            hosts().map(|(rank, host)| (rank, host.resident_bytes)),
        ),
        single("host_memory_used_ratio", "The share of its limit that the fullest host uses", fullest),
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_job_has_figures_only_for_its_highest_ranks() {
        let gauge = by_rank("blame_seconds", "", 1.0, (0..10_000).map(|rank| (rank, i64::from(rank == 777))));
        assert_eq!(gauge.samples.len(), MOST_RANKS);
        assert!(gauge.samples.iter().any(|sample| sample.labels["rank"] == "777" && sample.value == 1.0));
    }
}
