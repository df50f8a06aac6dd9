//! All that the page shows of the run as a whole. Nothing here knows how one step is drawn.

mod flame;
mod heat;
mod lateness;
mod nesting;
mod strategy;
mod tables;
mod time_by_kind;

use std::collections::{BTreeMap, BTreeSet};

use marey_diagnose::{Card, Memory, TableError, Topic};
use marey_graph::{Error, JobStepIndex, RankNumber, Selection};
use marey_text::count;

use crate::data::{AverageStep, Heat, Overview, StepPoint};
use crate::scene::{Scene, members_with_own_rows};

const MOST_POINTS: usize = 5000;
/// Time is divided by kind in about this many steps of all ranks together, but in no fewer than `FEWEST_SAMPLED` of
/// each.
const MOST_RANK_STEPS: usize = 4000;
const FEWEST_SAMPLED: usize = 8;

/// The steps that the report has views of.
pub(crate) struct Drawn {
    /// In the order of interest.
    pub steps: Vec<JobStepIndex>,
    /// For each card, the one that has most of its subject.
    pub for_cards: Vec<Option<JobStepIndex>>,
    /// What their views leave out.
    pub notes: BTreeSet<&'static str>,
}

/// `selection` is that of the scene's job.
pub(crate) fn overview<'a>(
    scene: &'a Scene,
    selection: &Selection,
    Drawn { steps: drawn, for_cards, notes }: Drawn,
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
    let by_rank = time_by_kind::average_steps(scene, &sample(scene, &steady, &mut left_out))?;

    let mut example_ranks: Vec<_> = members_with_own_rows(scene, drawn[0]).iter().map(|member| member.rank).collect();
    example_ranks.sort_unstable();
    let mut examples = selection.clone();
    if example_ranks.len() < job.ranks().len() {
        examples.ranks = Some(example_ranks.iter().map(|rank| rank.0).collect());
    }
    let cards = cards(scene, &by_rank);
    let card_steps = cards.iter().zip(for_cards).map(|(card, step)| step.map(number).or(step_of_change(scene, card)));

    let own_changes = analysis.changes.iter().filter(|change| change.attempt == job.trace().attempt());
    let in_full = steady.iter().copied().rfind(|&step| job.step(step).has_operators).unwrap_or(drawn[0]);
    let mut drawn_steps: Vec<_> = drawn.iter().copied().map(number).collect();
    drawn_steps.sort_unstable();
    Ok(Overview {
        analysis,
        card_steps: card_steps.collect(),
        cards,
        size: size_in_words(scene),
        change_steps: own_changes.map(|change| change.step.0).collect(),
        first_step: number(drawn[0]),
        drawn_steps,
        steps,
        flames: flame::flames(scene, &example_ranks, &steady)?,
        memory: memory(scene, &examples)?,
        inner_operators: nesting::inner_operators(scene, in_full)?,
        average_steps: heat_maps.iter().map(|heat| of_most_blamed(scene, heat, &by_rank)).collect(),
        heat_maps,
        strategies: strategy::strategies(scene, in_full)?,
        tables: tables::tables(scene, selection, &examples, &mut left_out)?,
        left_out,
    })
}

/// The analysis's own cards. A verdict that names no straggler also says what the late ranks do.
fn cards(scene: &Scene, by_rank: &BTreeMap<RankNumber, AverageStep>) -> Vec<Card> {
    let mut cards = scene.analysis.cards();
    if let Some(verdict) = cards.iter_mut().find(|card| card.topic == Topic::Verdict) {
        verdict.evidence = lateness::late_ranks_in_words(scene, by_rank);
    }
    cards
}

fn step_of_change(scene: &Scene, card: &Card) -> Option<i64> {
    let change = scene.analysis.changes.iter().find(|change| change.text == card.text)?;
    (change.attempt == scene.job.trace().attempt()).then_some(change.step.0)
}

/// `None` if the trace has no memory. Where a card warns of memory, this is of that card's rank and of the whole run.
fn memory(scene: &Scene, examples: &Selection) -> Result<Option<Memory>, Error> {
    let alarms = &scene.analysis.memory;
    let alarmed = alarms.out_of_memory.as_ref().map(|ran_out| ran_out.rank);
    let alarmed = alarmed.or(alarms.leak.as_ref().and_then(|leak| leak.ranks.first().copied()));
    let of_alarm = alarmed.map(|rank| Selection { ranks: Some([rank].into()), steps: None });
    match marey_diagnose::memory(scene.job.trace(), of_alarm.as_ref().unwrap_or(examples)) {
        Err(marey_diagnose::Error::Graph(unreadable)) => Err(unreadable),
        measured => Ok(measured.ok()),
    }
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
        left_out.push(format!("The average step of each rank is that of {count} steady steps, evenly spread."));
    }
    (0..count).map(|position| steady[position * steady.len() / count]).collect()
}

/// For each row of a heat map, the time of its most blamed rank.
fn of_most_blamed(scene: &Scene, heat: &Heat, by_rank: &BTreeMap<RankNumber, AverageStep>) -> Vec<AverageStep> {
    let blame: BTreeMap<_, _> =
        scene.analysis.stragglers.ranks.iter().map(|rank| (rank.rank.0, rank.blame_ns)).collect();
    let mut rows = Vec::new();
    for row in &heat.rows {
        let rank = row.ranks.iter().copied().max_by_key(|rank| blame.get(rank)).unwrap_or_default();
        rows.push(AverageStep { rank, ..by_rank.get(&RankNumber(rank)).cloned().unwrap_or_default() });
    }
    rows
}

fn size_in_words(scene: &Scene) -> String {
    let hosts: BTreeSet<_> = scene.job.processes().keys().filter_map(|process| scene.host(process)).collect();
    let on_hosts = if hosts.is_empty() { String::new() } else { format!(" on {}", count(hosts.len(), "host")) };
    format!("{}{on_hosts}, {}", count(scene.job.ranks().len(), "rank"), count(scene.analysis.steps.len(), "step"))
}
