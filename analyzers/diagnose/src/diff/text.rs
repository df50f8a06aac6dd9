//! A comparison as text.

use std::fmt::{self, Display, Formatter};

use marey_format::internal::Nanos;
use marey_text::{from_to, keep_start, paragraph, readable, table, time};

use super::result::{Change, Diff, Difference, Gate, Trend, Turn};

const SHOWN_CHANGES: usize = 5;
const SHOWN_VALUES: usize = 4;
const NAME_WIDTH: usize = 30;

impl Display for Diff {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        paragraph(out, "", &headline(self))?;
        if let Some(sentence) = gate_sentence(self) {
            writeln!(out)?;
            paragraph(out, "", &sentence)?;
        }
        for text in [Turn::Gone, Turn::New].into_iter().filter_map(|turn| causes_in_words(self, turn)) {
            writeln!(out)?;
            paragraph(out, "", &text)?;
        }
        write_changes(out, "<kind", &self.kinds)?;
        write_changes(out, "<annotation", &self.annotations)?;
        write_changes(out, "<operator, own host time", &self.operators)?;
        write_changes(out, "<kernel", &self.kernels)?;
        write_changes(out, "<collective", &self.collectives)?;
        if !self.setup.is_empty() {
            writeln!(out, "\nThe runs differ in:")?;
        }
        for difference in &self.setup {
            paragraph(out, "  - ", &difference.to_string())?;
        }
        Ok(())
    }
}

fn headline(diff: &Diff) -> String {
    let verdict = match diff.verdict {
        Trend::Slower => {
            format!("Slower{}.", where_it_shows([diff.low_percent, diff.mean_low_percent], |low| low > 0.0))
        }
        Trend::Faster => {
            format!("Faster{}.", where_it_shows([diff.high_percent, diff.mean_high_percent], |high| high < 0.0))
        }
        Trend::WithinNoise => "Within noise.".to_owned(),
        Trend::Inconclusive => format!("Inconclusive, because {}.", diff.reason.as_deref().unwrap_or_default()),
    };
    let mut sentences = vec![verdict, median_sentence(diff), mean_sentence(diff)];
    sentences.extend(largest_change_sentence(diff));
    sentences.join(" ")
}

/// One of the two measures is enough for a verdict, which then must not read as a claim about the other.
fn where_it_shows(bounds_of_median_and_mean: [Option<f64>; 2], rules_out_noise: fn(f64) -> bool) -> &'static str {
    match bounds_of_median_and_mean.map(|bound| bound.is_some_and(rules_out_noise)) {
        [true, false] => " in the median step",
        [false, true] => " in the mean step",
        _ => "",
    }
}

fn median_sentence(diff: &Diff) -> String {
    let times = from_to(diff.before_step_ns, diff.after_step_ns);
    let mut text = format!("The median step went {times}, {:+.1}%", diff.change_percent);
    if let (Some(low), Some(high)) = (diff.low_percent, diff.high_percent) {
        let mut basis = format!("{} and {} steps", diff.before_steps, diff.after_steps);
        if diff.before_runs != 1 || diff.after_runs != 1 {
            basis += &format!(" in {} and {} runs", diff.before_runs, diff.after_runs);
        }
        text += &format!(" (90% interval {low:+.1}% to {high:+.1}%, from {basis})");
    }
    text + "."
}

fn mean_sentence(diff: &Diff) -> String {
    let times = from_to(diff.before_mean_step_ns, diff.after_mean_step_ns);
    let mut text = format!("The mean step, which counts every pause, went {times}, {:+.1}%", diff.mean_change_percent);
    if let (Some(low), Some(high)) = (diff.mean_low_percent, diff.mean_high_percent) {
        text += &format!(" ({low:+.1}% to {high:+.1}%)");
    }
    text + "."
}

/// Names the kind of time that changed most in the verdict's direction, unless that change may be noise.
fn largest_change_sentence(diff: &Diff) -> Option<String> {
    let largest = diff.kinds.iter().find(|kind| match diff.verdict {
        Trend::Slower => kind.change_ns > Nanos(0),
        Trend::Faster => kind.change_ns < Nanos(0),
        Trend::WithinNoise | Trend::Inconclusive => true,
    })?;
    if largest.significant != Some(true) {
        return None;
    }
    let name = largest.name.replace('_', " ");
    let rank = largest.rank.map_or(String::new(), |rank| format!(" on rank {rank}"));
    let times = from_to(largest.before_ns, largest.after_ns);
    Some(format!("The largest change is in {name}{rank}, {times} in the mean step."))
}

fn gate_sentence(diff: &Diff) -> Option<String> {
    let reason = diff.gate_reason.as_ref()?;
    Some(match diff.gate? {
        Gate::Passed => format!("The gate passes: {reason}."),
        Gate::Failed => format!("The gate fails: {reason}."),
        // The headline has the reason.
        Gate::Inconclusive if diff.verdict == Trend::Inconclusive => "The gate cannot decide.".to_owned(),
        Gate::Inconclusive => format!("The gate cannot decide: {reason}."),
    })
}

fn causes_in_words(diff: &Diff, turn: Turn) -> Option<String> {
    let mut causes = Vec::new();
    for cause in diff.causes.iter().filter(|cause| cause.turn == turn) {
        let function = cause.places.first().filter(|place| place.file.is_some());
        let place = function.map_or(String::new(), |place| format!(" in {}", readable(&place.name)));
        let priced = if turn == Turn::Gone { "whose fix was predicted to gain" } else { "which costs" };
        causes.push(format!("{}{place}, {priced} {} a step", cause.kind, time(cause.gain_ns)));
    }
    let lead = if turn == Turn::Gone { "Gone" } else { "New" };
    let change = diff.after_mean_step_ns - diff.before_mean_step_ns;
    let direction = if change > Nanos(0) { "grew" } else { "fell" };
    let real = format!("The mean step {direction} by {}.", time(Nanos(change.0.abs())));
    (!causes.is_empty()).then(|| format!("{lead}: {}. {real}", causes.join("; ")))
}

/// Lists what changed beyond noise, or the largest changes if the noise is unknown.
fn write_changes(out: &mut Formatter, title: &str, changes: &[Change]) -> fmt::Result {
    let is_listed = |change: &&Change| change.significant != Some(false) && change.change_ns != Nanos(0);
    let listed: Vec<&Change> = changes.iter().filter(is_listed).collect();
    if listed.is_empty() {
        return Ok(());
    }
    let shown = &listed[..listed.len().min(SHOWN_CHANGES)];
    let calls_title = if shown.iter().any(|change| added_calls(change).is_some()) { "calls" } else { "" };
    writeln!(out)?;
    table(out, [title, "before", "after", "change", "noise", calls_title], shown.iter().map(|change| row(change)))?;
    if listed.len() > shown.len() {
        writeln!(out, "  and {} more; --json has them all", listed.len() - shown.len())?;
    }
    Ok(())
}

fn row(change: &Change) -> [String; 6] {
    let rank = change.rank.map_or(String::new(), |rank| format!(" (rank {rank})"));
    let sign = if change.change_ns > Nanos(0) { "+" } else { "" };
    [
        keep_start(&readable(&change.name), NAME_WIDTH - rank.len()) + &rank,
        time(change.before_ns),
        time(change.after_ns),
        format!("{sign}{}", time(change.change_ns)),
        change.high_ns.map_or("?".to_owned(), |high| time(high - change.change_ns)),
        added_calls(change).map_or(String::new(), |calls| format!("{calls:+.0}")),
    ]
}

/// `None` if the calls per step changed by less than half a call.
fn added_calls(change: &Change) -> Option<f64> {
    let added = change.after_calls? - change.before_calls?;
    if added.abs() >= 0.5 { Some(added) } else { None }
}

impl Display for Difference {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let before = values_in_words(&self.before, &self.after);
        let after = values_in_words(&self.after, &self.before);
        write!(out, "{} ({before} before, {after} after)", self.name)
    }
}

/// Spells out a few of the values that the other side lacks, and counts the rest.
fn values_in_words(values: &[String], of_other_side: &[String]) -> String {
    let unshared = values.iter().filter(|value| !of_other_side.contains(value));
    let shown: Vec<&str> = unshared.take(SHOWN_VALUES).map(String::as_str).collect();
    let rest = values.len() - shown.len();
    if values.is_empty() {
        "not given".to_owned()
    } else if shown.is_empty() {
        format!("{rest} in common")
    } else if rest == 0 {
        shown.join(", ")
    } else {
        format!("{} and {rest} more", shown.join(", "))
    }
}
