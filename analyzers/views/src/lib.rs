//! The data behind the report's pictures: what is matched with what, folded into what, and in which order.
//!
//! The page only draws it, and decides what depends on pixels. `_analysis/page/types.js` in the Python package describes the
//! same JSON. This crate serves that page, and changes without notice.
#![forbid(unsafe_code)]

mod flow;
mod heat;
mod lateness;
mod overview;
mod rank_time;
mod rows;
mod scene;
mod step;
mod strategy;
mod tables;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io::{BufWriter, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use marey_diagnose::{Analysis, Error};
use marey_format::Trace;
use marey_graph::Selection;
use rayon::prelude::*;
use serde::Serialize;

use crate::overview::Overview;
use crate::scene::Scene;
use crate::step::{Extras, StepView};

/// Steps are drawn until either of these is reached.
const STEP_BYTES: usize = 4 << 20;
const MOST_STEPS: usize = 400;

/// Each part is gzipped JSON, so that the page unpacks only the step that it shows.
pub struct Report {
    pub overview: Vec<u8>,
    pub steps: Vec<(i64, Vec<u8>)>,
    pub warnings: Vec<String>,
    pub left_out: Vec<String>,
}

pub fn report(trace: &Trace, selection: &Selection) -> Result<Report, Error> {
    let (analysis, job, selection) = Analysis::with_job(trace, selection)?;
    let scene = Scene::of(&job, analysis);
    let wanted = steps_by_interest(&scene);
    let extras = Extras::of(&scene, &wanted)?;
    let (mut steps, mut bytes, mut notes) = (Vec::new(), 0, BTreeSet::new());
    // A fixed batch, so that the report does not depend on the machine.
    for batch in wanted.chunks(4) {
        let draw = |&step: &usize| {
            let view = StepView::of(&scene, &extras, step);
            (step, pack(&view), view.left_out)
        };
        for (step, packed, left_out) in batch.par_iter().map(draw).collect::<Vec<_>>() {
            bytes += packed.len();
            if steps.is_empty() || bytes <= STEP_BYTES {
                steps.push((step, packed));
                notes.extend(left_out);
            }
        }
        if bytes > STEP_BYTES {
            break;
        }
    }
    let drawn: Vec<_> = steps.iter().map(|&(step, _)| step).collect();
    let overview = Overview::of(&scene, &selection, &drawn, notes)?;
    Ok(Report {
        steps: steps.into_iter().map(|(step, packed)| (job.steps[step].number, packed)).collect(),
        overview: pack(&overview),
        warnings: overview.analysis.stragglers.warnings.texts(),
        left_out: overview.left_out,
    })
}

/// Indices into [`Job::steps`]. The report opens on the first.
fn steps_by_interest(scene: &Scene) -> Vec<usize> {
    let steps = &scene.job.steps;
    let mut slowest = scene.selected.clone();
    slowest.sort_by_key(|&step| (!steps[step].steady, Reverse(scene.duration(step))));
    let steady = slowest.iter().filter(|&&step| steps[step].steady).count();
    let findings = &scene.analysis.stragglers.findings;
    let worst_of_findings = findings.iter().filter_map(|finding| scene.worst_step_of(finding, &slowest));
    let worst_in_full = slowest.iter().copied().find(|&step| scene.has_operators(step));
    let first = [slowest[0]].into_iter().chain(worst_of_findings).chain([slowest[steady / 2]]).chain(worst_in_full);

    // Reversed bits halve the gaps, so that the run is covered evenly wherever the budget ends.
    let spread = (0_u32..).map(|at| ((u64::from(at.reverse_bits()) * scene.selected.len() as u64) >> 32) as usize);
    let rest = slowest.iter().zip(spread).flat_map(|(&slow, at)| [slow, scene.selected[at]]);
    let mut seen = BTreeSet::new();
    first.chain(rest).filter(|&step| seen.insert(step)).take(MOST_STEPS).collect()
}

fn pack(content: &impl Serialize) -> Vec<u8> {
    let mut packed = Vec::new();
    let mut out = BufWriter::new(GzEncoder::new(&mut packed, Compression::default()));
    serde_json::to_writer(&mut out, content).expect("views have text keys, and memory takes any write");
    out.flush().expect("memory takes any write");
    drop(out);
    packed
}
