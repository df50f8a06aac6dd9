//! The critical path of each step, and what it is made of.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::sync::Arc;

use marey_format::Trace;
use marey_format::internal::{Nanos, Warnings};
use marey_graph::{Job, JobTime, SegmentKind, Selection};
use marey_text::{count, numbered, paragraph, percent, table, time};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::{Error, mean, ratio};

#[derive(Debug, Serialize)]
pub struct CriticalPath {
    /// Text, because JavaScript would round it.
    pub origin_ns: String,
    pub steps: Vec<StepPath>,
    /// Here and below, means per steady step, largest first.
    pub kinds: Vec<KindShare>,
    pub ranks: Vec<RankShare>,
    pub operators: Vec<NamedShare>,
    pub modules: Vec<NamedShare>,
    #[serde(flatten)]
    pub warnings: Warnings,
    #[serde(skip)]
    largest_parts: Vec<(Arc<Label>, Nanos)>,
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

#[derive(Debug, Serialize)]
pub struct Segment {
    #[serde(flatten)]
    pub label: Arc<Label>,
    pub start_ns: JobTime,
    pub end_ns: JobTime,
}

/// A long path has few different ones.
#[derive(Debug, Serialize)]
pub struct Label {
    pub rank: i32,
    pub device: Option<i32>,
    pub kind: SegmentKind,
    pub name: String,
    pub operator: Option<String>,
    pub module: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct KindShare {
    pub kind: SegmentKind,
    pub duration_ns: Nanos,
}

#[derive(Debug, Serialize)]
pub struct RankShare {
    pub rank: i32,
    pub duration_ns: Nanos,
    /// How much later it could have been, at its tightest point in a step, before the step would have grown.
    pub slack_ns: Nanos,
}

#[derive(Debug, Serialize)]
pub struct NamedShare {
    pub name: String,
    pub duration_ns: Nanos,
}

pub fn critical_path(trace: &Trace, selection: &Selection) -> Result<CriticalPath, Error> {
    let job = Job::new(trace, selection)?;
    let selected: Vec<_> = (0..job.steps.len()).filter(|&index| job.steps[index].selected).collect();
    let (steps, slack) = rayon::join(|| paths(&job, &selected), || job.slack());
    let totals = Totals::of(&steps);

    let mut slacks = BTreeMap::<i32, Vec<Nanos>>::new();
    for &(part, step) in job.steady_steps().flat_map(|step| &step.members) {
        slacks.entry(job.parts[part].rank).or_default().push(slack[part][step]);
    }
    let on_path: BTreeMap<_, _> = totals.by(|label| Some(label.rank)).into_iter().collect();
    let share = |(rank, slacks): (i32, Vec<_>)| RankShare {
        rank,
        duration_ns: on_path.get(&rank).copied().unwrap_or_default(),
        slack_ns: mean(slacks),
    };
    let mut ranks: Vec<_> = slacks.into_iter().map(share).collect();
    ranks.sort_by_key(|share| (Reverse(share.duration_ns), share.slack_ns));

    let named = |shares: Vec<(&String, Nanos)>| {
        shares.into_iter().map(|(name, duration_ns)| NamedShare { name: name.clone(), duration_ns }).collect()
    };
    let parts = totals.by(|label| Some((label.rank, label.kind, &label.name))).into_iter().take(ROWS);
    let part = |((rank, kind, name), length): ((_, _, &String), _)| {
        (Arc::new(Label { rank, device: None, kind, name: name.clone(), operator: None, module: None }), length)
    };
    Ok(CriticalPath {
        origin_ns: job.origin().0.to_string(),
        kinds: totals.kinds(),
        ranks,
        operators: named(totals.by(|label| label.operator.as_ref())),
        modules: named(totals.by(|label| label.module.as_ref())),
        largest_parts: parts.map(part).collect(),
        steps,
        warnings: job.warnings,
    })
}

pub(crate) fn paths(job: &Job, steps: &[usize]) -> Vec<StepPath> {
    let durations: Vec<_> = job.recorded.durations().collect();
    let path = |labels: &mut FxHashMap<_, Arc<Label>>, &index: &usize| {
        let own = |marey_graph::Segment { rank, device, kind, name, operator, module, start_ns, end_ns }| {
            // Equal names of one recording are the same text in memory, which spares hashing them.
            let place = |text: Option<&str>| text.map(|text| (text.as_ptr() as usize, text.len()));
            let label =
                labels.entry((rank, device, kind, [Some(name), operator, module].map(place))).or_insert_with(|| {
                    let [operator, module] = [operator, module].map(|text| text.map(str::to_owned));
                    Arc::new(Label { rank, device, kind, name: name.to_owned(), operator, module })
                });
            Segment { label: label.clone(), start_ns, end_ns }
        };
        let (step, found) = (&job.steps[index], job.critical_path(index));
        let mut segments = Vec::with_capacity(found.len());
        segments.extend(found.into_iter().map(own));
        StepPath {
            step: step.number,
            warm_up: step.warm_up,
            duration_ns: durations[index],
            segments,
            steady: step.steady,
        }
    };
    steps.par_iter().map_init(FxHashMap::default, path).collect()
}

/// The time under each label, over the steady steps.
pub(crate) struct Totals<'a> {
    labels: Vec<(&'a Label, Nanos)>,
    steps: i64,
}

impl<'a> Totals<'a> {
    pub(crate) fn of(steps: &'a [StepPath]) -> Self {
        let (steady, mut labels) = (steps.iter().filter(|step| step.steady), FxHashMap::default());
        for Segment { label, start_ns, end_ns } in steady.clone().flat_map(|step| &step.segments) {
            labels.entry(Arc::as_ptr(label)).or_insert((&**label, Nanos(0))).1 += *end_ns - *start_ns;
        }
        Self { labels: labels.into_values().collect(), steps: steady.count().max(1) as i64 }
    }

    pub(crate) fn kinds(&self) -> Vec<KindShare> {
        self.by(|label| Some(label.kind))
            .into_iter()
            .map(|(kind, duration_ns)| KindShare { kind, duration_ns })
            .collect()
    }

    /// The mean per step under each key, largest first.
    fn by<K: Ord>(&self, key: impl Fn(&'a Label) -> Option<K>) -> Vec<(K, Nanos)> {
        let mut totals = BTreeMap::<K, Nanos>::new();
        for (key, length) in self.labels.iter().filter_map(|&(label, length)| Some((key(label)?, length))) {
            *totals.entry(key).or_default() += length;
        }
        let mut means: Vec<_> = totals.into_iter().map(|(key, total)| (key, Nanos(total.0 / self.steps))).collect();
        means.sort_by_key(|&(_, length)| Reverse(length));
        means
    }
}

pub fn kind_in_words(kind: SegmentKind) -> &'static str {
    match kind {
        SegmentKind::Compute => "compute",
        SegmentKind::Transfer => "transfer",
        SegmentKind::Unmatched => "waiting or transfer",
        SegmentKind::Memory => "memory",
        SegmentKind::Launch => "launch",
        SegmentKind::Host => "host",
        SegmentKind::DataLoading => "data loading",
        SegmentKind::Gc => "gc",
        SegmentKind::Untraced => "untraced",
    }
}

const ROWS: usize = 10;

impl Display for CriticalPath {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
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

        let row = |label: &str, length| [label.to_owned(), time(length), percent(ratio(length, whole))];
        writeln!(out)?;
        table(
            out,
            ["<kind", "time", "share"],
            self.kinds.iter().map(|it| row(kind_in_words(it.kind), it.duration_ns)),
        )?;
        if self.ranks.len() > 1 {
            let ranks = self.ranks.iter().take(ROWS).map(|share| {
                let [rank, length, part] = row(&share.rank.to_string(), share.duration_ns);
                [rank, length, part, time(share.slack_ns)]
            });
            writeln!(out)?;
            table(out, ["rank", "time", "share", "slack"], ranks)?;
        }
        let parts = self.largest_parts.iter().map(|(label, length)| {
            [label.rank.to_string(), time(*length), kind_in_words(label.kind).to_owned(), label.name.clone()]
        });
        writeln!(out)?;
        table(out, ["rank", "time", "<kind", "<largest parts"], parts)?;
        for (title, shares) in [("<operator", &self.operators), ("<module", &self.modules)] {
            if shares.len() > 1 {
                writeln!(out)?;
                table(
                    out,
                    [title, "time", "share"],
                    shares.iter().take(ROWS / 2).map(|it| row(&it.name, it.duration_ns)),
                )?;
            }
        }
        Ok(())
    }
}
