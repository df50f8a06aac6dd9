//! The changes that a user can ask about, and the edits that stand for them.

use marey_format::internal::{Nanos, WarningKind, Warnings, matches};
use marey_graph::{Break, Cost, Edits, Job, query, ratio};

use super::fixed_kinds::fix_kinds;
use super::fixed_ranks::fix_ranks;
use crate::look::Steps;
use crate::model::Error;
use crate::rules::Context;

/// With more than this share of the transfers that the changes aim at unmatched, they are only partly priced.
const MOST_UNMATCHED: f64 = 0.1;

#[derive(Clone, Debug, Default)]
pub struct Changes {
    pub fixed_ranks: Vec<i32>,
    /// Kinds of bottleneck, each of which gets the fix that its rule proposes.
    pub fixed_kinds: Vec<String>,
    /// Patterns, each with a factor on the durations of the kernels, spans and collectives whose names fit it.
    pub scales: Vec<(String, f64)>,
    pub without_data_loading: bool,
    pub without_gc: bool,
    pub without_synchronisation: bool,
    pub without_breaks: Vec<Break>,
    /// How many times as fast all transfers are.
    pub transfer_speed: Option<f64>,
}

impl Changes {
    pub(super) fn only_fixes_ranks(&self) -> bool {
        self.lines().is_empty() && self.fixed_kinds.is_empty()
    }

    /// A line for each change but the fixed ranks.
    fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (pattern, factor) in &self.scales {
            lines.push(format!("whatever is named {pattern} takes {factor} times as long"));
        }
        if self.without_data_loading {
            lines.push("no time goes to loading data".to_owned());
        }
        if self.without_gc {
            lines.push("no time goes to collecting garbage".to_owned());
        }
        for kind in &self.without_breaks {
            let line = match kind {
                Break::Recompilation => "nothing is compiled again",
                Break::Compilation => "nothing is compiled for the first time after warm-up",
                Break::Checkpoint => "no checkpoint holds up training",
                Break::Evaluation => "no time goes to evaluation",
            };
            lines.push(line.to_owned());
        }
        if self.without_synchronisation {
            lines.push("the host never asks to wait for the device".to_owned());
        }
        if let Some(speed) = self.transfer_speed {
            lines.push(format!("transfers are {speed} times as fast"));
        }
        lines
    }

    /// The edits for all but the fixed ranks.
    fn edits(&self) -> Edits {
        let mut edits = Edits {
            scales: self.scales.clone(),
            removed_breaks: self.without_breaks.clone(),
            without_synchronisation: self.without_synchronisation,
            transfer_factor: self.transfer_speed.map(f64::recip),
            ..Edits::default()
        };
        if self.without_data_loading {
            edits.removed.push(Cost::DataLoading);
        }
        if self.without_gc {
            edits.removed.push(Cost::Gc);
        }
        edits
    }
}

/// The changes as they apply to one job.
pub(super) struct Plan {
    pub edits: Edits,
    /// What the edits assume, for the text.
    pub lines: Vec<String>,
    pub warnings: Warnings,
    /// The changes aim at collectives that could not be matched.
    pub is_partly_priced: bool,
    /// Some change is to what only full steps show.
    pub needs_operators: bool,
}

pub(super) fn plan_changes(context: &Context, asked: &Changes) -> Result<Plan, Error> {
    let mut edits = asked.edits();
    let mut warnings = context.job.warnings().clone();
    let mut lines = fix_ranks(context, &asked.fixed_ranks, &mut edits, &mut warnings)?;
    let seen_in = fix_kinds(context, &asked.fixed_kinds, &mut edits, &mut lines)?;
    let needs_operators = seen_in == Steps::WithOperators
        || !asked.scales.is_empty()
        || (asked.without_synchronisation && context.job.has_kernels());
    lines.extend(asked.lines());

    let is_partly_priced = aims_at_unmatched(context.job, asked);
    if is_partly_priced {
        let text = "communications that were not matched on all their ranks keep their time, since it may be waiting";
        warnings.add(WarningKind::UnmatchedCommunication, text);
    }
    Ok(Plan { edits, lines, warnings, is_partly_priced, needs_operators })
}

fn aims_at_unmatched(job: &Job, asked: &Changes) -> bool {
    if asked.transfer_speed.is_none() && asked.scales.is_empty() {
        return false;
    }
    let fits_a_pattern = |name: &str| asked.scales.iter().any(|(pattern, _)| matches(pattern, name));
    let mut aimed_at = Nanos(0);
    let mut unmatched = Nanos(0);
    for collective in query::collectives(job).filter(|collective| collective.is_steady) {
        let call = collective.first_call();
        let is_named = fits_a_pattern(&call.op) || call.kernel_name.as_deref().is_some_and(fits_a_pattern);
        if is_named || asked.transfer_speed.is_some() {
            aimed_at += collective.transfer;
            if !collective.is_matched {
                unmatched += collective.transfer;
            }
        }
    }
    ratio(unmatched, aimed_at) > MOST_UNMATCHED
}
