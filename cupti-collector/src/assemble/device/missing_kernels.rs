//! Notices steps whose kernels CUPTI did not report.
//!
//! Any client of CUPTI can turn kernel records off for all, without a subscription and without a sign. Calls and
//! fences then still come, so the buffers look healthy.

use std::collections::BTreeMap;

use marey_format::internal::{Nanos, RankTime};
use marey_format::stored::MISSING_KERNELS;

use crate::assemble::host::steps::Stretch;
use crate::assemble::output::Output;
use crate::assemble::urgency::Urgency;

/// A step is judged once its kernels have had this long to arrive.
const ARRIVAL_TIME: Nanos = Nanos::from_millis(60_000);
/// Fewer are normal: the steps at either end of a loan to torch.profiler have only some of their kernels.
const STEPS_IN_A_ROW: u32 = 3;
/// A launch may be reported twice, by the runtime and by the driver.
const MAX_LAUNCHES_PER_KERNEL: u64 = 2;

#[derive(Default)]
pub(crate) struct MissingKernels {
    steps: BTreeMap<i64, Counts>,
    lacking_in_a_row: u32,
}

struct Counts {
    stretch: Stretch,
    launches: u64,
    kernels: u64,
}

impl MissingKernels {
    /// Steps are judged only if CUPTI reported something of them.
    #[inline]
    pub(crate) fn count(&mut self, stretch: Stretch, launches: u64, kernels: u64) {
        let Some(step) = stretch.step().filter(|_| stretch.is_traced()) else { return };
        let counts = self.steps.entry(step).or_insert(Counts { stretch, launches: 0, kernels: 0 });
        counts.launches += launches;
        counts.kernels += kernels;
    }

    pub(crate) fn judge(&mut self, now: RankTime, urgency: Urgency, output: &mut Output) {
        // The latest step may not be over. At the end of a recording it is only what followed the last mark.
        while self.steps.len() > 1 {
            let next_start = self.steps.values().nth(1).map_or(now, |next| next.stretch.start);
            if urgency != Urgency::Closing && now - next_start < ARRIVAL_TIME {
                return;
            }
            let Some((_, counts)) = self.steps.pop_first() else { return };
            let is_lacking = counts.launches > counts.kernels * MAX_LAUNCHES_PER_KERNEL;
            self.lacking_in_a_row = if is_lacking { self.lacking_in_a_row + 1 } else { 0 };
            if self.lacking_in_a_row == STEPS_IN_A_ROW {
                output.warnings.insert(MISSING_KERNELS);
            }
        }
    }
}
