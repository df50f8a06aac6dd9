//! How a rank's own time depends on its batch, from all the sizes at which that rank was recorded.

use std::collections::BTreeMap;

use marey_graph::RankNumber;

use super::batch_line::{Line, Point};
use crate::base::{Quantity, Time};
use crate::measure::{Run, Worker};

/// By rank, the recordings that give a batch size.
pub(crate) struct History<'a>(BTreeMap<RankNumber, Vec<&'a Worker>>);

/// The parts of a rank's [`crate::measure::Load`] that depend on the batch, for one pass.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Curves {
    pub variable: Line<Time>,
    pub loading: Line<Time>,
}

impl<'a> History<'a> {
    pub(crate) fn new<'trace: 'a>(runs: impl IntoIterator<Item = &'a Run<'trace>>) -> Self {
        let mut by_rank = BTreeMap::<_, Vec<_>>::new();
        for worker in runs.into_iter().flat_map(Run::steady_workers) {
            if worker.batch_size.is_some() {
                by_rank.entry(worker.rank).or_default().push(worker);
            }
        }
        Self(by_rank)
    }

    /// For passes of about so many samples.
    pub(crate) fn curves(&self, worker: &Worker, samples: f64) -> Curves {
        let variable = self.line(worker, samples, |other| Some(other.load.variable / other.load.passes as f64));
        let loading = self.line(worker, samples, |other| Some(other.load.loading / other.load.passes as f64));
        Curves { variable: variable.unless_flat(), loading }
    }

    /// Through the recordings of this worker's rank on the same kind of GPU. `cost` is that of one pass.
    pub(super) fn line<Q: Quantity>(
        &self,
        worker: &Worker,
        samples: f64,
        cost: impl Fn(&Worker) -> Option<Q>,
    ) -> Line<Q> {
        let recordings = self.0.get(&worker.rank).map_or(std::slice::from_ref(&worker), Vec::as_slice);
        let mut points = Vec::new();
        for recording in recordings.iter().filter(|other| other.gpu_name() == worker.gpu_name()) {
            if let Some(cost) = cost(recording) {
                points.push(Point { samples: recording.pass_size(), cost });
            }
        }
        Line::near(samples, &points)
    }
}
