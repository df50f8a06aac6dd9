//! All that the page shows of the run as a whole.

use std::collections::{BTreeMap, BTreeSet};

use marey_diagnose::{Analysis, Error};
use marey_format::internal::Nanos;
use marey_graph::Selection;
use marey_text::count;
use serde::Serialize;

use crate::heat::{Heat, heat_maps};
use crate::lateness::lateness;
use crate::rank_time::{Split, time_by_kind};
use crate::scene::Scene;
use crate::strategy::{Strategy, strategies};
use crate::tables::{Table, tables};

const MOST_POINTS: usize = 5000;
/// Time is divided by kind in at most about this many steps of all ranks together.
const MOST_RANK_STEPS: usize = 4000;

#[derive(Serialize)]
pub(crate) struct Overview<'a> {
    pub analysis: &'a Analysis,
    /// Such as `8 ranks on 2 hosts, 30 steps`.
    size: String,
    lateness: Vec<String>,
    /// For each finding, the step that shows it best.
    finding_steps: Vec<Option<i64>>,
    /// The first steps of the lasting changes that lie in this attempt.
    change_steps: Vec<i64>,
    first_step: i64,
    /// In order.
    drawn_steps: Vec<i64>,
    steps: Vec<Point>,
    heat_maps: Vec<Heat>,
    /// For each heat map and each of its rows, of the row's most blamed rank.
    time_by_kind: Vec<Vec<(i32, Split)>>,
    strategies: Vec<Strategy>,
    tables: Vec<Table>,
    pub left_out: Vec<String>,
}

#[derive(Serialize)]
struct Point {
    step: i64,
    duration_ns: Nanos,
    steady: bool,
}

impl<'a> Overview<'a> {
    /// The `drawn` steps come in the order of their interest, with `notes` on what their views leave out.
    pub(crate) fn of(
        scene: &'a Scene,
        selection: &Selection,
        drawn: &[usize],
        notes: BTreeSet<&str>,
    ) -> Result<Self, Error> {
        let (job, analysis, all) = (scene.job, &scene.analysis, scene.analysis.steps.len());
        let (number, ranks) = (|step: usize| job.steps[step].number, job.ranks().len());
        let mut left_out = Vec::new();
        if let (true, [first, .., last]) = (scene.selected.len() < all, &scene.selected[..]) {
            left_out.push(format!(
                "The verdict and the line of step times are of the whole run. The rest is of steps {} to {}; `--steps` gives others.",
                number(*first),
                number(*last)
            ));
        }
        if drawn.len() < all {
            left_out.push(format!(
                "{} of {all} steps can be opened: the slowest, and others spread over the run. `--steps` gives the rest.",
                drawn.len()
            ));
        }
        left_out.extend(notes.into_iter().map(str::to_owned));

        let width = all.div_ceil(MOST_POINTS);
        let mut steps = Vec::new();
        for slowest in analysis.steps.chunks(width).filter_map(|steps| steps.iter().max_by_key(|step| step.duration)) {
            steps.push(Point { step: slowest.number, duration_ns: slowest.duration, steady: slowest.steady });
        }
        left_out.extend((width > 1).then(|| format!("The line of step times has the slowest of each {width} steps.")));

        let heat_maps = heat_maps(scene);
        if heat_maps[0].rows.len() < ranks || heat_maps[0].columns.len() < scene.selected.len() {
            left_out.push("A cell of the heat map has the largest value of its ranks and steps.".to_owned());
        }
        let steady: Vec<_> = scene.selected.iter().copied().filter(|&step| job.steps[step].steady).collect();
        let sampled = steady.len().min((MOST_RANK_STEPS / ranks).max(8));
        if sampled < steady.len() {
            left_out.push(format!("Time by kind is the mean of {sampled} steady steps, evenly spread."));
        }
        let spread: Vec<_> = (0..sampled).map(|at| steady[at * steady.len() / sampled]).collect();
        let splits = time_by_kind(scene, &spread);
        let blame: BTreeMap<_, _> = analysis.stragglers.ranks.iter().map(|rank| (rank.rank, rank.blame_ns)).collect();
        let most_blamed = |ranks: &[i32]| {
            let rank = ranks.iter().copied().max_by_key(|rank| blame.get(rank)).unwrap_or_default();
            (rank, splits.get(&rank).cloned().unwrap_or_default())
        };
        let by_row = |heat: &Heat| heat.rows.iter().map(|row| most_blamed(&row.ranks)).collect();

        let hosts: BTreeSet<_> = (0..job.parts.len()).filter_map(|part| scene.host(part)).collect();
        let on_hosts = if hosts.is_empty() { String::new() } else { format!(" on {}", count(hosts.len(), "host")) };
        let in_full = steady.iter().copied().rfind(|&step| scene.has_operators(step));
        let findings = analysis.stragglers.findings.iter();
        Ok(Self {
            analysis,
            size: format!("{}{on_hosts}, {}", count(ranks, "rank"), count(all, "step")),
            lateness: lateness(scene, &splits),
            finding_steps: findings.map(|finding| scene.worst_step_of(finding, drawn).map(number)).collect(),
            change_steps: analysis
                .changes
                .iter()
                .filter(|it| it.attempt == job.trace.attempt())
                .map(|it| it.step)
                .collect(),
            first_step: number(drawn[0]),
            drawn_steps: drawn.iter().map(|&step| number(step)).collect::<BTreeSet<_>>().into_iter().collect(),
            steps,
            time_by_kind: heat_maps.iter().map(by_row).collect(),
            heat_maps,
            strategies: strategies(scene, in_full.unwrap_or(drawn[0])),
            tables: tables(scene, selection, &mut left_out)?,
            left_out,
        })
    }
}
