//! What the tests of rules are written with: a small job goes in, and what marey says of it comes out.
//!
//! A job is one program for each rank. `marey-sketch` lists the actions that programs are made of.

use marey_format::Trace;
use marey_format::internal::Recording;
use marey_sketch::gpu::{self, Witness};

use crate::{Selection, analyze, stragglers};

/// One of warm-up, and ten steady ones.
const STEPS: i64 = 11;

/// A job on Gloo, with a program such as `load 5, work 20, all_reduce 2`.
pub(crate) fn on_cpus(programs: &[&str]) -> Vec<Recording> {
    marey_sketch::record(programs.len(), STEPS, true, |rank, _| programs[rank].to_owned())
}

/// A job on GPUs, with a program such as `kernels 40 0.5, all_reduce 3, wait, sync`.
pub(crate) fn on_gpus(programs: &[&str]) -> Vec<Recording> {
    gpu::record(programs.len(), STEPS, Witness::Full, |rank, _| programs[rank].to_owned())
}

/// The text of the bottleneck of this kind, or `none`.
pub(crate) fn bottleneck(kind: &str, job: Vec<Recording>) -> String {
    let analysis = analyze(&Trace::from_recordings(job), &Selection::default()).unwrap();
    let found = analysis.bottlenecks.into_iter().find(|bottleneck| bottleneck.kind == kind);
    found.map_or("none".to_owned(), |bottleneck| bottleneck.text)
}

/// Each finding's cause, text and evidence, or `none`.
pub(crate) fn findings(job: Vec<Recording>) -> String {
    let result = stragglers(&Trace::from_recordings(job), &Selection::default()).unwrap();
    let mut lines = Vec::new();
    for finding in result.findings {
        lines.push(format!("{}: {}", finding.cause, finding.text));
        lines.extend(finding.evidence.iter().map(|evidence| format!("- {}", evidence.text)));
    }
    if lines.is_empty() { "none".to_owned() } else { lines.join("\n") }
}
