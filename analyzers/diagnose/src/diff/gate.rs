//! Whether the code became slower by more than a threshold. A slower run alone does not show that.

use serde::Serialize;

use super::interval::{Figure, Percentages};
use super::machine::{without_machine, without_run_queue};
use super::run::{Run, compare_steps};

/// With fewer runs on a side, a slow spell of the machine too often falls on that side alone.
const FEWEST_REPEATS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Gate {
    Passed,
    Failed,
    Inconclusive,
}

pub(super) struct Decision {
    pub gate: Gate,
    pub reason: String,
}

/// The change in one figure of the steps, seen in three ways.
struct Evidence {
    figure: Figure,
    measured: Percentages,
    /// With no time in the run queue.
    quiet: Percentages,
    /// With all taken off that the machine could explain.
    code: Percentages,
}

/// Whether the runs were repeated in a way that shows how much machines differ.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Repeats {
    TooFew,
    NotInTurn,
    OnOtherMachines,
    InTurn,
}

/// The median and the mean must both pass, and either can fail.
pub(super) fn decide(before: &[Run], after: &[Run], threshold: f64) -> Decision {
    let repeats = Repeats::between(before, after);
    let mut evidence = [Figure::Median, Figure::Mean].map(|figure| Evidence {
        figure,
        measured: compare_steps(before, after, figure).percentages(),
        quiet: without_run_queue(before, after, figure).percentages(),
        code: without_machine(before, after, figure).percentages(),
    });
    // The reason speaks of the figure that is more surely slower.
    evidence.sort_by(|first, second| second.measured.low.total_cmp(&first.measured.low));
    if let Some(reason) = evidence.iter().find_map(|it| it.reason_to_fail(threshold, repeats)) {
        return Decision { gate: Gate::Failed, reason };
    }
    if let Some(doubt) = evidence.iter().find_map(|it| it.reason_to_doubt(threshold)) {
        return Decision { gate: Gate::Inconclusive, reason: format!("{doubt}; {}", repeats.advice()) };
    }
    let reason = format!("neither the median nor the mean step is over {threshold}% slower");
    Decision { gate: Gate::Passed, reason }
}

impl Evidence {
    fn reason_to_fail(&self, threshold: f64, repeats: Repeats) -> Option<String> {
        if self.measured.change <= threshold {
            return None;
        }
        let slower = format!("the {} step is over {threshold}% slower", self.figure.name());
        if self.code.low > threshold {
            return Some(format!("{slower}, and a slower or busier machine does not explain it"));
        }
        // Other programs may crowd one side's runs by chance, so the run queue alone is never held against the code.
        let is_repeated = self.quiet.change > threshold && self.measured.low.max(self.quiet.low) > threshold;
        if repeats == Repeats::InTurn && is_repeated {
            return Some(format!("{slower}, beyond what runs of one job differ by"));
        }
        None
    }

    fn reason_to_doubt(&self, threshold: f64) -> Option<String> {
        let Self { measured, quiet, code, .. } = self;
        let figure = self.figure.name();
        if measured.low > threshold {
            let change = measured.change;
            return Some(format!(
                "the {figure} step is {change:.1}% slower, but a slower or busier machine would look the same"
            ));
        }
        if measured.change <= threshold && quiet.low.max(code.change) > threshold {
            return Some(format!("a faster or less busy machine may hide that the {figure} step became slower"));
        }
        let is_ruled_out = measured.high <= threshold || (measured.change <= threshold && quiet.high <= threshold);
        if !is_ruled_out {
            let high = measured.high;
            return Some(format!("the steps vary so much that the {figure} step may be up to {high:.1}% slower"));
        }
        None
    }
}

impl Repeats {
    fn between(before: &[Run], after: &[Run]) -> Self {
        if before.len().min(after.len()) < FEWEST_REPEATS {
            return Self::TooFew;
        }
        let all_precede = |first: &[Run], second: &[Run]| {
            first.iter().map(|run| run.began).max() < second.iter().map(|run| run.began).min()
        };
        if all_precede(before, after) || all_precede(after, before) {
            return Self::NotInTurn;
        }
        let keeps_to_one_machine = |runs: &[Run]| runs.iter().all(|run| run.setup.has_machine_of(&runs[0].setup));
        if keeps_to_one_machine(before)
            && keeps_to_one_machine(after)
            && !before[0].setup.has_machine_of(&after[0].setup)
        {
            return Self::OnOtherMachines;
        }
        Self::InTurn
    }

    fn advice(self) -> &'static str {
        match self {
            Self::TooFew => "record three runs of each side in turn, and add them with --also-before and --also-after",
            Self::NotInTurn => "all runs of one side came before those of the other, so record them in turn",
            Self::OnOtherMachines => "each side has a machine of its own, so record both on the same one",
            Self::InTurn => "record more runs, use a quieter machine, or raise the threshold",
        }
    }
}
