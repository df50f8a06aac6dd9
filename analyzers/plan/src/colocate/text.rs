//! Co-location as text.

use std::fmt::{self, Display, Formatter};

use marey_format::internal::printable;
use marey_text::{count, paragraph, percent, table};

use super::{Colocation, Pair, Source};
use crate::predict::text::assumptions;

const SHOWN_PAIRS: usize = 6;

impl Display for Colocation {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        match self.total_speed.zip(self.unshared_speed) {
            Some((total, unshared)) => self.assignment(out, total, unshared)?,
            None => self.best_pairs(out)?,
        }
        if let Some([job, partner]) = &self.next_pair {
            writeln!(out)?;
            paragraph(out, "", &format!("The pair most worth measuring next is {job} with {partner}."))?;
        }
        assumptions(out, &self.assumptions)
    }
}

impl Colocation {
    fn assignment(&self, out: &mut Formatter, total: f64, unshared: f64) -> fmt::Result {
        let verdict = match total / unshared - 1.0 {
            gain @ 0.005.. => format!("{} more than if they took turns", percent(gain)),
            loss @ ..-0.005 => format!("{} less than if they took turns, which ends sooner", percent(-loss)),
            _ => "as much as with no sharing".to_owned(),
        };
        paragraph(out, "", &format!("Placed as below, the jobs do the work of {total:.2} GPUs: {verdict}."))?;
        let mut lines: Vec<_> =
            self.assignment.iter().flat_map(|seated| seated.nodes.iter().map(move |it| (it, seated))).collect();
        lines.sort_by_key(|(place, _)| place.node);
        let width = lines.iter().map(|(place, _)| place.environment.len()).max().unwrap_or(0);
        for on_node in lines.chunk_by(|a, b| a.0.node == b.0.node) {
            writeln!(out, "\n# node {}", on_node[0].0.node)?;
            for (place, seated) in on_node {
                writeln!(
                    out,
                    "{:width$}  # {:>4}  {}",
                    place.environment,
                    percent(seated.speed),
                    printable(&seated.job).replace('\n', " ")
                )?;
            }
        }
        if !self.waiting.is_empty() {
            writeln!(out)?;
            paragraph(out, "", &format!("No room within the limits for {}.", self.waiting.join(", ")))?;
        }
        Ok(())
    }

    fn best_pairs(&self, out: &mut Formatter) -> fmt::Result {
        let (jobs, measured) =
            (self.jobs.len(), self.pairs.iter().filter(|pair| pair.source == Source::Measured).count());
        let both = (0..jobs).flat_map(|a| {
            (a + usize::from(jobs > 1)..jobs).map(move |b| [&self.pairs[a * jobs + b], &self.pairs[b * jobs + a]])
        });
        let mut both: Vec<_> = both.filter(|pair| pair[0].fits != Some(false)).collect();
        both.sort_by(|a, b| (b[0].speed + b[1].speed).total_cmp(&(a[0].speed + a[1].speed)));
        let lead = if both.is_empty() {
            "No two fit in one GPU."
        } else {
            "These share a GPU best; --gpus-per-node assigns them all."
        };
        paragraph(
            out,
            "",
            &format!("{}, with {measured} of {} speeds measured. {lead}", count(jobs, "job"), self.pairs.len()),
        )?;
        writeln!(out)?;
        let row = |pair: &Pair| {
            let (source, likely) = (
                format!("{:?}", pair.source).to_lowercase(),
                format!("{:.0} to {}", pair.low * 100.0, percent(pair.high)),
            );
            [pair.job.clone(), percent(pair.speed), if pair.low < pair.high { likely } else { String::new() }, source]
        };
        let rows = both
            .iter()
            .take(SHOWN_PAIRS)
            .enumerate()
            .flat_map(|(at, pair)| (at > 0).then(Default::default).into_iter().chain(pair.map(row)));
        table(out, ["<job", "speed", "likely", "<source"], rows)
    }
}
