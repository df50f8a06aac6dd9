//! Validating a trace.

use std::collections::HashSet;
use std::path::Path;

use serde::Serialize;

use crate::base::error::{Error, printable};
use crate::base::warning::{Warning, Warnings};
use crate::description::gaps::describe_gaps;
use crate::folder::Folder;
use crate::read::reader::Recording;

#[derive(Debug, Default, Serialize)]
pub struct CheckReport {
    pub valid: bool,
    pub attempts: usize,
    pub processes: usize,
    pub rows: usize,
    /// The processes that this call closed.
    pub repaired: Vec<String>,
    /// Each breach of the format.
    pub problems: Vec<String>,
    #[serde(flatten)]
    pub warnings: Warnings,
}

/// Reads every row of every attempt.
pub fn check(path: &Path) -> Result<CheckReport, Error> {
    let folder = Folder::open(path)?;
    let mut report = CheckReport { attempts: folder.attempts.len(), ..CheckReport::default() };
    report.problems.clone_from(&folder.damage);
    for (number, attempt) in folder.attempts.iter().enumerate() {
        let prefix = if folder.attempts.len() > 1 { format!("attempt {number}: ") } else { String::new() };
        for warning in describe_gaps(attempt) {
            report.warnings.add(warning.kind, format!("{prefix}{warning}"));
        }
        for process in attempt {
            let recording = folder.reader(process).read(None)?;
            report.processes += 1;
            report.rows += recording.tables.row_count();
            let problems = breaches(&recording).into_iter().chain(recording.damage.iter().map(Warning::to_string));
            report.problems.extend(problems.map(|problem| format!("{prefix}{problem}")));
        }
    }
    for line in &mut report.problems {
        *line = printable(line);
    }
    report.valid = report.problems.is_empty();
    Ok(report)
}

fn breaches(Recording { process, tables, .. }: &Recording) -> Vec<String> {
    let columns = [
        &tables.steps.duration_ns,
        &tables.spans.duration_ns,
        &tables.kernels.duration_ns,
        &tables.collectives.duration_ns,
    ];
    let durations = columns.iter().flat_map(|column| column.iter()).flatten();
    let negative_durations = durations.filter(|duration| duration.0 < 0).count();

    let mut seen = HashSet::new();
    let unnumbered_steps = tables.steps.step.iter().filter(|&step| step.is_none() || !seen.insert(step)).count();

    let ranks = tables.collectives.peer.iter().flatten().chain([process.rank]);
    let impossible_ranks =
        ranks.filter(|&rank| rank < 0 || process.world_size.is_some_and(|world| rank >= world)).count();

    let mut breaches = Vec::new();
    for (count, what) in [
        (negative_durations, "negative duration(s)"),
        (unnumbered_steps, "step(s) with no number of their own"),
        (impossible_ranks, "rank(s) outside the world size"),
    ] {
        if count > 0 {
            breaches.push(format!("rank {}: {count} {what}", process.rank));
        }
    }
    breaches
}
