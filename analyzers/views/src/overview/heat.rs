//! The heat maps of ranks by steps.

use std::collections::BTreeMap;

use marey_format::internal::Nanos;
use marey_graph::{Cost, RankNumber};

use crate::data::{Grid, Heat, HeatCell, HeatRow};
use crate::scene::{Scene, chunks_of_hosts, ranks_in_words};

const MOST_ROWS: usize = 16;
const MOST_COLUMNS: usize = 250;
const MOST_SINGLED_OUT: usize = 4;

/// A rank, with the host or the stage that it is shown under.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct GroupedRank {
    /// Groups are shown in this order.
    place: usize,
    group: Option<String>,
    rank: RankNumber,
}

/// The page opens on the first.
pub(super) fn heat_maps(scene: &Scene) -> Vec<Heat> {
    let processes = scene.job.processes().iter_enumerated();
    let hosts: BTreeMap<_, _> = processes.map(|(index, process)| (process.rank, scene.host(index))).collect();
    let mut maps = Vec::new();
    if scene.has_stages() {
        let in_stage = |&rank: &RankNumber| {
            let stage = scene.stage(rank);
            GroupedRank { place: stage, group: Some(format!("stage {stage}")), rank }
        };
        maps.push(heat_map(scene, "stage", hosts.keys().map(in_stage).collect()));
    }
    let mut places = BTreeMap::new();
    let mut on_hosts = Vec::new();
    for (position, (&rank, &host)) in hosts.iter().enumerate() {
        on_hosts.push(GroupedRank {
            place: *places.entry(host).or_insert(position),
            group: host.map(str::to_owned),
            rank,
        });
    }
    maps.push(heat_map(scene, "host", on_hosts));
    maps
}

fn heat_map(scene: &Scene, grouping: &'static str, mut ranks: Vec<GroupedRank>) -> Heat {
    ranks.sort();
    let rows = rows(scene, &ranks);
    let mut row_of = BTreeMap::new();
    for (position, row) in rows.iter().enumerate() {
        row_of.extend(row.ranks.iter().map(|&rank| (rank, position)));
    }

    let job = scene.job;
    let columns: Vec<_> = scene.selected.chunks(scene.selected.len().div_ceil(MOST_COLUMNS)).collect();
    let empty: Grid = vec![vec![None; columns.len()]; rows.len()];
    let (mut blame, mut waiting, mut work) = (empty.clone(), empty.clone(), empty);
    for (column, steps) in columns.iter().enumerate() {
        // Warm-up would outshine the rest.
        for &step in steps.iter().filter(|&&step| !job.step(step).warm_up) {
            for member in scene.members(step) {
                let keep_largest = |grid: &mut Grid, value: Nanos| {
                    let cell = &mut grid[row_of[&member.rank.0]][column];
                    *cell = (*cell).max(Some(HeatCell(value.0, member.rank.0, job.step(step).number.0)));
                };
                let process = job.process(member.process);
                let model_cost = if process.has_kernels() { Cost::Device } else { Cost::Cpu };
                keep_largest(&mut blame, member.waiting.blame);
                keep_largest(&mut waiting, member.waiting.wait);
                keep_largest(&mut work, process.profile[member.step].costs[model_cost]);
            }
        }
    }
    let columns = columns.iter().map(|steps| [steps[0], steps[steps.len() - 1]].map(|step| job.step(step).number.0));
    Heat { grouping, rows, columns: columns.collect(), blame, waiting, work }
}

/// A few culprits each keep a row of their own.
fn rows(scene: &Scene, ranks: &[GroupedRank]) -> Vec<HeatRow> {
    let culprits = scene.culprits();
    let is_alone = |grouped: &GroupedRank| culprits.len() <= MOST_SINGLED_OUT && culprits.contains(&grouped.rank);
    let mut rows = Vec::new();
    for chunk in chunks_of_hosts(ranks, ranks.len().div_ceil(MOST_ROWS), |grouped| grouped.place) {
        for row in chunk.chunk_by(|a, b| !is_alone(a) && !is_alone(b)) {
            let is_one_group = row[0].place == row[row.len() - 1].place;
            rows.push(HeatRow {
                label: ranks_in_words(row.iter().map(|grouped| grouped.rank)),
                group: if is_one_group { row[0].group.clone() } else { None },
                ranks: row.iter().map(|grouped| grouped.rank.0).collect(),
            });
        }
    }
    rows
}
