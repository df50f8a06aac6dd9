//! The critical path of each step, and what it is made of.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use marey_format::Trace;
use marey_format::internal::Nanos;
use marey_graph::{Job, Segment, SegmentKind, Selection};
use serde::Serialize;

use crate::text::{count, numbered, paragraph, percent, table, time};
use crate::{Error, mean, ratio};

#[derive(Debug, Serialize)]
pub struct CriticalPath {
    /// Text, because JavaScript would round it.
    pub origin_ns: String,
    pub steps: Vec<StepPath>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct StepPath {
    pub step: i64,
    pub warm_up: bool,
    pub duration_ns: Nanos,
    pub segments: Vec<Segment>,
    #[serde(skip)]
    steady: bool,
}

pub fn critical_path(trace: &Trace, selection: &Selection) -> Result<CriticalPath, Error> {
    let job = Job::new(trace, selection)?;
    let selected: Vec<_> = (0..job.steps.len()).filter(|&index| job.steps[index].selected).collect();
    Ok(CriticalPath { origin_ns: job.origin().0.to_string(), steps: paths(&job, &selected)?, warnings: job.warnings })
}

pub(crate) fn paths(job: &Job, steps: &[usize]) -> Result<Vec<StepPath>, Error> {
    let durations: Vec<_> = job.recorded.durations().collect();
    let path = |(&index, segments): (&usize, _)| {
        let step = &job.steps[index];
        StepPath {
            step: step.number,
            warm_up: step.warm_up,
            duration_ns: durations[index],
            segments,
            steady: step.steady,
        }
    };
    Ok(steps.iter().zip(job.critical_paths(steps)?).map(path).collect())
}

/// The mean time per steady step under each key, largest first.
pub(crate) fn breakdown<'a, K: Ord>(steps: &'a [StepPath], key: impl Fn(&'a Segment) -> K) -> Vec<(K, Nanos)> {
    let steady = steps.iter().filter(|step| step.steady);
    let mut totals = BTreeMap::<K, Nanos>::new();
    for segment in steady.clone().flat_map(|step| &step.segments) {
        *totals.entry(key(segment)).or_default() += segment.end_ns - segment.start_ns;
    }
    let steps = steady.count().max(1) as i64;
    let mut means: Vec<_> = totals.into_iter().map(|(key, total)| (key, Nanos(total.0 / steps))).collect();
    means.sort_by_key(|&(_, length)| Reverse(length));
    means
}

pub(crate) fn kind_in_words(kind: SegmentKind) -> &'static str {
    match kind {
        SegmentKind::Compute => "compute",
        SegmentKind::Transfer => "transfer",
        SegmentKind::Launch => "launch",
        SegmentKind::Host => "host",
        SegmentKind::DataLoading => "data loading",
        SegmentKind::Gc => "gc",
        SegmentKind::Untraced => "untraced",
    }
}

impl Display for CriticalPath {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        const ROWS: usize = 10;
        let steady: Vec<_> = self.steps.iter().filter(|step| step.steady).collect();
        let whole = mean(steady.iter().map(|step| step.duration_ns));
        let mut heading = match steady[..] {
            [only] => format!("The critical path of step {} takes {}.", only.step, time(whole)),
            _ => format!(
                "The critical path takes {} a step, on average over {}.",
                time(whole),
                count(steady.len(), "step")
            ),
        };
        let warm_up: Vec<_> = self.steps.iter().filter(|step| step.warm_up).map(|step| step.step).collect();
        if !warm_up.is_empty() {
            heading += &format!(" Left out as warm-up: {}.", numbered("step", &warm_up));
        }
        paragraph(out, "", &heading)?;

        let row = |label: String, length| [label, time(length), percent(ratio(length, whole))];
        let kinds = breakdown(&self.steps, |segment| segment.kind).into_iter();
        writeln!(out)?;
        table(
            out,
            ["<kind", "time", "share"],
            kinds.map(|(kind, length)| row(kind_in_words(kind).to_owned(), length)),
        )?;
        let ranks = breakdown(&self.steps, |segment| segment.rank).into_iter().take(ROWS);
        writeln!(out)?;
        table(out, ["rank", "time", "share"], ranks.map(|(rank, length)| row(rank.to_string(), length)))?;
        let names =
            breakdown(&self.steps, |segment| (segment.rank, segment.kind, &*segment.name)).into_iter().take(ROWS);
        let names = names.map(|((rank, kind, name), length)| {
            [rank.to_string(), time(length), kind_in_words(kind).to_owned(), name.to_owned()]
        });
        writeln!(out)?;
        table(out, ["rank", "time", "<kind", "<largest parts"], names)
    }
}
