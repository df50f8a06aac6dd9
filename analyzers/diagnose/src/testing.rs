//! What the tests of rules are written with: a small job goes in, and what marey says of it comes out.
//!
//! A job is one program for each rank. `marey-sketch` lists the actions that programs are made of.

use marey_format::Trace;
use marey_format::internal::{Recording, Span, words};
use marey_sketch::change_rows;
use marey_sketch::gpu::{self, Witness};

use crate::{Selection, analyze, stragglers, summary_table};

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

/// Makes each `load` of a job an annotation with this name.
pub(crate) fn named(mut job: Vec<Recording>, annotation: &str) -> Vec<Recording> {
    for recording in &mut job {
        let name = recording.tables.names.intern(annotation);
        change_rows(&mut recording.tables.spans, |row| match row.kind {
            words::DATA_LOADING => Span { kind: words::ANNOTATION, name, ..row },
            _ => row,
        });
    }
    job
}

/// The text, the places, the evidence and the first words of advice of the bottleneck of this kind, or `none`.
pub(crate) fn bottleneck(kind: &str, job: Vec<Recording>) -> String {
    let analysis = analyze(&Trace::from_recordings(job), &Selection::default()).unwrap();
    let Some(found) = analysis.bottlenecks.into_iter().find(|bottleneck| bottleneck.kind == kind) else {
        return "none".to_owned();
    };
    let mut lines = vec![found.text];
    lines.extend(found.places.iter().map(|place| format!("at {}", place.in_words())));
    lines.extend(found.evidence.iter().map(|evidence| format!("- {}", evidence.text)));
    lines.push(format!("try: {}", found.advice.split(". ").next().unwrap()));
    lines.join("\n")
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

/// The text of a table of the summary, by its usual keys.
pub(crate) fn table(name: &str, job: Vec<Recording>) -> String {
    let text = summary_table(&Trace::from_recordings(job), &Selection::default(), name, None).unwrap().to_string();
    text.lines().map(|line| format!("{}\n", line.trim_start())).collect()
}
