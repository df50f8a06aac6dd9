//! Draws as many steps as fit in a report, the most interesting first, and packs them with the overview.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io::{BufWriter, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use marey_diagnose::{TableError, analyze_for_drawing};
use marey_format::Trace;
use marey_graph::{Error, JobStepIndex, Selection};
use rayon::prelude::*;
use serde::Serialize;

use crate::data::Highlight;
use crate::overview::{Drawn, overview};
use crate::scene::Scene;
use crate::step::{Extras, draw_step};
use crate::subjects::topics;

// Steps are drawn until either of these is reached.
const MOST_STEP_BYTES: usize = 4 << 20;
const MOST_STEPS: usize = 400;
const SHOWN_BREAKS: usize = 3;
/// This many steps are drawn in parallel. It is fixed, so that the report does not depend on the machine.
const BATCH: usize = 4;

/// Each part is gzipped JSON, so that the page unpacks only the step that it shows.
pub struct Report {
    pub overview: Vec<u8>,
    /// Each after its number.
    pub steps: Vec<(i64, Vec<u8>)>,
    pub warnings: Vec<String>,
    pub left_out: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ReportError {
    #[error(transparent)]
    Graph(#[from] Error),
    #[error(transparent)]
    Diagnosis(#[from] marey_diagnose::Error),
    #[error(transparent)]
    Table(#[from] TableError),
}

pub fn report(trace: &Trace, selection: &Selection) -> Result<Report, ReportError> {
    let (analysis, job, block) = analyze_for_drawing(trace, selection)?;
    let scene = Scene::new(&job, analysis);
    let packed = pack_steps(&scene, &steps_by_interest(&scene))?;
    let drawn = Drawn {
        steps: packed.iter().map(|packed| packed.step).collect(),
        for_cards: steps_for_cards(&scene, &packed),
        notes: packed.iter().flat_map(|packed| packed.left_out.iter().copied()).collect(),
    };
    let overview = overview(&scene, &block, drawn)?;
    Ok(Report {
        steps: packed.into_iter().map(|packed| (job.step(packed.step).number.0, packed.bytes)).collect(),
        overview: pack(&overview),
        warnings: overview.analysis.stragglers.warnings.texts(),
        left_out: overview.left_out,
    })
}

struct PackedStep {
    step: JobStepIndex,
    bytes: Vec<u8>,
    left_out: Vec<&'static str>,
    /// For each card, how well the step shows it.
    evidence: Vec<Option<Strength>>,
}

/// A more telling subject counts for more than a longer time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Strength {
    choice: Reverse<usize>,
    time_ns: i64,
}

/// A finding is shown in the slowest step in which its ranks are behind, and any other card where most of it is.
fn steps_for_cards(scene: &Scene, packed: &[PackedStep]) -> Vec<Option<JobStepIndex>> {
    let mut steps = Vec::new();
    for (position, card) in scene.analysis.cards().iter().enumerate() {
        let showing = packed.iter().filter(|packed| packed.evidence[position].is_some());
        steps.push(match card.finding {
            Some(finding) => {
                let showing: Vec<_> = showing.map(|packed| packed.step).collect();
                scene.worst_step_of(&scene.analysis.stragglers.findings[finding], &showing)
            }
            None => {
                let settled = showing.filter(|packed| scene.job.step(packed.step).settled);
                settled.min_by_key(|packed| Reverse(packed.evidence[position])).map(|packed| packed.step)
            }
        });
    }
    steps
}

/// The first of the wanted steps, and as many more as there is room for.
fn pack_steps(scene: &Scene, wanted: &[JobStepIndex]) -> Result<Vec<PackedStep>, Error> {
    let extras = Extras::read(scene, wanted)?;
    let topics = topics(&scene.analysis);
    let pack_step = |&step: &JobStepIndex| {
        let (view, left_out) = draw_step(scene, &extras, &topics, step)?;
        let strength = |highlight: &Option<Highlight>| {
            let &Highlight { choice, time, .. } = highlight.as_ref()?;
            Some(Strength { choice: Reverse(choice), time_ns: time.saturating_mul(view.tick_ns) })
        };
        Ok(PackedStep { step, bytes: pack(&view), left_out, evidence: view.evidence.iter().map(strength).collect() })
    };
    let mut steps = Vec::new();
    let mut size = 0;
    for batch in wanted.chunks(BATCH) {
        for packed in batch.par_iter().map(pack_step).collect::<Result<Vec<_>, Error>>()? {
            size += packed.bytes.len();
            if steps.is_empty() || size <= MOST_STEP_BYTES {
                steps.push(packed);
            }
        }
        if size > MOST_STEP_BYTES {
            break;
        }
    }
    Ok(steps)
}

/// The report opens on the first.
fn steps_by_interest(scene: &Scene) -> Vec<JobStepIndex> {
    let job = scene.job;
    let mut slowest = scene.selected.clone();
    slowest.sort_by_key(|&step| (!job.step(step).steady, Reverse(scene.duration(step))));
    let steady_count = slowest.iter().filter(|&&step| job.step(step).steady).count();

    let mut steps = vec![slowest[0]];
    let findings = &scene.analysis.stragglers.findings;
    steps.extend(findings.iter().filter_map(|finding| scene.worst_step_of(finding, &slowest)));
    steps.extend(slowest.iter().find(|&&step| job.step(step).has_operators));
    // Checkpoints and the like lie outside the steady steps.
    steps.extend(slowest[steady_count..].iter().filter(|&&step| job.step(step).settled).take(SHOWN_BREAKS));
    let is_change = |step: &&JobStepIndex| scene.analysis.changes.iter().any(|it| it.step == job.step(**step).number);
    steps.extend(scene.selected.iter().filter(is_change));
    steps.push(slowest[steady_count / 2]);
    for (&slow, turn) in slowest.iter().zip(0_u32..) {
        // Reversed bits halve the gaps, so that the run is covered evenly wherever the budget ends.
        let position = (u64::from(turn.reverse_bits()) * scene.selected.len() as u64) >> 32;
        steps.extend([slow, scene.selected[position as usize]]);
    }
    let mut seen = BTreeSet::new();
    steps.retain(|&step| seen.insert(step));
    steps.truncate(MOST_STEPS);
    steps
}

fn pack(content: &impl Serialize) -> Vec<u8> {
    let mut packed = Vec::new();
    let mut out = BufWriter::new(GzEncoder::new(&mut packed, Compression::default()));
    serde_json::to_writer(&mut out, content).expect("views have text keys, and memory takes any write");
    out.flush().expect("memory takes any write");
    drop(out);
    packed
}
