//! The paths of many steps, found in parallel and made independent of the job.

use std::sync::Arc;

use marey_graph::{Error, Job, JobStepIndex, RankNumber, SegmentLabel, TimeKind, length, query};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::result::{Label, Segment, StepPath};

pub(crate) fn selected_paths(job: &Job) -> Result<Vec<StepPath>, Error> {
    let selected: Vec<_> = job.steps().keys().filter(|&step| job.step(step).selected).collect();
    selected.par_iter().map_init(Labels::default, |labels, &step| step_path(job, step, labels)).collect()
}

fn step_path(job: &Job, index: JobStepIndex, labels: &mut Labels) -> Result<StepPath, Error> {
    let found = query::critical_path(job, index)?;
    let mut segments = Vec::with_capacity(found.len());
    for segment in found {
        segments.push(Segment { label: labels.share(segment.label), start_ns: segment.start, end_ns: segment.end });
    }
    let step = job.step(index);
    let duration_ns = length(&job.baseline().step_time(index));
    Ok(StepPath { step: step.number, warm_up: step.warm_up, duration_ns, segments, steady: step.steady })
}

/// The labels that one thread has made so far.
#[derive(Default)]
struct Labels(FxHashMap<LabelKey, Arc<Label>>);

#[derive(PartialEq, Eq, Hash)]
struct LabelKey {
    rank: RankNumber,
    device: Option<i32>,
    kind: TimeKind,
    /// The address and length of each name. Equal names of one recording are the same text in memory, which spares
    /// hashing them.
    names: [Option<(usize, usize)>; 3],
}

impl Labels {
    fn share(&mut self, SegmentLabel { rank, kind, device, name, operator, module }: SegmentLabel) -> Arc<Label> {
        let names = [Some(name), operator, module].map(|name| name.map(|name| (name.as_ptr().addr(), name.len())));
        let make = || {
            let operator = operator.map(str::to_owned);
            let module = module.map(str::to_owned);
            Arc::new(Label { rank, device, kind, name: name.to_owned(), operator, module })
        };
        self.0.entry(LabelKey { rank, device, kind, names }).or_insert_with(make).clone()
    }
}
