//! A step's critical path, as a line through the lanes of the rows.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use marey_graph::{Error, JobStepIndex, TimeKind, query};

use super::scale::Ruler;
use crate::data::{LaneName, Leg, Path, RowIndex};
use crate::scene::{Member, Scene, has_host_lane};

/// What the path calls the host's time asleep.
const ASLEEP: &str = "off CPU";

pub(super) fn critical_path(
    scene: &Scene,
    step: JobStepIndex,
    rows: &[Vec<Member>],
    ruler: Ruler,
) -> Result<Path, Error> {
    let mut row_of = BTreeMap::new();
    for (position, members) in rows.iter().enumerate() {
        row_of.extend(members.iter().map(|member| (member.rank, RowIndex::from(position))));
    }
    let mut legs = Vec::<Leg>::new();
    let mut by_kind = BTreeMap::new();
    let mut by_rank = BTreeMap::new();
    let mut asleep_ns = 0;
    for segment in query::critical_path(scene.job, step)? {
        let label = segment.label;
        let length = (segment.end - segment.start).0;
        *by_kind.entry(label.kind).or_default() += length;
        *by_rank.entry(label.rank.0).or_default() += length;
        if label.kind == TimeKind::Host && label.name == ASLEEP {
            asleep_ns += length;
        }

        // A rank that did not finish this step has no row, so the line stays where it is.
        let row = row_of.get(&label.rank).copied().or(legs.last().map(|last| last.row)).unwrap_or_default();
        let lane = match label.kind {
            TimeKind::Transfer | TimeKind::Unmatched => LaneName::Calls,
            _ if label.device.is_none() && has_host_lane(scene, rows[row.get()][0].process) => LaneName::Host,
            _ => LaneName::Work,
        };
        legs.pop_if(|last| last.row == row && last.lane == lane);
        legs.push(Leg { row, lane, end: ruler.at(segment.end) });
    }
    Ok(Path { legs, kinds: largest_first(by_kind), ranks: largest_first(by_rank), asleep_ns })
}

fn largest_first<Key>(totals: BTreeMap<Key, i64>) -> Vec<(Key, i64)> {
    let mut totals: Vec<_> = totals.into_iter().collect();
    totals.sort_by_key(|&(_, total)| Reverse(total));
    totals
}
