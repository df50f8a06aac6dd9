//! A few figures of this rank's latest steps, which the job can read at any time without waiting.

use std::collections::VecDeque;
use std::sync::Arc;

use arc_swap::ArcSwap;
use marey_format::internal::{Nanos, Step, Table, Tables};

use crate::session::Session;
use crate::writer::Source;

const KEPT_STEPS: usize = 20;

/// Each figure with its name. One that is not known is left out.
pub(crate) type Figures = Arc<ArcSwap<Vec<(&'static str, f64)>>>;

pub(crate) struct LatestSteps {
    steps: VecDeque<Step>,
    figures: Figures,
}

impl LatestSteps {
    pub(crate) fn new(figures: Figures) -> Self {
        Self { steps: VecDeque::new(), figures }
    }

    /// Of the steps' time.
    fn share(&self, part: fn(&Step) -> Option<Nanos>) -> Option<f64> {
        let whole: Nanos = self.steps.iter().filter_map(|step| step.duration_ns).sum();
        let part: Nanos = self.steps.iter().map(part).sum::<Option<_>>()?;
        Some(part.0 as f64 / whole.0.max(1) as f64)
    }

    fn latest(&self, figure: fn(&Step) -> Option<i64>) -> Option<f64> {
        self.steps.iter().rev().find_map(figure).map(|value| value as f64)
    }
}

impl Source for LatestSteps {
    fn name(&self) -> &'static str {
        "latest steps"
    }

    fn inspect(&mut self, rows: &Tables, session: &Session) {
        if rows.steps.is_empty() {
            return;
        }
        self.steps.extend(rows.steps.rows().rev().take(KEPT_STEPS).rev());
        self.steps.drain(..self.steps.len().saturating_sub(KEPT_STEPS));
        let mut lengths: Vec<_> = self.steps.iter().filter_map(|step| step.duration_ns).collect();
        lengths.sort_unstable();
        let seconds = lengths.get(lengths.len().saturating_sub(1) / 2).map(|median| median.0.max(1) as f64 / 1e9);
        let figures = [
            ("step_seconds", seconds),
            ("samples_per_second", session.batch_size().zip(seconds).map(|(size, seconds)| size as f64 / seconds)),
            ("data_loading_share", self.share(|step| step.data_loading_ns)),
            ("gc_share", self.share(|step| step.gc_ns)),
            ("checkpoint_share", self.share(|step| step.checkpoint_ns)),
            ("run_queue_share", self.share(|step| step.run_queue_ns)),
            ("device_memory_bytes", self.latest(|step| step.memory_allocated_bytes)),
            ("device_peak_memory_bytes", self.latest(|step| step.memory_peak_bytes)),
            ("host_memory_bytes", self.latest(|step| step.resident_bytes)),
        ];
        self.figures.store(Arc::new(figures.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()));
    }
}
