//! The whole diagnosis on one screen: what changed, the verdict, then where a step's time goes.

use std::fmt::{self, Display, Formatter};

use marey_format::Trace;
use marey_format::internal::{Nanos, Warning, WarningKind};
use marey_graph::{Job, SegmentKind, Selection, median};
use serde::Serialize;

use crate::bottlenecks::{Bottleneck, bottlenecks};
use crate::critical_path::{KindShare, Totals, kind_in_words, paths};
use crate::history::{Attempt, history};
use crate::onsets::{Onset, onsets};
use crate::peers::Peers;
use crate::stragglers::Stragglers;
use crate::text::{count, numbered, paragraph, percent, table, time};
use crate::wall_time::WallTime;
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
    /// Null if the trace marks no steps.
    pub wall_time: Option<WallTime>,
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
    Ok(Analysis::with_job(trace, selection)?.0)
}

/// What the recorder saw nothing of, with the remedy.
fn gaps(own: &Attempt) -> Option<&'static str> {
    own.trace
        .processes()
        .iter()
        .all(|process| process.source.is_none() && process.versions.contains_key("torch"))
        .then_some(())?;
    if own.entries.is_empty() {
        return Some("no steps were seen, so the whole run counts as one; record with --step-on, or call marey.step()");
    }
    let is_known = own.entries.iter().all(|entry| entry.breaks.is_some()) && own.selection.ranks.is_none();
    (is_known && own.entries.len() > 1 && !own.entries.iter().any(|entry| entry.has_loading)).then_some(
        "no data loader was seen, so any loading counts as the host's time; name yours with --span data_loading=MODULE:FUNCTION",
    )
}

impl Analysis {
    /// Changes and wall time are of the whole selection. The job, and so the verdict, is of its last block.
    pub fn with_job<'a>(trace: &'a Trace, selection: &Selection) -> Result<(Self, Job<'a>, Selection), Error> {
        let (history, mut blocks) = (history(trace, selection)?, selection.blocks(trace)?);
        let latest = blocks.pop().unwrap_or_default();
        let job = Job::new(trace, &latest)?;
        let mut analysis = Self::of(&job, &history);
        let warnings = &mut analysis.stragglers.warnings;
        warnings.extend(history.last().and_then(gaps).map(|text| Warning::new(WarningKind::MissingDetail, text)));
        if let Some(steps) = latest.steps.as_ref().filter(|_| !blocks.is_empty()) {
            warnings.add(WarningKind::StepsLeftOut, format!(
                "the run is long, so the verdict and the path are of its steps from {} on; choose others with --steps, \
                 or go through all with `marey stragglers`",
                steps.start
            ));
        }
        Ok((analysis, job, latest))
    }

    fn of(job: &Job, history: &[Attempt]) -> Self {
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
            changes: onsets(history, Some(job)),
            wall_time: WallTime::of(history),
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
        self.wall_time.iter().try_for_each(|wall_time| wall_time.write_losses(out))?;
        let mut steps =
            format!("The median step takes {}, over {}", time(self.measured_step_ns), count(self.steady_steps, "step"));
        if !self.warm_up_steps.is_empty() {
            steps += &format!(" (left out as warm-up: {})", numbered("step", &self.warm_up_steps));
        }
        if let Some(WallTime { mean_step_ns: mean, p99_step_ns: p99, .. }) = self.wall_time {
            steps += &format!(". Over the whole run the mean is {}, and the 99th percentile {}", time(mean), time(p99));
        }
        let which = if self.steady_steps > MOST_PATHS {
            format!("the last {MOST_PATHS} steps")
        } else {
            "the steady steps".to_owned()
        };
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
