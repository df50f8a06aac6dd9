//! Whether the code became slower by more than a threshold. A slower run alone does not show that.
//!
//! A busy machine shows as time in the run queue, which a replay takes out. A slower one shows in the work that both
//! sides do alike (`slowness`): it slows every operator, where a change of code slows some or adds others. `discount`
//! takes off each step what the machine could explain, and `repeats` asks whether repeated runs rule the machine out.
//!
//! Operators and kernels that both sides run measure the speed of each rank's host and device, with an allowance for
//! larger inputs. The run after is scaled to the speed of the run before, with every doubt in its favour, and its
//! transfers count only as far as it has more calls or bytes. What remains is the code's, and fails the gate if its
//! whole interval is over the threshold. Storage is taken as part of the job: a loader or a checkpoint that is slower
//! while the rest is not fails the gate.

mod discount;
mod repeats;
mod slowness;

use super::noise::{Figure, Percentages};
use super::result::Gate;
use super::runs::Sides;
use discount::compare_without_machine;
use repeats::Repeats;

pub(super) struct Decision {
    pub gate: Gate,
    pub reason: String,
}

/// The median and the mean must both pass, and either can fail. `threshold` is in percent.
pub(super) fn decide(sides: &Sides, threshold: f64) -> Decision {
    let repeats = Repeats::judge(sides);
    let mut figures = [Evidence::gather(sides, Figure::Median), Evidence::gather(sides, Figure::Mean)];
    // The reason speaks of the figure that is more surely slower.
    figures.sort_by(|first, second| second.measured.low.total_cmp(&first.measured.low));
    if let Some(reason) = figures.iter().find_map(|evidence| evidence.reason_to_fail(threshold, repeats)) {
        return Decision { gate: Gate::Failed, reason };
    }
    if let Some(doubt) = figures.iter().find_map(|evidence| evidence.reason_to_doubt(threshold)) {
        return Decision { gate: Gate::Inconclusive, reason: format!("{doubt}; {}", repeats.advice()) };
    }
    let reason = format!("neither the median nor the mean step is over {threshold}% slower");
    Decision { gate: Gate::Passed, reason }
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

impl Evidence {
    fn gather(sides: &Sides, figure: Figure) -> Self {
        Self {
            figure,
            measured: sides.compare_steps(figure).percentages(),
            quiet: sides.compare_quiet_steps(figure).percentages(),
            code: compare_without_machine(sides, figure).percentages(),
        }
    }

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
