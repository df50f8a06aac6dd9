//! An analysis as text.

use std::cmp::Reverse;
use std::fmt::{self, Display, Formatter};

use marey_graph::{TimeKind, ratio};
use marey_text::{count, numbered, paragraph, percent, table, time, with_prefix};

use super::result::Analysis;
use crate::commands::stragglers::write_waiting;
use crate::history::timing_steps;
use crate::model::{Efficiency, write_cards};
use crate::verdict::LEADING_FIXES;

const SHOWN_RANKS: usize = 4;
/// A smaller share of the path would be shown as 0%.
const LEAST_SHARE: f64 = 0.005;

impl Display for Analysis {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        if self.steps.is_empty() {
            return write_cards(out, &self.memory.cards());
        }
        write_cards(out, &self.cards())?;
        if self.unshown_changes() > 0 {
            writeln!(out, "--all shows {}.", count(self.unshown_changes(), "earlier change"))?;
        }
        if let Some(wall_time) = &self.wall_time {
            wall_time.write_losses(out)?;
        }
        writeln!(out)?;
        paragraph(out, "", &steps_in_words(self))?;
        table(out, ["time", "share", "<kind"], path_rows(self))?;
        if let Some(text) = efficiency_in_words(&self.efficiency) {
            writeln!(out)?;
            paragraph(out, "", &text)?;
        }
        write_waiting(out, &self.stragglers, SHOWN_RANKS)?;
        let kinds = kinds_by_gain(self);
        if !kinds.is_empty() {
            writeln!(out)?;
            paragraph(out, "More: ", &format!("marey explain {}", kinds.join(" ")))?;
        }
        Ok(())
    }
}

/// The causes of the findings and the kinds of the bottlenecks, each once, for the fixes that gain most.
fn kinds_by_gain(analysis: &Analysis) -> Vec<&'static str> {
    let mut fixes: Vec<_> = analysis.stragglers.findings.iter().map(|found| (found.gain_ns, found.cause)).collect();
    fixes.extend(analysis.bottlenecks.iter().map(|found| (found.gain_ns, found.kind)));
    fixes.sort_by_key(|&(gain, _)| Reverse(gain));
    if !analysis.shows_all {
        fixes.truncate(LEADING_FIXES);
    }
    let mut kinds = Vec::new();
    for (_, kind) in fixes {
        if !kinds.contains(&kind) {
            kinds.push(kind);
        }
    }
    kinds
}

fn steps_in_words(analysis: &Analysis) -> String {
    let steady = analysis.steps.iter().filter(|step| step.steady).count();
    let timing = timing_steps(&analysis.steps).count();
    let counted = count(timing, if timing < steady { "light step" } else { "step" });
    let mut text = format!("The median step takes {}, over {counted}", time(analysis.measured_step_ns));
    if !analysis.warm_up_steps.is_empty() {
        text += &format!(" (left out as warm-up: {})", numbered("step", &analysis.warm_up_steps));
    }
    if let Some(wall_time) = &analysis.wall_time
        && wall_time.step_count > 1
    {
        let which = match wall_time.step_count {
            all if all == timing => "Their mean is".to_owned(),
            all => format!("Over all {all} steps after warm-up the mean is"),
        };
        let mean = time(wall_time.mean_step_ns);
        text += &format!(". {which} {mean}, and the 99th percentile {}", time(wall_time.p99_step_ns));
    }
    match analysis.recording_cost_ns {
        Some(cost) if ratio(cost, analysis.measured_step_ns) >= LEAST_SHARE => {
            text += &format!(". Recording in full added about {} to a step", time(cost));
        }
        Some(_) => text += ". Full steps took no longer than light ones",
        None => {}
    }
    match analysis.steps_on_path {
        1 if steady == 1 => format!("{text}. Its critical path:"),
        all if all == steady => format!("{text}. The critical path, averaged over the steady steps:"),
        some => format!("{text}. The critical path, averaged over {some} steady steps from all over the run:"),
    }
}

fn efficiency_in_words(efficiency: &Efficiency) -> Option<String> {
    let mut parts = Vec::new();
    parts.extend(efficiency.flops_per_step.map(|flops| format!("{} a step", with_prefix(flops, "FLOP"))));
    parts.extend(efficiency.mfu.map(|mfu| format!("an MFU of {:.1}%", mfu * 100.0)));
    parts.extend(efficiency.samples_per_second.map(|rate| format!("{rate:.0} samples a second")));
    parts.extend(efficiency.tokens_per_second.map(|rate| format!("{rate:.0} tokens a second")));
    (!parts.is_empty()).then(|| format!("On one rank: {}.", parts.join(", ")))
}

fn path_rows(analysis: &Analysis) -> Vec<[String; 3]> {
    let whole = analysis.path.iter().map(|part| part.duration_ns).sum();
    let mut rows = Vec::new();
    for part in &analysis.path {
        let share = ratio(part.duration_ns, whole);
        let mut kind = part.kind.in_words().to_owned();
        if part.kind == TimeKind::Untraced && analysis.has_light_steps {
            kind += " (light steps record no operators)";
        }
        if share >= LEAST_SHARE {
            rows.push([time(part.duration_ns), percent(share), kind]);
        }
    }
    rows
}
