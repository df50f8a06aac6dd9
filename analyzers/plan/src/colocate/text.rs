//! Co-location as text.

use std::fmt::{self, Display, Formatter};

use marey_format::internal::printable;
use marey_text::{count, paragraph, percent, table};

use super::result::{AssignedJob, Colocation, OnNode, Pair, Source};
use crate::base::write_assumptions;

const SHOWN_PAIRS: usize = 6;

impl Display for Colocation {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        match (self.total_speed, self.gain) {
            (Some(total), Some(gain)) => write_assignment(out, self, total, gain)?,
            _ => write_best_pairs(out, self)?,
        }
        if let Some([job, partner]) = &self.next_pair {
            writeln!(out)?;
            paragraph(out, "", &format!("The pair most worth measuring next is {job} with {partner}."))?;
        }
        write_assumptions(out, &self.assumptions)
    }
}

/// Each line can be pasted before a job's command.
fn write_assignment(out: &mut Formatter, colocation: &Colocation, total: f64, gain: f64) -> fmt::Result {
    struct Line<'a> {
        job: &'a AssignedJob,
        place: &'a OnNode,
    }
    let verdict = match gain {
        0.005.. => format!("{} more than if they took turns", percent(gain)),
        ..-0.005 => format!("{} less than if they took turns, which ends sooner", percent(-gain)),
        _ => "as much as with no sharing".to_owned(),
    };
    paragraph(out, "", &format!("Placed as below, the jobs do the work of {total:.2} GPUs: {verdict}."))?;

    let mut lines = Vec::new();
    for job in &colocation.assignment {
        lines.extend(job.nodes.iter().map(|place| Line { job, place }));
    }
    lines.sort_by_key(|line| line.place.node);
    let width = lines.iter().map(|line| line.place.environment.len()).max().unwrap_or(0);
    for on_node in lines.chunk_by(|a, b| a.place.node == b.place.node) {
        writeln!(out, "\n# node {}", on_node[0].place.node)?;
        for Line { job, place } in on_node {
            let name = printable(&job.job).replace('\n', " ");
            writeln!(out, "{:width$}  # {:>4}  {name}", place.environment, percent(job.speed))?;
        }
    }
    if !colocation.waiting.is_empty() {
        writeln!(out)?;
        paragraph(out, "", &format!("No room within the limits for {}.", colocation.waiting.join(", ")))?;
    }
    Ok(())
}

fn write_best_pairs(out: &mut Formatter, colocation: &Colocation) -> fmt::Result {
    let best = pairs_best_first(colocation);
    let jobs = count(colocation.jobs.len(), "job");
    let measured = colocation.pairs.iter().filter(|pair| pair.source == Source::Measured).count();
    let lead = if best.is_empty() {
        "No two fit in one GPU."
    } else {
        "These share a GPU best; --gpus-per-node assigns them all."
    };
    paragraph(out, "", &format!("{jobs}, with {measured} of {} speeds measured. {lead}", colocation.pairs.len()))?;
    writeln!(out)?;

    let mut rows = Vec::new();
    for both_ways in best.iter().take(SHOWN_PAIRS) {
        if !rows.is_empty() {
            rows.push(Default::default());
        }
        rows.extend(both_ways.map(row));
    }
    table(out, ["<job", "speed", "likely", "<source"], rows)
}

/// Each pair that may fit, in both its orders. A job is paired with itself only if there is no other.
fn pairs_best_first(colocation: &Colocation) -> Vec<[&Pair; 2]> {
    let jobs = colocation.jobs.len();
    let pair = |job: usize, partner: usize| &colocation.pairs[job * jobs + partner];
    let mut pairs = Vec::new();
    for job in 0..jobs {
        let first_partner = if jobs > 1 { job + 1 } else { job };
        for partner in first_partner..jobs {
            if pair(job, partner).may_fit() {
                pairs.push([pair(job, partner), pair(partner, job)]);
            }
        }
    }
    let total = |[one_way, other_way]: &[&Pair; 2]| one_way.speed + other_way.speed;
    pairs.sort_by(|a, b| total(b).total_cmp(&total(a)));
    pairs
}

fn row(pair: &Pair) -> [String; 4] {
    let has_range = pair.low < pair.high;
    let likely = if has_range { format!("{:.0} to {}", pair.low * 100.0, percent(pair.high)) } else { String::new() };
    let source = match pair.source {
        Source::Measured => "measured",
        Source::Learned => "learned",
        Source::Estimate => "estimate",
    };
    [pair.job.clone(), percent(pair.speed), likely, source.to_owned()]
}
