//! All that the page shows of the run as a whole. Nothing here knows how one step is drawn.

mod heat;
mod lateness;
mod strategy;
mod tables;
mod time_by_kind;

use std::collections::{BTreeMap, BTreeSet};

use marey_diagnose::{Card, TableError, Topic};
use marey_graph::{JobStepIndex, RankNumber, Selection};
use marey_text::count;

use crate::data::{Heat, Overview, RankTimeByKind, StepPoint, TimeByKind};
use crate::scene::Scene;

const MOST_POINTS: usize = 5000;
/// Time is divided by kind in about this many steps of all ranks together, but in no fewer than `FEWEST_SAMPLED` of
/// each.
const MOST_RANK_STEPS: usize = 4000;
const FEWEST_SAMPLED: usize = 8;

/// `drawn` is in the order of interest, and `notes` say what the views of those steps leave out.
pub(crate) fn overview<'a>(
    scene: &'a Scene,
    selection: &Selection,
    drawn: &[JobStepIndex],
    notes: BTreeSet<&str>,
) -> Result<Overview<'a>, TableError> {
    let Scene { job, analysis, .. } = scene;
    let number = |step: JobStepIndex| job.step(step).number.0;
    let steady: Vec<_> = scene.selected.iter().copied().filter(|&step| job.step(step).steady).collect();

    let mut left_out = steps_left_out(scene, drawn.len());
    left_out.extend(notes.into_iter().map(str::to_owned));
    let steps = step_points(scene, &mut left_out);
    let heat_maps = heat::heat_maps(scene);
    if heat_maps[0].rows.len() < job.ranks().len() || heat_maps[0].columns.len() < scene.selected.len() {
        left_out.push("A cell of the heat map has the largest value of its ranks and steps.".to_owned());
    }
    let by_rank = time_by_kind::time_by_kind(scene, &sample(scene, &steady, &mut left_out))?;

    let findings = analysis.stragglers.findings.iter();
    let own_changes = analysis.changes.iter().filter(|change| change.attempt == job.trace().attempt());
    let last_in_full = steady.iter().copied().rfind(|&step| job.step(step).has_operators);
    let mut drawn_steps: Vec<_> = drawn.iter().copied().map(number).collect();
    drawn_steps.sort_unstable();
    Ok(Overview {
        analysis,
        cards: cards(scene, &by_rank),
        size: size_in_words(scene),
        finding_steps: findings.map(|finding| scene.worst_step_of(finding, drawn).map(number)).collect(),
        change_steps: own_changes.map(|change| change.step.0).collect(),
        first_step: number(drawn[0]),
        drawn_steps,
        steps,
        time_by_kind: heat_maps.iter().map(|heat| of_most_blamed(scene, heat, &by_rank)).collect(),
        heat_maps,
        strategies: strategy::strategies(scene, last_in_full.unwrap_or(drawn[0]))?,
        tables: tables::tables(scene, selection, &mut left_out)?,
        left_out,
    })
}

/// The analysis's own cards. A verdict that names no straggler also says what the late ranks do.
fn cards(scene: &Scene, by_rank: &BTreeMap<RankNumber, TimeByKind>) -> Vec<Card> {
    let mut cards = scene.analysis.cards();
    if let Some(verdict) = cards.iter_mut().find(|card| card.topic == Topic::Verdict) {
        verdict.evidence = lateness::late_ranks_in_words(scene, by_rank);
    }
    cards
}

fn steps_left_out(scene: &Scene, drawn_count: usize) -> Vec<String> {
    let all = scene.analysis.steps.len();
    let mut sentences = Vec::new();
    if scene.selected.len() < all
        && let [first, .., last] = scene.selected[..]
    {
        sentences.push(format!(
            "The verdict and the line of step times are of the whole run. The rest is of steps {} to {}; `--steps` gives others.",
            scene.job.step(first).number,
            scene.job.step(last).number
        ));
    }
    if drawn_count < all {
        sentences.push(format!(
            "{drawn_count} of {all} steps can be opened: the slowest, and others spread over the run. `--steps` gives the rest."
        ));
    }
    sentences
}

fn step_points(scene: &Scene, left_out: &mut Vec<String>) -> Vec<StepPoint> {
    let steps = &scene.analysis.steps;
    let steps_per_point = steps.len().div_ceil(MOST_POINTS);
    if steps_per_point > 1 {
        left_out.push(format!("The line of step times has the slowest of each {steps_per_point} steps."));
    }
    let slowest = steps.chunks(steps_per_point).filter_map(|steps| steps.iter().max_by_key(|step| step.duration));
    slowest.map(|step| StepPoint { step: step.number.0, duration_ns: step.duration.0, steady: step.steady }).collect()
}

/// The steps in which time is divided by kind.
fn sample(scene: &Scene, steady: &[JobStepIndex], left_out: &mut Vec<String>) -> Vec<JobStepIndex> {
    let count = steady.len().min((MOST_RANK_STEPS / scene.job.ranks().len()).max(FEWEST_SAMPLED));
    if count < steady.len() {
        left_out.push(format!("Time by kind is the mean of {count} steady steps, evenly spread."));
    }
    (0..count).map(|position| steady[position * steady.len() / count]).collect()
}

/// For each row of a heat map, the time of its most blamed rank.
fn of_most_blamed(scene: &Scene, heat: &Heat, by_rank: &BTreeMap<RankNumber, TimeByKind>) -> Vec<RankTimeByKind> {
    let blame: BTreeMap<_, _> =
        scene.analysis.stragglers.ranks.iter().map(|rank| (rank.rank.0, rank.blame_ns)).collect();
    let mut rows = Vec::new();
    for row in &heat.rows {
        let rank = row.ranks.iter().copied().max_by_key(|rank| blame.get(rank)).unwrap_or_default();
        rows.push(RankTimeByKind(rank, by_rank.get(&RankNumber(rank)).cloned().unwrap_or_default()));
    }
    rows
}

fn size_in_words(scene: &Scene) -> String {
    let hosts: BTreeSet<_> = scene.job.processes().keys().filter_map(|process| scene.host(process)).collect();
    let on_hosts = if hosts.is_empty() { String::new() } else { format!(" on {}", count(hosts.len(), "host")) };
    format!("{}{on_hosts}, {}", count(scene.job.ranks().len(), "rank"), count(scene.analysis.steps.len(), "step"))
}
