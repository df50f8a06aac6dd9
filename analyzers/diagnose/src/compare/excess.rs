//! How much more than some baseline a rank spends, step by step.

use marey_format::internal::Nanos;
use marey_graph::{PerStep, SteadyIndex, ratio};

use super::thresholds::FEWEST_STEPS;

pub(super) struct Excess {
    /// The steps in which the rank spends clearly more.
    pub behind: Vec<SteadyIndex>,
    step_count: usize,
    /// These two are over the steps in which it is behind.
    total: Nanos,
    largest: Nanos,
    /// The total by which it spends clearly less, in other steps.
    lead: Nanos,
}

impl Excess {
    /// A difference of less than `least` counts for nothing.
    pub(super) fn new(own: &PerStep, baseline: &PerStep, least: Nanos) -> Self {
        let zero = Nanos(0);
        let mut excess = Self { behind: Vec::new(), step_count: own.len(), total: zero, largest: zero, lead: zero };
        for step in own.keys() {
            let more = own[step] - baseline[step];
            let less = baseline[step] - own[step];
            if more >= least {
                excess.behind.push(step);
                excess.total += more;
                excess.largest = excess.largest.max(more);
            } else if less >= least {
                excess.lead += less;
            }
        }
        excess
    }

    /// The mean per step. It is zero if one step holds most of it, since what happened once is no straggler.
    pub(super) fn recurring(&self) -> Nanos {
        let is_one_off = self.step_count >= FEWEST_STEPS && ratio(self.largest, self.total) > 2.0 / 3.0;
        if is_one_off { Nanos(0) } else { Nanos(self.total.0 / self.step_count as i64) }
    }

    /// The mean over the steps in which the rank is behind.
    pub(super) fn usual_size(&self) -> Nanos {
        Nanos(self.total.0 / self.behind.len().max(1) as i64)
    }

    /// In nine of ten steps, of at least ten.
    pub(super) fn is_in_nearly_every_step(&self) -> bool {
        self.step_count >= 10 && self.behind.len() * 10 >= self.step_count * 9
    }

    /// Whether the rank is seldom ahead. Noise goes both ways.
    pub(super) fn is_one_sided(&self) -> bool {
        ratio(self.lead, self.total) <= 0.25
    }
}
