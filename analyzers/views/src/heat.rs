//! The rank-by-step heat map. A cell that stands for several keeps the largest, so that no outlier is averaged away.

use std::collections::{BTreeMap, BTreeSet};

use marey_format::internal::Nanos;
use marey_graph::Cost;
use serde::Serialize;

use crate::rows::{chunks_of_hosts, label};
use crate::scene::Scene;

const MOST_ROWS: usize = 16;
const MOST_COLUMNS: usize = 250;
const MOST_SINGLED_OUT: usize = 4;

#[derive(Serialize)]
pub(crate) struct Heat {
    /// `host` or `stage`.
    grouping: &'static str,
    pub rows: Vec<HeatRow>,
    /// The first and the last step of each.
    pub columns: Vec<[i64; 2]>,
    /// Over the number of other ranks, so that it compares with a step.
    blame: Grid,
    waiting: Grid,
    compute: Grid,
}

#[derive(Serialize)]
pub(crate) struct HeatRow {
    label: String,
    /// The host or the stage, if the ranks share one.
    group: Option<String>,
    pub ranks: Vec<i32>,
}

/// By row and column: the largest value, and the rank and the step that have it.
type Grid = Vec<Vec<Option<(Nanos, i32, i64)>>>;

/// The first is what the page opens on.
pub(crate) fn heat_maps(scene: &Scene) -> Vec<Heat> {
    let hosts: BTreeMap<_, _> =
        scene.job.parts.iter().enumerate().map(|(index, part)| (part.rank, scene.host(index))).collect();
    let mut first_ranks = BTreeMap::new();
    let on_host = hosts
        .iter()
        .map(|(&rank, &host)| (*first_ranks.entry(host).or_insert(rank as usize), host.map(str::to_owned), rank));
    let by_host = Heat::of(scene, "host", on_host.collect());
    let in_stage = hosts.keys().map(|&rank| (scene.stage(rank), Some(format!("stage {}", scene.stage(rank))), rank));
    let by_stage = scene.has_stages().then(|| Heat::of(scene, "stage", in_stage.collect()));
    by_stage.into_iter().chain([by_host]).collect()
}

impl Heat {
    /// Each rank comes with its group's place and name.
    fn of(scene: &Scene, grouping: &'static str, mut ranks: Vec<(usize, Option<String>, i32)>) -> Self {
        ranks.sort();
        let culprits: BTreeSet<_> = scene.culprits().collect();
        let is_alone = |rank: i32| culprits.len() <= MOST_SINGLED_OUT && culprits.contains(&rank);
        let mut rows = Vec::new();
        for chunk in chunks_of_hosts(&ranks, ranks.len().div_ceil(MOST_ROWS), |&(place, ..)| place) {
            rows.extend(chunk.chunk_by(|a, b| !is_alone(a.2) && !is_alone(b.2)).map(|row| HeatRow {
                label: label(row.iter().map(|it| it.2)),
                group: row[0].1.clone().filter(|_| row[0].0 == row[row.len() - 1].0),
                ranks: row.iter().map(|it| it.2).collect(),
            }));
        }
        let row_of: BTreeMap<_, _> =
            rows.iter().enumerate().flat_map(|(at, row)| row.ranks.iter().map(move |&rank| (rank, at))).collect();

        let (job, chunks) = (scene.job, scene.selected.chunks(scene.selected.len().div_ceil(MOST_COLUMNS)));
        let mut grids = [(); 3].map(|()| vec![vec![None; chunks.len()]; rows.len()]);
        for (column, steps) in chunks.clone().enumerate() {
            // Warm-up would outshine the rest.
            for &step in steps.iter().filter(|&&step| !job.steps[step].warm_up) {
                for member in scene.members(step) {
                    let part = &job.parts[member.part];
                    let work = if part.has_device_work() { Cost::Device } else { Cost::Work };
                    let blame = Nanos(member.waiting.blame.0 / (ranks.len() as i64 - 1).max(1));
                    let values = [blame, member.waiting.wait, part.profile[member.step].costs[work]];
                    for (grid, value) in grids.iter_mut().zip(values) {
                        let cell = &mut grid[row_of[&member.rank]][column];
                        *cell = (*cell).max(Some((value, member.rank, job.steps[step].number)));
                    }
                }
            }
        }
        let [blame, waiting, compute] = grids;
        let columns = chunks.map(|steps| [steps[0], steps[steps.len() - 1]].map(|step| job.steps[step].number));
        Self { grouping, rows, columns: columns.collect(), blame, waiting, compute }
    }
}
