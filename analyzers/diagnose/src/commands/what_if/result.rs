//! What `marey what-if` answers, as JSON and as text.

use std::fmt::{self, Display, Formatter};

use marey_format::internal::{Nanos, Warnings};
use marey_graph::{RankNumber, share};
use marey_text::{from_to, numbered, paragraph, time};
use serde::Serialize;

#[derive(Debug, Default, Serialize)]
pub struct WhatIf {
    pub fixed_ranks: Vec<RankNumber>,
    /// These two are medians over the steady steps.
    pub measured_step_ns: Nanos,
    pub predicted_step_ns: Nanos,
    /// These two are means over the steady steps. With a pattern, or a break removed, steps with a break count too.
    pub measured_mean_step_ns: Nanos,
    pub predicted_mean_step_ns: Nanos,
    /// The difference of the means.
    pub gain_ns: Nanos,
    /// The trace may lack waits between streams, so the step can take longer than predicted, but not less long.
    pub is_best_case: bool,
    #[serde(flatten)]
    pub warnings: Warnings,
    /// What the prediction assumes.
    #[serde(skip)]
    pub(super) lines: Vec<String>,
    #[serde(skip)]
    pub(super) only_fixes_ranks: bool,
    /// The changes aim at collectives that could not be matched.
    #[serde(skip)]
    pub(super) is_partly_priced: bool,
}

impl Display for WhatIf {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        if self.only_fixes_ranks && self.fixed_ranks.is_empty() {
            return writeln!(out, "With nothing changed, the median step takes {}.", time(self.predicted_step_ns));
        }
        let mut text = self.outcome();
        if self.is_partly_priced && self.gain_ns != Nanos(0) {
            text += " That is only the part that can be priced.";
        }
        if self.is_best_case {
            text += " That is the best case, since the trace does not show every wait between GPU streams.";
        }
        paragraph(out, "", &text)?;
        for line in &self.lines {
            paragraph(out, "  - ", line)?;
        }
        Ok(())
    }
}

impl WhatIf {
    fn outcome(&self) -> String {
        let subject = if self.only_fixes_ranks {
            format!("Fixing {}", numbered("rank", &self.fixed_ranks))
        } else {
            "This".to_owned()
        };
        let gain = self.gain_ns;
        let median_now = time(self.measured_step_ns);
        let medians = from_to(self.measured_step_ns, self.predicted_step_ns);
        let means = from_to(self.measured_mean_step_ns, self.predicted_mean_step_ns);
        // What happens in only some steps hardly moves the median.
        let is_mostly_in_mean = gain > share(self.measured_step_ns - self.predicted_step_ns, 2.0);

        if gain == Nanos(0) && self.is_partly_priced {
            format!("The trace cannot tell what this gains; record all ranks. The median step takes {median_now}.")
        } else if gain == Nanos(0) {
            format!("{subject} gains nothing. The median step takes {median_now}.")
        } else if gain < Nanos(0) {
            format!("{subject} takes the median step {medians}, and costs {} a step on average.", time(Nanos(0) - gain))
        } else if !is_mostly_in_mean {
            format!("{subject} takes the median step {medians}, and gains {} a step on average.", time(gain))
        } else if median_now == time(self.predicted_step_ns) {
            format!("{subject} takes the mean step {means}. The median step stays at {median_now}.")
        } else {
            format!("{subject} takes the mean step {means}, and the median step {medians}.")
        }
    }
}
