//! The whole diagnosis on one screen: what changed, the verdict, then where a step's time goes.

use std::fmt::{self, Display, Formatter};

use marey_format::Trace;
use marey_format::internal::Nanos;
use marey_graph::{Job, SegmentKind, Selection, median};
use serde::Serialize;

use crate::bottlenecks::{Bottleneck, bottlenecks};
use crate::critical_path::{KindShare, Totals, kind_in_words, paths};
use crate::onsets::{Onset, onsets};
use crate::peers::Peers;
use crate::stragglers::Stragglers;
use crate::text::{count, numbered, paragraph, percent, table, time};
use crate::{Error, ratio};

/// The path of a long run is taken from this many steps, to bound its memory.
const MOST_PATHS: usize = 500;
const SHOWN_CHANGES: usize = 3;

#[derive(Debug, Serialize)]
pub struct Analysis {
    #[serde(flatten)]
    pub stragglers: Stragglers,
    /// Lasting changes in the step time, in order.
    pub changes: Vec<Onset>,
    pub measured_step_ns: Nanos,
    pub warm_up_steps: Vec<i64>,
    /// The critical path of an average steady step, largest kind first.
    pub path: Vec<KindShare>,
    /// Empty where there is a straggler, which comes first and distorts the rest.
    pub bottlenecks: Vec<Bottleneck>,
    /// The ranks at each place of the pipelines, if there are any.
    #[serde(skip)]
    pub stages: Vec<Vec<i32>>,
    #[serde(skip)]
    steady_steps: usize,
    #[serde(skip)]
    is_mostly_light: bool,
}

pub fn analyze(trace: &Trace, selection: &Selection) -> Result<Analysis, Error> {
    Ok(Analysis::of(&Job::new(trace, selection)?))
}

impl Analysis {
    pub fn of(job: &Job) -> Self {
        let steady: Vec<_> = (0..job.steps.len()).filter(|&index| job.steps[index].steady).collect();
        // The latest steps, since a stride could fall in with a periodic pause.
        let path = Totals::of(&paths(job, &steady[steady.len().saturating_sub(MOST_PATHS)..])).kinds();
        let peers = Peers::of(job);
        let stragglers = Stragglers::of(job, &peers);
        let light = job
            .steady_steps()
            .filter(|step| step.members.iter().any(|&(part, step)| !job.parts[part].profile[step].has_operators));
        Self {
            bottlenecks: if stragglers.findings.is_empty() { bottlenecks(job, &peers) } else { Vec::new() },
            stragglers,
            changes: onsets(job),
            measured_step_ns: median(job.steady_durations(&job.recorded)).unwrap_or_default(),
            warm_up_steps: job
                .steps
                .iter()
                .filter(|step| step.selected && step.warm_up)
                .map(|step| step.number)
                .collect(),
            path,
            stages: peers.stage_numbers(),
            steady_steps: steady.len(),
            is_mostly_light: light.count() * 2 > steady.len(),
        }
    }
}

impl Display for Analysis {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let hidden = self.changes.len().saturating_sub(SHOWN_CHANGES);
        if hidden > 0 {
            writeln!(out, "--json lists {}.", count(hidden, "earlier change"))?;
        }
        for change in &self.changes[hidden..] {
            paragraph(out, "", &format!("Changed: {}.", change.text))?;
            writeln!(out)?;
        }
        self.stragglers.write_verdict(out)?;
        for (bottleneck, lead) in self.bottlenecks.iter().zip(["Bottleneck", "Also"]) {
            writeln!(out)?;
            paragraph(out, "", &format!("{lead}: {}.", bottleneck.text))?;
            paragraph(out, "  Try: ", bottleneck.advice)?;
        }
        let mut steps =
            format!("The median step takes {}, over {}", time(self.measured_step_ns), count(self.steady_steps, "step"));
        if !self.warm_up_steps.is_empty() {
            steps += &format!(" (left out as warm-up: {})", numbered("step", &self.warm_up_steps));
        }
        let which = if self.steady_steps > MOST_PATHS { format!("the last {MOST_PATHS}") } else { "them".to_owned() };
        writeln!(out)?;
        paragraph(out, "", &format!("{steps}. The critical path, averaged over {which}:"))?;
        let whole = self.path.iter().map(|part| part.duration_ns).sum();
        let rows = self.path.iter().filter(|part| ratio(part.duration_ns, whole) >= 0.005).map(|part| {
            let note = if part.kind == SegmentKind::Untraced && self.is_mostly_light {
                " (light steps record no operators)"
            } else {
                ""
            };
            [
                time(part.duration_ns),
                percent(ratio(part.duration_ns, whole)),
                format!("{}{note}", kind_in_words(part.kind)),
            ]
        });
        table(out, ["time", "share", "<kind"], rows)?;
        self.stragglers.write_waiting(out, 4)
    }
}
