//! Reads what is compared of each run: its steps, what they were spent on, its setup, and what it shows of its machine.
//!
//! Only this folder reads traces and replays jobs. It does not know what counts as a change.

mod one_run;
mod quiet;
mod setup;
mod spending;
mod workload;

use super::noise::{Comparison, Figure, Samples, compare};
use super::result::Difference;
pub(super) use one_run::{FEWEST_STEPS, Run};
pub(super) use quiet::QuietStep;
use setup::Setup;
pub(super) use spending::{COMMUNICATION, Section, Spent};
pub(super) use workload::{BETWEEN_OPERATORS, Probe, Probes};

/// The runs of both sides.
pub(super) struct Sides {
    pub before: Vec<Run>,
    pub after: Vec<Run>,
}

impl Sides {
    pub(super) fn all_runs(&self) -> impl Iterator<Item = &Run> {
        self.before.iter().chain(&self.after)
    }

    /// Compares the steps as they were measured.
    pub(super) fn compare_steps(&self, figure: Figure) -> Comparison {
        self.compare(figure, |run| run.durations(figure))
    }

    /// Compares the steps as they would have been with CPUs to themselves.
    pub(super) fn compare_quiet_steps(&self, figure: Figure) -> Comparison {
        self.compare(figure, |run| run.quiet_samples(figure, |step| step.duration))
    }

    pub(super) fn setup_differences(&self) -> Vec<Difference> {
        setup::differences(&merged_setup(&self.before), &merged_setup(&self.after))
    }

    fn compare(&self, figure: Figure, samples: impl Fn(&Run) -> Samples) -> Comparison {
        let before: Vec<Samples> = self.before.iter().map(&samples).collect();
        let after: Vec<Samples> = self.after.iter().map(&samples).collect();
        compare(&before, &after, figure)
    }
}

fn merged_setup(runs: &[Run]) -> Setup {
    let mut setup = Setup::default();
    for run in runs {
        setup.merge(&run.setup);
    }
    setup
}
