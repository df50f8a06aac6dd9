//! A comparison as text.

use std::fmt::{self, Display, Formatter};

use marey_format::internal::Nanos;
use marey_text::{from_to, keep_start, paragraph, readable, table, time};

use super::{Change, Diff, Gate, Trend};

const SHOWN: usize = 5;
const NAME_WIDTH: usize = 30;

impl Display for Diff {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        paragraph(out, "", &self.headline())?;
        if let Some((gate, reason)) = self.gate.zip(self.gate_reason.as_ref()) {
            let sentence = match gate {
                Gate::Passed => format!("The gate passes: {reason}."),
                Gate::Failed => format!("The gate fails: {reason}."),
                // The headline has the reason.
                Gate::Inconclusive if self.verdict == Trend::Inconclusive => "The gate cannot decide.".to_owned(),
                Gate::Inconclusive => format!("The gate cannot decide: {reason}."),
            };
            writeln!(out)?;
            paragraph(out, "", &sentence)?;
        }
        section(out, "<kind", &self.kinds)?;
        section(out, "<annotation", &self.annotations)?;
        section(out, "<operator, own host time", &self.operators)?;
        section(out, "<kernel", &self.kernels)?;
        section(out, "<collective", &self.collectives)?;
        if !self.setup.is_empty() {
            writeln!(out, "\nThe runs differ in:")?;
        }
        self.setup.iter().try_for_each(|difference| paragraph(out, "  - ", &difference.to_string()))
    }
}

impl Diff {
    fn headline(&self) -> String {
        let verdict = match self.verdict {
            Trend::Slower => "Slower".to_owned(),
            Trend::Faster => "Faster".to_owned(),
            Trend::WithinNoise => "Within noise".to_owned(),
            Trend::Inconclusive => format!("Inconclusive, because {}", self.reason.as_deref().unwrap_or_default()),
        };
        let median = from_to(self.before_step_ns, self.after_step_ns);
        let mut text = format!("{verdict}. The median step went {median}, {:+.1}%", self.change_percent);
        if let Some((low, high)) = self.low_percent.zip(self.high_percent) {
            let (before, after) = (self.before_steps, self.after_steps);
            let runs = match (self.before_runs, self.after_runs) {
                (1, 1) => String::new(),
                (before, after) => format!(" in {before} and {after} runs"),
            };
            text += &format!(" (90% interval {low:+.1}% to {high:+.1}%, from {before} and {after} steps{runs})");
        }
        let mean = from_to(self.before_mean_step_ns, self.after_mean_step_ns);
        text += &format!(". The mean step, which counts every pause, went {mean}, {:+.1}%", self.mean_change_percent);
        if let Some((low, high)) = self.mean_low_percent.zip(self.mean_high_percent) {
            text += &format!(" ({low:+.1}% to {high:+.1}%)");
        }
        let agrees = |kind: &&Change| match self.verdict {
            Trend::Slower => kind.change_ns.0 > 0,
            Trend::Faster => kind.change_ns.0 < 0,
            Trend::WithinNoise | Trend::Inconclusive => true,
        };
        if let Some(kind) = self.kinds.iter().find(agrees).filter(|kind| kind.significant == Some(true)) {
            let (name, step) = (kind.name.replace('_', " "), from_to(kind.before_ns, kind.after_ns));
            let rank = kind.rank.map_or(String::new(), |rank| format!(" on rank {rank}"));
            text += &format!(". The largest change is in {name}{rank}, {step} in the mean step");
        }
        text + "."
    }
}

/// What changed beyond noise, or the largest changes if noise is unknown.
fn section(out: &mut Formatter, title: &str, changes: &[Change]) -> fmt::Result {
    let listed: Vec<_> = changes.iter().filter(|it| it.significant != Some(false) && it.change_ns.0 != 0).collect();
    if listed.is_empty() {
        return Ok(());
    }
    let row = |change: &&Change| {
        let sign = if change.change_ns.0 > 0 { "+" } else { "" };
        let noise = change.high_ns.map_or("?".to_owned(), |high: Nanos| time(high - change.change_ns));
        let rank = change.rank.map_or(String::new(), |rank| format!(" (rank {rank})"));
        let calls = change.before_calls.zip(change.after_calls).filter(|(before, after)| (before - after).abs() >= 0.5);
        [
            keep_start(&readable(&change.name), NAME_WIDTH - rank.len()) + &rank,
            time(change.before_ns),
            time(change.after_ns),
            format!("{sign}{}", time(change.change_ns)),
            noise,
            calls.map_or(String::new(), |(before, after)| format!("{:+.0}", after - before)),
        ]
    };
    let rows: Vec<_> = listed.iter().take(SHOWN).map(row).collect();
    let calls = if rows.iter().all(|row| row[5].is_empty()) { "" } else { "calls" };
    writeln!(out)?;
    table(out, [title, "before", "after", "change", "noise", calls], rows)?;
    if listed.len() > SHOWN {
        writeln!(out, "  and {} more; --json has them all", listed.len() - SHOWN)?;
    }
    Ok(())
}
